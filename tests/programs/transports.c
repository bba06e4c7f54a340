/* Three ranks make an all-reduce, and rank 0 sends to rank 2. The arguments are the ranks' hosts, and then how they end:
 * "destroy", "exit", "linger" for a second, or "fork" children that use NVML. */
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <nccl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(call) ((call) ? (fprintf(stderr, "transports: %s failed\n", #call), exit(1)) : (void)0)

enum { RANKS = 3, FORKS = 10, PATIENCE_SECONDS = 20 };

static void fork_users_of_nvml(void) {
  int (*read_clock)(size_t, int, unsigned*) = dlsym(RTLD_DEFAULT, "nvmlDeviceGetClockInfo");
  for (int round = 0; round < FORKS; round++) {
    unsigned mhz;
    int status;
    usleep(30000);
    const pid_t child = fork();
    if (child == 0) alarm(PATIENCE_SECONDS), _exit(read_clock(1, 0, &mhz));
    CHECK(waitpid(child, &status, 0) != child || status);
  }
}

int main(int count, char** arguments) {
  CHECK(count != 3);
  const char *hosts = arguments[1], *end = arguments[2];
  int ids[2], rank = 0, status = 0;
  CHECK(pipe(ids));
  int* finished = mmap(NULL, sizeof *finished, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  for (int child = 1; child < RANKS && rank == 0; child++) rank = fork() == 0 ? child : 0;
  if (rank) prctl(PR_SET_PDEATHSIG, SIGKILL);
  setenv("NCCL_HOSTID", (char[]){hosts[rank], 0}, 1);
  ncclUniqueId id;
  CHECK(rank ? read(ids[0], &id, sizeof id) < 0 : ncclGetUniqueId(&id));
  for (int child = 1; child < RANKS && rank == 0; child++) CHECK(write(ids[1], &id, sizeof id) < 0);

  ncclComm_t comm;
  float* data;
  cudaStream_t stream;
  CHECK(cudaSetDevice(rank) || cudaStreamCreate(&stream) || cudaMalloc((void**)&data, 1024));
  CHECK(ncclCommInitRank(&comm, RANKS, id, rank));
  /* The virtual GPU's memory is the host's. */
  data[0] = 1;
  CHECK(ncclAllReduce(data, data, 1, ncclFloat, ncclSum, comm, stream));
  if (rank == 0) CHECK(ncclSend(data, 1, ncclFloat, 2, comm, stream));
  if (rank == 2) CHECK(ncclRecv(data, 1, ncclFloat, 0, comm, stream));
  CHECK(cudaStreamSynchronize(stream) || data[0] != RANKS);

  /* Before 2.16, NCCL drops the data that it has yet to send when a communicator is destroyed. */
  __sync_fetch_and_add(finished, 1);
  while (__sync_fetch_and_add(finished, 0) < RANKS) usleep(1000);
  if (!strcmp(end, "linger")) sleep(1);
  if (!strcmp(end, "fork")) fork_users_of_nvml();
  if (strcmp(end, "exit")) CHECK(ncclCommDestroy(comm));
  while (rank == 0 && wait(&status) > 0) CHECK(status);
  return 0;
}
