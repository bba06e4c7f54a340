/* cclscope: the C API of the runtime, and the layout of what it shares with device code.
 *
 * Libraries that were built against this file outlive it. Add at the end of `cclscope_api`, and change nothing.
 * kernels/abi.rs is generated from it: see docs/testing.md. */
#ifndef CCLSCOPE_ABI_H
#define CCLSCOPE_ABI_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

enum { CCLSCOPE_ABI_VERSION = 1 };

enum cclscope_backend { CCLSCOPE_BACKEND_HOST, CCLSCOPE_BACKEND_CUDA, CCLSCOPE_BACKEND_HIP };

/* The bits of an event mask. */
enum cclscope_events {
  CCLSCOPE_EVENTS_CALL = 1,
  CCLSCOPE_EVENTS_COLLECTIVE = 2,
  CCLSCOPE_EVENTS_PRIMITIVE = 4,
  CCLSCOPE_EVENTS_PHASE = 8,
  CCLSCOPE_EVENTS_NET = 16,
  CCLSCOPE_EVENTS_USER = 32
};

enum cclscope_op {
  CCLSCOPE_OP_BROADCAST,
  CCLSCOPE_OP_REDUCE,
  CCLSCOPE_OP_ALL_GATHER,
  CCLSCOPE_OP_REDUCE_SCATTER,
  CCLSCOPE_OP_ALL_REDUCE,
  CCLSCOPE_OP_SEND,
  CCLSCOPE_OP_RECV,
  CCLSCOPE_OP_ALL_TO_ALL,
  CCLSCOPE_OP_SCATTER,
  CCLSCOPE_OP_GATHER,
  /* Expert parallelism's two exchanges. They are numbered far from those of NCCL's API. */
  CCLSCOPE_OP_DISPATCH = 240,
  CCLSCOPE_OP_COMBINE
};

/* Algorithms, protocols and data types have NCCL's numbers. */
enum cclscope_algorithm {
  CCLSCOPE_ALGORITHM_TREE,
  CCLSCOPE_ALGORITHM_RING,
  CCLSCOPE_ALGORITHM_COLLNET_DIRECT,
  CCLSCOPE_ALGORITHM_COLLNET_CHAIN,
  CCLSCOPE_ALGORITHM_NVLS,
  CCLSCOPE_ALGORITHM_NVLS_TREE,
  CCLSCOPE_ALGORITHM_PAT,
  /* These have no number in NCCL. */
  CCLSCOPE_ALGORITHM_SYMMETRIC = 32,
  CCLSCOPE_ALGORITHM_MSCCL,
  /* The two halves of a transfer between two ranks. */
  CCLSCOPE_ALGORITHM_SEND = 64,
  CCLSCOPE_ALGORITHM_RECV
};
enum cclscope_protocol { CCLSCOPE_PROTOCOL_LL, CCLSCOPE_PROTOCOL_LL128, CCLSCOPE_PROTOCOL_SIMPLE };
enum cclscope_datatype { CCLSCOPE_DATATYPE_FLOAT32 = 7 };

/* A record is two 8-byte halves, which may arrive apart:
 *
 *   first:   bits 0-45 time in ticks                      top bits: lap
 *   second:  bits 0-31 payload      bits 32-45 code       top bits: lap
 *
 * The lap is the bits of the writer's cursor that are above the ring's size: 18 for the smallest ring. */
enum {
  CCLSCOPE_RECORD_BYTES = 16,
  CCLSCOPE_CODE_BITS = 14,
  CCLSCOPE_TIME_BITS = 32 + CCLSCOPE_CODE_BITS,
  CCLSCOPE_MIN_RING_BYTES = 1 << CCLSCOPE_CODE_BITS,
  CCLSCOPE_GROUPS = 16
};

/* What a record says. */
enum cclscope_code {
  /* In a channel's ring. The payload is the work's tag. */
  CCLSCOPE_CODE_WORK_BEGIN = 1,
  CCLSCOPE_CODE_WORK_END,
  /* Comes just before the begin of a work from a graph. The payload counts its earlier executions. */
  CCLSCOPE_CODE_WORK_REPLAY,
  /* In a group's ring. The begin has the work's tag, and a peer's rank in the communicator may follow. */
  CCLSCOPE_CODE_GROUP_BEGIN,
  CCLSCOPE_CODE_GROUP_END,
  CCLSCOPE_CODE_RECV_PEER,
  CCLSCOPE_CODE_SEND_PEER,
  /* Users' events. The payload is the key of the name. */
  CCLSCOPE_CODE_SPAN_BEGIN,
  CCLSCOPE_CODE_MARK,
  /* These three have the key of a name in their low 8 bits, and bytes in the payload. A primitive lasts until the
   * next one or the group's end, and a phase until the next phase or primitive: one record serves as both ends.
   * A phase whose payload is UINT32_MAX has the bytes of its primitive, and such a primitive has none that are known. */
  CCLSCOPE_CODE_PRIMITIVE = 0x100,
  CCLSCOPE_CODE_WAITING_PRIMITIVE = 0x200, /* also begins the phase CCLSCOPE_NAME_WAIT */
  CCLSCOPE_CODE_PHASE = 0x300,
  /* Ends a user's span. The bytes are in the payload, and go on in the code's low 13 bits. */
  CCLSCOPE_CODE_SPAN_END = 0x2000
};

