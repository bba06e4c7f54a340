// cclscope: planning in NCCL from 2.22, where a call has one work for all its channels.
namespace cclscope {
namespace nccl {

inline void plan_coll(ncclComm* comm, ncclKernelPlan* plan, ncclTaskColl* task, ncclDevWorkColl* work) {
  if (!task->cclscope.comm) return;
  const size_t element = ncclTypeSize(task->datatype), ranks = comm->nRanks;
  const bool per_rank = task->func == ncclFuncAllGather || task->func == ncclFuncReduceScatter;
  cclscope_part parts[MAXCHANNELS];
  uint32_t count = 0;
  for (uint32_t channel = work->channelLo; channel <= work->channelHi; channel++) {
    cclscope_part& part = parts[count++] = {UINT64_MAX, channel, 0};
    if (task->isCollnet) {  // Its channels take turns, and have no share that is fixed here.
      const size_t round = std::max<size_t>(size_t(work->collnet.chunkCount) * (work->channelHi - work->channelLo + 1), 1);
      part.records = most_records(2 * divUp(work->collnet.count * (per_rank ? ranks : 1), round), task->protocol);
      continue;
    }
    size_t offset, elements, chunk;
    ncclCollCbdPart(work, channel, task->protocol, element, (size_t*)nullptr, &offset, &elements, &chunk);
    part.bytes = elements * element * (per_rank ? ranks : 1);
    const size_t chunks = divUp(elements, std::max<size_t>(chunk, 1));
    if (task->algorithm != NCCL_ALGO_RING) {
      part.records = most_records(2 * chunks * (per_rank ? ranks : 1), task->protocol);
    } else {
      const size_t primitives = task->func == ncclFuncAllReduce ? divUp(chunks, ranks) * (2 * ranks - 1)
                                                                : chunks * (per_rank ? ranks : 1);
      part.records = most_records(primitives, task->protocol);
    }
  }
  bool registered = work->regUsed;
#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 24, 0)
  registered |= work->netRegUsed;
#endif
  work->CCLSCOPE_WORD = plan_work(task->cclscope, {parts, count, uint32_t(task->algorithm), uint32_t(task->protocol), -1,
                                          plan->persistent, registered});
}

inline void plan_p2p(ncclKernelPlan* plan, ncclDevWorkP2p* work) {
  for (int sends = 0; sends < 2; sends++) {
    work->cclscope[sends] = 0;
    if (!plan->cclscope.calls[sends].comm) continue;
    const uint32_t count = sends ? work->nSendChannels : work->nRecvChannels;
    const uint32_t protocol = (sends ? work->sendProtoLL : work->recvProtoLL) ? NCCL_PROTO_LL : NCCL_PROTO_SIMPLE;
    const size_t chunk = u32fp8Decode(sends ? work->sendChunkSize_u32fp8 : work->recvChunkSize_u32fp8);
    cclscope_part parts[MAXCHANNELS];
    for (uint32_t part = 0; part < count; part++) {
      size_t begin, end;
      ncclP2pPartBounds(count, part, sends ? work->sendBytes : work->recvBytes, &begin, &end);
      parts[part] = {end - begin, uint32_t(ncclP2pChannelForPart(work->nP2pChannels, work->channelBase, part)),
                     most_records((end - begin) / std::max<size_t>(chunk, 1) + 1, protocol)};
    }
    const uint32_t half = sends ? CCLSCOPE_ALGORITHM_SEND : CCLSCOPE_ALGORITHM_RECV;
#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 24, 0)
    const bool registered = sends ? work->sendIpcReg || work->sendNetReg : work->recvIpcReg || work->recvNetReg;
#else
    const bool registered = sends ? work->sendRegistered : work->recvRegistered;
#endif
    work->cclscope[sends] = plan_work(
      plan->cclscope.calls[sends], {parts, count, half, protocol, sends ? work->sendRank : work->recvRank, plan->persistent, registered});
  }
}

#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 29, 0)
inline void plan_broadcast(ncclKernelPlan* plan, ncclTaskBcast* task, ncclDevWorkBcast* work, int channel, int protocol) {
  const cclscope_part part = {work->bytes, uint32_t(channel), 0};
  const uint64_t word =
    plan_work(task->cclscope, {&part, 1, NCCL_ALGO_RING, uint32_t(protocol), -1, plan->persistent, false});
  memcpy(work->pad, &word, sizeof word);
}
#endif

// A proxy operation for broadcasts from several roots belongs to no one call.
inline void identify(ncclKernelPlan* plan, ncclProxyOp* op) {
#if NCCL_VERSION_CODE < NCCL_VERSION(2, 24, 0)
  op->cclscope = plan->cclscope.calls[op->pattern == ncclPatternSend];
#else
  const bool is_p2p = op->coll == ncclFuncSend || op->coll == ncclFuncRecv;
  op->cclscope = !op->task.coll ? cclscope_call{} : is_p2p ? op->task.p2p->cclscope : op->task.coll->cclscope;
#endif
}

// For a symmetric kernel's blocks from `first` on.
inline uint64_t plan_symmetric(ncclKernelPlan* plan, ncclTaskColl* task, uint32_t first, uint32_t count) {
  cclscope_part parts[MAXCHANNELS];
  count = std::min<uint32_t>(count, MAXCHANNELS);
  for (uint32_t part = 0; part < count; part++) parts[part] = {UINT64_MAX, first + part, 0};
  return plan_work(task->cclscope, {parts, count, CCLSCOPE_ALGORITHM_SYMMETRIC, UINT8_MAX, -1, plan->persistent, true});
}

inline cclscope_channel* device_channels(ncclComm* comm) {
  return reinterpret_cast<CCLSCOPE_DEVICE_COMM*>(comm->devComm)->cclscope.channels;
}

}  // namespace nccl
}  // namespace cclscope
