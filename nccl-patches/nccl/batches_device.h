// cclscope: the works in the kernels of NCCL from 2.22, where each has a word for us.
namespace cclscope {
namespace nccl {

static_assert(NCCL_MAX_DEV_WORK_BATCH_COLLS <= CCLSCOPE_GROUPS && 2 * NCCL_MAX_DEV_WORK_P2P_PER_BATCH <= CCLSCOPE_GROUPS,
              "cclscope: more works in a batch than counters");

#if CCLSCOPE_RCCL
// A collective's work lasts as long as this object does. All threads of the block make it.
class Collective {
 public:
  __device__ __forceinline__ Collective(const uint64_t& work, int index, int tid, int threads)
    : work_(work), index_(index), threads_(threads) {
    if (tid < threads) enter(work, tid);
  }

  __device__ __forceinline__ ~Collective() {
    if (int(threadIdx.x) < threads_) leave(work_, index_, threads_);
  }

 private:
  const uint64_t& work_;
  const int index_;
  const int threads_;
};
#else
inline __device__ __noinline__ void enter_out_of_line(uint64_t work, int tid) { enter(work, tid); }
inline __device__ __noinline__ void leave_out_of_line(uint64_t work, int index, int threads) {
  leave(work, index, threads);
}

// A call makes LL's and LL128's functions smaller than inlining does, and Simple's larger.
template <int Protocol>
__device__ __forceinline__ void enter_coll(const uint64_t& work, int tid) {
  if (Protocol == NCCL_PROTO_SIMPLE) return enter(work, tid);
  if (!first_lane()) return;
  if (work) enter_out_of_line(work, tid);
  else ncclShmem.cclscope.events[threadIdx.x / WARP_SIZE] = 0;
}

template <int Protocol>
__device__ __forceinline__ void leave_coll(const uint64_t& work, int index, int threads) {
  if (Protocol == NCCL_PROTO_SIMPLE) leave(work, index, threads);
  else if (first_lane() && work) leave_out_of_line(work, index, threads);
}
#endif

// The two halves of a send/recv. A copy to oneself is both at once.
__device__ __forceinline__ void enter_p2p(ncclDevWorkP2p* work, bool is_send, bool is_copy, int tid) {
#pragma unroll 1
  for (int half = is_send && !is_copy; half <= (is_send || is_copy); half++) enter(work->cclscope[half], tid);
}

__device__ __forceinline__ void leave_p2p(ncclDevWorkP2p* work, int index, bool is_send, bool is_copy, int threads) {
#pragma unroll 1
  for (int half = is_send && !is_copy; half <= (is_send || is_copy); half++) {
    leave(work->cclscope[half], 2 * index + half, threads);
  }
}

#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 29, 0)
// Broadcasts from several roots take turns in one group, whose last act is a barrier. They begin and end together.
__device__ __forceinline__ void broadcasts(bool begin) {
  auto& block = ncclShmem.cclscope;
  if (first_lane()) block.events[threadIdx.x / WARP_SIZE] = 0;
  if (threadIdx.x != 0) return;
#pragma unroll 1
  for (int index = 0; index < ncclShmem.nWorks; index++) {
    const uint64_t work = *reinterpret_cast<uint64_t*>(reinterpret_cast<ncclDevWorkBcast*>(ncclShmem.workStorage)[index].pad);
    if (begin) begin_work(block.channel, block.index, work, true);
    else end_work(block.channel, block.index, work);
  }
}
#endif

}  // namespace nccl
}  // namespace cclscope
