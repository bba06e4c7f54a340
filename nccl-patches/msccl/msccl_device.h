// cclscope: MSCCL's interpreter, in MSCCL and in RCCL. A block is recorded as a channel with one group.
#ifndef CCLSCOPE_MSCCL_DEVICE_H
#define CCLSCOPE_MSCCL_DEVICE_H

namespace cclscope {
namespace nccl {

// The work lasts as long as this does. All of a block's threads make it, before their primitives.
class Interpreter {
 public:
  __device__ __forceinline__ Interpreter(void* comm, uint64_t word) : word_(blockIdx.x < MAXCHANNELS ? word : 0) {
    if (word_) {
      load_channel(comm, blockIdx.x);
      __syncthreads();
      enter(word_, threadIdx.x);
    } else if (first_lane()) {
      end_detail();
      if (threadIdx.x == 0) ncclShmem.cclscope.first_events = 0;
    }
  }

  __device__ __forceinline__ ~Interpreter() {
    if (word_) leave(word_, 0, blockDim.x);
  }

  // What uses none of the primitives that talk to a peer.
  __device__ __forceinline__ void operation(bool happens, uint32_t key, uint32_t bytes) const {
    if (happens && threadIdx.x == 0) named_primitive(ncclShmem.cclscope.events[0] << kEventsShift, 0, key, bytes);
  }

 private:
  uint64_t word_;
};

}  // namespace nccl
}  // namespace cclscope
#endif
