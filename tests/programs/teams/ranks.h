// Ranks as forked processes, each with a GPU. To the virtual GPU any memory is a device's, so they share one mapping,
// in which each has a region at the distance that NCCL's windows have.
#include <cuda_runtime.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>

#define REQUIRE(condition) ((condition) ? void() : (fprintf(stderr, "line %d: %s\n", __LINE__, #condition), exit(1)))

struct Ranks {
  static constexpr size_t REGION_BYTES = size_t(1) << 32;
  // The late rank is this late for each operation.
  static constexpr int LATE_MICROSECONDS = 150000;

  int rank = 0, size;
  char* memory;
  int meetings = 0;
  cudaStream_t stream = nullptr;

  // Returns in each rank. The parent exits when they have.
  explicit Ranks(int count) : size(count) {
    void* mapping = mmap(nullptr, size * REGION_BYTES + 4096, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    REQUIRE(mapping != MAP_FAILED);
    memory = static_cast<char*>(mapping);
    for (rank = 0; rank < size; rank++) {
      if (fork() != 0) continue;
      REQUIRE(cudaSetDevice(rank) == cudaSuccess && cudaStreamCreate(&stream) == cudaSuccess);
      return;
    }
    for (int status; wait(&status) > 0;) REQUIRE(status == 0);
    exit(0);
  }

  template <typename T = char>
  T* at(int owner, size_t offset) const {
    return reinterpret_cast<T*>(memory + owner * REGION_BYTES + offset);
  }

  // Waits for the rank's kernels, and then for all ranks.
  void meet() {
    REQUIRE(cudaStreamSynchronize(stream) == cudaSuccess);
    int* arrivals = at<int>(size, 0);
    __atomic_add_fetch(arrivals, 1, __ATOMIC_SEQ_CST);
    meetings++;
    while (__atomic_load_n(arrivals, __ATOMIC_SEQ_CST) < meetings * size) usleep(200);
  }

  // The same, after which the last rank but one is late.
  void start() {
    meet();
    if (rank == size - 2) usleep(LATE_MICROSECONDS);
  }

  template <typename Launch>
  cudaGraphExec_t capture(Launch launch) {
    cudaGraph_t graph;
    cudaGraphExec_t replayable;
    REQUIRE(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal) == cudaSuccess);
    launch();
    REQUIRE(cudaStreamEndCapture(stream, &graph) == cudaSuccess);
    REQUIRE(cudaGraphInstantiate(&replayable, graph, nullptr, nullptr, 0) == cudaSuccess);
    return replayable;
  }
};
