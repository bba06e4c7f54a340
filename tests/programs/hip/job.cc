// On the second device: three all-reduces, and then a kernel with a probe, each inside a span on the host.
#include <unistd.h>

#include "device.h"

struct Id {
  char bytes[128];
};
extern "C" int ncclCommInitRank(void**, int, Id, int), ncclCommDestroy(void*);
extern "C" int ncclAllReduce(const void*, void*, size_t, int, int, void*, hipStream_t);

static void kernel(void* recorder) {
  cclscope::Probe probe(*static_cast<cclscope::Recorder*>(recorder), 0);
  CCLSCOPE_SPAN(probe, "mine");
  usleep(40000);
}

int main() {
  hipStream_t stream;
  void* comm;
  int failed = hipSetDevice(1) || hipStreamCreateWithFlags(&stream, hipStreamNonBlocking) || ncclCommInitRank(&comm, 2, {}, 0);
  cclscope::Recorder recorder = cclscope::recorder(stream, 1, CCLSCOPE_BACKEND_HIP);
  for (size_t count = 10; count <= 40; count += 10) {
    CCLSCOPE_HOST_SPAN("step");
    usleep(20000);
    failed |= count < 40 ? ncclAllReduce(&count, &count, count, 7, 0, comm, stream) : hipLaunchHostFunc(stream, kernel, &recorder);
    failed |= hipStreamSynchronize(stream);
    usleep(20000);
  }
  int device;
  hipStreamCaptureMode mode = hipStreamCaptureModeGlobal;
  failed |= hipGetDevice(&device) || hipThreadExchangeStreamCaptureMode(&mode) || device != 1 || mode != hipStreamCaptureModeGlobal;
  return failed || hipGetLastError() || ncclCommDestroy(comm);
}
