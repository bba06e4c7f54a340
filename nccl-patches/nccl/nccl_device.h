// cclscope: what the rules call in NCCL's kernels. It adds no barrier, so no warp waits for another on our account.
#ifndef CCLSCOPE_NCCL_DEVICE_H
#define CCLSCOPE_NCCL_DEVICE_H

#include "nccl_types.h"

namespace cclscope {
namespace nccl {
using namespace detail;

static_assert(NCCL_MAX_GROUPS <= CCLSCOPE_GROUPS, "cclscope: more groups than rings");

// A group keeps its events in spare bits of a word that it has in a register anyway. Only its first thread has any.
constexpr int kEventsShift = 24;
constexpr int kPrimitives = CCLSCOPE_EVENTS_PRIMITIVE << kEventsShift;
constexpr int kPhases = CCLSCOPE_EVENTS_PHASE << kEventsShift;

__device__ __forceinline__ bool first_lane() { return threadIdx.x % WARP_SIZE == 0; }

// The last warp does this, while the first two load NCCL's own state: the loads overlap.
__device__ __forceinline__ void load_channel(void* comm, unsigned channel) {
  auto& block = ncclShmem.cclscope;
  auto& home = static_cast<CCLSCOPE_DEVICE_COMM*>(comm)->cclscope;
  const unsigned index = blockDim.x - 1 - threadIdx.x;
  if (index < sizeof(cclscope_channel) / sizeof(uint4)) {
    reinterpret_cast<uint4*>(&block.channel)[index] = reinterpret_cast<const uint4*>(&home.channels[channel])[index];
    block.finished[index % CCLSCOPE_GROUPS] = block.exited = 0;
    block.home = &home;
    block.index = channel;
    block.events[0] = 0;
  }
}

// The last warp to leave the kernel saves the cursors.
__device__ __forceinline__ void save_channel() {
  auto& block = ncclShmem.cclscope;
  if (!first_lane() || !block.channel.events) return;
  __threadfence_block();
  if (fetch_add(&block.exited, 1) != (blockDim.x - 1) / WARP_SIZE) return;
  __threadfence_block();
  cclscope_channel& saved = block.home->channels[block.index];
  saved.works.cursor = block.channel.works.cursor;
  if (!(block.channel.events & CCLSCOPE_EVENTS_PRIMITIVE)) return;
#pragma unroll 1
  for (int group = 0; group < CCLSCOPE_GROUPS; group++) saved.groups[group].cursor = block.channel.groups[group].cursor;
}

// Each thread of a work calls these two. `tid` and `threads` count within the work.
__device__ __forceinline__ void enter(const uint64_t& work, int tid) {
  if (!first_lane()) return;
  auto& block = ncclShmem.cclscope;
  block.tags[threadIdx.x / WARP_SIZE] = work_tag(work);
  block.events[threadIdx.x / WARP_SIZE] = begin_work(block.channel, block.index, work, tid == 0);
}

// A work ends with its last warp. Thread 0 would not do: in a tree's leaf it is done as soon as it has sent.
__device__ __forceinline__ void leave(const uint64_t& work, int counter, int threads) {
  auto& block = ncclShmem.cclscope;
  const unsigned last = threads / WARP_SIZE - 1;
  if (first_lane() && work && atomicInc(&block.finished[counter], last) == last) {
    end_work(block.channel, block.index, work);
  }
}

__device__ __forceinline__ void record(int group, uint32_t code, uint32_t payload) {
  append(ncclShmem.cclscope.channel.groups[group], code, payload);
}

// Returns the bits for the group's word.
template <typename Fan>
__device__ __forceinline__ int begin_group(int tid, int group, const Fan& fan, const int* from, const int* to) {
  auto& block = ncclShmem.cclscope;
  const int events = tid == 0 ? block.events[threadIdx.x / WARP_SIZE] << kEventsShift : 0;
  if (events & kPrimitives) {
    record(group, CCLSCOPE_CODE_GROUP_BEGIN, block.tags[threadIdx.x / WARP_SIZE]);
    // Wider fans are NVLS's and CollNet's, whose peers are switches and so no ranks.
    constexpr bool narrow = Fan::MaxRecv <= NCCL_MAX_TREE_ARITY && Fan::MaxSend <= NCCL_MAX_TREE_ARITY;
#pragma unroll
    for (int peer = 0; peer < narrow * Fan::MaxRecv; peer++) {
      if (peer < fan.nrecv()) record(group, CCLSCOPE_CODE_RECV_PEER, from[peer]);
    }
#pragma unroll
    for (int peer = 0; peer < narrow * Fan::MaxSend; peer++) {
      if (peer < fan.nsend()) record(group, CCLSCOPE_CODE_SEND_PEER, to[peer]);
    }
  }
  return events;
}

// For a group whose peers change from step to step.
__device__ __forceinline__ int begin_group(int tid, int group) {
  struct Nobody {
    enum { MaxRecv, MaxSend = MaxRecv };
    __device__ int nrecv() const { return 0; }
    __device__ int nsend() const { return 0; }
  };
  return begin_group(tid, group, Nobody(), nullptr, nullptr);
}

// It comes before the group's last barrier, after which another thread may lead a group of this number.
__device__ __forceinline__ void end_group(int events, int group) {
  if (events & kPrimitives) record(group, CCLSCOPE_CODE_GROUP_END, 0);
}

template <int Recv, int Send, int SrcBuf, int DstBuf>
__device__ __forceinline__ void primitive(int events, int group, uint32_t bytes, uint32_t code = CCLSCOPE_CODE_PRIMITIVE) {
  if (events & kPrimitives) record(group, code | primitive_key(Recv, Send, SrcBuf != -1, DstBuf != -1), bytes);
}

// One that is named by its key, and that `waits` first.
__device__ __forceinline__ void named_primitive(int events, int group, uint32_t key, uint32_t bytes, bool waits = false) {
  if (events & kPrimitives) record(group, (waits ? CCLSCOPE_CODE_WAITING_PRIMITIVE : CCLSCOPE_CODE_PRIMITIVE) | key, bytes);
}

// LL and LL128 are short enough for each probe to count, and always wait first: one record begins both.
template <int Recv, int Send, int SrcBuf, int DstBuf>
__device__ __forceinline__ void waiting_primitive(int events, int group, uint32_t bytes) {
  primitive<Recv, Send, SrcBuf, DstBuf>(events, group, bytes, CCLSCOPE_CODE_WAITING_PRIMITIVE);
}

__device__ __forceinline__ void wait(int events, int group, uint32_t bytes) {
  if (events & kPhases) record(group, CCLSCOPE_CODE_PHASE | kWait, bytes);
}

__device__ __forceinline__ void reduce_copy(int events, int group, uint32_t bytes) {
  if (events & kPhases) record(group, CCLSCOPE_CODE_PHASE | kReduceCopy, bytes);
}

// LL and LL128 poll as they copy. Their wait ends when the first thread has its first line from every peer.
__device__ __forceinline__ void first_line(int events, int group, int offset) {
  if (offset == 0) reduce_copy(events, group, UINT32_MAX);
}

// For users' spans: the first thread's, while it is on a work that is recorded.
__device__ __forceinline__ cclscope_ring* own_ring() {
  auto& block = ncclShmem.cclscope;
  return threadIdx.x == 0 && block.events[0] ? LoneSpan::ring(block.home->own, block.index) : nullptr;
}

}  // namespace nccl
}  // namespace cclscope

// CCLSCOPE_KERNEL_SPAN("name") or CCLSCOPE_KERNEL_SPAN("name", bytes), in an algorithm or a primitive.
#define CCLSCOPE_KERNEL_SPAN(...) CCLSCOPE_LONE_SPAN_(::cclscope::nccl::own_ring(), __VA_ARGS__, 0, 0)

// The word that has the events of a group of LL or LL128. RCCL, and NCCL before 2.26, take any bit of `abort` for an
// abort. For the others, the rules check that they don't.
#if !CCLSCOPE_RCCL && NCCL_VERSION_CODE >= NCCL_VERSION(2, 26, 0)
#define CCLSCOPE_LL_EVENTS abort
#else
#define CCLSCOPE_LL_EVENTS cclscopeEvents
#endif

#if CCLSCOPE_BATCHES
#include "batches_device.h"
#else
#include "elements_device.h"
#endif
#endif
