// An all-gather between two barriers of NCCL's device API, on four ranks of which rank 2 is late: once plainly, and twice
// from a graph.
#include "dev_comm.h"

constexpr int RANKS = 4, BLOCKS = 2;
constexpr size_t INPUT = 1 << 20, OUTPUT = 2 << 20;

__global__ void gather(ncclDevComm comm, int* output) {
  ncclLsaBarrierSession<ncclCoopCta> barrier(ncclCoopCta(), comm, ncclTeamTagLsa(), blockIdx.x);
  barrier.sync(ncclCoopCta(), cuda::memory_order_relaxed);
  if (threadIdx.x < RANKS) {
    output[blockIdx.x * RANKS + threadIdx.x] = *static_cast<int*>(ncclGetLsaPointer(comm.resourceWindow, INPUT, threadIdx.x));
  }
  barrier.sync(ncclCoopCta(), cuda::memory_order_release);
}

int main() {
  Ranks ranks(RANKS);
  const ncclDevComm comm = make_dev_comm(ranks);
  cclscope::device_api::attach(7, comm);
  int* output = ranks.at<int>(ranks.rank, OUTPUT);
  const auto launch = [&] { gather<<<BLOCKS, 32, 0, ranks.stream>>>(comm, output); };
  const cudaGraphExec_t graph = ranks.capture(launch);
  for (int round = 1; round <= 3; round++) {
    ranks.start();
    *ranks.at<int>(ranks.rank, INPUT) = 10 * round + ranks.rank;
    if (round == 1) launch();
    else cudaGraphLaunch(graph, ranks.stream);
    ranks.meet();
    for (int index = 0; index < BLOCKS * RANKS; index++) REQUIRE(output[index] == 10 * round + index % RANKS);
  }
  puts("every element right");
}
