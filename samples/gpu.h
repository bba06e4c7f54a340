// Lets a sample be built three ways: by nvcc, by hipcc, and by a plain C++ compiler with a thread for each block.
#ifndef SAMPLES_GPU_H
#define SAMPLES_GPU_H

#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <thread>
#include <vector>

// GPU(Malloc) is cudaMalloc or hipMalloc.
#if defined(__HIPCC__) || defined(__HIP_PLATFORM_AMD__)
#include <hip/hip_runtime.h>
#define GPU(name) hip##name
#elif defined(__CUDACC__) || defined(SAMPLES_CUDA)
#include <cuda_runtime_api.h>
#define GPU(name) cuda##name
#endif

[[noreturn]] inline void fail(const char* what, const char* why) {
  fprintf(stderr, "%s: %s\n", what, why);
  exit(1);
}

#ifdef GPU
#define CHECK_GPU(call)                                                      \
  do {                                                                       \
    const GPU(Error_t) status = (call);                                      \
    if (status != GPU(Success)) fail(#call, GPU(GetErrorString)(status));    \
  } while (0)

inline int device_count() {
  int count = 0;
  return GPU(GetDeviceCount)(&count) == GPU(Success) ? count : 0;
}
inline void use_device(int index) { CHECK_GPU(GPU(SetDevice)(index)); }
inline void* allocate(size_t bytes) {
  void* memory;
  CHECK_GPU(GPU(Malloc)(&memory, bytes));
  return memory;
}
inline void copy(void* to, const void* from, size_t bytes) { CHECK_GPU(GPU(Memcpy)(to, from, bytes, GPU(MemcpyDefault))); }
// The device's address for memory of the host.
inline void* map_to_device(void* host, size_t bytes) {
  void* mapped;
  CHECK_GPU(GPU(HostRegister)(host, bytes, GPU(HostRegisterMapped)));
  CHECK_GPU(GPU(HostGetDevicePointer)(&mapped, host, 0));
  return mapped;
}
#else
inline int device_count() { return 1; }
inline void use_device(int) {}
inline void* allocate(size_t bytes) { return malloc(bytes); }
inline void copy(void* to, const void* from, size_t bytes) { memcpy(to, from, bytes); }
inline void* map_to_device(void* host, size_t) { return host; }
#endif

#if defined(__HIPCC__) || defined(__CUDACC__)
#define KERNEL __global__ void
#define DEVICE __device__ inline
#define SHARED __shared__
DEVICE unsigned block_index() { return blockIdx.x; }
DEVICE unsigned thread_index() { return threadIdx.x; }
DEVICE unsigned thread_count() { return blockDim.x; }
DEVICE void sync_block() { __syncthreads(); }
DEVICE void fence() { __threadfence_system(); }
DEVICE void relax() {}

// Runs a kernel on the default stream, and waits for it.
template <typename... Parameters, typename... Arguments>
void run(void (*kernel)(Parameters...), unsigned blocks, Arguments... arguments) {
  kernel<<<blocks, 256>>>(arguments...);
  CHECK_GPU(GPU(GetLastError)());
  CHECK_GPU(GPU(DeviceSynchronize)());
}
#else
#define KERNEL void
#define DEVICE inline
#define SHARED
inline unsigned& block_index() {
  static thread_local unsigned index;
  return index;
}
inline unsigned thread_index() { return 0; }
inline unsigned thread_count() { return 1; }
inline void sync_block() {}
inline void fence() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
inline void relax() { sched_yield(); }

template <typename... Parameters, typename... Arguments>
void run(void (*kernel)(Parameters...), unsigned blocks, Arguments... arguments) {
  std::vector<std::thread> threads;
  for (unsigned block = 0; block < blocks; block++) {
    threads.emplace_back([=] {
      block_index() = block;
      kernel(arguments...);
    });
  }
  for (std::thread& thread : threads) thread.join();
}
#endif
#endif
