// cclscope: what the rules call in NCCL's host code.
#ifndef CCLSCOPE_NCCL_HOST_H
#define CCLSCOPE_NCCL_HOST_H

#include "runtime_path.h"

#include "collective.h"
#include "comm.h"
#include "info.h"

namespace cclscope {
namespace nccl {
using namespace detail;

static_assert(NCCL_ALGO_TREE == CCLSCOPE_ALGORITHM_TREE && NCCL_ALGO_PAT == CCLSCOPE_ALGORITHM_PAT &&
                NCCL_PROTO_SIMPLE == CCLSCOPE_PROTOCOL_SIMPLE && int(ncclFloat32) == CCLSCOPE_DATATYPE_FLOAT32,
              "cclscope: NCCL has renumbered its algorithms, protocols or types");

inline void open(ncclComm* comm, cclscope_channel* channels) {
  char library[32];
  snprintf(library, sizeof library, "NCCL %d.%d.%d", NCCL_MAJOR, NCCL_MINOR, NCCL_PATCH);
  const int used = std::max({comm->nChannels, comm->p2pnChannels, comm->nvlsChannels});
  // One rank's collectives are plain copies, but it can still send to itself.
  const cclscope_comm_info info = {comm->commHash,        uint32_t(comm->rank),                  uint32_t(comm->nRanks),
                                   CCLSCOPE_BACKEND_CUDA, uint32_t(std::min(used, MAXCHANNELS)), library};
  comm->cclscope = open_comm(info, channels);
}

inline void begin_call(Call& call, ncclInfo* info) {
  uint32_t op;
  bool has_peer = true;
  switch (info->coll) {
  case ncclFuncBroadcast: op = CCLSCOPE_OP_BROADCAST; break;
  case ncclFuncReduce: op = CCLSCOPE_OP_REDUCE; break;
  case ncclFuncSend: op = CCLSCOPE_OP_SEND; break;
  case ncclFuncRecv: op = CCLSCOPE_OP_RECV; break;
  case ncclFuncScatter: op = CCLSCOPE_OP_SCATTER; break;
  case ncclFuncGather: op = CCLSCOPE_OP_GATHER; break;
  case ncclFuncAllGather: op = CCLSCOPE_OP_ALL_GATHER, has_peer = false; break;
  case ncclFuncReduceScatter: op = CCLSCOPE_OP_REDUCE_SCATTER, has_peer = false; break;
  case ncclFuncAllReduce: op = CCLSCOPE_OP_ALL_REDUCE, has_peer = false; break;
  case ncclFuncAlltoAll: op = CCLSCOPE_OP_ALL_TO_ALL, has_peer = false; break;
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

inline void plan_coll(ncclComm* comm, ncclKernelPlan* plan, ncclTaskColl* task, ncclDevWorkColl* work) {
  if (!task->cclscope.comm) return;
  const size_t element = ncclTypeSize(task->datatype), ranks = comm->nRanks;
  const bool per_rank = task->func == ncclFuncAllGather || task->func == ncclFuncReduceScatter;
  cclscope_part parts[MAXCHANNELS];
  uint32_t count = 0;
  for (uint32_t channel = work->channelLo; channel <= work->channelHi; channel++) {
    cclscope_part& part = parts[count++] = {UINT64_MAX, channel, 0};
    if (task->isCollnet) continue;  // Its channels take turns, and have no share that is fixed here.
    size_t offset, elements, chunk;
    ncclCollCbdPart(work, channel, task->protocol, element, (size_t*)nullptr, &offset, &elements, &chunk);
    part.bytes = elements * element * (per_rank ? ranks : 1);
    const size_t chunks = divUp(elements, std::max<size_t>(chunk, 1));
    if (task->algorithm == NCCL_ALGO_TREE) {
      part.records = most_records(2 * chunks, task->protocol);
    } else if (task->algorithm == NCCL_ALGO_RING) {
      const size_t primitives = task->func == ncclFuncAllReduce ? divUp(chunks, ranks) * (2 * ranks - 1)
                                                                : chunks * (per_rank ? ranks : 1);
      part.records = most_records(primitives, task->protocol);
    }
  }
  work->pad0 = plan_work(task->cclscope, {parts, count, uint32_t(task->algorithm), uint32_t(task->protocol), -1,
                                          plan->persistent, work->regUsed || work->netRegUsed});
}

// `tasks` has the receive, then the send. Either may be null.
inline void plan_p2p(ncclKernelPlan* plan, ncclTaskP2p** tasks, ncclDevWorkP2p* work) {
  for (int sends = 0; sends < 2; sends++) {
    work->cclscope[sends] = 0;
    if (!tasks[sends] || !tasks[sends]->cclscope.comm) continue;
    const uint32_t count = sends ? work->nSendChannels : work->nRecvChannels;
    const uint32_t protocol = (sends ? work->sendProtoLL : work->recvProtoLL) ? NCCL_PROTO_LL : NCCL_PROTO_SIMPLE;
    const size_t chunk = u32fp8Decode(sends ? work->sendChunkSize_u32fp8 : work->recvChunkSize_u32fp8);
    cclscope_part parts[MAXCHANNELS];
    for (uint32_t part = 0; part < count; part++) {
      size_t begin, end;
      ncclP2pPartBounds(count, part, tasks[sends]->bytes, &begin, &end);
      parts[part] = {end - begin, uint32_t(ncclP2pChannelForPart(work->nP2pChannels, work->channelBase, part)),
                     most_records((end - begin) / std::max<size_t>(chunk, 1) + 1, protocol)};
    }
    const uint32_t half = sends ? CCLSCOPE_ALGORITHM_SEND : CCLSCOPE_ALGORITHM_RECV;
    const bool registered = sends ? work->sendIpcReg || work->sendNetReg : work->recvIpcReg || work->recvNetReg;
    work->cclscope[sends] = plan_work(
      tasks[sends]->cclscope, {parts, count, half, protocol, tasks[sends]->root, plan->persistent, registered});
  }
}

inline void plan_broadcast(ncclKernelPlan* plan, ncclTaskBcast* task, ncclDevWorkBcast* work, int channel, int protocol) {
  const cclscope_part part = {work->bytes, uint32_t(channel), 0};
  const uint64_t word =
    plan_work(task->cclscope, {&part, 1, NCCL_ALGO_RING, uint32_t(protocol), -1, plan->persistent, false});
  memcpy(work->pad, &word, sizeof word);
}

// A proxy operation for broadcasts from several roots belongs to no one call.
inline void identify(ncclProxyOp* op) {
  const bool is_p2p = op->coll == ncclFuncSend || op->coll == ncclFuncRecv;
  op->cclscope = !op->task.coll ? cclscope_call{} : is_p2p ? op->task.p2p->cclscope : op->task.coll->cclscope;
}

inline void transfer(const ncclProxySubArgs* sub, bool is_send, bool is_end, uint64_t step, uint64_t bytes) {
  // With PXN the call was made in another process, so this one may have no runtime.
  if (!(sub->cclscope.events & CCLSCOPE_EVENTS_NET) || step >= uint64_t(sub->nsteps) || !api()) return;
  const cclscope_transfer transfer = {bytes, uint32_t(sub->channelId), uint32_t(sub->peer), uint32_t(step), is_send, is_end};
  api()->transfer(&sub->cclscope, &transfer);
}

}  // namespace nccl
}  // namespace cclscope
#endif
