// The clock kernel for HIP. kernels/clock.ptx says how it works.
#include "cclscope/backend.h"

extern "C" __global__ void cclscope_clock(volatile uint64_t* cells) {
  const uint64_t host = cells[0];
  __threadfence_system();
  const uint64_t device = cclscope::detail::ticks();
  cells[1] = host;
  cells[2] = device;
}
