// cclscope: what the rules call in NCCL's kernels. It adds no barrier, so no warp waits for another on our account.
#ifndef CCLSCOPE_NCCL_DEVICE_H
#define CCLSCOPE_NCCL_DEVICE_H

#include "nccl_types.h"

namespace cclscope {
namespace nccl {
using namespace detail;

static_assert(NCCL_MAX_GROUPS <= CCLSCOPE_GROUPS, "cclscope: more groups than rings");

// A group of Simple keeps its events in spare bits of a word that it has in a register anyway, and one of LL or LL128 in
// the same bits of a word of its own. Only its first thread has any.
constexpr int kEventsShift = 24;
constexpr int kPrimitives = CCLSCOPE_EVENTS_PRIMITIVE << kEventsShift;
constexpr int kPhases = CCLSCOPE_EVENTS_PHASE << kEventsShift;

__device__ __forceinline__ bool first_lane() { return threadIdx.x % WARP_SIZE == 0; }

// Keeps the compiler from merging the tests before and after it, which would make every warp compute both.
__device__ __forceinline__ void keep_tests_apart() { asm volatile(""); }

#if !CCLSCOPE_RCCL && CUDART_VERSION >= 11020
// It is always true, but the host could change it, so the compiler can't know.
static __constant__ bool cclscopeHasProbes = true;

// It guards each probe of LL and LL128.
__device__ __forceinline__ bool has_probes() { return cclscopeHasProbes; }

// Makes the compiler drop those probes from the code that follows, which must be for a work without detail. The hint is
// false, but it is about a value that only the probes read, so it can't change NCCL's own code. A true hint about the warp's
// events would be lost in LL128, whose state is in local memory. A compiler that ignores it keeps probes that are off.
__device__ __forceinline__ void drop_probes() { __builtin_assume(!cclscopeHasProbes); }
#else
__device__ __forceinline__ bool has_probes() { return true; }
__device__ __forceinline__ void drop_probes() {}
#endif

// Copies a channel's rings into shared memory, with lanes from 0 up. The load is at the start of the scope and the store at
// its end, so that it overlaps with NCCL's own loads in between.
class ChannelLoad {
 public:
  static constexpr unsigned kLanes = sizeof(cclscope_channel) / sizeof(uint4);

  // Spare lanes repeat the last one's part, which takes fewer instructions than leaving them out.
  __device__ __forceinline__ ChannelLoad(void* comm, unsigned channel, unsigned lane)
    : home_(static_cast<CCLSCOPE_DEVICE_COMM*>(comm)->cclscope), channel_(channel), lane_(lane < kLanes ? lane : kLanes - 1),
      part_(reinterpret_cast<const uint4*>(&home_.channels[channel])[lane_]) {}

  __device__ __forceinline__ ~ChannelLoad() {
    auto& block = ncclShmem.cclscope;
    static_assert(sizeof block.events + sizeof block.first_events + sizeof block.finished <= kLanes * sizeof(uint2) &&
                    kLanes * sizeof(uint2) <= sizeof block.events + sizeof block.finished + sizeof block.tags,
                  "cclscope: the lanes must clear the counters, and nothing after the tags");
    reinterpret_cast<uint4*>(&block.channel)[lane_] = part_;
    reinterpret_cast<uint2*>(block.events)[lane_] = make_uint2(0, 0);
    block.home = &home_;
    block.saved = &home_.channels[channel_];
    block.index = channel_;
  }

