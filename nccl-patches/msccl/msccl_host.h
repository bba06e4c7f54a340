// cclscope: a call that MSCCL's interpreter runs, in MSCCL and in RCCL.
#ifndef CCLSCOPE_MSCCL_HOST_H
#define CCLSCOPE_MSCCL_HOST_H

#include "msccl/msccl_status.h"
#include "msccl/msccl_struct.h"
#include "nccl_host.h"

namespace cclscope {
namespace nccl {

// Begins the call, and returns the word for its work.
inline uint64_t plan_algorithm(Call& call, ncclComm* comm, const mscclAlgo* algorithm, size_t count, ncclDataType_t type,
                               int step_bytes) {
  uint32_t op;
  switch (algorithm->func) {
  case mscclFuncReduce: op = CCLSCOPE_OP_REDUCE; break;
  case mscclFuncBroadcast: op = CCLSCOPE_OP_BROADCAST; break;
  case mscclFuncAllReduce: op = CCLSCOPE_OP_ALL_REDUCE; break;
  case mscclFuncReduceScatter: op = CCLSCOPE_OP_REDUCE_SCATTER; break;
  case mscclFuncAllGather: op = CCLSCOPE_OP_ALL_GATHER; break;
  case mscclFuncGather: op = CCLSCOPE_OP_GATHER; break;
  case mscclFuncScatter: op = CCLSCOPE_OP_SCATTER; break;
  case mscclFuncAllToAll: op = CCLSCOPE_OP_ALL_TO_ALL; break;
  default: return 0;
  }
  const cclscope_call& begun = call.begin(comm->cclscope, {count, uint32_t(ncclTypeSize(type)), uint32_t(type), op, -1});
  if (!begun.comm) return 0;
  const size_t rounds = begun.bytes / std::max(algorithm->nChunksPerLoop, 1) / std::max(step_bytes, 1) + 1;
  const uint32_t blocks = std::min<int>(algorithm->nBlocks, MAXCHANNELS);
  cclscope_part parts[MAXCHANNELS];
  for (uint32_t block = 0; block < blocks; block++) {
    const mscclThreadBlock& program = algorithm->mscclTBs[block];
    size_t primitives = 0;
    for (int index = 0; index < program.nSteps; index++) primitives += 1 + program.transmissions[index].count;
    parts[block] = {UINT64_MAX, block, most_records(rounds * primitives, algorithm->protocol)};
  }
  const bool in_graph = mscclGetThreadLocalStatus().captureStatus != mscclNoCapture;
  return plan_work(begun, {parts, blocks, CCLSCOPE_ALGORITHM_MSCCL, uint32_t(algorithm->protocol), -1, in_graph, false});
}

}  // namespace nccl
}  // namespace cclscope
#endif
