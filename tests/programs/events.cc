// Prints what CUDA answers when events are used rightly and wrongly, one case on each line. It needs two GPUs.
#include <cuda_runtime_api.h>

#include <atomic>
#include <cstdio>
#include <thread>

static cudaStream_t new_stream() {
  cudaStream_t stream;
  cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
  return stream;
}

static cudaEvent_t recorded_event(cudaStream_t stream, unsigned flags = cudaEventDisableTiming) {
  cudaEvent_t event;
  cudaEventCreateWithFlags(&event, flags);
  cudaEventRecord(event, stream);
  return event;
}

static cudaError_t end_capture(cudaStream_t stream) {
  cudaGraph_t graph;
  return cudaStreamEndCapture(stream, &graph);
}

static void query_behind_work() {
  static std::atomic<bool> released{false};
  cudaStream_t stream = new_stream();
  auto wait_for_release = [](void*) {
    while (!released) std::this_thread::yield();
  };
  cudaLaunchHostFunc(stream, wait_for_release, nullptr);
  cudaEvent_t event = recorded_event(stream);
  cudaError_t before = cudaEventQuery(event);
  released = true;
  cudaStreamSynchronize(stream);
  printf("query before and after the work: %d %d\n", before, cudaEventQuery(event));
}

static void elapsed_time(const char* kind, unsigned flags) {
  cudaStream_t stream = new_stream();
  cudaEvent_t start = recorded_event(stream, flags);
  cudaEvent_t end = recorded_event(stream, flags);
  cudaEventSynchronize(end);
  float milliseconds;
  printf("elapsed time of %s events: %d\n", kind, cudaEventElapsedTime(&milliseconds, start, end));
}

static void record_on_another_device() {
  cudaEvent_t event = recorded_event(new_stream());
  cudaSetDevice(1);
  printf("record on another device: %d\n", cudaEventRecord(event, new_stream()));
  cudaSetDevice(0);
}

static void query_captured_event() {
  cudaStream_t stream = new_stream();
  cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed);
  cudaError_t query = cudaEventQuery(recorded_event(stream));
  printf("query of a captured event, end of the capture: %d %d\n", query, end_capture(stream));
}

static void query_from_another_thread(cudaStreamCaptureMode capture_mode, cudaStreamCaptureMode thread_mode) {
  const char* names[] = {"global", "thread-local", "relaxed"};
  cudaStream_t stream = new_stream();
  cudaEvent_t event = recorded_event(new_stream());
  cudaEventSynchronize(event);
  cudaStreamBeginCapture(stream, capture_mode);
  cudaError_t query;
  std::thread([&] {
    cudaStreamCaptureMode exchanged = thread_mode;
    cudaThreadExchangeStreamCaptureMode(&exchanged);
    query = cudaEventQuery(event);
  }).join();
  printf("%s capture, query by a %s thread: %d %d\n", names[capture_mode], names[thread_mode], query,
         end_capture(stream));
}

int main() {
  query_behind_work();
  elapsed_time("timing", cudaEventDefault);
  elapsed_time("plain", cudaEventDisableTiming);
  record_on_another_device();
  query_captured_event();
  query_from_another_thread(cudaStreamCaptureModeGlobal, cudaStreamCaptureModeGlobal);
  query_from_another_thread(cudaStreamCaptureModeGlobal, cudaStreamCaptureModeRelaxed);
  query_from_another_thread(cudaStreamCaptureModeThreadLocal, cudaStreamCaptureModeGlobal);
}
