/* A job that knows nothing of cclscope: two ranks make each call of NCCL's once. With an argument, they are then killed.
 * job.py is the same through ctypes. */
#include <cuda_runtime_api.h>
#include <nccl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(call) ((call) ? (fprintf(stderr, "job: %s failed\n", #call), exit(1)) : (void)0)

int main(int count, char** arguments) {
  (void)arguments;
  int to_child[2], to_parent[2], status = 0;
  CHECK(pipe(to_child) || pipe(to_parent));
  const int rank = fork() == 0;
  if (rank) prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getenv("AS_HOSTS")) setenv("NCCL_HOSTID", rank ? "1" : "0", 1);
  ncclUniqueId id;
  CHECK(rank ? read(to_child[0], &id, sizeof id) < 0 : ncclGetUniqueId(&id) || write(to_child[1], &id, sizeof id) < 0);

  ncclComm_t comm;
  cudaStream_t stream;
  float *in, *out;
  CHECK(cudaSetDevice(rank) || cudaStreamCreate(&stream));
  CHECK(cudaMalloc((void**)&in, 1 << 16) || cudaMalloc((void**)&out, 1 << 16));
  /* The virtual GPU's memory is the host's. */
  for (int index = 0; index < 1 << 14; index++) in[index] = rank + 1;
  CHECK(ncclCommInitRank(&comm, 2, id, rank));

  CHECK(ncclAllReduce(in, out, 100, ncclFloat, ncclSum, comm, stream));
  CHECK(ncclAllGather(in, out + 1000, 200, ncclFloat, comm, stream));
  CHECK(ncclReduceScatter(in, out + 2000, 300, ncclFloat, ncclSum, comm, stream));
  CHECK(ncclBroadcast(in, out + 3000, 400, ncclFloat, 1, comm, stream));
  CHECK(ncclReduce(in, out + 4000, 500, ncclFloat, ncclSum, 0, comm, stream));
  CHECK(ncclBcast(out, 50, ncclFloat, 0, comm, stream));
  CHECK(ncclGroupStart());
  CHECK(ncclSend(in, 600, ncclFloat, 1 - rank, comm, stream));
  CHECK(ncclRecv(out + 5000, 600, ncclFloat, 1 - rank, comm, stream));
  CHECK(ncclGroupEnd());
  CHECK(rank ? ncclRecv(out + 6000, 700, ncclFloat, 0, comm, stream) : ncclSend(in, 700, ncclFloat, 1, comm, stream));
  CHECK(ncclAllReduce(in, out + 7000, 800, ncclFloat, ncclSum, comm, stream));
  CHECK(cudaStreamSynchronize(stream));
  CHECK(out[99] != 3 || out[1399] != 2 || out[2299] != 3 || out[3399] != 2 || out[5599] != 2 - rank || out[7799] != 3);
  CHECK(rank ? out[6699] != 1 : out[4499] != 3);

  /* Before 2.16, NCCL drops the data that it has yet to send when a communicator is destroyed. */
  char done = 0;
  CHECK(write((rank ? to_parent : to_child)[1], &done, 1) < 1 || read((rank ? to_child : to_parent)[0], &done, 1) < 1);
  if (count > 1) usleep(100000);
  else CHECK(ncclCommDestroy(comm));
  if (rank == 0) wait(&status);
  if (count > 1) raise(SIGKILL);
  return status != 0;
}