 private:
  Home<MAXCHANNELS>& home_;
  const unsigned channel_;
  const unsigned lane_;
  const uint4 part_;
};

// The last warp does this, while the first two load NCCL's own state.
__device__ __forceinline__ void load_channel(void* comm, unsigned channel) {
  const unsigned lane = blockDim.x - 1 - threadIdx.x;
  if (lane < ChannelLoad::kLanes) ChannelLoad load(comm, channel, lane);
}

// For one thread of a work.
__device__ __forceinline__ void begin(uint64_t work) {
  auto& block = ncclShmem.cclscope;
  const uint32_t events = begin_work(block.channel, block.index, work);
  if (threadIdx.x == 0) block.first_events = events;
}

// For the last thread of a work. It moves on the cursor for the next kernel too, so the kernel's end needs no probe.
__device__ __forceinline__ void end(uint64_t work) {
  auto& block = ncclShmem.cclscope;
  if (work_events(block.channel, work)) fetch_add(&block.saved->works.cursor, end_work(block.channel, block.index, work));
}

// For each of the `threads` that speak for a work.
__device__ __forceinline__ void end_if_last(uint64_t work, int counter, unsigned threads) {
  if (work && atomicInc(&ncclShmem.cclscope.finished[counter], threads - 1) == threads - 1) end(work);
}

__device__ __forceinline__ bool asks_for_detail(uint64_t work) {
  return (work >> CCLSCOPE_WORK_EVENTS_SHIFT) & CCLSCOPE_EVENTS_PRIMITIVE;
}

// Returns whether the warp's groups get detail. Then `end_detail` must follow.
__device__ __forceinline__ bool begin_detail(uint64_t work) {
  if (!asks_for_detail(work)) return false;
  auto& block = ncclShmem.cclscope;
  const uint32_t events = group_events(block.channel, block.index, work);
  if (!(events & CCLSCOPE_EVENTS_PRIMITIVE)) return false;
  if (first_lane()) {
    block.tags[threadIdx.x / WARP_SIZE] = work_tag(work);
    block.events[threadIdx.x / WARP_SIZE] = events;
  }
  return true;
}

__device__ __forceinline__ void end_detail() {
  keep_tests_apart();
  if (first_lane()) ncclShmem.cclscope.events[threadIdx.x / WARP_SIZE] = 0;
}

// For a work of any shape, each of its threads calls these two. `tid` and `threads` count within the work.
__device__ __forceinline__ void enter(const uint64_t& work, int tid) {
  if (tid == 0) begin(work);
  begin_detail(work);
}

// A work ends with its last warp. Thread 0 would not do: in a tree's leaf it is done as soon as it has sent.
__device__ __forceinline__ void leave(const uint64_t& work, int counter, int threads) {
  end_detail();
  if (first_lane()) end_if_last(work, counter, threads / WARP_SIZE);
}

__device__ __forceinline__ void record(int group, uint32_t code, uint32_t payload) {
  append(ncclShmem.cclscope.channel.groups[group], code, payload);
}

// Returns the bits for the group's word.
template <typename Fan>
__device__ __forceinline__ int begin_group(int tid, int group, const Fan& fan, const int* from, const int* to) {
  auto& block = ncclShmem.cclscope;
  keep_tests_apart();
  if (tid != 0) return 0;
  const int events = block.events[threadIdx.x / WARP_SIZE] << kEventsShift;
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
  if (!(events & kPrimitives)) return;
  record(group, CCLSCOPE_CODE_GROUP_END, 0);
  auto& block = ncclShmem.cclscope;
  block.saved->groups[group].cursor = block.channel.groups[group].cursor;
}

// One that is named by its key, and that `waits` first.
__device__ __forceinline__ void named_primitive(int events, int group, uint32_t key, uint32_t bytes, bool waits = false) {
  if (events & kPrimitives) record(group, (waits ? CCLSCOPE_CODE_WAITING_PRIMITIVE : CCLSCOPE_CODE_PRIMITIVE) | key, bytes);
}

// LL and LL128 are short enough for each probe to count, and always wait first: one record begins both.
template <int Recv, int Send, int SrcBuf, int DstBuf>
__device__ __forceinline__ void waiting_primitive(int events, int group, uint32_t bytes) {
  named_primitive(events, group, primitive_key(Recv, Send, SrcBuf != -1, DstBuf != -1), bytes, true);
}

// Simple waits before each slice. The first one's wait also begins the primitive, which saves a test.
template <int Recv, int Send, int SrcBuf, int DstBuf>
__device__ __forceinline__ void slice_wait(bool is_on, int events, int group, int slice, uint32_t bytes, uint32_t slice_bytes) {
  keep_tests_apart();
  if (!is_on) return;
  if (slice == 0) record(group, CCLSCOPE_CODE_PRIMITIVE | primitive_key(Recv, Send, SrcBuf != -1, DstBuf != -1), bytes);
  if (events & kPhases) record(group, CCLSCOPE_CODE_PHASE | kWait, slice_bytes);
}

__device__ __forceinline__ void reduce_copy(int events, int group, uint32_t bytes) {
  if (events & kPhases) record(group, CCLSCOPE_CODE_PHASE | kReduceCopy, bytes);
}

__device__ __forceinline__ void slice_copy(bool is_on, int events, int group, uint32_t bytes) {
  if (!is_on) return;
  keep_tests_apart();
  reduce_copy(events, group, bytes);
}

// LL and LL128 poll as they copy. Their wait ends when the first thread has its first line from every peer.
__device__ __forceinline__ void first_line(int events, int group, int offset) {
  if (offset == 0) reduce_copy(events, group, UINT32_MAX);
}

// For users' spans: the first thread's, while it is on a work that is recorded.
__device__ __forceinline__ cclscope_ring* own_ring() {
  auto& block = ncclShmem.cclscope;
  return threadIdx.x == 0 && block.first_events ? LoneSpan::ring(block.home->own, block.index) : nullptr;
}

}  // namespace nccl
}  // namespace cclscope

// CCLSCOPE_KERNEL_SPAN("name") or CCLSCOPE_KERNEL_SPAN("name", bytes), in an algorithm or a primitive.
#define CCLSCOPE_KERNEL_SPAN(...) CCLSCOPE_LONE_SPAN_(::cclscope::nccl::own_ring(), __VA_ARGS__, 0, 0)

#if CCLSCOPE_BATCHES
#include "batches_device.h"
#else
#include "elements_device.h"
#endif
#endif