/* What the format itself knows about the keys of names. Those of users' names have the top bit set. */
enum {
  CCLSCOPE_NAME_RECEIVES = 1, /* a bit of a primitive's key */
  CCLSCOPE_NAME_SENDS = 2,    /* likewise */
  CCLSCOPE_NAME_WAIT = 16
};

/* A writer's view of a ring. It lives in device memory between kernels. */
typedef struct __attribute__((aligned(16))) cclscope_ring {
  uint64_t base;   /* a multiple of the ring's size */
  uint32_t cursor; /* bytes written, plus the ring's size: zeroed memory is then a lap behind */
  uint32_t mask;   /* the ring's size in bytes, less one */
} cclscope_ring;

/* The rings of one channel of a communicator. All zero: nothing is recorded. */
typedef struct cclscope_channel {
  cclscope_ring works;
  cclscope_ring groups[CCLSCOPE_GROUPS];
  uint64_t replays; /* the address of 32-bit counters for works from graphs */
  uint32_t events;  /* those that this channel has rings for */
  uint32_t reserved;
} cclscope_channel;

/* The rings of a stream's blocks, as an argument for users' kernels. */
typedef struct cclscope_recorder {
  cclscope_ring* rings;
  uint32_t blocks;
  uint32_t events;
} cclscope_recorder;

typedef struct cclscope_comm_info {
  uint64_t id; /* the same on every rank */
  uint32_t rank;
  uint32_t size;
  uint32_t backend;
  uint32_t channels;
  const char* library; /* name and version */
} cclscope_comm_info;

typedef struct cclscope_call_info {
  uint64_t count; /* elements, as NCCL's API takes them: per rank for all-gather and its like */
  uint32_t element_size;
  uint32_t datatype;
  uint32_t op;
  int32_t peer; /* or the root; -1 if there is neither */
} cclscope_call_info;

/* A call's identity, for the library to carry along with the call. It has no pointer, since a proxy in another
 * process may get it. All zero: not recorded. */
typedef struct cclscope_call {
  uint64_t comm_id;
  uint64_t seq;
  uint64_t bytes;
  uint32_t comm;
  uint32_t rank;
  int32_t peer;
  uint8_t op;
  uint8_t datatype;
  uint8_t events;
  uint8_t reserved;
} cclscope_call;

/* One channel's share of a work. */
typedef struct cclscope_part {
  uint64_t bytes; /* UINT64_MAX if unknown */
  uint32_t channel;
  uint32_t records; /* the most that one group can write for it; 0 if its primitives have no probes */
} cclscope_part;

/* What a kernel is told to do for a call. Most calls have one work; an all-to-all has two for each peer. */
typedef struct cclscope_work_info {
  const cclscope_part* parts;
  uint32_t part_count;
  uint32_t algorithm;
  uint32_t protocol;
  int32_t peer;       /* -1 unless it is a send or a receive */
  uint8_t in_graph;   /* it may run many times */
  uint8_t registered; /* the peer or the network may do its copies, so those in the kernel have no known size */
} cclscope_work_info;

/* What `cclscope_api.work` returns, for the work's descriptor. Zero: not recorded. Bits 0-31 are the tag, then: */
enum {
  CCLSCOPE_WORK_EVENTS_SHIFT = 32,
  CCLSCOPE_WORK_REPLAYS_SHIFT = 40 /* if not 0, this plus the channel is its index in `cclscope_channel.replays` */
};

/* One network send or receive of a proxy. */
typedef struct cclscope_transfer {
  uint64_t bytes; /* on the wire; for a receive, known only at its end */
  uint32_t channel;
  uint32_t peer;
  uint32_t step; /* pairs the begin with the end */
  uint8_t is_send;
  uint8_t is_end;
} cclscope_transfer;

