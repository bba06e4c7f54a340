// A dispatch and a combine of DeepEP V2 over NVLink, on four ranks of which rank 2 is late: once plainly, and twice from
// a graph. With DISPATCH_MODULE or COMBINE_MODULE this is one of the modules that DeepEP would compile. Without, it is the
// host, which loads the two as DeepEP does: deepep_v2 DISPATCH.ptx COMBINE.ptx.
constexpr int RANKS = 4, BLOCKS = 2, TOKENS = 8, TOP_K = 2, HIDDEN = 256, HIDDEN_BYTES = 2 * HIDDEN, NOTIFY_WARPS = 4;
constexpr long long NO_TIMEOUT = 1ll << 60;

#if defined(DISPATCH_MODULE)
#include <deep_ep/impls/dispatch.cuh>
auto kernel = deep_ep::elastic::dispatch_impl<true, false, false, BLOCKS, NOTIFY_WARPS, 1, RANKS, HIDDEN_BYTES, 0, TOKENS, RANKS, TOP_K, 1, 1, NO_TIMEOUT>;
#elif defined(COMBINE_MODULE)
#include <deep_ep/impls/combine.cuh>
auto kernel = deep_ep::elastic::combine_impl<true, false, true, BLOCKS, 1, RANKS, HIDDEN, TOKENS, RANKS, TOP_K, 1, NO_TIMEOUT>;
#else
#include <cclscope/team.h>
#include <cuda.h>

#include <algorithm>
#include <deep_ep/common/layout.cuh>
#include <fstream>
#include <string>
#include <vector>

#include "dev_comm.h"

using namespace deep_ep::elastic::layout;

constexpr size_t WORKSPACE = 1 << 20, BUFFER = 16 << 20, RETURNED = 32 << 20;
constexpr int SHARED_BYTES = 16384;

// Each rank has one expert.
int expert(int rank, int token, int choice) { return (rank + (choice == 0 ? 1 : 2 + token % 2)) % RANKS; }
uint16_t value(int round, int rank, int token) { return round * 1000 + rank * 100 + token; }

#define DRIVER(name) reinterpret_cast<decltype(&name)>(dlsym(dlopen("libcuda.so.1", RTLD_LAZY), #name))

CUfunction load(const char* path) {
  std::ifstream text(path);
  std::string name;
  while (text >> name && name != ".entry") continue;
  text >> name;
  CUmodule module;
  CUfunction function;
  REQUIRE(DRIVER(cuModuleLoad)(&module, path) == CUDA_SUCCESS);
  REQUIRE(DRIVER(cuModuleGetFunction)(&function, module, name.substr(0, name.find('(')).c_str()) == CUDA_SUCCESS);
  return function;
}

template <typename... Arguments>
void launch(CUfunction function, int warps, cudaStream_t stream, Arguments... arguments) {
  void* each[] = {&arguments...};
  REQUIRE(DRIVER(cuLaunchKernel)(function, BLOCKS, 1, 1, 32 * warps, 1, 1, SHARED_BYTES, stream, each, nullptr) == CUDA_SUCCESS);
}

bool holds(const TokenLayout& token, uint16_t expected) {
  const uint16_t* hidden = static_cast<uint16_t*>(token.get_hidden_ptr());
  return std::count(hidden, hidden + HIDDEN, expected) == HIDDEN;
}

int main(int, char** arguments) {
  Ranks ranks(RANKS);
  const int rank = ranks.rank;
  const ncclDevComm comm = make_dev_comm(ranks);
  // What attach.py does.
  if (const cclscope_api* api = cclscope::team::api()) {
    REQUIRE(api->team_anchor_modules());
    api->team_publish(uint64_t(1) << 63 | uint64_t(RANKS) << 32 | rank, uint64_t(cclscope::team::open("DeepEP V2", 7, rank, RANKS)));
  }
  const CUfunction dispatch = load(arguments[1]), combine = load(arguments[2]);

  alignas(128) static uint16_t tokens[TOKENS][HIDDEN], received[RANKS * TOKENS][HIDDEN];
  static int64_t choices[TOKENS][TOP_K];
  static int sums_by_rank[RANKS], sums_by_expert[2], slots[TOKENS][TOP_K], sources[RANKS * TOKENS][2 + TOP_K];
  void *none = nullptr, *workspace = ranks.at(rank, WORKSPACE);
  const auto launch_dispatch = [&] {
    launch(dispatch, NOTIFY_WARPS + 1, ranks.stream, &tokens, none, &choices, none, none, none, &sums_by_rank, &sums_by_expert, none,
           &slots, TOKENS, 0, 0, comm, comm.resourceWindow, ranks.at(rank, BUFFER), workspace, none, rank);
  };
  const auto launch_combine = [&] {
    launch(combine, 1, ranks.stream, &received, none, &sources, &sums_by_rank, comm, comm.resourceWindow, ranks.at(rank, RETURNED),
           workspace, rank, RANKS * TOKENS);
  };
  const cudaGraphExec_t dispatch_graph = ranks.capture(launch_dispatch), combine_graph = ranks.capture(launch_combine);
  const BufferLayout<false> arrived(TokenLayout(HIDDEN_BYTES, 0, TOP_K, true), RANKS, TOKENS, ranks.at(rank, BUFFER));
  const BufferLayout<false> returned(TokenLayout(HIDDEN_BYTES, 0, TOP_K, false), TOP_K, TOKENS, ranks.at(rank, RETURNED));

  for (int round = 1; round <= 3; round++) {
    for (int token = 0; token < TOKENS; token++) {
      std::fill_n(tokens[token], HIDDEN, value(round, rank, token));
      for (int choice = 0; choice < TOP_K; choice++) choices[token][choice] = expert(rank, token, choice);
    }
    ranks.start();
    if (round == 1) launch_dispatch();
    else cudaGraphLaunch(dispatch_graph, ranks.stream);
    ranks.meet();

    // The expert adds one to each token.
    REQUIRE(sums_by_rank[RANKS - 1] == TOKENS * TOP_K);
    for (int index = 0, from = 0; index < TOKENS * TOP_K; index++) {
      while (index >= sums_by_rank[from]) from++;
      const TokenLayout got = arrived.get_rank_buffer(from).get_token_buffer(index - (from ? sums_by_rank[from - 1] : 0));
      const int token = *got.get_src_token_global_idx_ptr() % TOKENS, choice = expert(from, token, 0) == rank ? 0 : 1;
      REQUIRE(expert(from, token, choice) == rank && holds(got, value(round, from, token)));
      std::fill_n(received[index], HIDDEN, value(round, from, token) + 1);
      sources[index][0] = from * TOKENS + token, sources[index][1] = from * TOP_K + choice;
    }
    ranks.start();
    if (round == 1) launch_combine();
    else cudaGraphLaunch(combine_graph, ranks.stream);
    ranks.meet();
    for (int index = 0; index < TOKENS * TOP_K; index++) {
      REQUIRE(holds(returned.get_rank_buffer(index % TOP_K).get_token_buffer(index / TOP_K), value(round, rank, index / TOP_K) + 1));
    }
  }
  puts("every element right");
}
#endif
