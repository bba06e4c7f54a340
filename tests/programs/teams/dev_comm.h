// What `ncclDevCommCreate` and `ncclCommWindowRegister` would make for ranks that can all reach each other's memory. The
// virtual GPU can't map memory as they do.
#include <nccl.h>
#include <nccl_device.h>

#include "ranks.h"

// The window covers each rank's region, and holds the resources at its start.
inline ncclDevComm make_dev_comm(const Ranks& ranks) {
  ncclDevComm comm = {};
  comm.rank = comm.lsaRank = ranks.rank;
  comm.nRanks = comm.lsaSize = ranks.size;
  comm.nRanks_rcp32 = comm.lsaSize_rcp32 = uint32_t((uint64_t(1) << 32) / ranks.size);
  comm.resourceWindow = new ncclWindow_vidmem();
  comm.resourceWindow->lsaFlatBase = comm.resourceWindow_inlined.lsaFlatBase = ranks.memory;
  comm.resourceWindow->stride4G = comm.resourceWindow_inlined.stride4G = 1;
  comm.resourceWindow->lsaRank = comm.resourceWindow->worldRank = ranks.rank;
#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 32, 0)
  static const int REGIONS[] = {0, 1, 2, 3, 4, 5, 6, 7};
  comm.resourceWindow->lsaPeerDelta4G = REGIONS;
#endif
  comm.ginConnectionCount = 1;
  comm.lsaBarrier.nBarriers = 2;
  return comm;
}
