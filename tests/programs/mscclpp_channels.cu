// Two ranks of MSCCL++ 0.10 pass data over a memory channel, and then through the proxy.
#include <mscclpp/core.hpp>
#include <mscclpp/gpu_utils.hpp>
#include <mscclpp/memory_channel.hpp>
#include <mscclpp/port_channel.hpp>

#include "ranks.h"

constexpr size_t kBytes = 4096, kCount = kBytes / sizeof(int);

// In place of the library's own, which looks for the GPU under /sys.
namespace mscclpp {
int getDeviceNumaNode(int) { return -1; }
}

// The last three quarters of a buffer each end up with the other rank's first.
__global__ void exchange(mscclpp::MemoryChannelDeviceHandle memory, mscclpp::PortChannelDeviceHandle port) {
  memory.put(kBytes, 0, kBytes, threadIdx.x, blockDim.x);
  memory.get(2 * kBytes, 0, kBytes, threadIdx.x, blockDim.x);
  __syncthreads();
  if (threadIdx.x != 0) return;
  memory.signal();
  memory.wait();
  port.put(3 * kBytes, 0, kBytes);
  port.signal();
  port.flush();
  port.wait();
}

static int run_rank(int rank, const std::string& address) {
  setenv("RANK", rank ? "1" : "0", 1);
  CHECK_GPU(cudaSetDevice(rank));
  auto bootstrap = std::make_shared<mscclpp::TcpBootstrap>(rank, 2);
  bootstrap->initialize(address);
  mscclpp::Communicator comm(bootstrap);
  const auto transport = mscclpp::Transport::CudaIpc;
  auto connection = comm.connect({transport, {mscclpp::DeviceType::GPU, rank}}, 1 - rank).get();
  auto for_memory = comm.buildSemaphore(connection, 1 - rank).get(), for_port = comm.buildSemaphore(connection, 1 - rank).get();

  std::vector<int> values(4 * kCount, rank + 1);
  void* buffer = allocate(4 * kBytes);
  copy(buffer, values.data(), 4 * kBytes);
  auto own = comm.registerMemory(buffer, 4 * kBytes, transport);
  comm.sendMemory(own, 1 - rank);
  auto theirs = comm.recvMemory(1 - rank).get();
  mscclpp::MemoryChannel memory(for_memory, theirs, own);
  mscclpp::ProxyService proxy;
  auto port = proxy.portChannel(proxy.addSemaphore(for_port), proxy.addMemory(theirs), proxy.addMemory(own));
  proxy.startProxy();
  bootstrap->barrier();

  cudaStream_t stream;
  CHECK_GPU(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  exchange<<<1, 64, 0, stream>>>(memory.deviceHandle(), port.deviceHandle());
  CHECK_GPU(cudaStreamSynchronize(stream));
  bootstrap->barrier();
  proxy.stopProxy();
  copy(values.data(), buffer, 4 * kBytes);
  for (size_t i = kCount; i < values.size(); i++) {
    if (values[i] != 2 - rank) fail("mscclpp_channels", "an element is wrong");
  }
  return 0;
}

int main(int, char** arguments) {
  return run_ranks(2, [&](int rank) { return run_rank(rank, arguments[1]); });
}
