// While an all-reduce is pending on a stream, the job captures on that stream, and then destroys another such stream.
#include <unistd.h>

#include "device.h"

struct Id {
  char bytes[128];
};
extern "C" int ncclCommInitRank(void**, int, Id, int), ncclCommDestroy(void*);
extern "C" int ncclAllReduce(const void*, void*, size_t, int, int, void*, hipStream_t);

int main() {
  constexpr int kFloat = 7, kSum = 0;
  hipStream_t stream;
  void* comm;
  float data;
  int failed = hipStreamCreateWithFlags(&stream, hipStreamNonBlocking) || ncclCommInitRank(&comm, 2, {}, 0);
  for (int round = 0; round < 20; round++) {
    hipGraph_t graph;
    failed |= ncclAllReduce(&data, &data, 5, kFloat, kSum, comm, stream) || hipStreamBeginCapture(stream, hipStreamCaptureModeGlobal);
    usleep(10000);
    failed |= hipStreamEndCapture(stream, &graph);
  }
  failed |= ncclAllReduce(&data, &data, 1, kFloat, kSum, comm, stream) || hipStreamSynchronize(stream) || hipStreamDestroy(stream);

  failed |= hipStreamCreateWithFlags(&stream, hipStreamNonBlocking);
  failed |= ncclAllReduce(&data, &data, 1000, kFloat, kSum, comm, stream);
  usleep(200000);
  failed |= hipStreamDestroy(stream);
  usleep(50000);
  return failed || hipGetLastError() || ncclCommDestroy(comm);
}
