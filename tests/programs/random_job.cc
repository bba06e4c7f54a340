// random_job SEED [PATIENCE]: runs the random NCCL job of random_plan.h on the virtual GPU.
//
// It prints all that the job can see, so two runs of one seed print the same lines for each rank:
//   RANK step STEP call NAME BYTES = RESULT      BYTES as nccl-tests counts them
//   RANK step STEP buffer NAME CHECKSUM
//   RANK step STEP FUNCTION = RESULT
// A step that takes over PATIENCE seconds counts as a hang, and ends the job.
#define SAMPLES_CUDA
#include <nccl.h>
#include <sys/syscall.h>

#include <atomic>

#include "random_plan.h"
#include "ranks.h"

// These are newer than the header that the tests have. A plan uses them only if the library's version has them.
extern "C" {
ncclResult_t ncclCommSplit(ncclComm_t, int, int, ncclComm_t*, void*) __attribute__((weak));
ncclResult_t ncclAlltoAll(const void*, void*, size_t, ncclDataType_t, ncclComm_t, cudaStream_t) __attribute__((weak));
ncclResult_t ncclGather(const void*, void*, size_t, ncclDataType_t, int, ncclComm_t, cudaStream_t) __attribute__((weak));
ncclResult_t ncclScatter(const void*, void*, size_t, ncclDataType_t, int, ncclComm_t, cudaStream_t) __attribute__((weak));
}

// The library's threads spin on these two functions, which would take the cores away from the interpreted kernels.
constexpr int kNapMicros = 300;

extern "C" int sched_yield() noexcept { return usleep(kNapMicros); }

extern "C" ssize_t recv(int socket, void* bytes, size_t size, int flags) {
  const ssize_t received = syscall(SYS_recvfrom, socket, bytes, size, flags, nullptr, nullptr);
  if (received < 0 && errno == EAGAIN) usleep(kNapMicros);
  return received;
}

constexpr size_t kInputBytes = kMostRanks * kLargestBytes;
// Each call has an output of its own. Only the pages that are used cost memory.
constexpr size_t kOutputBytes = 64 << 20;
// No input and no sum of inputs has this byte, so it marks what the library has not written.
constexpr unsigned char kUnwritten = 0xff;

// Memory that the processes share.
struct Meeting {
  ncclUniqueId ids[kMostComms];
  std::atomic<int> arrivals;
};

// Where a call's result goes.
struct Output {
  int step;
  Op op;
  unsigned char* bytes;
  size_t size;
};

struct Graph {
  cudaGraph_t graph;
  cudaGraphExec_t instance;
  cudaStream_t stream;
  std::vector<Output> outputs;
};

// A rank and its GPU. The virtual GPU's memory is the host's, so the job reads and writes it directly.
struct Gpu {
  int rank;
  float* input;
  unsigned char* unused_output;
  cudaStream_t streams[kStreams];
  ncclComm_t comms[kMostComms] = {};
  std::map<int, Graph> graphs;
  std::vector<Output> unchecked;