/* What came of a hooked call. */
enum cclscope_outcome {
  CCLSCOPE_OUTCOME_LAUNCHED,
  CCLSCOPE_OUTCOME_REFUSED,  /* it launched nothing, and the next call takes its number */
  CCLSCOPE_OUTCOME_TIMED_OUT /* the host gave up waiting for the peers, so the operation never ends */
};

/* A rank's tokens in a dispatch, or in the combine that returns them. */
typedef struct cclscope_tokens {
  uint32_t token_bytes;
  uint32_t own;
  uint32_t received;
  uint32_t for_experts;    /* a received token counts once for each of the rank's experts that takes it */
  uint32_t busiest_expert; /* among the rank's own */
  uint32_t for_busiest_expert;
} cclscope_tokens;

/* A team is a communicator whose kernels number their own operations, so that a launch needs no call of ours and a
 * graph needs nothing. This is its state in device memory, and `blocks` of `cclscope_team_block` follow it. */
typedef struct cclscope_team {
  cclscope_ring operations;
  uint32_t seq;    /* of the operation that is running, or else of the next one */
  uint32_t detail; /* `events` if that operation is in a burst, or 0 */
  uint32_t blocks;
  uint32_t rank;
  uint32_t events; /* of primitives and phases */
  uint32_t burst;
  uint32_t burst_every;
  uint32_t since_burst; /* operations since the last burst began */
  uint32_t finished;    /* threads that have counted themselves out of the running kernel */
  uint32_t reserved[3];
} cclscope_team;

typedef struct cclscope_team_block {
  cclscope_ring ring;
  uint32_t since_burst; /* for spans that belong to no operation */
  uint32_t reserved[3];
} cclscope_team_block;

/* A device's directory is an array of these, up to one with the key 0. */
typedef struct __attribute__((aligned(16))) cclscope_team_entry {
  uint64_t key;
  uint64_t team;
} cclscope_team_entry;

/* What a record in a team's rings says. A start is always followed by its detail or its stop. */
enum cclscope_team_code {
  /* Not from a kernel: the records from here on were dropped, since the recording was paused. */
  CCLSCOPE_TEAM_PAUSED = 0,
  /* The payload is a `seq`. The low 8 bits are an operation, or in a block's ring a `cclscope_team_span`. */
  CCLSCOPE_TEAM_START = 0x1000,
  /* In a block's ring. The payload is bytes, or UINT32_MAX, and the low 13 bits are a peer's rank plus one, or 0. */
  CCLSCOPE_TEAM_STOP = 0x2000,
  /* In the ring of operations. The detail has bytes as above, and a data type in its low 8 bits. */
  CCLSCOPE_TEAM_DETAIL = 0x2000,
  CCLSCOPE_TEAM_END = 0x3000,

  /* Flags of an operation's start. */
  CCLSCOPE_TEAM_IN_BURST = 0x100,
  CCLSCOPE_TEAM_PART = 0x200, /* the kernel only sends or only receives, and so is no collective */
  /* Flags of a span's start. Without the first two it has no `seq`. */
  CCLSCOPE_TEAM_IN_OPERATION = 0x100,
  CCLSCOPE_TEAM_IN_BARRIER = 0x200, /* the `seq` is the library's own count of a barrier */
  CCLSCOPE_TEAM_GOES_ON = 0x400     /* the stop is no end: the wait is still going on */
};

/* A wait that goes on says so after every 2 to this power of ticks: 134 ms with CUDA. */
enum { CCLSCOPE_TEAM_REMINDER_BITS = 27 };

/* A kernel that is compiled as the job runs can't announce names, so these are fixed. */
enum cclscope_team_span {
  CCLSCOPE_SPAN_WAIT_FOR_PEER,
  CCLSCOPE_SPAN_WAIT_FOR_ROOM,
  CCLSCOPE_SPAN_WAIT_FOR_SIGNAL,
  CCLSCOPE_SPAN_WAIT_FOR_COUNTER,
  CCLSCOPE_SPAN_BARRIER,
  CCLSCOPE_SPAN_REDUCE,
  CCLSCOPE_SPAN_GATHER,
  CCLSCOPE_SPAN_SEND,
  CCLSCOPE_SPAN_RECEIVE,
  CCLSCOPE_SPAN_FORWARD,
  CCLSCOPE_SPAN_NOTIFY,
  CCLSCOPE_SPAN_PUT,
  CCLSCOPE_SPAN_FLUSH,
  CCLSCOPE_SPAN_QUIET,
  CCLSCOPE_SPAN_SYNC
};

/* No function fails: whatever can't be recorded gets a warning and a zeroed result. "The device" is the calling
 * thread's current one. */
