// Sweeps NCCL's or RCCL's operations over sizes, checks every element, and prints the times. It knows nothing of
// cclscope: run it under `cclscope run`.
#if defined(__HIPCC__) || defined(__HIP_PLATFORM_AMD__)
#include <rccl/rccl.h>
#else
#define SAMPLES_CUDA
#include <nccl.h>
#endif

#include <getopt.h>

#include <chrono>
#include <string>

#include "ranks.h"

static const char kUsage[] =
  "nccl_sweep [options]\n"
  "  --ranks N       processes to start on this host (default: one for each GPU)\n"
  "  --as-hosts      each rank claims a host of its own, so that NCCL uses the network and ranks may share a GPU\n"
  "  --id-file FILE  start no process: this is one rank of a job under srun, mpirun or torchrun, whose ranks\n"
  "                  meet through FILE. It must not exist yet, and all hosts must see it\n"
  "  --ops LIST      of all_reduce,all_gather,reduce_scatter,broadcast,reduce,send_recv,all_to_all (default: all)\n"
  "  --min BYTES --max BYTES --factor N   the sizes (default: 1024, 67108864, 16)\n"
  "  --iterations N  timed calls for each size, after one that is checked (default: 5)";

#define CHECK_NCCL(call)                                                \
  do {                                                                  \
    const ncclResult_t result = (call);                                 \
    if (result != ncclSuccess) fail(#call, ncclGetErrorString(result)); \
  } while (0)

struct Options {
  int ranks = 0, iterations = 5;
  bool as_hosts = false;
  std::string id_file, ops = "all_reduce,all_gather,reduce_scatter,broadcast,reduce,send_recv,all_to_all";
  size_t min = 1024, max = 64 << 20, factor = 16;
};

// One rank's part in one call. `count` is the whole size in elements, as nccl-tests has it.
struct Case {
  int rank, ranks;
  size_t count;
  float *in, *out;
  ncclComm_t comm;
  GPU(Stream_t) stream;

  size_t share() const { return count / ranks; }
  int neighbour(int step) const { return (rank + ranks + step) % ranks; }
  static float input(int rank, size_t i) { return float(i % 251 * (rank + 1) + rank); }
  float sum(size_t i) const { return float(i % 251 * (ranks * (ranks + 1) / 2) + ranks * (ranks - 1) / 2); }
  void exchange(size_t at, size_t elements, int to, int from) const {
    CHECK_NCCL(ncclSend(in + at, elements, ncclFloat, to, comm, stream));
    CHECK_NCCL(ncclRecv(out + at, elements, ncclFloat, from, comm, stream));
  }
};

struct Operation {
  const char* name;
  void (*call)(const Case&);
  float (*expected)(const Case&, size_t index);  // 0 where the output is left alone
};

static const Operation kOperations[] = {
  {"all_reduce", [](const Case& c) { CHECK_NCCL(ncclAllReduce(c.in, c.out, c.count, ncclFloat, ncclSum, c.comm, c.stream)); },
   [](const Case& c, size_t i) { return c.sum(i); }},
  {"all_gather", [](const Case& c) { CHECK_NCCL(ncclAllGather(c.in, c.out, c.share(), ncclFloat, c.comm, c.stream)); },
   [](const Case& c, size_t i) { return c.input(i / c.share(), i % c.share()); }},
  {"reduce_scatter",
   [](const Case& c) { CHECK_NCCL(ncclReduceScatter(c.in, c.out, c.share(), ncclFloat, ncclSum, c.comm, c.stream)); },
   [](const Case& c, size_t i) { return i < c.share() ? c.sum(c.rank * c.share() + i) : 0; }},
  {"broadcast", [](const Case& c) { CHECK_NCCL(ncclBroadcast(c.in, c.out, c.count, ncclFloat, 0, c.comm, c.stream)); },
   [](const Case& c, size_t i) { return c.input(0, i); }},
  {"reduce", [](const Case& c) { CHECK_NCCL(ncclReduce(c.in, c.out, c.count, ncclFloat, ncclSum, 0, c.comm, c.stream)); },
   [](const Case& c, size_t i) { return c.rank == 0 ? c.sum(i) : 0; }},
  {"send_recv", [](const Case& c) { c.exchange(0, c.count, c.neighbour(1), c.neighbour(-1)); },
   [](const Case& c, size_t i) { return c.input(c.neighbour(-1), i); }},
  {"all_to_all",
   [](const Case& c) {
     for (int peer = 0; peer < c.ranks; peer++) c.exchange(peer * c.share(), c.share(), peer, peer);
   },
   [](const Case& c, size_t i) { return c.input(i / c.share(), c.rank * c.share() + i % c.share()); }},
};

static const Operation* find_operation(const std::string& name) {
  for (const Operation& operation : kOperations) {
    if (name == operation.name) return &operation;
  }
  fail(name.c_str(), "there is no such operation");
}

static std::vector<const Operation*> chosen_operations(const std::string& list) {
  std::vector<const Operation*> chosen;
  for (size_t start = 0, end; start <= list.size(); start = end + 1) {
    end = std::min(list.find(',', start), list.size());
    chosen.push_back(find_operation(list.substr(start, end - start)));
  }
  return chosen;
}

// Returns the microseconds for each call.
static double repeat(const Operation& operation, const Case& c, int times) {
  const auto start = std::chrono::steady_clock::now();
  for (int time = 0; time < times; time++) {
    CHECK_NCCL(ncclGroupStart());
    operation.call(c);
    CHECK_NCCL(ncclGroupEnd());
  }
  CHECK_GPU(GPU(StreamSynchronize)(c.stream));
  return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count() / times;
}

static void check(const Operation& operation, const Case& c) {
  std::vector<float> values(c.count);
  copy(c.out, values.data(), c.count * sizeof(float));
  for (size_t i = 0; i < c.count; i++) values[i] = c.input(c.rank, i);
  copy(c.in, values.data(), c.count * sizeof(float));
  repeat(operation, c, 1);
  copy(values.data(), c.out, c.count * sizeof(float));
  for (size_t i = 0; i < c.count; i++) {
    if (values[i] != operation.expected(c, i)) fail(operation.name, "an element is wrong");
  }
}

// `finished` counts the ranks that are done, if they share memory.
static int sweep(const Options& options, int rank, int ranks, int device, const ncclUniqueId& id, int* finished) {
  use_device(device % device_count());
  const size_t most = std::max(options.max, ranks * sizeof(float));
  Case c = {rank, ranks, 0, static_cast<float*>(allocate(most)), static_cast<float*>(allocate(most)), nullptr, nullptr};
  CHECK_GPU(GPU(StreamCreate)(&c.stream));
  CHECK_NCCL(ncclCommInitRank(&c.comm, ranks, id, rank));
  if (rank == 0) printf("%-15s %12s %12s %12s\n", "operation", "bytes", "us", "algbw_gbps");
  for (const Operation* operation : chosen_operations(options.ops)) {
    for (size_t bytes = options.min; bytes <= options.max; bytes *= options.factor) {
      c.count = std::max<size_t>(bytes / sizeof(float) / ranks, 1) * ranks;
      check(*operation, c);
      if (options.iterations == 0) continue;
      const double us = repeat(*operation, c, options.iterations), size = c.count * sizeof(float);
      if (rank == 0) printf("%-15s %12.0f %12.2f %12.4f\n", operation->name, size, us, size / us / 1e3);
    }
  }
  // Before 2.16, NCCL drops the data that it has yet to send when a communicator is destroyed, and the peer then hangs.
  if (finished) __sync_fetch_and_add(finished, 1);
  while (finished && __sync_fetch_and_add(finished, 0) < ranks) usleep(1000);
  CHECK_NCCL(ncclCommDestroy(c.comm));
  if (rank == 0) puts("Every element right.");
  return 0;
}

static int launcher_says(std::initializer_list<const char*> names) {
  for (const char* name : names) {
    if (getenv(name)) return atoi(getenv(name));
  }
  fail("--id-file", "no launcher has given this process a rank");
}

// Rank 0 writes the id beside the file and renames it, so that the others never read half of it.
static int join_job(const Options& options) {
  const int rank = launcher_says({"RANK", "OMPI_COMM_WORLD_RANK", "SLURM_PROCID"});
  const char* path = options.id_file.c_str();
  ncclUniqueId id;
  if (rank == 0) {
    if (access(path, F_OK) == 0) fail(path, "it exists, and may be another job's");
    CHECK_NCCL(ncclGetUniqueId(&id));
    const std::string partial = options.id_file + ".partial";
    FILE* file = fopen(partial.c_str(), "wb");
    if (!file || fwrite(&id, sizeof id, 1, file) != 1 || fclose(file) || rename(partial.c_str(), path)) fail(path, strerror(errno));
  }
  for (int tries = 0; tries < 1200 && access(path, F_OK) != 0; tries++) usleep(100000);
  FILE* file = fopen(path, "rb");
  if (!file || fread(&id, sizeof id, 1, file) != 1) fail(path, "rank 0 has not written it");
  fclose(file);
  const int status = sweep(options, rank, launcher_says({"WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_NTASKS"}),
                           launcher_says({"LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID"}), id, nullptr);
  if (rank == 0) unlink(path);
  return status;
}

static Options parse(int count, char** arguments) {
  const option known[] = {{"ranks", 1, 0, 'r'}, {"as-hosts", 0, 0, 'h'}, {"id-file", 1, 0, 'i'}, {"ops", 1, 0, 'o'},        {"min", 1, 0, 'b'},
                          {"max", 1, 0, 'e'},   {"factor", 1, 0, 'f'},   {"iterations", 1, 0, 'n'}, {}};
  const auto number = [](long least) {
    char* end;
    const long value = strtol(optarg, &end, 10);
    if (*end || end == optarg || value < least) fail(optarg, "not a whole number, or too small");
    return value;
  };
  Options options;
  for (int letter; (letter = getopt_long(count, arguments, "", known, nullptr)) != -1;) {
    if (letter == 'r') options.ranks = number(1);
    else if (letter == 'h') options.as_hosts = true;
    else if (letter == 'i') options.id_file = optarg;
    else if (letter == 'o') options.ops = optarg;
    else if (letter == 'b') options.min = number(1);
    else if (letter == 'e') options.max = number(1);
    else if (letter == 'f') options.factor = number(2);
    else if (letter == 'n') options.iterations = number(0);
    else fail("usage", kUsage);
  }
  if (optind < count || options.min > options.max) fail("usage", kUsage);
  chosen_operations(options.ops);
  return options;
}

int main(int count, char** arguments) {
  const Options options = parse(count, arguments);
  struct Meeting {
    int devices;
    ncclUniqueId id;
    volatile bool has_id;
    int finished;
  }* meeting = static_cast<Meeting*>(share(sizeof(Meeting)));
  if (run_ranks(1, [&](int) { return (meeting->devices = device_count()) == 0; })) fail("nccl_sweep", "there is no GPU");
  if (!options.id_file.empty()) return join_job(options);
  const int ranks = options.ranks ? options.ranks : meeting->devices;
  return run_ranks(ranks, [&](int rank) {
    // NCCL refuses two ranks on one GPU of one host.
    if (options.as_hosts || ranks > meeting->devices) setenv("NCCL_HOSTID", ("rank" + std::to_string(rank)).c_str(), 1);
    if (rank == 0) {
      CHECK_NCCL(ncclGetUniqueId(&meeting->id));
      __sync_synchronize();
      meeting->has_id = true;
    }
    while (!meeting->has_id) usleep(1000);
    __sync_synchronize();
    return sweep(options, rank, ranks, rank, meeting->id, &meeting->finished);
  });
}
