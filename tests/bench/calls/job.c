/* Prints the nanoseconds that an all-reduce takes the host: the median of 301 bursts of 200 calls. */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

enum { BURSTS = 301, CALLS = 200, FLOAT32 = 7, SUM = 0 };

struct id {
  char bytes[128];
};
int ncclCommInitRank(void**, int, struct id, int);
int ncclAllReduce(const void*, void*, size_t, int, int, void*, void*);

static long now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1000000000 + time.tv_nsec;
}

static int compare(const void* a, const void* b) { return *(const long*)a - *(const long*)b; }

int main(void) {
  void *comm, *stream = &comm;
  long nanos[BURSTS];
  if (ncclCommInitRank(&comm, 8, (struct id){0}, 0)) return 1;
  for (int burst = 0; burst < BURSTS; burst++) {
    const long start = now();
    for (int call = 0; call < CALLS; call++) ncclAllReduce(nanos, nanos, 1 << 20, FLOAT32, SUM, comm, stream);
    nanos[burst] = (now() - start) / CALLS;
    usleep(3000);
  }
  qsort(nanos, BURSTS, sizeof *nanos, compare);
  printf("%ld\n", nanos[BURSTS / 2]);
}