typedef struct cclscope_api {
  uint64_t size; /* of this table, in bytes */
  void (*name)(uint32_t key, const char* name);

  /* For users' code. */
  void (*recorder)(uint32_t backend, void* stream, uint32_t blocks, cclscope_recorder* recorder);
  void (*host_begin)(uint32_t key);
  void (*host_end)(uint64_t bytes);
  void (*host_mark)(uint32_t key);

  /* For collective libraries. `comm_open` fills `info->channels` channels, for the caller to put in device memory.
   * No kernel of the communicator may run after `comm_close`. */
  uint32_t (*comm_open)(const cclscope_comm_info* info, cclscope_channel* channels);
  void (*comm_close)(uint32_t comm);
  void (*call_begin)(uint32_t comm, const cclscope_call_info* info, cclscope_call* call);
  void (*call_end)(const cclscope_call* call);
  uint64_t (*work)(const cclscope_call* call, const cclscope_work_info* info);
  void (*transfer)(const cclscope_call* call, const cclscope_transfer* transfer);
  /* For a library without kernels: the call, begun at `started` on CLOCK_MONOTONIC, ended by now (`end` is 0),
     just now (1), or at a time that nobody will learn (2). */
  void (*call_done)(const cclscope_call* call, uint64_t started, uint32_t end);

  /* For frameworks. Tags are a JSON object. These three are about the thread's innermost span, which `stream_begin` and
   * `stream_end` also time on a stream of the device. */
  void (*span_tags)(const char* tags);
  void (*stream_begin)(uint32_t backend, void* stream);
  void (*stream_end)(void);
  /* Begins a training step of the process. */
  void (*step)(uint64_t number);
  void (*rank_tags)(const char* tags);
  /* Names what the communicators that this thread calls are for, until it is given 0. */
  void (*role)(uint32_t key);
  void (*warn)(const char* text);
  /* As `step`, but the step begins when the stream has done the work that it was given before. */
  void (*step_on_stream)(uint64_t number, uint32_t backend, void* stream);
  /* Writes out what has been recorded, and waits 2 s at most for that. It may be called from a signal handler. */
  void (*flush)(void);

  /* For frameworks, to tell of the waits between streams. `device` is the GPU's ordinal. None of these calls a driver.
   * `event_record` returns a number for `event_wait`, or 0 while waits are not being recorded. */
  uint64_t (*event_record)(uint32_t device, void* stream);
  void (*event_wait)(uint32_t device, void* stream, uint64_t event);
  /* Says that any other stream on which the thread calls a collective library has been made to wait for this one. If it
   * returns 1, `handover_end` must follow, which returns the number of an event after those calls, or 0. */
  uint32_t (*handover_begin)(uint32_t device, void* stream);
  uint64_t (*handover_end)(void);

  /* For hooks around a library that has no probes and doesn't call NCCL. Call `hooked_open` outside a graph's capture.
   * The kernels that the thread puts on `stream` between the other two are one operation, which has GPU times if
   * `is_timed`. `hooked_end` gives its final size, and its tokens or null. If the thread has called another collective
   * library in between, that call stands for the operation. */
  uint32_t (*hooked_open)(const cclscope_comm_info* info, uint32_t device);
  void (*hooked_begin)(uint32_t comm, uint32_t op, uint32_t datatype, uint64_t bytes, void* stream, uint32_t is_timed);
  void (*hooked_end)(uint32_t outcome, uint64_t bytes, const cclscope_tokens* tokens);

  /* For libraries with teams. `team_open` returns the address of a `cclscope_team` for `info->channels` blocks, which
   * stays valid, or 0. The rest are for CUDA kernels that can't be given that address as an argument. */
  uint64_t (*team_open)(const cclscope_comm_info* info);
  /* Enters a team in the device's directory, in place of any with that key, and points every anchor at that directory. */
  void (*team_publish)(uint64_t key, uint64_t team);
  /* Adds or removes an anchor: a variable on the device whose address `place` gives, or 0. It starts no recording. */
  void (*team_anchor)(uint64_t (*place)(void), uint32_t adds);
  /* Makes an anchor of the variable `cclscope_directory` in each module that is loaded through a `cuModuleLoad` which
   * `dlsym` hands out from now on. Returns 0 if it can't, since the runtime wasn't preloaded. */
  uint32_t (*team_anchor_modules)(void);
  /* The id of a communicator of an NCCL without probes, or 0. */
  uint64_t (*nccl_comm_id)(void* comm);
} cclscope_api;

/* Null if the runtime doesn't have that version. */
const cclscope_api* cclscope_get_api(uint32_t version);

#ifdef __cplusplus
}
#endif
#endif
