// cclscope: all that differs between the CUDA, HIP and host back ends, and the one function that writes a record.
#ifndef CCLSCOPE_BACKEND_H
#define CCLSCOPE_BACKEND_H

#include <time.h>

#include "abi.h"

#if defined(__HIPCC__)
#include <hip/hip_runtime.h>
#define CCLSCOPE_BACKEND CCLSCOPE_BACKEND_HIP
#elif defined(__CUDACC__)
#define CCLSCOPE_BACKEND CCLSCOPE_BACKEND_CUDA
#else
#define CCLSCOPE_BACKEND CCLSCOPE_BACKEND_HOST
#endif

#if defined(__HIPCC__) || defined(__CUDACC__)
#define CCLSCOPE_HAS_GPU 1
#define CCLSCOPE_INLINE __host__ __device__ __forceinline__
#else
#define CCLSCOPE_HAS_GPU 0
#define CCLSCOPE_INLINE inline
#endif

#if defined(__CUDA_ARCH__) || defined(__HIP_DEVICE_COMPILE__)
#define CCLSCOPE_ON_GPU 1
#else
#define CCLSCOPE_ON_GPU 0
#endif

namespace cclscope {
namespace detail {

// The constant-rate clock. `clock64` would follow boost and throttling.
CCLSCOPE_INLINE uint64_t ticks() {
#if defined(__HIP_DEVICE_COMPILE__)
  return wall_clock64();
#elif defined(__CUDA_ARCH__)
  uint64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
#else
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return uint64_t(now.tv_sec) * 1000000000u + uint64_t(now.tv_nsec);
#endif
}

// Volatile, so that the record leaves the GPU's caches even if the kernel then hangs.
CCLSCOPE_INLINE void store(uint64_t address, uint32_t a, uint32_t b, uint32_t c, uint32_t d) {
#if defined(__HIP_DEVICE_COMPILE__)
  typedef uint32_t Words __attribute__((ext_vector_type(4)));
  *(__attribute__((address_space(1))) volatile Words*)address = Words{a, b, c, d};
#elif defined(__CUDA_ARCH__)
  asm volatile("st.volatile.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(a), "r"(b), "r"(c), "r"(d));
#else
  uint64_t* halves = reinterpret_cast<uint64_t*>(address);
  __atomic_store_n(halves, uint64_t(b) << 32 | a, __ATOMIC_RELEASE);
  __atomic_store_n(halves + 1, uint64_t(d) << 32 | c, __ATOMIC_RELEASE);
#endif
}

// On a GPU, not for host memory. It orders nothing.
CCLSCOPE_INLINE uint32_t fetch_add(uint32_t* counter, uint32_t amount) {
#if CCLSCOPE_ON_GPU
  return atomicAdd(counter, amount);
#else
  return __atomic_fetch_add(counter, amount, __ATOMIC_RELAXED);
#endif
}

// Writes a record at the ring's cursor, which the caller moves on. Each word takes one instruction.
CCLSCOPE_INLINE void write(const cclscope_ring& ring, uint32_t code, uint32_t payload, uint64_t now = ticks()) {
  const uint32_t lap = ring.cursor & ~ring.mask;
  store(ring.base | (ring.cursor & ring.mask), uint32_t(now), (uint32_t(now >> 32) & ring.mask) | lap, payload, code | lap);
}

// Appends a record to a ring that has one writer.
CCLSCOPE_INLINE void append(cclscope_ring& ring, uint32_t code, uint32_t payload) {
  const uint64_t now = ticks();
  const cclscope_ring before = ring;
  write(before, code, payload, now);
  ring.cursor = before.cursor + CCLSCOPE_RECORD_BYTES;
}

}  // namespace detail
}  // namespace cclscope
#endif
