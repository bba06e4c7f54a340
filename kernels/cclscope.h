// cclscope: spans of your own, in CUDA and HIP kernels and on the host. C++14, and nothing to link but libdl.
//
//   __global__ void scale(cclscope::Recorder recorder, float* data, int count) {
//     cclscope::Probe probe(recorder);
//     CCLSCOPE_SPAN(probe, "scale", count * sizeof(float));  // until the end of the scope
//     ...
//   }
//
//   CCLSCOPE_HOST_SPAN("step");
//   scale<<<blocks, 256, 0, stream>>>(cclscope::recorder(stream, blocks), data, count);
//
// It records when CCLSCOPE_DIR is set. docs/own-probes.md has the rest.
#ifndef CCLSCOPE_H
#define CCLSCOPE_H

#include "cclscope/backend.h"
#include "cclscope/loader.h"
#include "cclscope/names.h"

namespace cclscope {

// A kernel's argument: where its blocks record, and whether they do.
typedef cclscope_recorder Recorder;

// The recorder for kernels of up to `blocks` blocks on a stream of the current device. Kernels that share a
// recorder must not overlap. On the host back end a block is a thread, and a stream is any address you choose.
inline Recorder recorder(void* stream, unsigned blocks, cclscope_backend backend = CCLSCOPE_BACKEND) {
  Recorder result = {};
  if (detail::api()) detail::api()->recorder(backend, stream, blocks, &result);
  return result;
}

// A block's ring for the length of a kernel. Make one at the top of the kernel, and pass it on by reference.
class Probe {
 public:
  // Of a block's threads, exactly one may have `records` true.
  CCLSCOPE_INLINE Probe(const Recorder& recorder, unsigned block, bool records = true)
      : home_(recorder.rings + block),
        on_(records && block < recorder.blocks && (recorder.events & CCLSCOPE_EVENTS_USER)),
        ring_() {
    if (on_) ring_ = *home_;
  }
#if CCLSCOPE_HAS_GPU
  // The block's first thread records.
  __device__ __forceinline__ explicit Probe(const Recorder& recorder)
      : Probe(recorder, blockIdx.x + gridDim.x * (blockIdx.y + gridDim.y * blockIdx.z),
              (threadIdx.x | threadIdx.y | threadIdx.z) == 0) {}
#endif
  CCLSCOPE_INLINE ~Probe() {
    if (on_) home_->cursor = ring_.cursor;
  }
  Probe(const Probe&) = delete;
  Probe& operator=(const Probe&) = delete;

  // For the macros below.
  CCLSCOPE_INLINE void record_(uint32_t code, uint32_t payload) {
    if (!on_) return;
#if defined(__CUDA_ARCH__)
    // It never repeats. Without a loop ptxas predicates the record, and every warp then issues all of it.
#pragma unroll 1
    do detail::append(ring_, code, payload);
    while (ring_.mask == 0);
#else
    detail::append(ring_, code, payload);
#endif
  }

 private:
  cclscope_ring* home_;
  bool on_;
  cclscope_ring ring_;
};

namespace detail {

CCLSCOPE_INLINE uint32_t end_code(uint64_t bytes) {
  return CCLSCOPE_CODE_SPAN_END | (uint32_t(bytes >> 32) & (CCLSCOPE_CODE_SPAN_END - 1));
}

class Span {
 public:
  CCLSCOPE_INLINE Span(Probe& probe, uint32_t key, uint64_t bytes) : probe_(probe), bytes_(bytes) {
    probe.record_(CCLSCOPE_CODE_SPAN_BEGIN, key);
  }
  CCLSCOPE_INLINE ~Span() {
    probe_.record_(end_code(bytes_), uint32_t(bytes_));
  }
  Span(const Span&) = delete;

 private:
  Probe& probe_;
  uint64_t bytes_;
};

// For a library's own kernels, which have no `Probe` to pass on. Each record takes an atomic in device memory.
class LoneSpan {
 public:
  CCLSCOPE_INLINE LoneSpan(cclscope_ring* ring, uint32_t key, uint64_t bytes) : ring_(ring), bytes_(bytes) {
    record(CCLSCOPE_CODE_SPAN_BEGIN, key);
  }
  CCLSCOPE_INLINE ~LoneSpan() { record(end_code(bytes_), uint32_t(bytes_)); }
  LoneSpan(const LoneSpan&) = delete;

  // Null if this block has none, or users' events are off.
  static CCLSCOPE_INLINE cclscope_ring* ring(const Recorder& recorder, unsigned block) {
    return block < recorder.blocks && (recorder.events & CCLSCOPE_EVENTS_USER) ? recorder.rings + block : nullptr;
  }

 private:
  CCLSCOPE_INLINE void record(uint32_t code, uint32_t payload) {
    if (ring_) write({ring_->base, fetch_add(&ring_->cursor, CCLSCOPE_RECORD_BYTES), ring_->mask}, code, payload);
  }

  cclscope_ring* ring_;
  uint64_t bytes_;
};

class HostSpan {
 public:
  HostSpan(uint32_t key, uint64_t bytes) : bytes_(bytes) {
    if (api()) api()->host_begin(key);
  }
  ~HostSpan() {
    if (api()) api()->host_end(bytes_);
  }
  HostSpan(const HostSpan&) = delete;

 private:
  uint64_t bytes_;
};

inline void host_mark(uint32_t key) {
  if (api()) api()->host_mark(key);
}

}  // namespace detail
}  // namespace cclscope

// CCLSCOPE_SPAN(probe, "name") or CCLSCOPE_SPAN(probe, "name", bytes): a span until the end of the scope.
#define CCLSCOPE_SPAN(probe, ...) CCLSCOPE_SPAN_(probe, __VA_ARGS__, 0, 0)
// An instant.
#define CCLSCOPE_MARK(probe, name) (probe).record_(CCLSCOPE_CODE_MARK, CCLSCOPE_KEY_(name))
// The same two for host code, on a lane of the calling thread.
#define CCLSCOPE_HOST_SPAN(...) CCLSCOPE_HOST_SPAN_(__VA_ARGS__, 0, 0)
#define CCLSCOPE_HOST_MARK(name) ::cclscope::detail::host_mark(CCLSCOPE_KEY_(name))

#define CCLSCOPE_PASTE_(a, b) a##b
#define CCLSCOPE_UNIQUE_(number) CCLSCOPE_PASTE_(cclscope_span_, number)
#define CCLSCOPE_SPAN_(probe, name, bytes, ...) \
  ::cclscope::detail::Span CCLSCOPE_UNIQUE_(__COUNTER__)(probe, CCLSCOPE_KEY_(name), bytes)
#define CCLSCOPE_LONE_SPAN_(ring, name, bytes, ...) \
  ::cclscope::detail::LoneSpan CCLSCOPE_UNIQUE_(__COUNTER__)(ring, CCLSCOPE_KEY_(name), bytes)
#define CCLSCOPE_HOST_SPAN_(name, bytes, ...) \
  ::cclscope::detail::HostSpan CCLSCOPE_UNIQUE_(__COUNTER__)(CCLSCOPE_KEY_(name), bytes)
#endif
