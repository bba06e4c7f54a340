// cclscope: the members that the rules add to the structs of NCCL, and of RCCL and MSCCL, which follow it.
#ifndef CCLSCOPE_NCCL_TYPES_H
#define CCLSCOPE_NCCL_TYPES_H

#include "settings.h"

#include "cclscope.h"
#include "collective.h"
#include "nccl.h"

// From 2.22 a kernel takes batches of works. Before, it takes works of a fixed size with several elements.
#define CCLSCOPE_BATCHES (NCCL_VERSION_CODE >= NCCL_VERSION(2, 22, 0))

#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 28, 0)
#define CCLSCOPE_DEVICE_COMM ncclKernelCommAndChannels
#else
#define CCLSCOPE_DEVICE_COMM ncclDevCommAndChannels
#endif

// A collective work's member that has our word.
#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 30, 0)
#define CCLSCOPE_WORD pad0
#else
#define CCLSCOPE_WORD cclscope
#endif

namespace cclscope {
namespace nccl {

// A communicator's state in device memory.
template <int Channels>
struct Home {
  cclscope_channel channels[Channels];
  cclscope_recorder own;
};

// CUDA and HIP allow 1,024 threads in a block.
constexpr int kMostWarps = 32;

// A block's state in shared memory.
template <int Channels>
struct Block {
  cclscope_channel channel;
  // What each warp is working on in detail. Its events are 0 at all other times, so that most works needn't set them.
  uint8_t events[kMostWarps];
  // Threads that have finished each work of the batch, or each half of a send/recv. Back at 0 when all have.
  uint32_t finished[CCLSCOPE_GROUPS];
  // The events of the first thread's work, with detail or without.
  uint32_t first_events;
  uint32_t tags[kMostWarps];
  alignas(16) Home<Channels>* home;
  cclscope_channel* saved;
  uint32_t index;
};

// What is being added to a plan, where NCCL's own structs don't lead to its task: a collective, or a receive and a send.
struct Planning {
  cclscope_call calls[2];
  uint32_t algorithm;
};

// The words of a work's elements, which have no room for them. They lie in the work's last bytes.
struct ElementWords {
  enum : uint16_t { kRecorded = 0x8000, kDetailed = 0x4000, kSteps = 0x3fff };
  static constexpr uint64_t kDetail = uint64_t(CCLSCOPE_EVENTS_PRIMITIVE | CCLSCOPE_EVENTS_PHASE) << CCLSCOPE_WORK_EVENTS_SHIFT;

  // The first one's, with the detail of any. The others differ from it by so many steps of the tag and the replay counter.
  uint64_t first;
  uint16_t elements[16];

  CCLSCOPE_INLINE uint64_t get(int index) const {
    const uint64_t step = 1 + (uint64_t(detail::work_replays(first) != 0) << CCLSCOPE_WORK_REPLAYS_SHIFT);
    const uint64_t word = first + (elements[index] & kSteps) * step;
    return !(elements[index] & kRecorded) ? 0 : elements[index] & kDetailed ? word : word & ~kDetail;
  }

  // A word that is too far from the first is left out.
  void set(int index, uint64_t word) {
    if (!word) return;
    first = first ? first | (word & kDetail) : word;
    elements[index] = kRecorded | (word & kDetail ? kDetailed : 0) | ((word - first) & kSteps);
    if (get(index) != word) elements[index] = 0;
  }

  template <typename Work>
  static CCLSCOPE_INLINE ElementWords& of(Work* work) {
    return reinterpret_cast<ElementWords*>(work + 1)[-1];
  }
};

}  // namespace nccl
}  // namespace cclscope
#endif
