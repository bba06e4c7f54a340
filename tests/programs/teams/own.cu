// A small library of our own with the probes of kernels/cclscope/team.h: three ranks add up their numbers.
//
//   own late COUNT   so many sums, then as many replays of a graph with another. Rank 1 comes when the others wait
//   own hooked       two sums, which are also recorded as Python's hooks would
//   own hang         rank 1 never comes to the second sum
//   own alone        spans outside any operation
#include <cclscope/directory.h>

#include <cstring>

#include "ranks.h"

using namespace cclscope::team;

constexpr int RANKS = 3, LATE = 1, BLOCKS = 2;

struct Inbox {
  uint32_t flags[BLOCKS][RANKS], values[2][BLOCKS][RANKS], rounds[BLOCKS], sums[BLOCKS];
  // How often the rank has looked for each peer in vain, and the last round in which it has seen that peer.
  uint32_t polls[BLOCKS][RANKS], seen[BLOCKS][RANKS];
};
struct Inboxes {
  volatile Inbox* of[RANKS];
};

__global__ void sum(Inboxes all, int rank) {
  volatile Inbox* own = all.of[rank];
  Operation operation(find(const_cast<Inbox*>(own)), CCLSCOPE_OP_ALL_REDUCE, Operation::WHOLE_BLOCK, 4, CCLSCOPE_DATATYPE_FLOAT32);
  const int block = blockIdx.x, peer = threadIdx.x;
  const uint32_t round = own->rounds[block] + 1;
  if (peer < RANKS) {
    all.of[peer]->values[round % 2][block][rank] = round * (rank + 1);
    all.of[peer]->flags[block][rank] = round;
    CCLSCOPE_WAITING(operation.site(), WAIT_FOR_PEER, peer)
    while (true) {
      CCLSCOPE_POLL();
      if (own->flags[block][peer] >= round) break;
      atomicAdd(const_cast<uint32_t*>(&own->polls[block][peer]), 1);
    }
    own->seen[block][peer] = round;
  }
  __syncthreads();
  operation.phase(CCLSCOPE_SPAN_REDUCE);
  if (peer != 0) return;
  own->sums[block] = 0;
  for (int from = 0; from < RANKS; from++) own->sums[block] = own->sums[block] + own->values[round % 2][block][from];
  own->rounds[block] = round;
}

__global__ void puts(const void* key, int count) {
  for (int index = 0; index < count; index++) {
    Span span(Site::alone(find(key)), CCLSCOPE_SPAN_PUT, LATE, index);
  }
}

// Until every block of the other ranks has seen the other punctual one, and has gone on to poll for this one.
void see_others_poll(const Inboxes& all, uint32_t round) {
  for (int other : {0, 2}) {
    for (int block = 0; block < BLOCKS; block++) {
      while (all.of[other]->seen[block][2 - other] != round) usleep(200);
      const uint32_t before = all.of[other]->polls[block][LATE];
      while (all.of[other]->polls[block][LATE] < before + 2) usleep(200);
    }
  }
}

// Their waits for this rank last at least so long, however busy the machine is.
void let_others_wait(const Inboxes& all, uint32_t round, int microseconds) {
  see_others_poll(all, round);
  usleep(microseconds);
  see_others_poll(all, round);
}

int main(int, char** arguments) {
  Ranks ranks(RANKS);
  const int rank = ranks.rank;
  Inboxes all;
  for (int peer = 0; peer < RANKS; peer++) all.of[peer] = ranks.at<Inbox>(peer, 0);
  const void* key = ranks.at(rank, 0);
  publish(key, open("own 1.0", 7, rank, RANKS, BLOCKS));

  uint32_t round = 0;
  const auto launch = [&] { sum<<<BLOCKS, 32, 0, ranks.stream>>>(all, rank); };
  const auto check = [&](auto run) {
    round++;
    if (rank == LATE) let_others_wait(all, round, 20000);
    run();
    ranks.meet();
    for (int block = 0; block < BLOCKS; block++) REQUIRE(all.of[rank]->sums[block] == round * 6);
  };
  if (strcmp(arguments[1], "late") == 0) {
    const int count = atoi(arguments[2]);
    for (int index = 0; index < count; index++) check(launch);
    const cudaGraphExec_t graph = ranks.capture(launch);
    for (int index = 0; index < count; index++) check([&] { cudaGraphLaunch(graph, ranks.stream); });
  } else if (strcmp(arguments[1], "hooked") == 0) {
    const cclscope_comm_info info = {8, uint32_t(rank), RANKS, CCLSCOPE_BACKEND_CUDA, 0, "own 1.0"};
    int device;
    cudaGetDevice(&device);
    const uint32_t comm = api()->hooked_open(&info, device);
    const auto hooked = [&] {
      api()->hooked_begin(comm, CCLSCOPE_OP_ALL_REDUCE, CCLSCOPE_DATATYPE_FLOAT32, 4, ranks.stream, true);
      launch();
      api()->hooked_end(CCLSCOPE_OUTCOME_LAUNCHED, 4, nullptr);
    };
    for (int index = 0; index < 2; index++) check(hooked);
  } else if (strcmp(arguments[1], "hang") == 0) {
    check(launch);
    if (rank != LATE) launch();
    let_others_wait(all, round + 1, 400000);
    api()->flush();
    __atomic_add_fetch(ranks.at<int>(RANKS, 64), 1, __ATOMIC_SEQ_CST);
    while (__atomic_load_n(ranks.at<int>(RANKS, 64), __ATOMIC_SEQ_CST) < RANKS) usleep(200);
    _exit(0);
  } else {
    puts<<<1, 32, 0, ranks.stream>>>(key, 200);
    ranks.meet();
  }
}
