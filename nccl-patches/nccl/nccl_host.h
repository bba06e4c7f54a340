// cclscope: what the rules call in NCCL's host code.
#ifndef CCLSCOPE_NCCL_HOST_H
#define CCLSCOPE_NCCL_HOST_H

#include <algorithm>

#include "comm.h"
#include "info.h"
#include "nccl_types.h"

namespace cclscope {
namespace nccl {
using namespace detail;

static_assert(NCCL_ALGO_TREE == CCLSCOPE_ALGORITHM_TREE && NCCL_ALGO_NVLS == CCLSCOPE_ALGORITHM_NVLS &&
                NCCL_PROTO_SIMPLE == CCLSCOPE_PROTOCOL_SIMPLE && int(ncclFloat32) == CCLSCOPE_DATATYPE_FLOAT32,
              "cclscope: NCCL has renumbered its algorithms, protocols or types");

inline void open(ncclComm* comm, Home<MAXCHANNELS>& home) {
  // One rank's collectives are plain copies, but it can still send to itself. The blocks of MSCCL's interpreter and of
  // a symmetric kernel have a channel's rings each.
  int used = CCLSCOPE_MSCCL ? MAXCHANNELS : std::max({comm->nChannels, comm->p2pnChannels, comm->nvlsChannels});
#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 27, 0)
  if (comm->symmetricSupport) used = MAXCHANNELS;
#endif
#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 18, 0)
  const uint64_t id = comm->commHash;
#else
  const uint64_t id = comm->magic;
#endif
  const cclscope_backend backend = CCLSCOPE_RCCL ? CCLSCOPE_BACKEND_HIP : CCLSCOPE_BACKEND_CUDA;
  const uint32_t channels = std::min<int>(used, MAXCHANNELS);
  home = {};
  comm->cclscope = open_comm({id, uint32_t(comm->rank), uint32_t(comm->nRanks), backend, channels, CCLSCOPE_LIBRARY}, home.channels);
  if (comm->cclscope && has_names()) home.own = recorder(comm, channels, backend);
}

inline void begin_call(Call& call, ncclInfo* info) {
  uint32_t op;
  bool has_peer = true;
  switch (info->coll) {
  case ncclFuncBroadcast: op = CCLSCOPE_OP_BROADCAST; break;
  case ncclFuncReduce: op = CCLSCOPE_OP_REDUCE; break;
  case ncclFuncSend: op = CCLSCOPE_OP_SEND; break;
  case ncclFuncRecv: op = CCLSCOPE_OP_RECV; break;
  case ncclFuncAllGather: op = CCLSCOPE_OP_ALL_GATHER, has_peer = false; break;
  case ncclFuncReduceScatter: op = CCLSCOPE_OP_REDUCE_SCATTER, has_peer = false; break;
  case ncclFuncAllReduce: op = CCLSCOPE_OP_ALL_REDUCE, has_peer = false; break;
#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 28, 0)
  case ncclFuncScatter: op = CCLSCOPE_OP_SCATTER; break;
  case ncclFuncGather: op = CCLSCOPE_OP_GATHER; break;
  case ncclFuncAlltoAll: op = CCLSCOPE_OP_ALL_TO_ALL, has_peer = false; break;
#endif
  default: return;  // One-sided puts and signals have no number that ranks share.
  }
  info->cclscope = call.begin(info->comm->cclscope, {info->count, uint32_t(ncclTypeSize(info->datatype)),
                                                     uint32_t(info->datatype), op, has_peer ? info->root : -1});
}

// The most records that a group writes for so many primitives: each has up to two slices of two phases. Beside
// them come its begin, its end and its peers, which some trees have twice.
inline uint32_t most_records(size_t primitives, int protocol) {
  const size_t beside = 2 * (2 + 2 * NCCL_MAX_TREE_ARITY);
  return uint32_t(std::min<size_t>(primitives * (protocol == NCCL_PROTO_SIMPLE ? 5 : 2) + beside, UINT32_MAX));
}

// Either may be null.
inline void next_p2p(ncclKernelPlan* plan, ncclTaskP2p* receive, ncclTaskP2p* send) {
  plan->cclscope = {{receive ? receive->cclscope : cclscope_call{}, send ? send->cclscope : cclscope_call{}}, 0};
}

inline void next_coll(ncclKernelPlan* plan, const cclscope_call& call, int algorithm) {
  plan->cclscope = {{call, {}}, uint32_t(algorithm)};
}

inline void transfer(const ncclProxySubArgs* sub, bool is_send, bool is_end, uint64_t step, uint64_t bytes) {
  // With PXN the call was made in another process, so this one may have no runtime.
  if (!(sub->cclscope.events & CCLSCOPE_EVENTS_NET) || step >= uint64_t(sub->nsteps) || !api()) return;
  const cclscope_transfer transfer = {bytes, uint32_t(sub->channelId), uint32_t(sub->cclscope.peer), uint32_t(step), is_send, is_end};
  api()->transfer(&sub->cclscope, &transfer);
}

}  // namespace nccl
}  // namespace cclscope

#if CCLSCOPE_BATCHES
#include "batches_host.h"
#else
#include "elements_host.h"
#endif
#endif
