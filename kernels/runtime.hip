// The runtime's own kernels for HIP. kernels/clock.ptx and kernels/stamp.ptx say how they work.
#include "cclscope/backend.h"

extern "C" __global__ void cclscope_clock(volatile uint64_t* cells) {
  const uint64_t host = cells[0];
  __threadfence_system();
  const uint64_t device = cclscope::detail::ticks();
  cells[1] = host;
  cells[2] = device;
}

extern "C" __global__ void cclscope_stamp(uint64_t base, uint32_t* cursor, volatile uint32_t* counter, uint32_t mask,
                                          uint32_t code, uint32_t tag) {
  const bool begins_replay = counter && code == CCLSCOPE_CODE_WORK_BEGIN;
  cclscope_ring place = {base, atomicAdd(cursor, (1 + begins_replay) * CCLSCOPE_RECORD_BYTES) + mask + 1, mask};
  if (begins_replay) {
    cclscope::detail::append(place, CCLSCOPE_CODE_WORK_REPLAY, *counter);
  } else if (counter) {
    *counter = *counter + 1;
  }
  cclscope::detail::write(place, code, tag);
}