  explicit Gpu(int rank) : rank(rank) {
    use_device(rank);
    input = static_cast<float*>(allocate(kInputBytes));
    // Small whole numbers, whose sums don't depend on the order of the additions.
    for (size_t index = 0; index < kInputBytes / sizeof(float); index++) input[index] = (index * 7 + rank * 5) % 31 + 1;
    unused_output = static_cast<unsigned char*>(allocate(kOutputBytes));
    for (cudaStream_t& stream : streams) CHECK_GPU(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  }

  unsigned char* new_output(size_t size) {
    unsigned char* bytes = unused_output;
    memset(bytes, kUnwritten, size);
    unused_output += (size + 16) / 16 * 16;
    return bytes;
  }
};

static const char* name_of(Op op) {
  static const char* const kNames[] = {"all_reduce", "reduce", "reduce_scatter", "all_gather", "broadcast",
                                       "all_to_all", "gather", "scatter",        "send",       "recv"};
  return kNames[static_cast<int>(op)];
}

static ncclDataType_t type_of(const Call& call) {
  if (call.flaw == Flaw::DataType) return static_cast<ncclDataType_t>(15);
  const std::map<int, ncclDataType_t> types = {{1, ncclInt8}, {2, ncclHalf}, {4, ncclFloat}, {8, ncclDouble}};
  return types.at(call.element_bytes);
}

static size_t reported_bytes(const Call& call, const Comm& comm) {
  const bool has_part_for_each = call.op == Op::ReduceScatter || call.op == Op::AllGather || call.op == Op::AllToAll ||
                                 call.op == Op::Gather || call.op == Op::Scatter;
  return call.count * call.element_bytes * (has_part_for_each ? comm.size_for(call.rank) : 1);
}

static size_t written_bytes(const Call& call, const Comm& comm) {
  const bool only_root_receives = call.op == Op::Reduce || call.op == Op::Gather;
  if (call.op == Op::Send || (only_root_receives && call.peer != comm.position_of(call.rank))) return 0;
  if (call.op == Op::ReduceScatter || call.op == Op::Scatter) return call.count * call.element_bytes;
  return reported_bytes(call, comm);
}

static ncclResult_t call_library(const Call& call, const void* from, void* to, ncclComm_t comm, cudaStream_t stream) {
  const ncclDataType_t type = type_of(call);
  const int peer = call.flaw == Flaw::Peer ? kMostRanks + 1 : call.peer;
  switch (call.op) {
    case Op::AllReduce: return ncclAllReduce(from, to, call.count, type, ncclSum, comm, stream);
    case Op::Reduce: return ncclReduce(from, to, call.count, type, ncclSum, peer, comm, stream);
    case Op::ReduceScatter: return ncclReduceScatter(from, to, call.count, type, ncclSum, comm, stream);
    case Op::AllGather: return ncclAllGather(from, to, call.count, type, comm, stream);
    case Op::Broadcast: return ncclBroadcast(from, to, call.count, type, peer, comm, stream);
    case Op::AllToAll: return ncclAlltoAll(from, to, call.count, type, comm, stream);
    case Op::Gather: return ncclGather(from, to, call.count, type, peer, comm, stream);
    case Op::Scatter: return ncclScatter(from, to, call.count, type, peer, comm, stream);
    case Op::Send: return ncclSend(from, call.count, type, peer, comm, stream);
    case Op::Recv: return ncclRecv(to, call.count, type, peer, comm, stream);
  }
  abort();
}

// FNV-1a.
static unsigned long long checksum(const Output& output) {
  uint64_t hash = 0xcbf29ce484222325;
  for (size_t index = 0; index < output.size; index++) hash = (hash ^ output.bytes[index]) * 0x100000001b3;
  return hash;
}

static char hang_message[100];

static void report_hang(int) { _exit(write(STDERR_FILENO, hang_message, strlen(hang_message)) < 0 ? 2 : 1); }

// One process's share of a plan.
class Process {
 public:
  Process(const Plan& plan, int index, Meeting* meeting) : plan_(plan), index_(index), meeting_(meeting) {
    const int first = index * plan.ranks_per_process;
    for (int rank = first; rank < std::min(plan.ranks, first + plan.ranks_per_process); rank++) gpus_.emplace_back(rank);
  }

  void run(int patience) {
    signal(SIGALRM, report_hang);
    for (const Step& step : plan_.steps) {
      snprintf(hang_message, sizeof hang_message, "random_job: process %d hangs in step %d\n", index_, step_);
      // A kernel looks for an abort only once in a million polls, which takes long on the virtual GPU.
      alarm(step.action == Action::AbortPending ? 3 * patience : patience);
      perform(step);
      step_++;
    }
    // A process that leaves takes its memory away from those that still run.
    meet();
  }

 private:
  void perform(const Step& step) {
    switch (step.action) {
      case Action::Create: return create(step.subject);
      case Action::Launch: return launch(step);
      case Action::Refuse: return static_cast<void>(make_calls(step));
      case Action::Capture: return capture(step);
      case Action::Replay: return replay(step);
      case Action::Check: return check();
      case Action::Destroy: return close(step.subject, "destroy", ncclCommDestroy);
      case Action::Abort: return close(step.subject, "abort", ncclCommAbort);
      case Action::AbortPending:
        make_calls(step);
        usleep(50000);
        return close(step.subject, "abort", ncclCommAbort);
    }
  }

  void meet() {
    meetings_++;
    meeting_->arrivals++;
    while (meeting_->arrivals < meetings_ * plan_.processes()) usleep(2000);
  }

  // Whether a non-blocking call is done by the time it returns depends on timing, so both cases print as success.
  void print_result(const Gpu& gpu, const std::string& what, ncclResult_t result) const {
    if (result == ncclInProgress && !plan_.blocking) result = ncclSuccess;
    printf("%d step %d %s = %d\n", gpu.rank, step_, what.c_str(), result);
    if (result != ncclSuccess && plan_.steps[step_].action != Action::Refuse) fail(what.c_str(), ncclGetErrorString(result));
  }

  // Polls as PyTorch does, until no communicator is busy.
  void settle() const {
    for (const Gpu& gpu : gpus_) {
      for (ncclComm_t comm : gpu.comms) {
        if (!comm) continue;
        ncclResult_t state = ncclSuccess;
        ncclResult_t result;
        while ((result = ncclCommGetAsyncError(comm, &state)) == ncclSuccess && state == ncclInProgress) usleep(1000);
        if (result != ncclSuccess || state != ncclSuccess) print_result(gpu, "state", result ? result : state);
      }
    }
  }

