/* A stand-in for the releases of NCCL that don't run on the virtual GPU. Its version is $VERSION, and where NCCL would
 * load its profiler plugins it prints the variable that names them. It makes no communicator. */
#include <stdio.h>
#include <stdlib.h>

int ncclGetVersion(int* version) {
  *version = atoi(getenv("VERSION"));
  return 0;
}

int ncclCommInitRank(void) { return 1; }

int ncclCommInitAll(void** comms, int count, const int* devices) {
  const char* plugins = getenv("NCCL_PROFILER_PLUGIN");
  printf("%s\n", plugins ? plugins : "unset");
  fflush(stdout);
  return 1;
}
