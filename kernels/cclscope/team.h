// cclscope: probes for libraries whose kernels wait for their peers themselves, and take no work descriptor that could
// carry a tag. The rules in nccl-patches/ call these. abi.h has the records, and docs/architecture.md the design.
#ifndef CCLSCOPE_TEAM_H
#define CCLSCOPE_TEAM_H

#include "backend.h"
#include "loader.h"

namespace cclscope {
namespace team {

// No library here launches more blocks than a GPU has multiprocessors.
constexpr uint32_t MOST_BLOCKS = 256;

// Null when the job isn't being profiled.
inline const cclscope_api* api() {
  const cclscope_api* table = detail::api();
  return table && table->size > offsetof(cclscope_api, nccl_comm_id) ? table : nullptr;
}

// For ids. This is FNV-1a.
inline uint64_t hash(const void* bytes, size_t size, uint64_t seed = 0xcbf29ce484222325u) {
  for (size_t at = 0; at < size; at++) seed = (seed ^ static_cast<const uint8_t*>(bytes)[at]) * 0x100000001b3u;
  return seed;
}

// On the current device. `id` is the same on all ranks. Null if it isn't recorded.
inline cclscope_team* open(const char* library, uint64_t id, int rank, int size, uint32_t blocks = MOST_BLOCKS) {
  const cclscope_comm_info info = {id, uint32_t(rank), uint32_t(size), CCLSCOPE_BACKEND_CUDA, blocks, library};
  return api() ? reinterpret_cast<cclscope_team*>(api()->team_open(&info)) : nullptr;
}

#if defined(__CUDACC__)

// Operations. The last is `Op::BARRIER` of the capture.
constexpr uint32_t DISPATCH = CCLSCOPE_OP_DISPATCH, COMBINE = CCLSCOPE_OP_COMBINE, BARRIER = 242;

constexpr int NO_PEER = -1;
constexpr uint64_t NO_BYTES = UINT32_MAX;
constexpr uint32_t NO_DATATYPE = 0xff;
// Spans outside operations come many to a kernel, so their bursts are this much longer, and as much further apart.
constexpr uint32_t SPANS_FOR_AN_OPERATION = 64;

__device__ __forceinline__ uint32_t block_index() { return blockIdx.x + gridDim.x * (blockIdx.y + gridDim.y * blockIdx.z); }
__device__ __forceinline__ bool is_first_in_block() { return (threadIdx.x | threadIdx.y | threadIdx.z) == 0; }
__device__ __forceinline__ uint32_t payload_of(uint64_t bytes) { return uint32_t(bytes < NO_BYTES ? bytes : NO_BYTES); }

// Of the threads of a warp that are here together. It waits for none.
__device__ __forceinline__ bool is_first_active() {
  uint32_t lane;
  asm("mov.u32 %0, %%laneid;" : "=r"(lane));
  return (__activemask() & ((1u << lane) - 1)) == 0;
}

__device__ __forceinline__ cclscope_team* find(const cclscope_team_entry* directory, uint64_t key) {
  if (!directory) return nullptr;
#pragma unroll 1
  while (directory->key != key && directory->key != 0) directory++;
  return reinterpret_cast<cclscope_team*>(directory->team);
}

// Where a thread's spans go, what they belong to, and which of them are wanted.
class Site {
 public:
  // In the team's running operation.
  static __device__ __forceinline__ Site in_operation(cclscope_team* team) {
    if (!team || !team->detail || block_index() >= team->blocks) return Site(team, 0, 0);
    return Site(team, team->seq, team->detail | WATCHED | CCLSCOPE_TEAM_IN_OPERATION);
  }

  // In one use of a barrier that the library numbers. All ranks choose the same ones.
  static __device__ __forceinline__ Site in_barrier(cclscope_team* team, uint32_t index, uint32_t epoch) {
    if (!team || block_index() >= team->blocks) return Site(team, 0, 0);
    const uint32_t events = epoch % team->burst_every < team->burst ? team->events : 0;
    return Site(team, index << 24 | (epoch & 0xffffff), events | WATCHED | CCLSCOPE_TEAM_IN_BARRIER);
  }

  // Outside any operation, for one of a warp's threads that lead. Warps race for the count, which only lengthens a burst.
  static __device__ __forceinline__ Site alone(cclscope_team* team, bool leads = true) {
    if (!team || !leads || !is_first_active() || block_index() >= team->blocks) return Site(team, 0, 0);
    uint32_t& since_burst = block(team).since_burst;
    const uint32_t count = since_burst, whole = count / SPANS_FOR_AN_OPERATION;
    since_burst = (count + 1) / SPANS_FOR_AN_OPERATION < team->burst_every ? count + 1 : 0;
    return Site(team, 0, (whole < team->burst ? team->events : 0) | WATCHED);
  }

