// cclscope: what the rules call in MSCCL++. A block's spans are those of its first thread.
namespace cclscope {
namespace mscclpp {

// All of a device's kernels share it: they have no entry in common that could tell their streams apart.
inline Recorder device_recorder() {
  static char stream;
#if defined(__HIP_PLATFORM_AMD__)
  return recorder(&stream, 128, CCLSCOPE_BACKEND_HIP);
#else
  return recorder(&stream, 128, CCLSCOPE_BACKEND_CUDA);
#endif
}

// A kernel that is compiled as the job runs can't tell the runtime its names.
inline void announce() {
  (void)CCLSCOPE_KEY_("put"), (void)CCLSCOPE_KEY_("get"), (void)CCLSCOPE_KEY_("putPackets");
  (void)CCLSCOPE_KEY_("getPackets"), (void)CCLSCOPE_KEY_("unpackPackets"), (void)CCLSCOPE_KEY_("signal");
  (void)CCLSCOPE_KEY_("relaxedSignal"), (void)CCLSCOPE_KEY_("wait"), (void)CCLSCOPE_KEY_("relaxedWait");
  (void)CCLSCOPE_KEY_("flush"), (void)CCLSCOPE_KEY_("putWithSignal"), (void)CCLSCOPE_KEY_("putWithSignalAndFlush");
}

#if CCLSCOPE_HAS_GPU
__device__ __forceinline__ cclscope_ring* ring(const Recorder& recorder) {
  const unsigned block = blockIdx.x + gridDim.x * (blockIdx.y + gridDim.y * blockIdx.z);
  return (threadIdx.x | threadIdx.y | threadIdx.z) == 0 ? detail::LoneSpan::ring(recorder, block) : nullptr;
}

// Only the first thread writes and reads it.
__device__ __forceinline__ cclscope_ring*& executor_ring() {
  __shared__ cclscope_ring* chosen;
  return chosen;
}
#endif

}  // namespace mscclpp
}  // namespace cclscope

// A span in a kernel that has a channel: CCLSCOPE_CHANNEL_SPAN(channel.semaphore_, "name"), or with bytes after it.
#define CCLSCOPE_CHANNEL_SPAN(semaphore, ...) CCLSCOPE_LONE_SPAN_(::cclscope::mscclpp::ring((semaphore).cclscope), __VA_ARGS__, 0, 0)
// The same in the executor.
#define CCLSCOPE_KERNEL_SPAN(...) \
  CCLSCOPE_LONE_SPAN_(threadIdx.x == 0 ? ::cclscope::mscclpp::executor_ring() : nullptr, __VA_ARGS__, 0, 0)
