// Cases for an instrumented NCCL: nccl_cases CASE RANKS. Every rank's input is all rank + 1.
#define SAMPLES_CUDA
#include <nccl.h>

#include <map>
#include <string>

#include "ranks.h"

// These are newer than the header that the tests have.
extern "C" ncclResult_t ncclAlltoAll(const void*, void*, size_t, ncclDataType_t, ncclComm_t, cudaStream_t) __attribute__((weak));

#define CHECK(call)                                                                                 \
  do {                                                                                              \
    const ncclResult_t result = (call);                                                             \
    if (result != ncclSuccess && result != ncclInProgress) fail(#call, ncclGetErrorString(result)); \
  } while (0)

constexpr size_t kCapacity = 1 << 16;

struct Meeting {
  ncclUniqueId ids[2];
  volatile int ready;
};

struct Rank {
  int rank, ranks;
  Meeting* meeting;
  float *in, *out;
  cudaStream_t stream;

  Rank(int rank, int ranks, Meeting* meeting) : rank(rank), ranks(ranks), meeting(meeting) {
    use_device(rank);
    in = static_cast<float*>(allocate(kCapacity * 4));
    out = static_cast<float*>(allocate(kCapacity * 4));
    copy(in, std::vector<float>(kCapacity, rank + 1).data(), kCapacity * 4);
    CHECK_GPU(cudaStreamCreate(&stream));
  }
  ncclComm_t join(int id = 0, bool reversed = false) const {
    ncclComm_t comm;
    CHECK(ncclCommInitRank(&comm, ranks, meeting->ids[id], reversed ? ranks - 1 - rank : rank));
    return comm;
  }
  void all_reduce(ncclComm_t comm, size_t count = 256) const { CHECK(ncclAllReduce(in, out, count, ncclFloat, ncclSum, comm, stream)); }
  void expect(size_t index, float value) const {
    CHECK_GPU(cudaStreamSynchronize(stream));
    if (out[index] != value) fail("nccl_cases", "an element is wrong");  // The virtual GPU's memory is the host's.
  }
  void expect_sum() const { expect(0, ranks * (ranks + 1) / 2); }
};

static void wait_for(ncclComm_t comm) {
  for (ncclResult_t state = ncclInProgress; state == ncclInProgress; usleep(1000)) CHECK(ncclCommGetAsyncError(comm, &state));
}

static const std::map<std::string, void (*)(Rank&)> kCases = {
  {"two-comms",
   [](Rank& r) {
     ncclComm_t first = r.join(0), second = r.join(1, true);
     r.all_reduce(first);
     r.all_reduce(second, 512);
     r.expect_sum();
     CHECK(ncclCommDestroy(first));
     r.all_reduce(second, 1024);
     r.expect_sum();
     CHECK(ncclCommDestroy(second));
   }},
  {"one-process",
   [](Rank& r) {
     Rank other(1, 2, nullptr);
     ncclComm_t comms[2];
     CHECK(ncclCommInitAll(comms, 2, nullptr));
     CHECK(ncclGroupStart());
     r.all_reduce(comms[0]);
     other.all_reduce(comms[1]);
     CHECK(ncclGroupEnd());
     r.expect(0, 3);
     other.expect(0, 3);
   }},
  {"once",
   [](Rank& r) {
     r.all_reduce(r.join());
     r.expect_sum();
   }},
  {"unsynchronised",
   [](Rank& r) {
     ncclComm_t comm = r.join();
     for (int call = 0; call < 2000; call++) r.all_reduce(comm, 8);
     r.expect_sum();
   }},
  {"grouped",
   [](Rank& r) {
     ncclComm_t comm = r.join();
     CHECK(ncclGroupStart());
     CHECK(ncclAllGather(r.in, r.out, 100, ncclFloat, comm, r.stream));
     CHECK(ncclAllGather(r.in, r.out + 1000, 3000, ncclFloat, comm, r.stream));
     CHECK(ncclAllReduce(r.in, r.out + 20000, 0, ncclFloat, ncclSum, comm, r.stream));
     CHECK(ncclAllReduce(r.in, r.out + 20000, 50, ncclFloat, ncclSum, comm, r.stream));
     CHECK(ncclGroupEnd());
     r.expect(100, 2);
     r.expect(4000, 2);
     r.expect(20049, 3);
   }},
  {"broadcasts",
   [](Rank& r) {
     ncclComm_t comm = r.join();
     CHECK(ncclGroupStart());
     for (int root = 0; root < r.ranks; root++) CHECK(ncclBroadcast(r.in, r.out + root * 10000, 1000 * (root + 1), ncclFloat, root, comm, r.stream));
     CHECK(ncclGroupEnd());
     for (int root = 0; root < r.ranks; root++) r.expect(root * 10000 + 999, root + 1);
   }},
  {"all-to-all",
   [](Rank& r) {
     CHECK(ncclAlltoAll(r.in, r.out, 10000, ncclFloat, r.join(), r.stream));
     for (int peer = 0; peer < r.ranks; peer++) r.expect(peer * 10000, peer + 1);
   }},
  {"graph",
   [](Rank& r) {
     ncclComm_t comm = r.join();
     const auto both = [&](size_t count) {
       r.all_reduce(comm, count);
       CHECK(ncclGroupStart());
       CHECK(ncclSend(r.in, count, ncclFloat, 1 - r.rank, comm, r.stream));
       CHECK(ncclRecv(r.out + 1000, count, ncclFloat, 1 - r.rank, comm, r.stream));
       CHECK(ncclGroupEnd());
     };
     both(100);
     cudaGraph_t graph;
     cudaGraphExec_t instance;
     CHECK_GPU(cudaStreamBeginCapture(r.stream, cudaStreamCaptureModeGlobal));
     both(200);
     CHECK_GPU(cudaStreamEndCapture(r.stream, &graph));
     CHECK_GPU(cudaGraphInstantiate(&instance, graph, 0));
     for (int replay = 0; replay < 100; replay++) {
       CHECK_GPU(cudaGraphLaunch(instance, r.stream));
       if (replay == 49) both(150);
     }
     r.expect(199, 3);
     r.expect(1199, 2 - r.rank);
     CHECK_GPU(cudaGraphExecDestroy(instance));
     CHECK_GPU(cudaGraphDestroy(graph));
     CHECK(ncclCommDestroy(comm));
   }},
  {"late-root",
   [](Rank& r) {
     ncclComm_t comm = r.join();
     r.all_reduce(comm);
     r.expect_sum();
     if (r.rank == 0) sleep(2);
     r.all_reduce(comm);
     r.expect_sum();
   }},
  {"abort",
   [](Rank& r) {
     ncclComm_t comm = r.join();
     r.all_reduce(comm);
     r.expect_sum();
     if (r.rank == 0) r.all_reduce(comm);
     usleep(500000);
     CHECK(ncclCommAbort(comm));
   }},
  {"hang",
   [](Rank& r) {
     ncclComm_t comm = r.join();
     r.all_reduce(comm);
     r.expect_sum();
     if (r.rank == 0) r.all_reduce(comm);
     sleep(1);
     _exit(0);
   }},
  {"non-blocking",
   [](Rank& r) {
     setenv("NCCL_COMM_BLOCKING", "0", 1);
     ncclComm_t comm = r.join();
     wait_for(comm);
     for (int call = 0; call < 2; call++) {
       if (call == 1 && r.rank == 1) usleep(500000);
       r.all_reduce(comm);
       wait_for(comm);
       r.expect_sum();
     }
   }},
};

int main(int, char** arguments) {
  Meeting* meeting = static_cast<Meeting*>(share(sizeof(Meeting)));
  const int ranks = atoi(arguments[2]);
  return run_ranks(ranks, [&](int index) {
    if (getenv("AS_HOSTS")) setenv("NCCL_HOSTID", std::to_string(index).c_str(), 1);
    if (index == 0) {
      for (ncclUniqueId& id : meeting->ids) CHECK(ncclGetUniqueId(&id));
      meeting->ready = 1;
    }
    while (!meeting->ready) usleep(1000);
    Rank rank(index, ranks, meeting);
    kCases.at(arguments[1])(rank);
    // A rank that leaves takes its memory away from those that still run.
    __sync_fetch_and_add(&meeting->ready, 1);
    while (meeting->ready <= ranks) usleep(1000);
    return 0;
  });
}
