// cclscope: the recorder as a collective library uses it, for the glue in nccl-patches/ and the ring sample.
// It is not a stable interface: `cclscope patch` copies it into the tree that it patches.
#ifndef CCLSCOPE_COLLECTIVE_H
#define CCLSCOPE_COLLECTIVE_H

#include "backend.h"
#include "loader.h"

// Every primitive and phase: its constant, key and name. A primitive's key has a bit each for: receives, sends,
// reads the user's buffer, writes the user's buffer.
#define CCLSCOPE_LIBRARY_NAMES(X)                \
  X(Send, 0x6, "send")                           \
  X(CopySend, 0xe, "copySend")                   \
  X(Recv, 0x9, "recv")                           \
  X(RecvSend, 0x3, "recvSend")                   \
  X(RecvCopySend, 0xb, "recvCopySend")           \
  X(RecvReduceCopy, 0xd, "recvReduceCopy")       \
  X(RecvReduceSend, 0x7, "recvReduceSend")       \
  X(RecvReduceCopySend, 0xf, "recvReduceCopySend") \
  X(Gather, 0x29, "gather")                      \
  X(Scatter, 0x26, "scatter")                    \
  X(ProcessRecv, 0x31, "process")                \
  X(ProcessSend, 0x32, "process")                \
  X(Process, 0x33, "process")                    \
  X(PatReduce, 0x40, "patReduce")                \
  X(PatCopy, 0x44, "patCopy")                    \
  X(Reduce, 0x50, "reduce")                      \
  X(LocalCopy, 0x54, "localCopy")                \
  X(Dependency, 0x58, "wait for block")          \
  X(Wait, CCLSCOPE_NAME_WAIT, "wait for peer")   \
  X(ReduceCopy, 17, "reduce-copy")

namespace cclscope {
namespace detail {

#define CCLSCOPE_CONSTANT_(constant, key, name) k##constant = key,
enum : uint32_t { CCLSCOPE_LIBRARY_NAMES(CCLSCOPE_CONSTANT_) };
#undef CCLSCOPE_CONSTANT_

CCLSCOPE_INLINE constexpr uint32_t primitive_key(bool receives, bool sends, bool reads, bool writes) {
  return receives * CCLSCOPE_NAME_RECEIVES | sends * CCLSCOPE_NAME_SENDS | reads << 2 | writes << 3;
}

// Returns the communicator's handle, or 0 with the channels untouched if it isn't recorded.
inline uint32_t open_comm(const cclscope_comm_info& info, cclscope_channel* channels) {
  if (!api()) return 0;
#define CCLSCOPE_ANNOUNCE_(constant, key, text) api()->name(key, text);
  CCLSCOPE_LIBRARY_NAMES(CCLSCOPE_ANNOUNCE_)
#undef CCLSCOPE_ANNOUNCE_
  return api()->comm_open(&info, channels);
}

inline void close_comm(uint32_t comm) {
  if (comm) api()->comm_close(comm);
}

// A call of the library's API, until the end of the scope.
class Call {
 public:
  const cclscope_call& begin(uint32_t comm, const cclscope_call_info& info) {
    if (comm) api()->call_begin(comm, &info, &call_);
    return call_;
  }
  ~Call() {
    if (call_.comm) api()->call_end(&call_);
  }

 private:
  cclscope_call call_ = {};
};

// The word for the work's descriptor.
inline uint64_t plan_work(const cclscope_call& call, const cclscope_work_info& info) {
  return call.comm ? api()->work(&call, &info) : 0;
}

// What follows runs in kernels, on a copy of the channel that is in shared memory or in registers.

CCLSCOPE_INLINE uint32_t work_tag(uint64_t work) { return uint32_t(work); }
CCLSCOPE_INLINE uint32_t work_replays(uint64_t work) { return uint32_t(work >> CCLSCOPE_WORK_REPLAYS_SHIFT); }
CCLSCOPE_INLINE bool in_graph(uint64_t work) { return work >> CCLSCOPE_WORK_REPLAYS_SHIFT; }

// The events to record for a work.
CCLSCOPE_INLINE uint32_t work_events(const cclscope_channel& channel, uint64_t work) {
  return uint32_t(work >> CCLSCOPE_WORK_EVENTS_SHIFT) & channel.events;
}

// How often a work from a graph has ended on this channel.
CCLSCOPE_INLINE volatile uint32_t& replay_counter(const cclscope_channel& channel, uint32_t index, uint64_t work) {
  return reinterpret_cast<uint32_t*>(channel.replays)[work_replays(work) + index];
}

// A channel's ring takes records from all the groups of its block: a ring for each group would need 16 times the
// pinned memory. So its writers claim their places, with an atomic in shared memory.
CCLSCOPE_INLINE cclscope_ring claim(cclscope_channel& channel, uint32_t records) {
  return {channel.works.base, fetch_add(&channel.works.cursor, records * CCLSCOPE_RECORD_BYTES), channel.works.mask};
}

// The events for a work's groups: a work from a graph has room in their rings for its first execution only.
CCLSCOPE_INLINE uint32_t group_events(const cclscope_channel& channel, uint32_t index, uint64_t work) {
  const uint32_t events = work_events(channel, work);
  return events && in_graph(work) && replay_counter(channel, index, work) ? 0 : events;
}

// For one thread of the work. Returns the events for the work's groups.
CCLSCOPE_INLINE uint32_t begin_work(cclscope_channel& channel, uint32_t index, uint64_t work) {
  const uint32_t events = work_events(channel, work);
  if (!events) return 0;
  if (!in_graph(work)) {
    write(claim(channel, 1), CCLSCOPE_CODE_WORK_BEGIN, work_tag(work));
    return events;
  }
  const uint32_t replay = replay_counter(channel, index, work);
  cclscope_ring place = claim(channel, 2);
  append(place, CCLSCOPE_CODE_WORK_REPLAY, replay);
  write(place, CCLSCOPE_CODE_WORK_BEGIN, work_tag(work));
  return replay ? 0 : events;
}

// For the last thread to finish the work. Returns the bytes that the work has put in the channel's ring.
CCLSCOPE_INLINE uint32_t end_work(cclscope_channel& channel, uint32_t index, uint64_t work) {
  if (!work_events(channel, work)) return 0;
  write(claim(channel, 1), CCLSCOPE_CODE_WORK_END, work_tag(work));
  if (!in_graph(work)) return 2 * CCLSCOPE_RECORD_BYTES;
  replay_counter(channel, index, work) = replay_counter(channel, index, work) + 1;
  return 3 * CCLSCOPE_RECORD_BYTES;
}

}  // namespace detail
}  // namespace cclscope
#endif
