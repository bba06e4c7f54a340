// Lets the host run device code as an AMD GPU would: its wall clock ticks at 100 MHz, from an origin of its own.
#include <hip/hip_runtime_api.h>
#include <stdint.h>
#include <time.h>

inline int wall_clock(clockid_t, timespec* ticks) {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  *ticks = {now.tv_sec / 10 + 77, (now.tv_sec % 10 * 1000000000 + now.tv_nsec) / 10};
  return 0;
}

#define clock_gettime wall_clock
#include <cclscope.h>
#undef clock_gettime
