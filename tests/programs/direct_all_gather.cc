// Preloaded in front of NCCL, it does what RCCL does from 2.27 on: an all-gather becomes a send to each rank, the
// caller included, and a receive from each. The caller sees no difference.
#include <nccl.h>

static size_t size_of(ncclDataType_t type) {
  switch (type) {
    case ncclInt8: return 1;
    case ncclHalf: return 2;
    case ncclDouble: return 8;
    default: return 4;
  }
}

ncclResult_t ncclAllGather(const void* from, void* to, size_t count, ncclDataType_t type, ncclComm_t comm, cudaStream_t stream) {
  int ranks = 0;
  const ncclResult_t counted = ncclCommCount(comm, &ranks);
  if (counted != ncclSuccess || count == 0) return counted;
  // A failure inside a group is also the result of the group's end.
  ncclGroupStart();
  for (int peer = 0; peer < ranks; peer++) {
    ncclSend(from, count, type, peer, comm, stream);
    ncclRecv(static_cast<char*>(to) + peer * count * size_of(type), count, type, peer, comm, stream);
  }
  return ncclGroupEnd();
}
