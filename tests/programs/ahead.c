/* Preloaded, it puts the wall clock 5 ms ahead. */
#define _GNU_SOURCE
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

int clock_gettime(clockid_t clock, struct timespec* time) {
  const int status = syscall(SYS_clock_gettime, clock, time);
  const long nanos = time->tv_nsec + (clock == CLOCK_REALTIME ? 5000000 : 0);
  *time = (struct timespec){time->tv_sec + nanos / 1000000000, nanos % 1000000000};
  return status;
}
