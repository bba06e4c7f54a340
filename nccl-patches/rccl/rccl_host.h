// cclscope: planning in RCCL from 2.22, where it differs from NCCL's.
#ifndef CCLSCOPE_RCCL_HOST_H
#define CCLSCOPE_RCCL_HOST_H

#include "nccl_host.h"

namespace cclscope {
namespace nccl {

// Our words are the last members of a work, and works are aligned to 16 bytes.
constexpr size_t kStockP2pBytes = (offsetof(ncclDevWorkP2p, cclscope) + 15) / 16 * 16;
constexpr size_t kStockCollBytes = (offsetof(ncclDevWorkColl, cclscope) + 15) / 16 * 16;

// RCCL's choice of an algorithm depends on that number, and divides by it.
static_assert(NCCL_MAX_DEV_WORK_BATCH_BYTES / kStockCollBytes == NCCL_MAX_DEV_WORK_BATCH_COLLS,
              "cclscope: our word changes how many collectives a batch holds");
// A kernel loads a batch with one warp, which may have only 32 threads, and each thread loads 16 bytes.
static_assert(NCCL_MAX_DEV_WORK_P2P_PER_BATCH * sizeof(ncclDevWorkP2p) <= 32 * 16,
              "cclscope: with our words, a batch of sends is too large to load");

// What a work counts for against the limit of a batch.
inline size_t size_without_probes(ncclDevWorkType type) {
  return type == ncclDevWorkTypeP2p ? kStockP2pBytes : ncclDevWorkSize(type);
}

// A direct reduce-scatter moves its data with sends and receives, which are recorded as such. Its own work only adds
// up what has arrived. Only some releases have the member, and the first overload is chosen for those.
template <typename Work>
auto is_direct_reduce_scatter(const Work* work, int) -> decltype(bool(work->enableDirectReduceScatter)) {
  return work->enableDirectReduceScatter;
}

inline bool is_direct_reduce_scatter(const void*, long) { return false; }

// In WarpSpeed each warp has a channel of its own, while a block holds the rings of only one.
inline bool uses_warp_speed(const ncclTaskColl* task) {
#ifdef ENABLE_WARP_SPEED
  return task->useWarpSpeed;
#else
  return false;
#endif
}

// A work that is not planned keeps a word of 0, and its collective shows as a call only.
inline void plan_rccl_coll(ncclComm* comm, ncclKernelPlan* plan, ncclTaskColl* task, ncclDevWorkColl* work,
                           size_t grain_bytes) {
  work->cclscope = 0;
  if (!uses_warp_speed(task) && !is_direct_reduce_scatter(work, 0)) plan_coll(comm, plan, task, work, grain_bytes);
}

}  // namespace nccl
}  // namespace cclscope
#endif