  __device__ __forceinline__ Site only_if(bool records) const { return Site(team_, seq_, records ? flags_ : 0); }
  __device__ __forceinline__ cclscope_team* team() const { return team_; }
  __device__ __forceinline__ bool wants(uint32_t events) const { return flags_ & events; }
  // Whether a long wait is recorded, even outside a burst.
  __device__ __forceinline__ bool is_watched() const { return flags_ & WATCHED; }

  // Both ends are written when the span is over, so the block's threads need no order among themselves.
  __device__ __forceinline__ void record(uint32_t name, uint64_t start, uint64_t stop, int peer, uint32_t bytes) const {
    cclscope_ring& home = block(team_).ring;
    cclscope_ring ring = {home.base, detail::fetch_add(&home.cursor, 2 * CCLSCOPE_RECORD_BYTES), home.mask};
    const uint32_t numbering = flags_ & (CCLSCOPE_TEAM_IN_OPERATION | CCLSCOPE_TEAM_IN_BARRIER);
    detail::write(ring, CCLSCOPE_TEAM_START | numbering | name, seq_, start);
    ring.cursor += CCLSCOPE_RECORD_BYTES;
    detail::write(ring, CCLSCOPE_TEAM_STOP | (uint32_t(peer + 1) < CCLSCOPE_TEAM_STOP ? peer + 1 : 0), bytes, stop);
  }

 private:
  static constexpr uint32_t WATCHED = 0x10000;

  __device__ __forceinline__ Site(cclscope_team* team, uint32_t seq, uint32_t flags) : team_(team), seq_(seq), flags_(flags) {}
  static __device__ __forceinline__ cclscope_team_block& block(cclscope_team* team) {
    return reinterpret_cast<cclscope_team_block*>(team + 1)[block_index()];
  }

  cclscope_team* team_;
  uint32_t seq_;
  uint32_t flags_;
};

// One thread's span, until `end` or the end of the scope. It serves for a wait too, if its warp has no other.
class Span {
 public:
  __device__ __forceinline__ Span(Site site, uint32_t name, int peer = NO_PEER, uint64_t bytes = NO_BYTES)
      : site_(site), name_(name), peer_(peer), bytes_(payload_of(bytes)), start_(0) {
    if (is_wanted()) start_ = detail::ticks();
  }
  __device__ __forceinline__ ~Span() { end(); }
  Span(const Span&) = delete;

  __device__ __forceinline__ void end() {
    if (is_wanted()) site_.record(name_, start_, detail::ticks(), peer_, bytes_);
    site_ = site_.only_if(false);
  }

 private:
  __device__ __forceinline__ bool is_wanted() const {
    return site_.wants(name_ <= CCLSCOPE_SPAN_WAIT_FOR_COUNTER ? CCLSCOPE_EVENTS_PHASE : CCLSCOPE_EVENTS_PRIMITIVE);
  }

  Site site_;
  uint32_t name_;
  int peer_;
  uint32_t bytes_;
  uint64_t start_;
};

// One thread's wait, from its first poll to its last. The times are taken inside the loop, because the threads of a
// warp leave it together, and would otherwise all seem to have waited for the slowest peer. With one poll there was no
// wait, so the rank that the others wait for records nothing.
class Wait {
 public:
  __device__ __forceinline__ Wait(Site site, uint32_t name, int peer = NO_PEER)
      : site_(site), name_(name), peer_(peer), first_(0), last_(0) {}
  __device__ __forceinline__ ~Wait() { end(); }
  Wait(const Wait&) = delete;

  __device__ __forceinline__ void poll() {
    if (!site_.is_watched()) return;
    const uint64_t now = detail::ticks();
    if (first_ == 0) first_ = last_ = now;
    const bool is_due = reminders(now) != reminders(last_);
    last_ = now;
    if (is_due) site_.record(name_ | CCLSCOPE_TEAM_GOES_ON, first_, now, peer_, NO_BYTES);
  }

  // For a loop that has no room for a line. The library's own loop follows this one, and passes at once.
  template <typename IsOver>
  __device__ __forceinline__ void until(IsOver is_over) {
    if (!site_.is_watched()) return;
#pragma unroll 1
    do poll();
    while (!is_over());
    end();
  }

