// cclscope: planning in NCCL from 2.22, where a call has one work for all its channels.
namespace cclscope {
namespace nccl {

// A channel's part of a collective.
struct Share {
  size_t elements;
  size_t chunk_grains;
};

// RCCL has the library's own function for this only in its kernels.
inline Share share_of(const ncclDevWorkColl* work, uint32_t channel) {
  if (channel == work->channelLo) return {work->cbd.countLo, work->cbd.chunkGrainsLo};
  if (channel == work->channelHi) return {work->cbd.countHi, work->cbd.chunkGrainsHi};
  return {work->cbd.countMid, work->cbd.chunkGrainsMid};
}

// From 2.31 PAT may go through NVLS within a host. Those steps have no probes, and their waits would be counted as
// the copies of other steps.
inline bool has_probes_in_primitives(const ncclTaskColl* task) {
  return task->algorithm != CCLSCOPE_ALGORITHM_PAT || !task->isNvls;
}

inline void plan_coll(ncclComm* comm, ncclKernelPlan* plan, ncclTaskColl* task, ncclDevWorkColl* work, size_t grain_bytes) {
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
    const Share share = share_of(work, channel);
    part.bytes = share.elements * element * (per_rank ? ranks : 1);
    if (!has_probes_in_primitives(task)) continue;
    const size_t chunks = divUp(share.elements, std::max<size_t>(share.chunk_grains * (grain_bytes / element), 1));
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

inline uint32_t channel_of_part(ncclComm* comm, const ncclDevWorkP2p* work, int part) {
#if CCLSCOPE_RCCL
  return ncclP2pChannelForPart(work->nP2pChannels, work->channelBase, part, comm->p2pnChannelsPerPeer, comm->nNodes);
#else
  return ncclP2pChannelForPart(work->nP2pChannels, work->channelBase, part);
#endif
}

inline void plan_p2p(ncclComm* comm, ncclKernelPlan* plan, ncclDevWorkP2p* work) {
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
      parts[part] = {end - begin, channel_of_part(comm, work, part),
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

// A proxy operation for broadcasts from several roots belongs to no one call. RCCL's pointer from an operation to
// its task is not used: that of ROCm 7.1.0 is wrong for sends.
inline void identify(ncclKernelPlan* plan, ncclProxyOp* op) {
#if CCLSCOPE_RCCL || NCCL_VERSION_CODE < NCCL_VERSION(2, 24, 0)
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
