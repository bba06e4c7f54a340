// cclscope: what the rules call in NVSHMEM's headers. A process has one team, of all its PEs.
namespace cclscope {
namespace nvshmem {

// No address is this low.
#define CCLSCOPE_NVSHMEM_KEY reinterpret_cast<const void*>(1)

struct Start {
  uint64_t id;
  bool is_attached;
};

inline Start& start() {
  static Start latest = {0, false};
  return latest;
}

// Without a unique id, a launcher has started the PEs, and the job has only these.
inline void starting(const void* unique_id, size_t size) { start() = {team::hash(unique_id, unique_id ? size : 0), false}; }

// NVSHMEM may be started before the job has chosen its GPU, but then it has one by its first allocation.
inline void attach(int pe, int pes) {
  if (!team::api() || start().is_attached) return;
  start().is_attached = true;
  team::publish(CCLSCOPE_NVSHMEM_KEY, team::open("NVSHMEM", team::hash(&pes, sizeof pes, start().id), pe, pes));
}

inline void* allocated(void* memory, int (*pe)(), int (*pes)()) {
  if (memory) attach(pe(), pes());
  return memory;
}

#if defined(__CUDACC__)
static __device__ __forceinline__ team::Site site(bool leads = true) {
  return team::Site::alone(team::find(CCLSCOPE_NVSHMEM_KEY), leads);
}
#endif

}  // namespace nvshmem
}  // namespace cclscope

// A device pass sees the device's functions of these names, and makes no host code.
#if !defined(__CUDA_ARCH__)
#undef CCLSCOPE_ALLOCATED
#define CCLSCOPE_ALLOCATED(call) ::cclscope::nvshmem::allocated(call, nvshmem_my_pe, nvshmem_n_pes)
#endif