  __device__ __forceinline__ void end() {
    if (site_.wants(CCLSCOPE_EVENTS_PHASE) ? last_ != first_ : reminders(last_) != 0) {
      site_.record(name_, first_, last_, peer_, NO_BYTES);
    }
    first_ = last_ = 0;
  }

 private:
  __device__ __forceinline__ uint32_t reminders(uint64_t time) const {
    return uint32_t((time - first_) >> CCLSCOPE_TEAM_REMINDER_BITS);
  }

  Site site_;
  uint32_t name_;
  int peer_;
  uint64_t first_;
  uint64_t last_;
};

// An operation, made by every thread at the top of a kernel with one dimension. It ends, and the next one gets its
// number, when the last of the counted threads has left: those whose index in their block is a multiple of `stride`.
// A team's kernels must not overlap.
class Operation {
 public:
  // The stride that counts each block's first thread alone.
  static constexpr uint32_t WHOLE_BLOCK = 1024;

  __device__ __forceinline__ Operation(cclscope_team* team, uint32_t op, uint32_t stride = WHOLE_BLOCK,
                                       uint64_t bytes = NO_BYTES, uint32_t datatype = NO_DATATYPE)
      : site_(Site::in_operation(team)), stride_(stride), phase_(0), phase_start_(0) {
    if (!team || (blockIdx.x | threadIdx.x) != 0) return;
    const uint64_t now = detail::ticks();
    const cclscope_ring ring = team->operations;
    detail::write(ring, CCLSCOPE_TEAM_START | (team->detail ? CCLSCOPE_TEAM_IN_BURST : 0) | op, team->seq, now);
    detail::write(after(ring, 1), CCLSCOPE_TEAM_DETAIL | datatype, payload_of(bytes), now);
  }

  __device__ __forceinline__ ~Operation() {
    cclscope_team* team = site_.team();
    if (!team) return;
    end_phase();
    if (threadIdx.x % stride_ != 0) return;
    const uint32_t others = gridDim.x * ((blockDim.x + stride_ - 1) / stride_) - 1;
    if (others != 0 && atomicInc(&team->finished, others) != others) return;
    const cclscope_team was = *team;
    detail::write(after(was.operations, 2), CCLSCOPE_TEAM_END, was.seq);
    const uint32_t since_burst = was.since_burst + 1 < was.burst_every ? was.since_burst + 1 : 0;
    team->operations.cursor = after(was.operations, 3).cursor;
    team->seq = was.seq + 1;
    team->detail = since_burst < was.burst ? was.events : 0;
    team->since_burst = since_burst;
  }
  Operation(const Operation&) = delete;

  __device__ __forceinline__ Site site() const { return site_; }

  // Ends this thread's phase, and begins another. Unlike a `Span`, it can be jumped over and outlasts its scope.
  __device__ __forceinline__ void phase(uint32_t name, bool records = threadIdx.x == 0) {
    end_phase();
    if (!records || !site_.wants(CCLSCOPE_EVENTS_PRIMITIVE)) return;
    phase_ = name;
    phase_start_ = detail::ticks();
  }

  __device__ __forceinline__ void end_phase() {
    if (phase_ != 0) site_.record(phase_, phase_start_, detail::ticks(), NO_PEER, NO_BYTES);
    phase_ = 0;
  }

 private:
  static __device__ __forceinline__ cclscope_ring after(const cclscope_ring& ring, uint32_t records) {
    return {ring.base, ring.cursor + records * CCLSCOPE_RECORD_BYTES, ring.mask};
  }

  Site site_;
  uint32_t stride_;
  uint32_t phase_;  // 0 is a wait's name, and so no phase's
  uint64_t phase_start_;
};

#endif

}  // namespace team
}  // namespace cclscope

// These two take the next statement as their scope, and need C++17. The loop of a wait must have CCLSCOPE_POLL in it.
#define CCLSCOPE_DURING(site, name, ...) \
  if (::cclscope::team::Span cclscopeSpan(site, CCLSCOPE_SPAN_##name, ##__VA_ARGS__); true)
#define CCLSCOPE_WAITING(site, name, ...) \
  if (::cclscope::team::Wait cclscopeWait(site, CCLSCOPE_SPAN_##name, ##__VA_ARGS__), *cclscopePoll = &cclscopeWait; true)
#define CCLSCOPE_POLL() cclscopePoll->poll()
#endif
