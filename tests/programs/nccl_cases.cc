// Cases for any NCCL: nccl_cases CASE RANKS. Every rank's input is all rank + 1.
#define SAMPLES_CUDA
#include <dirent.h>
#include <dlfcn.h>
#include <nccl.h>

#include <algorithm>
#include <chrono>
#include <fstream>
#include <map>
#include <string>
#include <thread>

#include "ranks.h"

// These are newer than the header that the tests have.
extern "C" ncclResult_t ncclAlltoAll(const void*, void*, size_t, ncclDataType_t, ncclComm_t, cudaStream_t) __attribute__((weak));
extern "C" ncclResult_t ncclCommSplit(ncclComm_t, int, int, ncclComm_t*, void*) __attribute__((weak));

#define CHECK(call)                                                                                 \
  do {                                                                                              \
    const ncclResult_t result = (call);                                                             \
    if (result != ncclSuccess && result != ncclInProgress) fail(#call, ncclGetErrorString(result)); \
  } while (0)

constexpr size_t kCapacity = 1 << 16;

struct Meeting {
  ncclUniqueId ids[12];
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

// Says that the job has come so far, and waits for the file `name`.
static void meet(const Rank& r, const std::string& name) {
  fclose(fopen((name + "-" + std::to_string(r.rank)).c_str(), "w"));
  while (access(name.c_str(), F_OK) != 0) usleep(1000);
}

static double cpu_seconds() {
  timespec now;
  clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &now);
  return now.tv_sec + now.tv_nsec / 1e9;
}

static double cpu_seconds_of_cclscope() {
  double seconds = 0;
  DIR* threads = opendir("/proc/self/task");
  while (const dirent* thread = readdir(threads)) {
    const std::string folder = std::string("/proc/self/task/") + thread->d_name;
    std::string name;
    double nanos;
    if (std::ifstream(folder + "/comm") >> name && name.find("cclscope-") == 0 && std::ifstream(folder + "/schedstat") >> nanos) {
      seconds += nanos / 1e9;
    }
  }
  closedir(threads);
  return seconds;
}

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
     const bool mixed = !getenv("GATHERS_ONLY");
     if (mixed) CHECK(ncclAllReduce(r.in, r.out + 20000, 0, ncclFloat, ncclSum, comm, r.stream));
     if (mixed) CHECK(ncclAllReduce(r.in, r.out + 20000, 50, ncclFloat, ncclSum, comm, r.stream));
     CHECK(ncclGroupEnd());
     r.expect(100, 2);
     r.expect(4000, 2);
     if (mixed) r.expect(20049, 3);
   }},
  {"crowded",
   [](Rank& r) {
     ncclComm_t comm = r.join();
     CHECK(ncclGroupStart());
     for (int call = 0; call < 30; call++) CHECK(ncclAllReduce(r.in, r.out + 200 * call, 100 + call, ncclFloat, ncclSum, comm, r.stream));
     CHECK(ncclGroupEnd());
     for (int call = 0; call < 30; call++) r.expect(201 * call + 99, 3);
   }},
  {"broadcasts",
   [](Rank& r) {
     ncclComm_t comm = r.join();
     CHECK(ncclGroupStart());
     for (int root = 0; root < r.ranks; root++) CHECK(ncclBroadcast(r.in, r.out + root * 10000, 1000 * (root + 1), ncclFloat, root, comm, r.stream));
     CHECK(ncclGroupEnd());
     for (int root = 0; root < r.ranks; root++) r.expect(root * 10000 + 999, root + 1);
   }},
  // Each communicator has broadcasts from two roots, and each broadcast has the root of the one before or after it.
  {"interleaved-broadcasts",
   [](Rank& r) {
     ncclComm_t comms[] = {r.join(0), r.join(1)};
     const auto all_reduce_on_both = [&] {
       for (ncclComm_t comm : comms) r.all_reduce(comm), r.expect_sum();
     };
     all_reduce_on_both();
     CHECK(ncclGroupStart());
     for (int call = 0; call < 4; call++) {
       CHECK(ncclBroadcast(r.in, r.out + 1000 * call, 100, ncclFloat, call / 2, comms[call % 2], r.stream));
     }
     CHECK(ncclGroupEnd());
     r.expect(3000, 2);
     for (int round = 0; round < 3; round++) all_reduce_on_both();
     for (ncclComm_t comm : comms) CHECK(ncclCommDestroy(comm));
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
  {"steps",
   [](Rank& r) {
     const auto is = [&](const char* variable) { return getenv(variable) && atoi(getenv(variable)) == r.rank; };
     ncclComm_t comm = r.join();
     for (int step = 0; step < 12; step++) {
       usleep(is("LATE_RANK") ? 120000 : 20000);
       if (step == 5 && is("SKIPPING_RANK")) continue;
       r.all_reduce(comm);
       if (step < 11 || !getenv("SKIPPING_RANK")) r.expect_sum();
     }
     if (getenv("SKIPPING_RANK")) meet(r, "end"), _exit(0);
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
  {"many-comms",
   [](Rank& r) {
     for (int index = 0; index < 100; index++) {
       ncclComm_t comm;
       CHECK(ncclCommInitAll(&comm, 1, nullptr));
       r.all_reduce(comm, index + 1);
       r.expect(index, 1);
       CHECK(ncclCommDestroy(comm));
     }
   }},
  {"split",
   [](Rank& r) {
     ncclComm_t world = r.join(), pair, first_only;
     CHECK(ncclCommSplit(world, r.rank % 2, -r.rank, &pair, nullptr));
     CHECK(ncclCommSplit(world, r.rank == 0 ? 0 : -1, 0, &first_only, nullptr));
     r.all_reduce(pair, 100 + r.rank % 2);
     r.expect(0, r.rank % 2 ? 6 : 4);
     r.all_reduce(world);
     r.expect_sum();
   }},
  {"refused",
   [](Rank& r) {
     ncclComm_t comm = r.join();
     r.all_reduce(comm, 1);
     if (r.rank == 0 && ncclBroadcast(r.in, r.out, 5, ncclFloat, 7, comm, r.stream) == ncclSuccess) fail("nccl_cases", "root 7");
     r.all_reduce(comm, 2);
     r.expect_sum();
   }},
  {"fork",
   [](Rank& r) {
     ncclComm_t comm = r.join();
     r.all_reduce(comm, 1);
     fflush(nullptr);
     if (fork() == 0) execlp("true", "true", nullptr), _exit(1);
     if (fork() == 0) exit(0);
     for (int status = 0; wait(&status) > 0;) if (status) fail("nccl_cases", "a child failed");
     r.all_reduce(comm, 2);
     r.expect_sum();
   }},
  {"phases",
   [](Rank& r) {
     ncclComm_t comm = r.join();
     for (int phase = 0; phase < 3; phase++) {
       meet(r, "phase" + std::to_string(phase));
       for (int call = 0; call < 5; call++) r.all_reduce(comm, 1 + phase);
       r.expect_sum();
     }
     CHECK(ncclCommDestroy(comm));
   }},
  {"to-itself",
   [](Rank& r) {
     ncclComm_t comm = r.join();
     for (int call = 0; call < 6; call++) {
       r.all_reduce(comm, 1 + call);
       r.expect_sum();
       if (call != 1) continue;
       CHECK(ncclGroupStart());
       CHECK(ncclSend(r.in, 10, ncclFloat, r.rank, comm, r.stream));
       CHECK(ncclRecv(r.out + 1000, 10, ncclFloat, r.rank, comm, r.stream));
       CHECK(ncclGroupEnd());
     }
     CHECK(ncclCommDestroy(comm));
   }},
  {"replays",
   [](Rank& r) {
     ncclComm_t comm = r.join();
     r.all_reduce(comm, 100);
     r.expect_sum();
     cudaGraph_t graph;
     cudaGraphExec_t instance;
     CHECK_GPU(cudaStreamBeginCapture(r.stream, cudaStreamCaptureModeGlobal));
     r.all_reduce(comm, 200);
     CHECK_GPU(cudaStreamEndCapture(r.stream, &graph));
     CHECK_GPU(cudaGraphInstantiate(&instance, graph, 0));
     for (int replay = 0; replay < 100; replay++) {
       CHECK_GPU(cudaGraphLaunch(instance, r.stream));
       r.expect(199, 3);
     }
     CHECK_GPU(cudaGraphExecDestroy(instance));
     CHECK_GPU(cudaGraphDestroy(graph));
     CHECK(ncclCommDestroy(comm));
   }},
  // For tests/bench: the bytes that cclscope pins for 12 communicators.
  {"pinned",
   [](Rank& r) {
     for (int index = 0; index < 12; index++) r.all_reduce(r.join(index)), r.expect_sum();
     size_t bytes = 0;
     reinterpret_cast<int (*)(size_t*)>(dlsym(RTLD_DEFAULT, "vgpuRegisteredBytes"))(&bytes);
     if (r.rank == 0) printf("%zu\n", bytes);
   }},
  // For tests/bench: 100 calls a second for 20 seconds, and the share of a core that cclscope's threads take meanwhile.
  {"paced",
   [](Rank& r) {
     ncclComm_t comm = r.join();
     r.all_reduce(comm), r.expect_sum();
     const auto start = std::chrono::steady_clock::now();
     const double before = cpu_seconds_of_cclscope();
     for (int call = 1; call <= 2000; call++) {
       std::this_thread::sleep_until(start + std::chrono::milliseconds(10 * call));
       r.all_reduce(comm), r.expect_sum();
     }
     const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
     if (r.rank == 0) printf("%.2f\n", (cpu_seconds_of_cclscope() - before) / elapsed.count() * 100);
   }},
  // For tests/bench: the share of a core that the process takes while its stream is held up before a collective.
  {"waiting",
   [](Rank& r) {
     ncclComm_t comm = r.join();
     r.all_reduce(comm);
     r.expect_sum();
     sleep(2);
     CHECK_GPU(cudaLaunchHostFunc(r.stream, [](void*) { sleep(6); }, nullptr));
     r.all_reduce(comm);
     const double before = cpu_seconds();
     sleep(5);
     if (r.rank == 0) printf("%.2f\n", (cpu_seconds() - before) / 5 * 100);
     r.expect_sum();
   }},
  // For tests/bench: the milliseconds until a communicator's first all-reduce is done, the median of 12.
  {"first-calls",
   [](Rank& r) {
     std::vector<double> millis;
     for (int index = 0; index < 12; index++) {
       ncclComm_t comm = r.join(index);
       const auto start = std::chrono::steady_clock::now();
       r.all_reduce(comm), r.expect_sum();
       millis.push_back(std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start).count());
     }
     std::sort(millis.begin(), millis.end());
     if (r.rank == 0) printf("%.2f\n", millis[6]);
   }},
  // For tests/bench: steps of 200 ms until the file "end" exists. Rank 1 takes 100 ms more once "slow" does.
  {"turns-slow",
   [](Rank& r) {
     ncclComm_t comm = r.join();
     while (true) {
       usleep(r.rank == 1 && access("slow", F_OK) == 0 ? 300000 : 200000);
       r.in[0] = access("end", F_OK) == 0;
       r.all_reduce(comm);
       CHECK_GPU(cudaStreamSynchronize(r.stream));
       if (r.out[0] > 0) break;
     }
   }},
  {"non-blocking",
   [](Rank& r) {
     ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
     config.blocking = 0;
     ncclComm_t comm;
     CHECK(ncclCommInitRankConfig(&comm, r.ranks, r.meeting->ids[0], r.rank, &config));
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
    // The library's proxy thread has yet to tell a plugin of the last kernel.
    usleep(50000);
    // A rank that leaves takes its memory away from those that still run.
    __sync_fetch_and_add(&meeting->ready, 1);
    while (meeting->ready <= ranks) usleep(1000);
    return 0;
  });
}
