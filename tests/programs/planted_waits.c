// planted_waits FAULT STEPS BYTES: four ranks with one all-reduce in each step, and one fault inside it or `none`.
// With AS_HOSTS=1 the ranks talk over sockets, which the faults of links and proxies need.
//
//   slow-link     what rank 1 sends to rank 2 is held back
//   slow-socket   the same on only one of the link's two channels
//   slow-proxy    rank 2's proxy thread sleeps where it would yield
//   slow-channel  on every GPU, the block of channel 1 stores slowly
//   slow-rank     on rank 2's GPU, all blocks do
//   late-rank     rank 2 calls late
//
// The program stands between NCCL and the C library, and the virtual GPU does the rest. cclscope knows of neither.

#define _GNU_SOURCE
#include <cuda_runtime_api.h>
#include <errno.h>
#include <nccl.h>
#include <netinet/in.h>
#include <sched.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { RANKS = 4, SENDER = 1, CULPRIT = 2, PORTS = 1 << 16, DESCRIPTORS = 1024 };
enum { DELAY_US = 250000, LATE_US = 2000000, LIMIT_SECONDS = 300 };
// The messages that announce a transfer are shorter.
enum { LEAST_DATA_BYTES = 256 };

struct Shared {
  ncclUniqueId id;
  volatile bool has_id;
  volatile bool is_port_of_culprit[PORTS];
};

static struct Shared* shared;
static int rank;
static const char* fault;
// The first all-reduce makes the connections, and has no fault of the network.
static volatile bool is_connected;
static __thread bool uses_sockets;

#define CHECK(call)                                         \
  do {                                                      \
    if (call) {                                             \
      fprintf(stderr, "rank %d: %s failed\n", rank, #call); \
      exit(1);                                              \
    }                                                       \
  } while (0)

static bool is_planted(const char* name) { return strcmp(fault, name) == 0; }

static double now_us(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1e6 + time.tv_nsec / 1e3;
}

int listen(int socket, int backlog) {
  struct sockaddr_in6 address = {0};
  socklen_t size = sizeof address;
  getsockname(socket, (struct sockaddr*)&address, &size);
  shared->is_port_of_culprit[address.sin6_port] = rank == CULPRIT;
  return syscall(SYS_listen, socket, backlog);
}

static bool leads_to_culprit(int socket) {
  struct sockaddr_in6 address = {0};
  socklen_t size = sizeof address;
  return getpeername(socket, (struct sockaddr*)&address, &size) == 0 && shared->is_port_of_culprit[address.sin6_port];
}

static bool is_slow(int socket) {
  static int first_socket = -1;
  if (!is_connected || rank != SENDER || socket >= DESCRIPTORS || !leads_to_culprit(socket)) return false;
  if (first_socket < 0) first_socket = socket;
  return is_planted("slow-link") || (is_planted("slow-socket") && socket == first_socket);
}

// A slow socket is full for a while before each transfer, so the proxy goes on with its other connections.
ssize_t send(int socket, const void* data, size_t bytes, int flags) {
  static double free_from[DESCRIPTORS];
  uses_sockets = true;
  if (bytes >= LEAST_DATA_BYTES && is_slow(socket)) {
    if (free_from[socket] == 0) free_from[socket] = now_us() + DELAY_US;
    if (now_us() < free_from[socket]) {
      errno = EAGAIN;
      return -1;
    }
    free_from[socket] = 0;
  }
  return sendto(socket, data, bytes, flags, NULL, 0);
}

// Healthy proxies rest briefly, so that the job leaves the cores to its kernels.
int sched_yield(void) {
  if (!uses_sockets) return syscall(SYS_sched_yield);
  return usleep(is_connected && rank == CULPRIT && is_planted("slow-proxy") ? DELAY_US : 1000);
}

static void plant_in_gpu(void) {
  setenv("VGPU_SLOW_US", "200000", 0);
  if (is_planted("slow-channel")) setenv("VGPU_SLOW_BLOCKS", "2", 1);
  if (is_planted("slow-rank") && rank == CULPRIT) setenv("VGPU_SLOW_BLOCKS", "-1", 1);
}

static ncclComm_t join(void) {
  char host[16];
  snprintf(host, sizeof host, "host%d", rank);
  if (getenv("AS_HOSTS")) setenv("NCCL_HOSTID", host, 1);
  if (rank == 0) {
    CHECK(ncclGetUniqueId(&shared->id));
    __sync_synchronize();
    shared->has_id = true;
  }
  while (!shared->has_id) usleep(1000);
  __sync_synchronize();
  ncclComm_t comm;
  CHECK(cudaSetDevice(rank));
  CHECK(ncclCommInitRank(&comm, RANKS, shared->id, rank));
  return comm;
}

static void train(int steps, size_t bytes) {
  plant_in_gpu();
  ncclComm_t comm = join();
  cudaStream_t stream;
  float* input;
  float* output;
  CHECK(cudaStreamCreate(&stream));
  CHECK(cudaMalloc((void**)&input, bytes));
  CHECK(cudaMalloc((void**)&output, bytes));
  for (int step = 0; step < steps; step++) {
    if (step > 0 && rank == CULPRIT && is_planted("late-rank")) usleep(LATE_US);
    CHECK(ncclAllReduce(input, output, bytes / sizeof(float), ncclFloat, ncclSum, comm, stream));
    CHECK(cudaStreamSynchronize(stream));
    is_connected = true;
  }
  is_connected = false;
  CHECK(ncclCommDestroy(comm));
}

int main(int count, char** arguments) {
  CHECK(count != 4);
  fault = arguments[1];
  shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  CHECK(shared == MAP_FAILED);
  setenv("NCCL_MIN_NCHANNELS", "2", 0);
  setenv("NCCL_MAX_NCHANNELS", "2", 0);
  // Small collectives then use both channels too.
  setenv("NCCL_THREAD_THRESHOLDS", "1 1 1 1 1 1", 0);
  setenv("CCLSCOPE_BURST_EVERY", "1", 0);
  for (rank = 0; rank < RANKS; rank++) {
    if (fork() == 0) {
      alarm(LIMIT_SECONDS);
      train(atoi(arguments[2]), atol(arguments[3]));
      return 0;
    }
  }
  int status;
  bool has_failed = false;
  while (wait(&status) > 0) has_failed |= status != 0;
  return has_failed;
}
