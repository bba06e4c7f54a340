// cclscope: what the rules call in DeepEP V1. A kernel finds its buffer's team by one of three addresses that it takes.
#include <initializer_list>
#include <string>

namespace cclscope {
namespace deepep {

// The library's own values.
constexpr int GPUS_IN_A_HOST = 8;
constexpr int SEND_PHASE = 1, BOTH_PHASES = 3;

// All ranks have gathered the same handles. They share NVSHMEM's id only in the low-latency mode.
template <typename Handles, typename Id>
void attach(int rank, int size, const Handles& handles, const Id& nvshmem_id, bool is_low_latency,
            std::initializer_list<const void*> keys) {
  if (!team::api()) return;
  std::string common = "DeepEP V1";
  for (const auto& handle : handles) {
    if (handle) common += std::string(*handle);
  }
  if (is_low_latency && nvshmem_id) common += std::string(*nvshmem_id);
  cclscope_team* opened = team::open("DeepEP V1", team::hash(common.data(), common.size()), rank, size);
  for (const void* key : keys) team::publish(key, opened);
}

#if defined(__CUDACC__)
// With a receive hook, one kernel sends and a later one receives.
__device__ __forceinline__ uint32_t low_latency(uint32_t op, int phases) {
  return phases == BOTH_PHASES ? op : op | CCLSCOPE_TEAM_PART;
}

__device__ __forceinline__ int rank_at(int host, int gpu) { return host * GPUS_IN_A_HOST + gpu; }

// The rank of one of this host's GPUs.
__device__ __forceinline__ int neighbour(team::Site site, int gpu) {
  return site.is_watched() ? rank_at(site.team()->rank / GPUS_IN_A_HOST, gpu) : team::NO_PEER;
}
#endif

}  // namespace deepep
}  // namespace cclscope
