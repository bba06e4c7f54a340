// cclscope: leads a kernel to its team by a key, where neither its arguments nor their layout may change. Each file of
// device code has an anchor: a constant that points at the device's directory, and is null unless a job is profiled.
#ifndef CCLSCOPE_DIRECTORY_H
#define CCLSCOPE_DIRECTORY_H

#include "team.h"

namespace cclscope {
namespace team {

// Also with no team, since the key may be an address that an earlier team had.
inline void publish(const void* key, cclscope_team* team) {
  if (api() && key) api()->team_publish(reinterpret_cast<uint64_t>(key), reinterpret_cast<uint64_t>(team));
}

#if defined(__CUDACC__)
static __constant__ const cclscope_team_entry* directory;

namespace {
// Tells the runtime of this file's anchor, for as long as the file is loaded.
struct Anchor {
  static uint64_t place() {
    void* address = nullptr;
    // A file may have no code for this GPU. The job must neither see that error nor lose one of its own.
    if (cudaPeekAtLastError() != cudaSuccess) return 0;
    if (cudaGetSymbolAddress(&address, directory) == cudaSuccess) return reinterpret_cast<uint64_t>(address);
    (void)cudaGetLastError();
    return 0;
  }
  Anchor() {
    if (api()) api()->team_anchor(place, 1);
  }
  ~Anchor() {
    if (api()) api()->team_anchor(place, 0);
  }
} anchor;
}  // namespace

static __device__ __forceinline__ cclscope_team* find(const void* key) {
  return find(directory, reinterpret_cast<uint64_t>(key));
}
#endif

}  // namespace team
}  // namespace cclscope
#endif