  void create(int index) {
    const Comm& comm = plan_.comms[index];
    if (index_ == 0 && comm.parent < 0) print_result(gpus_[0], "unique_id", ncclGetUniqueId(&meeting_->ids[index]));
    meet();
    const bool grouped = gpus_.size() > 1;
    if (grouped) print_result(gpus_[0], "group_start", ncclGroupStart());
    for (Gpu& gpu : gpus_) {
      use_device(gpu.rank);
      const int position = comm.has(gpu.rank) ? comm.position_of(gpu.rank) : 0;
      if (comm.parent >= 0) {
        print_result(gpu, "split", ncclCommSplit(gpu.comms[comm.parent], comm.color_of(gpu.rank), position, &gpu.comms[index], nullptr));
      } else if (comm.has(gpu.rank)) {
        ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
        config.blocking = plan_.blocking;
        print_result(gpu, "init", ncclCommInitRankConfig(&gpu.comms[index], comm.size_for(gpu.rank), meeting_->ids[index], position, &config));
      }
    }
    if (grouped) print_result(gpus_[0], "group_end", ncclGroupEnd());
    // A non-blocking split hands out its communicator only when the parent is no longer busy.
    settle();
    settle();
  }

  Gpu* gpu_of(int rank) {
    const int index = rank - gpus_[0].rank;
    return index >= 0 && index < int(gpus_.size()) ? &gpus_[index] : nullptr;
  }

  Output make_call(Gpu& gpu, const Call& call) {
    const Comm& comm = plan_.comms[call.comm];
    const size_t size = written_bytes(call, comm);
    const Output output{step_, call.op, gpu.new_output(size), size};
    const cudaStream_t stream = gpu.streams[call.stream];
    use_device(gpu.rank);
    // The call is right only if it runs after this copy.
    if (call.in_place) CHECK_GPU(cudaMemcpyAsync(output.bytes, gpu.input, size, cudaMemcpyDefault, stream));
    const void* from = call.in_place ? static_cast<void*>(output.bytes) : gpu.input;
    const ncclResult_t result = call_library(call, from, output.bytes, gpu.comms[call.comm], stream);
    print_result(gpu, std::string("call ") + name_of(call.op) + " " + std::to_string(reported_bytes(call, comm)), result);
    return output;
  }

  // Makes this process's calls of a step as one launch, and returns their outputs by rank.
  std::map<int, std::vector<Output>> make_calls(const Step& step) {
    std::vector<Call> calls;
    for (const Call& call : step.calls) {
      if (gpu_of(call.rank)) calls.push_back(call);
    }
    const int depth = (step.grouped || calls.size() > 1) + step.nested;
    std::map<int, std::vector<Output>> outputs;
    for (int level = 0; level < depth; level++) print_result(gpus_[0], "group_start", ncclGroupStart());
    for (const Call& call : calls) outputs[call.rank].push_back(make_call(*gpu_of(call.rank), call));
    for (int level = 0; level < depth; level++) print_result(gpus_[0], "group_end", ncclGroupEnd());
    if (!plan_.blocking) settle();
    return outputs;
  }

  void launch(const Step& step) {
    for (int repeat = 0; repeat < step.repeats; repeat++) {
      usleep(step.pause_ms * 1000);
      auto outputs = make_calls(step);
      for (Gpu& gpu : gpus_) gpu.unchecked.insert(gpu.unchecked.end(), outputs[gpu.rank].begin(), outputs[gpu.rank].end());
    }
  }

