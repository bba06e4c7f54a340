// cclscope: what the rules call in NCCL's device API, which the symmetric kernels use too. Binaries that the patch doesn't
// change hand `ncclDevComm` to kernels, so its layout stays, and a kernel finds its team by the window of its resources.
namespace cclscope {
namespace device_api {

// `comm_id` is the same on all ranks, and they make their device communicators in the same order.
template <typename DevComm>
void attach(uint64_t comm_id, const DevComm& comm, const char* library = "NCCL's device API") {
  if (!team::api() || !comm.resourceWindow) return;
  team::publish(comm.resourceWindow, team::open(library, team::hash(&comm_id, sizeof comm_id), comm.rank, comm.nRanks));
}

// For a library that is installed without probes. One with probes attaches its device communicators itself.
template <typename Result, typename Comm, typename Requirements, typename DevComm>
Result create(Result (*real)(Comm, Requirements, DevComm*), Comm comm, decltype(Requirements()) requirements, DevComm* made) {
  const Result result = real(comm, requirements, made);
  const uint64_t comm_id = result == Result() && team::api() ? team::api()->nccl_comm_id(comm) : 0;
  if (comm_id != 0) attach(comm_id, *made);
  return result;
}

#if defined(__CUDACC__)
template <typename DevComm, typename Coop>
static __device__ __forceinline__ team::Site site_of(const DevComm& comm, const Coop& coop) {
  return team::Site::alone(team::find(comm.resourceWindow), coop.thread_rank() == 0);
}
#endif

}  // namespace device_api
}  // namespace cclscope

#define CCLSCOPE_WRAPS_DEV_COMM_CREATE(...) ::cclscope::device_api::create(ncclDevCommCreate, __VA_ARGS__)
