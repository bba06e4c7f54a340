// cclscope: what the rules call in DeepEP V2. Its kernels are compiled as the job runs, and launched by a binary that the
// patch doesn't change. So the runtime sets each module's anchor as it is loaded, and attach.py publishes the team.
#if defined(__CUDACC__)
extern "C" {
__constant__ const cclscope_team_entry* cclscope_directory;
}

namespace cclscope {
namespace deepep {

// The rank and the size are all that both a kernel and Python know of a buffer. attach.py makes the same key.
template <typename DevComm>
__device__ __forceinline__ cclscope_team* team_of(const DevComm& comm) {
  return team::find(cclscope_directory, uint64_t(1) << 63 | uint64_t(comm.nRanks) << 32 | uint32_t(comm.rank));
}

template <typename DevComm>
__device__ __forceinline__ team::Site site_of(const DevComm& comm) {
  return team::Site::in_operation(team_of(comm));
}

}  // namespace deepep
}  // namespace cclscope
#endif
