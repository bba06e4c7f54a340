// cclscope: the elements of a work in the kernels of NCCL before 2.22.
namespace cclscope {
namespace nccl {

// Unless the communicator is recorded, the work's last bytes may be an element's.
__device__ __forceinline__ uint64_t element_word(ncclWork* work, int index) {
  const bool is_full = NCCL_MAX_WORK_ELEMENTS_REG == 1 && work->header.type == ncclWorkTypeRegColl;
  return ncclShmem.cclscope.channel.events && !is_full ? ElementWords::of(work).get(index) : 0;
}

// Out of line, so that these are not in each of the library's many functions.
inline __device__ __attribute__((noinline)) void edge_of_element(ncclWork* work, int index, int tid, int threads, bool begins) {
  if (begins) enter(element_word(work, index), tid);
  else leave(element_word(work, index), index, threads);
}

#if CCLSCOPE_RCCL
__device__ __forceinline__ void coll_element(ncclWork* work, ncclWorkElem* element, bool begins) {
  if (first_lane()) edge_of_element(work, int(element - work->elems), threadIdx.x, element->nWarps * WARP_SIZE, begins);
}
#else
// The rest follows `enter_coll` and `leave_coll` of later releases, which batches_device.h explains.

__device__ __forceinline__ int index_of(ncclWorkElem* element) { return int(element - ncclShmem.work.elems); }
__device__ __forceinline__ uint64_t word_of(ncclWorkElem* element) { return element_word(&ncclShmem.work, index_of(element)); }

// It is quicker than finding an element's word, and never false for one that gets detail.
__device__ __forceinline__ bool may_get_detail() { return asks_for_detail(ElementWords::of(&ncclShmem.work).first); }

template <typename Runner>
__device__ __noinline__ bool run_in_detail(ncclWorkElem* element) {
  if (!begin_detail(word_of(element))) return false;
  Runner().run(element);
  end_detail();
  return true;
}

template <typename Runner, int Algorithm, int Protocol>
__device__ __forceinline__ bool enter_element(ncclWorkElem* element) {
  if (threadIdx.x == 0) begin(word_of(element));
  if (Protocol == NCCL_PROTO_SIMPLE) {
    if ((Algorithm != NCCL_ALGO_RING || threadIdx.x == 0) && may_get_detail()) begin_detail(word_of(element));
    return false;
  }
  if (may_get_detail() && run_in_detail<Runner>(element)) return true;
  drop_probes();
  return false;
}

template <int Algorithm, int Protocol>
__device__ __forceinline__ void leave_element(ncclWorkElem* element) {
  if (Algorithm == NCCL_ALGO_RING && threadIdx.x != 0) return;
  const int threads = element->nWarps * WARP_SIZE;
  if (Algorithm != NCCL_ALGO_RING && Algorithm != NCCL_ALGO_TREE) {
    if (first_lane()) edge_of_element(&ncclShmem.work, index_of(element), threadIdx.x, threads, false);
    return;
  }
  if (Protocol == NCCL_PROTO_SIMPLE && may_get_detail()) end_detail();
  if (Algorithm == NCCL_ALGO_RING) end(word_of(element));
  else if (threadIdx.x == 0 || threadIdx.x == threads - 1) end_if_last(word_of(element), index_of(element), 2);
}
#endif

__device__ __forceinline__ void p2p_element(ncclWork* work, ncclWorkElemP2p* element, int tid, bool begins) {
  if (first_lane()) edge_of_element(work, int(element - work->p2pElems), tid, element->nWarps * WARP_SIZE, begins);
}

}  // namespace nccl
}  // namespace cclscope
