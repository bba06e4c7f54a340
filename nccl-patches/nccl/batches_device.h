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
// Returns false, having done nothing, if the work gets no detail after all.
template <typename Runner>
__device__ __noinline__ bool run_in_detail(int index, int threads) {
  auto* work = reinterpret_cast<ncclDevWorkColl*>(ncclShmem.workStorage + index * ncclShmem.workSize);
  if (!begin_detail(work->CCLSCOPE_WORD)) return false;
  Runner().run(threadIdx.x, threads, work);
  end_detail();
  return true;
}

// Begins a collective's work, and returns true if it has also run it. LL and LL128 are so short that even probes that
// are off would count. So a second copy of the algorithm has their probes, and the compiler drops them from NCCL's own.
// Simple has most of the library's code, and is not copied.
template <typename Runner, int Algorithm, int Protocol>
__device__ __forceinline__ bool enter_coll(const uint64_t& word, int index, int tid, int threads) {
  if (tid == 0) begin(word);
  if (Protocol == NCCL_PROTO_SIMPLE) {
    if (Algorithm != NCCL_ALGO_RING || tid == 0) begin_detail(word);
    return false;
  }
  if (asks_for_detail(word) && run_in_detail<Runner>(index, threads)) return true;
  drop_probes();
  return false;
}

// A group ends with a barrier, so any of its threads can speak for it. A ring has one group, and a tree one or two.
template <int Algorithm, int Protocol>
__device__ __forceinline__ void leave_coll(const uint64_t& word, int index, int tid, int threads) {
  if (Algorithm != NCCL_ALGO_RING && Algorithm != NCCL_ALGO_TREE) {
    if (tid < threads) leave(word, index, threads);
    return;
  }
  if (Algorithm == NCCL_ALGO_RING && tid != 0) return;
  if (Protocol == NCCL_PROTO_SIMPLE && asks_for_detail(word)) end_detail();
  if (Algorithm == NCCL_ALGO_RING) end(word);
  else if (tid == 0 || tid == threads - 1) end_if_last(word, index, 2);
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
__device__ __forceinline__ void broadcasts(bool begins) {
  if (threadIdx.x != 0) return;
  auto& block = ncclShmem.cclscope;
  block.first_events = 0;
#pragma unroll 1
  for (int index = 0; index < ncclShmem.nWorks; index++) {
    const uint64_t work = *reinterpret_cast<uint64_t*>(reinterpret_cast<ncclDevWorkBcast*>(ncclShmem.workStorage)[index].pad);
    if (begins) begin_work(block.channel, block.index, work);
    else end(work);
  }
}
#endif

}  // namespace nccl
}  // namespace cclscope
