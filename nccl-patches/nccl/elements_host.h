// cclscope: planning in NCCL before 2.22, where a call has an element in a work of each of its channels.
namespace cclscope {
namespace nccl {

constexpr size_t kWordsOffset = sizeof(ncclWork) - sizeof(ElementWords);
static_assert(offsetof(ncclWork, p2pElems) + NCCL_MAX_WORK_ELEMENTS_P2P * sizeof(ncclWorkElemP2p) <= kWordsOffset &&
                offsetof(ncclWork, elems) + (NCCL_MAX_WORK_ELEMENTS - 1) * sizeof(ncclWorkElem) + 8 <= kWordsOffset &&
                offsetof(ncclWork, elems) + sizeof(ncclWorkElem) + 8 <= kWordsOffset,
              "cclscope: a work has no room for our words");

// Keeps a work's last element free for the words. That changes nothing that another rank relies on.
inline void keep_room(ncclComm* comm, int& used, int most) {
  if (comm->cclscope && used == most - 1) used = most;
}

// NCCL adds a proxy operation, or sees that it needs none, just after each element.
inline void plan_element(ncclComm* comm, ncclKernelPlan* plan, ncclProxyOp* op) {
  const bool sends = op->pattern == ncclPatternSend, is_p2p = sends || op->pattern == ncclPatternRecv;
  const cclscope_call& call = op->cclscope = plan->cclscope.calls[sends];
  auto& channel = plan->channels[op->channelId];
  ncclWorkList* last = ncclIntruQueueTail(&channel.workQueue);
  if (!call.comm || !last || (NCCL_MAX_WORK_ELEMENTS_REG == 1 && last->work.header.type == ncclWorkTypeRegColl)) return;
  ncclWork& work = last->work;
  const int index = is_p2p ? channel.p2pTailElem[(sends ? ncclWorkP2pTypeSend : ncclWorkP2pTypeRecv) - 1] - 2 : channel.nWorkElem - 1;
  const uint32_t algorithm = !is_p2p ? plan->cclscope.algorithm : sends ? CCLSCOPE_ALGORITHM_SEND : CCLSCOPE_ALGORITHM_RECV;
  // A ring has at most two primitives for each chunk that it sends, and so has a tree that goes up and then down.
  cclscope_part part = {UINT64_MAX, uint32_t(op->channelId), most_records(2 * size_t(op->nsteps) / std::max<int>(op->chunkSteps, 1) + 1, op->protocol)};
  bool registered = work.header.type == ncclWorkTypeRegColl;
  if (is_p2p) part.bytes = uint64_t(work.p2pElems[index].countHi32) << 32 | work.p2pElems[index].countLo32;
#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 20, 0)
  // Before, and in CollNet, the channels take turns and have no share that is fixed here.
  const ncclWorkElem& element = work.elems[is_p2p ? 0 : index];
  if (is_p2p) registered = work.p2pElems[index].reg;
  else if (algorithm <= NCCL_ALGO_RING && element.count) part.bytes = call.bytes / element.count * element.workCount;
#endif
  ElementWords::of(&work).set(index, plan_work(call, {&part, 1, algorithm, op->protocol, is_p2p ? call.peer : -1, plan->persistent, registered}));
}

}  // namespace nccl
}  // namespace cclscope
