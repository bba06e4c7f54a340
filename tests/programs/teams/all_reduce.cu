// Calls the custom all-reduce of vLLM or FlashInfer, whose header HEADER names, on four ranks of which rank 2 is late.
// A small and a large size take its two kernels: first plainly, and then from a graph that is replayed twice.
#include <sstream>

#include HEADER
#include "ranks.h"

constexpr int RANKS = 4, THREADS = 64, BLOCKS = 2;
constexpr int COUNTS[] = {1024, 128 * 1024};
constexpr size_t INPUT = 1 << 22, OUTPUT = 2 << 22, RANK_DATA = 3 << 22;

void all_reduce(vllm::CustomAllreduce& library, const Ranks& ranks, int count) {
  float *input = ranks.at<float>(ranks.rank, INPUT), *output = ranks.at<float>(ranks.rank, OUTPUT);
#ifdef FLASHINFER
  library.allreduce<float>(ranks.stream, input, output, count, BLOCKS, THREADS);
#else
  library.allreduce<float>(ranks.stream, input, output, count, THREADS, BLOCKS);
#endif
}

int main() {
  Ranks ranks(RANKS);
  vllm::Signal* signals[RANKS];
  void* inputs[RANKS];
  for (int rank = 0; rank < RANKS; rank++) signals[rank] = ranks.at<vllm::Signal>(rank, 0), inputs[rank] = ranks.at(rank, INPUT);
  // The others must wait for rank 0's id.
  if (ranks.rank == 0) usleep(100000);
  vllm::CustomAllreduce library(signals, ranks.at(ranks.rank, RANK_DATA), 4096, ranks.rank, RANKS);
  library.register_buffer(inputs);

  int round = 0;
  const auto check = [&](int count, auto run) {
    round++;
    for (int index = 0; index < count; index++) ranks.at<float>(ranks.rank, INPUT)[index] = index % 97 * round + ranks.rank;
    ranks.start();
    run();
    ranks.meet();
    for (int index = 0; index < count; index++) REQUIRE(ranks.at<float>(ranks.rank, OUTPUT)[index] == index % 97 * round * RANKS + 6);
  };
  for (int count : COUNTS) check(count, [&] { all_reduce(library, ranks, count); });
  for (int count : COUNTS) {
    const cudaGraphExec_t graph = ranks.capture([&] { all_reduce(library, ranks, count); });
    // A captured call takes the next slot for its buffers, which is filled afterwards.
    library.graph_unreg_buffers_.clear();
    library.register_buffer(inputs);
    for (int replay = 0; replay < 2; replay++) check(count, [&] { cudaGraphLaunch(graph, ranks.stream); });
  }
  puts("every element right");
}
