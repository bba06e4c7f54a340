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

__device__ __forceinline__ void coll_element(ncclWork* work, ncclWorkElem* element, bool begins) {
  if (first_lane()) edge_of_element(work, int(element - work->elems), threadIdx.x, element->nWarps * WARP_SIZE, begins);
}

__device__ __forceinline__ void p2p_element(ncclWork* work, ncclWorkElemP2p* element, int tid, bool begins) {
  if (first_lane()) edge_of_element(work, int(element - work->p2pElems), tid, element->nWarps * WARP_SIZE, begins);
}

}  // namespace nccl
}  // namespace cclscope
