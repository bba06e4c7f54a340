// cclscope: the members that the rules add to NCCL's structs.
#ifndef CCLSCOPE_NCCL_TYPES_H
#define CCLSCOPE_NCCL_TYPES_H

#include "abi.h"

namespace cclscope {
namespace nccl {

// A block's state in shared memory.
template <int Warps>
struct Block {
  cclscope_channel channel;
  // Warps that have finished each work of the batch, or each half of a send/recv. Back at 0 when all have.
  uint32_t finished[CCLSCOPE_GROUPS];
  uint32_t exited;
  // What each warp is working on. Only its first lane looks, and a group's first thread is such a lane.
  uint32_t tags[Warps];
  uint8_t events[Warps];
};

}  // namespace nccl
}  // namespace cclscope
#endif
