// cclscope: NCCL's symmetric kernels, from 2.27. They have no primitives, and a block is recorded as a channel.
#ifndef CCLSCOPE_SYMMETRIC_H
#define CCLSCOPE_SYMMETRIC_H

#include "nccl_types.h"

#if CCLSCOPE_HAS_GPU
namespace cclscope {
namespace nccl {

// The block's works last as long as this does, in its first thread.
template <typename Arguments>
class Symmetric {
 public:
  __device__ __forceinline__ explicit Symmetric(const Arguments* arguments) : arguments_(arguments) { edge(true); }
  __device__ __forceinline__ ~Symmetric() { edge(false); }

 private:
  __device__ __forceinline__ void edge(bool begins) {
    if (threadIdx.x != 0 || !arguments_->cclscopeChannels) return;
#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 28, 0)
    const auto* works = arguments_->getWorks(arguments_->nMaxChannels);
#pragma unroll 1
    for (int index = 0; index <= arguments_->getWorkRange()[blockIdx.x].workHi; index++) {
      if (blockIdx.x - uint32_t(works[index].sChannelId) < works[index].nChannels) edge(begins, works[index].cclscope);
    }
#else
    edge(begins, arguments_->cclscope);
#endif
  }

  __device__ __forceinline__ void edge(bool begins, uint64_t word) {
    if (begins) detail::begin_work(arguments_->cclscopeChannels[blockIdx.x], blockIdx.x, word);
    else detail::end_work(arguments_->cclscopeChannels[blockIdx.x], blockIdx.x, word);
  }

  const Arguments* arguments_;
};

}  // namespace nccl
}  // namespace cclscope
#endif
#endif
