// cclscope: what the rules call in the custom all-reduce of vLLM and of FlashInfer. The team travels in the struct that
// every kernel and barrier already takes.
#include <cuda_runtime.h>
#include <unistd.h>

#include <type_traits>

namespace cclscope {
namespace all_reduce {

// The ranks make their objects just after they have exchanged their buffers, so this is rarely more than a moment.
constexpr int MOST_MILLISECONDS_FOR_RANK_0 = 3000;

inline uint64_t fresh_id() {
  const uint64_t parts[] = {detail::ticks(), uint64_t(getpid()), uint64_t(time(nullptr))};
  return team::hash(parts, sizeof parts) | 1;
}

inline bool copy(void* to, const void* from, cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, sizeof(uint64_t), cudaMemcpyDefault, stream) == cudaSuccess &&
         cudaStreamSynchronize(stream) == cudaSuccess;
}

// The library tells its ranks nothing that they all know. So rank 0 leaves an id in its buffer, which all have mapped.
// A rank that finds none there takes one of its own, and is matched with no other.
inline uint64_t agree_on_id(uint64_t* in_rank_0, int rank, cudaStream_t stream) {
  uint64_t id = 0;
  for (int waited = 0; copy(&id, in_rank_0, stream) && id == 0 && rank != 0; waited++) {
    if (waited == MOST_MILLISECONDS_FOR_RANK_0) {
      team::api()->warn("rank 0 of a custom all-reduce isn't being recorded, so its other ranks can't be matched");
      break;
    }
    usleep(1000);
  }
  if (id != 0) return id;
  id = fresh_id();
  if (rank == 0) copy(in_rank_0, &id, stream);
  return id;
}

inline cclscope_team* open(uint64_t* id_in_rank_0, int rank, int size, int blocks) {
  if (!team::api() || cudaPeekAtLastError() != cudaSuccess) return nullptr;
  cudaStream_t stream;
  cclscope_team* opened = nullptr;
  if (cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking) == cudaSuccess) {
    opened = team::open(CCLSCOPE_TEAM_LIBRARY " custom all-reduce", agree_on_id(id_in_rank_0, rank, stream), rank, size, blocks);
    cudaStreamDestroy(stream);
  }
  // The job must not find an error of ours.
  (void)cudaGetLastError();
  return opened;
}

#if defined(__CUDACC__)
// The kernels count in these.
constexpr uint64_t PACK_BYTES = 16;

// NCCL's number for float, half or bfloat16.
template <typename T, typename Half>
__device__ constexpr uint32_t datatype() {
  return sizeof(T) == sizeof(float) ? 7 : std::is_same<T, Half>::value ? 6 : 9;
}

// Thread i waits for rank i.
__device__ __forceinline__ void wait_for_flag(team::Site site, int rank, const volatile uint32_t* flag, uint32_t value) {
  team::Wait wait(site.only_if(int(threadIdx.x) != rank), CCLSCOPE_SPAN_WAIT_FOR_PEER, threadIdx.x);
  wait.until([=] { return *flag == value; });
}
#endif

}  // namespace all_reduce
}  // namespace cclscope
