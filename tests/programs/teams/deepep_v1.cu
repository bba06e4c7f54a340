// A dispatch and a combine of DeepEP V1 within a host, on four ranks of which rank 2 is late: once plainly, and twice from
// a graph. Each rank sends every token to the next two ranks, and so gets twice its tokens back.
#include <algorithm>
#include <optional>
#include <vector>

#include "intranode.cu"
#include "ranks.h"

using namespace deep_ep::legacy;

constexpr int RANKS = 4, BLOCKS = 2, CHANNELS = 1, TOKENS = 4, COPIES = 2, HIDDEN = 256, CHUNK = 2, QUEUE = 8;
constexpr size_t BUFFER = 1 << 20;

float value(int round, int rank, int token) { return round * 16 + rank * TOKENS + token; }

bool holds(const nv_bfloat16* hidden, float expected) {
  return std::all_of(hidden, hidden + HIDDEN, [&](nv_bfloat16 each) { return float(each) == expected; });
}

int main() {
  Ranks ranks(RANKS);
  const int rank = ranks.rank;
  static void* buffers[RANKS];
  static int* signals[RANKS];
  for (int peer = 0; peer < RANKS; peer++) buffers[peer] = ranks.at(peer, BUFFER), signals[peer] = ranks.at<int>(peer, 0);
  const std::vector<std::optional<std::string>> handles(RANKS, "handle");
  cclscope::deepep::attach(rank, RANKS, handles, std::optional<std::string>(), false, {buffers, signals, nullptr});

  alignas(128) static nv_bfloat16 tokens[TOKENS][HIDDEN], received[COPIES * TOKENS][HIDDEN], sums[TOKENS][HIDDEN];
  static bool goes_to[TOKENS][RANKS];
  static int counts[RANKS], total, expert_total, channel_sums[RANKS], rank_sums[RANKS * RANKS];
  static int sources[COPIES * TOKENS], channel_offsets[RANKS], heads[TOKENS * RANKS];
  for (int copy = 1; copy <= COPIES; copy++) {
    counts[(rank + copy) % RANKS] = TOKENS;
    for (auto& token : goes_to) token[(rank + copy) % RANKS] = true;
  }
  const auto launch = [&] {
    intranode::notify_dispatch(counts, &total, RANKS, counts, &expert_total, RANKS, TOKENS, goes_to[0], channel_sums, rank_sums,
                               CHANNELS * RANKS * 4, 1, buffers, signals, rank, ranks.stream, CHANNELS);
    intranode::dispatch(received, nullptr, sources, nullptr, nullptr, channel_offsets, heads, tokens, nullptr, nullptr, nullptr,
                        goes_to[0], channel_sums, TOKENS, 0, HIDDEN / 8, 0, 0, 0, 0, 0, buffers, rank, RANKS, ranks.stream, BLOCKS, CHUNK, QUEUE);
    intranode::cached_notify_combine(buffers, heads, CHANNELS, TOKENS, CHANNELS * RANKS * 2, signals, rank, RANKS, ranks.stream);
    intranode::combine(CUDA_R_16BF, sums, nullptr, received, nullptr, nullptr, nullptr, sources, rank_sums, channel_offsets, heads,
                       COPIES * TOKENS, TOKENS, HIDDEN, 0, buffers, rank, RANKS, ranks.stream, BLOCKS, CHUNK, QUEUE);
  };
  const cudaGraphExec_t graph = ranks.capture(launch);
  for (int round = 1; round <= 3; round++) {
    for (int token = 0; token < TOKENS; token++) std::fill_n(tokens[token], HIDDEN, nv_bfloat16(value(round, rank, token)));
    ranks.start();
    if (round == 1) launch();
    else cudaGraphLaunch(graph, ranks.stream);
    ranks.meet();
    REQUIRE(total == COPIES * TOKENS);
    for (int token = 0; token < TOKENS; token++) REQUIRE(holds(sums[token], COPIES * value(round, rank, token)));
  }
  puts("every element right");
}
