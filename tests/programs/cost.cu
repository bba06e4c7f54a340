// Kernels with few and with many events, whose machine code the tests compare.
#include <cclscope.h>
#include <cclscope/collective.h>

// Barriers keep the events apart, as real work does.
template <int Steps, bool Probed>
__device__ __forceinline__ void user_steps(cclscope::Probe& probe, unsigned bytes) {
  if constexpr (Steps > 0) {
    if constexpr (Probed) {
      CCLSCOPE_SPAN(probe, "step", bytes);
      __syncthreads();
    } else {
      __syncthreads();
    }
    __syncthreads();
    user_steps<Steps - 1, Probed>(probe, bytes);
  }
}

// Each span is two events.
template <int Events>
__device__ __forceinline__ void user(cclscope::Recorder recorder, unsigned bytes) {
  cclscope::Probe probe(recorder);
  user_steps<Events / 2, true>(probe, bytes);
  user_steps<16 - Events / 2, false>(probe, bytes);
}

// As in NCCL: the ring's state is in shared memory, and the mask in a register.
template <int Events>
__device__ __forceinline__ void library(cclscope_ring* home, unsigned bytes, const int* masks) {
  __shared__ cclscope_ring ring;
  const int events = masks[threadIdx.x];
  if (threadIdx.x == 0) ring = *home;
#pragma unroll
  for (int site = 0; site < 32; site++) {
    __syncthreads();
    if (site < Events && (events & CCLSCOPE_EVENTS_PHASE)) cclscope::detail::append(ring, CCLSCOPE_CODE_PHASE | site, bytes);
  }
  if (threadIdx.x == 0) *home = ring;
}

extern "C" __global__ void user_8(cclscope::Recorder recorder, unsigned bytes) { user<8>(recorder, bytes); }
extern "C" __global__ void user_24(cclscope::Recorder recorder, unsigned bytes) { user<24>(recorder, bytes); }
extern "C" __global__ void library_8(cclscope_ring* home, unsigned bytes, int* masks) { library<8>(home, bytes, masks); }
extern "C" __global__ void library_24(cclscope_ring* home, unsigned bytes, int* masks) { library<24>(home, bytes, masks); }