  void capture(const Step& step) {
    usleep(step.pause_ms * 1000);
    for (Gpu& gpu : gpus_) {
      use_device(gpu.rank);
      const cudaStream_t stream = gpu.streams[step.calls.empty() ? 0 : step.calls[0].stream];
      gpu.graphs[step.subject].stream = stream;
      CHECK_GPU(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    }
    auto outputs = make_calls(step);
    for (Gpu& gpu : gpus_) {
      use_device(gpu.rank);
      Graph& graph = gpu.graphs[step.subject];
      graph.outputs = outputs[gpu.rank];
      CHECK_GPU(cudaStreamEndCapture(graph.stream, &graph.graph));
      CHECK_GPU(cudaGraphInstantiate(&graph.instance, graph.graph, 0));
    }
  }

  void replay(const Step& step) {
    for (int repeat = 0; repeat < step.repeats; repeat++) {
      usleep(step.pause_ms * 1000);
      for (Gpu& gpu : gpus_) {
        use_device(gpu.rank);
        const Graph& graph = gpu.graphs.at(step.subject);
        CHECK_GPU(cudaGraphLaunch(graph.instance, graph.stream));
        if (repeat == 0) gpu.unchecked.insert(gpu.unchecked.end(), graph.outputs.begin(), graph.outputs.end());
      }
    }
  }

  // A failure of the library's proxy thread shows only in the communicator's state, and leaves the kernel waiting.
  void wait_for(cudaStream_t stream) const {
    cudaEvent_t done;
    CHECK_GPU(cudaEventCreateWithFlags(&done, cudaEventDisableTiming));
    CHECK_GPU(cudaEventRecord(done, stream));
    while (cudaEventQuery(done) == cudaErrorNotReady) {
      settle();
      usleep(2000);
    }
    CHECK_GPU(cudaEventDestroy(done));
  }

  void check() {
    for (Gpu& gpu : gpus_) {
      use_device(gpu.rank);
      for (cudaStream_t stream : gpu.streams) wait_for(stream);
      for (const Output& output : gpu.unchecked) {
        if (memchr(output.bytes, kUnwritten, output.size)) fail(name_of(output.op), "the library has left a part of the output unwritten");
        if (output.size > 0) printf("%d step %d buffer %s %016llx\n", gpu.rank, output.step, name_of(output.op), checksum(output));
      }
      // So that a graph's next replay has to write its outputs again.
      for (const Output& output : gpu.unchecked) memset(output.bytes, kUnwritten, output.size);
      gpu.unchecked.clear();
    }
    meet();
    settle();
  }

  void close(int index, const char* name, ncclResult_t (*function)(ncclComm_t)) {
    meet();
    for (Gpu& gpu : gpus_) {
      use_device(gpu.rank);
      for (const auto& numbered : gpu.graphs) {
        CHECK_GPU(cudaGraphExecDestroy(numbered.second.instance));
        CHECK_GPU(cudaGraphDestroy(numbered.second.graph));
      }
      gpu.graphs.clear();
    }
    for (Gpu& gpu : gpus_) {
      use_device(gpu.rank);
      if (gpu.comms[index]) print_result(gpu, name, function(gpu.comms[index]));
      gpu.comms[index] = nullptr;
    }
  }

  const Plan& plan_;
  const int index_;
  Meeting* const meeting_;
  std::vector<Gpu> gpus_;
  int step_ = 0;
  int meetings_ = 0;
};

static void print_plan(const Plan& plan) {
  printf("plan: %d ranks, %d in a process, %d processes on a host, %s", plan.ranks, plan.ranks_per_process,
         plan.processes_per_host, plan.blocking ? "blocking" : "non-blocking");
  for (const auto& variable : plan.variables) printf(" %s=%s", variable.first.c_str(), variable.second.c_str());
  static const char* const kActions[] = {"create", "launch", "refuse", "capture", "replay", "check", "destroy", "abort", "abort-pending"};
  printf("\nplan:");
  for (size_t step = 0; step < plan.steps.size(); step++) printf(" %zu:%s", step, kActions[static_cast<int>(plan.steps[step].action)]);
  printf("\n");
}

// Returns how the first process to fail has ended, or 0. It ends the others, which would wait for ever.
static int wait_for_processes(std::vector<pid_t> running) {
  while (!running.empty()) {
    int status = 0;
    running.erase(std::find(running.begin(), running.end(), wait(&status)));
    if (status == 0) continue;
    for (pid_t other : running) kill(other, SIGKILL);
    if (WIFSIGNALED(status)) fprintf(stderr, "random_job: a process was killed: %s\n", strsignal(WTERMSIG(status)));
    return status;
  }
  return 0;
}

int main(int count, char** arguments) {
  if (count < 2) fail("usage", "random_job SEED [PATIENCE]");
  // The processes share stdout, and one may be killed at any moment.
  setvbuf(stdout, nullptr, _IOLBF, 0);
  int version = 0;
  ncclGetVersion(&version);
  const Plan plan = Planner::draw(strtoull(arguments[1], nullptr, 10), version);
  print_plan(plan);
  for (const auto& variable : plan.variables) setenv(variable.first.c_str(), variable.second.c_str(), 1);

  Meeting* meeting = static_cast<Meeting*>(share(sizeof(Meeting)));
  std::vector<pid_t> processes;
  for (int index = 0; index < plan.processes(); index++) {
    processes.push_back(fork());
    if (processes.back() < 0) fail("fork", strerror(errno));
    if (processes.back() > 0) continue;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    setenv("NCCL_HOSTID", std::to_string(index / plan.processes_per_host).c_str(), 1);
    Process(plan, index, meeting).run(count > 2 ? atoi(arguments[2]) : 120);
    return 0;
  }
  return wait_for_processes(processes) == 0 ? plan.exit_status : 1;
}
