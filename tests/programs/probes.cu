// Cases for the recorder and the runtime, for every back end: probes CASE [NUMBER]
#include <cclscope.h>
#include <cclscope/collective.h>

#include <string>
#include <thread>

#include "ranks.h"

using namespace cclscope::detail;

#define PROBE cclscope::Probe probe(recorder, block_index(), thread_index() == 0)

KERNEL nested(cclscope::Recorder recorder, int rounds) {
  PROBE;
  CCLSCOPE_SPAN(probe, "outer", 5000000000ull);
  for (int round = 0; round < rounds; round++) {
    CCLSCOPE_SPAN(probe, "inner", round + 1);
  }
}

KERNEL flood(cclscope::Recorder recorder, long marks) {
  PROBE;
  for (long mark = 0; mark < marks; mark++) CCLSCOPE_MARK(probe, "mark");
}

KERNEL odd_names(cclscope::Recorder recorder) {
  PROBE;
  CCLSCOPE_MARK(probe, "\"quoted\" \\ </script>\n\xff\x1b[31m");
  CCLSCOPE_MARK(probe, "=1+1");
  CCLSCOPE_MARK(probe, "0123456789012345678901234567890123456789012345678901234567890123");
}

KERNEL hang(cclscope::Recorder recorder, volatile int* never) {
  PROBE;
  CCLSCOPE_SPAN(probe, "outer");
  { CCLSCOPE_SPAN(probe, "done"); }
  CCLSCOPE_SPAN(probe, "stuck");
  if (thread_index() == 0) never[1] = 1;
  while (!*never) relax();
}

KERNEL work(cclscope_channel* home, uint64_t word) {
  SHARED cclscope_channel channel;
  if (thread_index() != 0) return;
  channel = *home;
  if (begin_work(channel, 0, word) & CCLSCOPE_EVENTS_PRIMITIVE) {
    append(channel.groups[0], CCLSCOPE_CODE_GROUP_BEGIN, work_tag(word));
    append(channel.groups[0], CCLSCOPE_CODE_GROUP_END, 0);
  }
  end_work(channel, 0, word);
  *home = channel;
}

// A communicator with one channel, as a library would make it.
struct Comm {
  uint32_t handle;
#ifdef __CUDACC__
  cclscope_channel* channel = static_cast<cclscope_channel*>(allocate(sizeof(cclscope_channel)));
#else
  cclscope_channel channel[1];
#endif

  explicit Comm(uint64_t id) {
    cclscope_channel filled = {};
    handle = open_comm({id, 0, 1, CCLSCOPE_BACKEND, 1, "test"}, &filled);
    copy(channel, &filled, sizeof filled);
  }
  ~Comm() { close_comm(handle); }

  void all_reduce(int executions = 1, bool in_graph = false) {
    Call call;
    const cclscope_part part = {400, 0, 2};
    const cclscope_call& identity = call.begin(handle, {100, 4, CCLSCOPE_DATATYPE_FLOAT32, CCLSCOPE_OP_ALL_REDUCE, -1});
    const uint64_t word = plan_work(identity, {&part, 1, CCLSCOPE_ALGORITHM_RING, CCLSCOPE_PROTOCOL_LL, -1, in_graph, false});
    for (int execution = 0; execution < executions; execution++) run(work, 1, channel, word);
  }
};

static void launch_nested(unsigned blocks, int rounds) {
  const cclscope::Recorder recorder = cclscope::recorder(nullptr, blocks);
  CCLSCOPE_HOST_SPAN("launch");
  run(nested, blocks, recorder, rounds);
}

static long mapped_kib() {
  long pages = 0;
  FILE* file = fopen("/proc/self/statm", "r");
  if (fscanf(file, "%ld", &pages) != 1) fail("statm", "unreadable");
  fclose(file);
  return pages * 4;
}

