// A training loop of one rank, as a framework reports it through the C API: steps CASE. The runtime is preloaded.
#define SAMPLES_CUDA
#include <cclscope/abi.h>
#include <dlfcn.h>
#include <nccl.h>
#include <unistd.h>

#include <string>

#include "gpu.h"

static const cclscope_api* api;
static cudaStream_t stream;
static ncclComm_t comm;
static float* buffer;

static void all_reduce(size_t count) {
  if (ncclAllReduce(buffer, buffer + 1024, count, ncclFloat, ncclSum, comm, stream) != ncclSuccess) fail("steps", "all-reduce");
}

// Each step takes the stream 200 ms, inside a span, and the host next to nothing.
static void run_ahead() {
  constexpr uint32_t kCompute = 0x80000001;
  api->name(kCompute, "compute");
  for (int step = 0; step < 4; step++) {
    api->step_on_stream(step, CCLSCOPE_BACKEND_CUDA, stream);
    api->host_begin(kCompute);
    api->stream_begin(CCLSCOPE_BACKEND_CUDA, stream);
    CHECK_GPU(cudaLaunchHostFunc(stream, [](void*) { usleep(200000); }, nullptr));
    api->stream_end();
    api->host_end(0);
    all_reduce(1);
  }
}

// An all-reduce of 1 element, then one of 2 after a start-up of 1.5 s, and one of 3 once `then` has happened.
template <typename Then>
static void start_slowly(Then then) {
  all_reduce(1);
  usleep(1500000);
  all_reduce(2);
  then();
  all_reduce(3);
}

static void replay_a_graph_twice() {
  cudaGraph_t graph;
  cudaGraphExec_t instance;
  CHECK_GPU(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  all_reduce(4);
  CHECK_GPU(cudaStreamEndCapture(stream, &graph));
  CHECK_GPU(cudaGraphInstantiate(&instance, graph, 0));
  for (int replay = 0; replay < 2; replay++) CHECK_GPU(cudaGraphLaunch(instance, stream));
}

// A capture in the strictest mode goes on while events of earlier work are pending, on its own stream too.
static void capture_while_pending() {
  CHECK_GPU(cudaLaunchHostFunc(stream, [](void*) { usleep(200000); }, nullptr));
  all_reduce(1);
  cudaGraph_t graph;
  CHECK_GPU(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  api->step_on_stream(0, CCLSCOPE_BACKEND_CUDA, stream);
  usleep(400000);
  CHECK_GPU(cudaStreamEndCapture(stream, &graph));
}

int main(int, char** arguments) {
  api = reinterpret_cast<decltype(&cclscope_get_api)>(dlsym(RTLD_DEFAULT, "cclscope_get_api"))(CCLSCOPE_ABI_VERSION);
  use_device(0);
  buffer = static_cast<float*>(allocate(8192));
  CHECK_GPU(cudaStreamCreate(&stream));
  if (ncclCommInitAll(&comm, 1, nullptr) != ncclSuccess) fail("steps", "no communicator");
  const std::string name = arguments[1];
  if (name == "run-ahead") run_ahead();
  if (name == "late-step") start_slowly([] { api->step(0); });
  if (name == "late-graph") start_slowly(replay_a_graph_twice);
  if (name == "late-calls") start_slowly([] { for (int call = 0; call < 100; call++) all_reduce(4); });
  if (name == "capture-while-pending") capture_while_pending();
  CHECK_GPU(cudaStreamSynchronize(stream));
}
