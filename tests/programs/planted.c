// planted JOB FAULT STEPS: four ranks whose work is sleeps, with one planted fault or `none`.
// Rank 0 prints the mean of its steps after the first.
//
//   data       a reduce-scatter and an all-gather in each step. Faults: late-host, slow-gpu, jitter
//   overlap    gradient buckets are all-reduced on a second stream during the backward pass. Faults: as in data
//   pipeline   four stages, with all forward passes and then all backward passes. Fault: slow-stage
//   experts    two all-to-alls around each rank's expert. Fault: hot-expert
//
// The host queues a whole step and then waits for it, as a job does that reads its loss.

#include <cuda_runtime_api.h>
#include <nccl.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { RANKS = 4, CULPRIT = 2, MICROBATCHES = 4, BUCKETS = 4, FLOATS = 256, MOST_FLOATS = 4096 };
enum { LIMIT_SECONDS = 300 };

static int rank;
static const char* fault;
static ncclComm_t comm;
static cudaStream_t stream;
static cudaStream_t gradient_stream;
static cudaEvent_t event;
static float* input;
static float* output;

#define CHECK(call)                                         \
  do {                                                      \
    if (call) {                                             \
      fprintf(stderr, "rank %d: %s failed\n", rank, #call); \
      exit(1);                                              \
    }                                                       \
  } while (0)

static bool is_planted(const char* name) { return strcmp(fault, name) == 0; }

static bool suffers(const char* name) { return is_planted(name) && rank == CULPRIT; }

static double now_us(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1e6 + time.tv_nsec / 1e3;
}

static void work_on_host(int millis) { usleep(millis * 1000); }

static void sleep_on_stream(void* millis) { work_on_host((intptr_t)millis); }

static void work_on_gpu(int millis) {
  if (suffers("slow-gpu")) millis = millis * 18 / 10;
  CHECK(cudaLaunchHostFunc(stream, sleep_on_stream, (void*)(intptr_t)millis));
}

static void all_reduce(void) { CHECK(ncclAllReduce(input, output, FLOATS, ncclFloat, ncclSum, comm, stream)); }

static void load_data(int step) {
  static const int turns[] = {1, 3, 0, 2, 3, 1, 2, 0};
  bool is_late = suffers("late-host") || (is_planted("jitter") && turns[step % 8] == rank);
  work_on_host(is_late ? 750 : 50);
}

static void data_step(int step) {
  load_data(step);
  work_on_gpu(800);
  CHECK(ncclReduceScatter(input, output, FLOATS, ncclFloat, ncclSum, comm, stream));
  work_on_gpu(200);
  CHECK(ncclAllGather(input, output, FLOATS, ncclFloat, comm, stream));
}

static void make_wait(cudaStream_t waiting, cudaStream_t awaited) {
  CHECK(cudaEventRecord(event, awaited));
  CHECK(cudaStreamWaitEvent(waiting, event, 0));
}

static void overlap_step(int step) {
  load_data(step);
  work_on_gpu(500);
  for (int bucket = 1; bucket <= BUCKETS; bucket++) {
    work_on_gpu(250);
    make_wait(gradient_stream, stream);
    CHECK(ncclAllReduce(input, output, bucket * FLOATS, ncclFloat, ncclSum, comm, gradient_stream));
  }
  make_wait(stream, gradient_stream);
  work_on_gpu(100);
}

static void pass(int from, int to, int millis) {
  if (from >= 0 && from < RANKS) CHECK(ncclRecv(output, FLOATS, ncclFloat, from, comm, stream));
  work_on_gpu(suffers("slow-stage") ? 2 * millis : millis);
  if (to >= 0 && to < RANKS) CHECK(ncclSend(input, FLOATS, ncclFloat, to, comm, stream));
}

static void pipeline_step(void) {
  for (int microbatch = 0; microbatch < MICROBATCHES; microbatch++) pass(rank - 1, rank + 1, 100);
  for (int microbatch = 0; microbatch < MICROBATCHES; microbatch++) pass(rank + 1, rank - 1, 200);
  all_reduce();
}

// The floats that an expert gets from each rank. The hot expert's are taken from the others.
static int tokens_of(int expert) {
  if (!is_planted("hot-expert")) return FLOATS;
  return expert == CULPRIT ? FLOATS * 5 / 2 : FLOATS / 2;
}

enum Direction { TO_EXPERTS, FROM_EXPERTS };

static void all_to_all(enum Direction direction) {
  CHECK(ncclGroupStart());
  for (int peer = 0; peer < RANKS; peer++) {
    int offset = peer * MOST_FLOATS / RANKS;
    CHECK(ncclSend(input + offset, tokens_of(direction == TO_EXPERTS ? peer : rank), ncclFloat, peer, comm, stream));
    CHECK(ncclRecv(output + offset, tokens_of(direction == TO_EXPERTS ? rank : peer), ncclFloat, peer, comm, stream));
  }
  CHECK(ncclGroupEnd());
}

// Its step is long, because the CPU time of an all-to-all varies most with the machine's load.
static void experts_step(void) {
  work_on_gpu(1200);
  all_to_all(TO_EXPERTS);
  work_on_gpu(1500 * tokens_of(rank) / FLOATS);
  all_to_all(FROM_EXPERTS);
  work_on_gpu(900);
  all_reduce();
}

static void train(const char* job, int steps) {
  double second_step_began = 0;
  for (int step = 0; step < steps; step++) {
    if (step == 1) second_step_began = now_us();
    if (strcmp(job, "data") == 0) data_step(step);
    if (strcmp(job, "overlap") == 0) overlap_step(step);
    if (strcmp(job, "pipeline") == 0) pipeline_step();
    if (strcmp(job, "experts") == 0) experts_step();
    CHECK(cudaStreamSynchronize(stream));
  }
  if (rank == 0) printf("step_us %.0f\n", (now_us() - second_step_began) / (steps - 1));
}

// Rank 0 makes the communicator's id, and writes it to the pipe once for each other rank.
static void join(const int pipe_ends[2]) {
  ncclUniqueId id;
  if (rank == 0) {
    CHECK(ncclGetUniqueId(&id));
    for (int peer = 1; peer < RANKS; peer++) CHECK(write(pipe_ends[1], &id, sizeof id) != sizeof id);
  } else {
    CHECK(read(pipe_ends[0], &id, sizeof id) != sizeof id);
  }
  CHECK(cudaSetDevice(rank));
  CHECK(cudaStreamCreate(&stream));
  CHECK(cudaStreamCreate(&gradient_stream));
  CHECK(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
  CHECK(cudaMalloc((void**)&input, MOST_FLOATS * sizeof(float)));
  CHECK(cudaMalloc((void**)&output, MOST_FLOATS * sizeof(float)));
  CHECK(ncclCommInitRank(&comm, RANKS, id, rank));
}

int main(int count, char** arguments) {
  CHECK(count != 4);
  fault = arguments[2];
  // Interpreting NCCL's kernels takes CPU time, which varies with the machine's load. Small kernels take the least.
  setenv("NCCL_MAX_NCHANNELS", "1", 0);
  setenv("NCCL_MAX_P2P_NCHANNELS", "1", 0);
  setenv("NCCL_NTHREADS", "128", 0);
  int pipe_ends[2];
  CHECK(pipe(pipe_ends));
  for (rank = 0; rank < RANKS; rank++) {
    if (fork() == 0) {
      alarm(LIMIT_SECONDS);
      join(pipe_ends);
      train(arguments[1], atoi(arguments[3]));
      CHECK(ncclCommDestroy(comm));
      return 0;
    }
  }
  int status;
  bool has_failed = false;
  while (wait(&status) > 0) has_failed |= status != 0;
  return has_failed;
}