int main(int count, char** arguments) {
  const std::string name = arguments[1];
  const long number = count > 2 ? atol(arguments[2]) : 0;
  if (name == "nested") {
    launch_nested(number, 50);
    launch_nested(number, 50);
  } else if (name == "two-devices") {
    for (int device = 0; device < 2; device++) {
      use_device(device);
      Comm(device + 1).all_reduce();
    }
  } else if (name == "drift") {
    for (long launch = 0; launch < number; launch++) {
      launch_nested(1, 1);
      usleep(1000);
    }
#ifdef __CUDACC__
  } else if (name == "captured") {
    cudaStream_t stream;
    cudaGraph_t graph;
    cudaGraphExec_t instance;
    CHECK_GPU(cudaStreamCreate(&stream));
    CHECK_GPU(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    nested<<<2, 32, 0, stream>>>(cclscope::recorder(stream, 2), 3);
    CHECK_GPU(cudaStreamEndCapture(stream, &graph));
    CHECK_GPU(cudaGraphInstantiate(&instance, graph, 0));
    for (long replay = 0; replay < number; replay++) CHECK_GPU(cudaGraphLaunch(instance, stream));
    CHECK_GPU(cudaStreamSynchronize(stream));
#endif
  } else if (name == "flood") {
    // With 1024 blocks' worth of rings, each is the smallest.
    run(flood, 1, cclscope::recorder(nullptr, 1024), number);
  } else if (name == "flood-host") {
    for (long mark = 0; mark < number; mark++) CCLSCOPE_HOST_MARK("mark");
  } else if (name == "many-threads") {
    for (long thread = 0; thread < number; thread++) std::thread([] { CCLSCOPE_HOST_MARK("mark"); }).join();
  } else if (name == "steady") {
    // Never more than a ring holds, with time to drain it.
    for (long left = number; left > 0; left -= 50000) {
      run(flood, 1, cclscope::recorder(nullptr, 1), 50000);
      usleep(10000);
    }
  } else if (name == "stalled") {
    for (long left = number; left > 0; left -= 50000) run(flood, 1, cclscope::recorder(nullptr, 1), 50000);
    unlink(getenv("STALL_FILE"));
  } else if (name == "names") {
    run(odd_names, 1, cclscope::recorder(nullptr, 1));
  } else if (name == "hang") {
    volatile int* flags = static_cast<int*>(share(8));
    std::thread([=] {
      CCLSCOPE_HOST_SPAN("launch");
      run(hang, 1, cclscope::recorder(nullptr, 1), static_cast<volatile int*>(map_to_device((void*)flags, 8)));
    }).detach();
    while (!flags[1]) usleep(1000);
    usleep(500000);
    raise(SIGKILL);
  } else if (name == "kill" || name == "_exit") {
    for (int launch = 0; launch < 20; launch++) launch_nested(1, 10);
    usleep(100000);
    name == "kill" ? (void)raise(SIGKILL) : _exit(0);
  } else if (name == "fork") {
    CCLSCOPE_HOST_SPAN("parent");
    if (run_ranks(2, [](int child) { return child == 0 && (CCLSCOPE_HOST_MARK("child"), false); })) return 1;
  } else if (name == "graph") {
    Comm comm(1);
    comm.all_reduce();
    comm.all_reduce(number, true);
    comm.all_reduce(0, true);
    comm.all_reduce();
  } else if (name == "many-calls") {
    Comm comm(1);
    for (long call = 0; call < number; call++) comm.all_reduce();
  } else if (name == "crowd") {
    std::thread threads[4];
    for (std::thread& thread : threads) thread = std::thread([&] {
      for (long round = 0; round < number; round += 500) {
        Comm comm(uint64_t(&thread) + round);
        for (int call = 0; call < 500; call++) {
          CCLSCOPE_HOST_SPAN("step");
          comm.all_reduce();
          usleep(1000);
        }
      }
    });
    for (std::thread& thread : threads) thread.join();
  } else if (name == "brief-comms") {
    for (long comm = 0; comm < number; comm++) Comm(comm + 1).all_reduce(), usleep(300);
  } else if (name == "many-comms") {
    long before = 0;
    for (long comm = 0; comm < number; comm++) {
      Comm(7).all_reduce();
      usleep(10000);
      if (comm == 5) before = mapped_kib();
    }
    printf("%ld\n", (mapped_kib() - before) / 1024);
  } else if (name == "no-driver") {
    if (cclscope::recorder(nullptr, 1, cclscope_backend(number)).rings) return 1;
    launch_nested(1, 1);
  } else {
    fail(arguments[1], "there is no such case");
  }
  return 0;
}
