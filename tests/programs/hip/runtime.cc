// A stand-in for libamdhip64, with the signatures of HIP's own header. A stream is a thread. It has two devices, and
// aborts on what HIP would refuse.
#include <unistd.h>

#include <atomic>
#include <condition_variable>
#include <cstdio>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <thread>
#include <utility>

#include "device.h"

#undef __global__
#define __global__
#define __threadfence_system() __sync_synchronize()
#define atomicAdd __sync_fetch_and_add
#include <runtime.hip>

#define REQUIRE(condition) ((condition) ? (void)0 : (fprintf(stderr, "HIP: %s: not %s\n", __func__, #condition), abort()))

static thread_local int device;
static thread_local hipStreamCaptureMode capture_mode = hipStreamCaptureModeGlobal;
static std::mutex& lock = *new std::mutex;
static auto& changed = *new std::condition_variable;
// What a kernel may touch: the ends, by the starts.
static auto& mapped = *new std::map<uint64_t, uint64_t>;

struct ihipStream_t {
  int device;
  std::deque<std::function<void()>> work;
  std::atomic<hipStreamCaptureStatus> capture{hipStreamCaptureStatusNone};
  std::atomic<bool> is_destroyed{false};
};
struct ihipEvent_t {
  int device;
  hipStream_t stream;
  std::atomic<int> pending{0};
};
struct ihipModule_t {
  int device;
  std::string image;
};
struct ihipModuleSymbol_t {
  int device;
  bool is_clock;
};

static hipError_t queue(hipStream_t stream, std::function<void()> work) {
  std::lock_guard<std::mutex> held(lock);
  stream->work.push_back(work);
  changed.notify_all();
  return hipSuccess;
}

static hipError_t map(void* start, size_t size) {
  REQUIRE(capture_mode == hipStreamCaptureModeRelaxed);
  std::lock_guard<std::mutex> held(lock);
  mapped[uint64_t(start)] = uint64_t(start) + size;
  return hipSuccess;
}

static bool is_mapped(uint64_t address) {
  std::lock_guard<std::mutex> held(lock);
  auto next = mapped.upper_bound(address);
  return next != mapped.begin() && address < (--next)->second;
}

hipError_t hipGetDevice(int* ordinal) { return *ordinal = device, hipSuccess; }
hipError_t hipSetDevice(int ordinal) { return ordinal & ~1 ? hipErrorInvalidDevice : (device = ordinal, hipSuccess); }
static thread_local hipError_t last_error;
hipError_t hipGetLastError() { return std::exchange(last_error, hipSuccess); }
hipError_t hipThreadExchangeStreamCaptureMode(hipStreamCaptureMode* mode) { return std::swap(*mode, capture_mode), hipSuccess; }
hipError_t hipDeviceGetName(char* name, int size, hipDevice_t) { return snprintf(name, size, "Stand-in MI"), hipSuccess; }
hipError_t hipDeviceGetPCIBusId(char* id, int size, int ordinal) { return snprintf(id, size, "0000:c%d:00.0", ordinal), hipSuccess; }
hipError_t hipMalloc(void** memory, size_t size) { return map(*memory = calloc(size, 1), size); }
hipError_t hipLaunchHostFunc(hipStream_t stream, hipHostFn_t function, void* data) { return queue(stream, [=] { function(data); }); }

hipError_t hipDeviceGetAttribute(int* value, hipDeviceAttribute_t attribute, int) {
  // hipDeviceAttributeWallClockRate, which is newer than some headers.
  return attribute == hipDeviceAttributeFineGrainSupport + 1 ? (*value = 100000, hipSuccess) : hipErrorInvalidValue;
}

hipError_t hipHostRegister(void* memory, size_t size, unsigned flags) {
  REQUIRE(flags == (hipHostRegisterPortable | hipHostRegisterMapped) && !is_mapped(uint64_t(memory)));
  REQUIRE((uint64_t(memory) | size) % getpagesize() == 0);
  return getenv("HIP_PINS_NOTHING") ? last_error = hipErrorOutOfMemory : map(memory, size);
}

hipError_t hipHostGetDevicePointer(void** on_device, void* memory, unsigned flags) {
  REQUIRE(flags == 0 && is_mapped(uint64_t(memory)));
  return *on_device = memory, hipSuccess;
}

hipError_t hipMemcpyHtoDAsync(hipDeviceptr_t to, void* from, size_t size, hipStream_t stream) {
  REQUIRE(is_mapped(uint64_t(to) + size - 1));
  return queue(stream, [=] { memcpy(to, from, size); });
}

static hipError_t create_stream(hipStream_t* made, unsigned flags) {
  REQUIRE(flags == hipStreamNonBlocking);
  std::thread([stream = *made = new ihipStream_t{device, {}}] {
    for (std::unique_lock<std::mutex> held(lock);; stream->work.pop_front(), changed.notify_all()) {
      changed.wait(held, [&] { return !stream->work.empty(); });
      const auto work = stream->work.front();
      held.unlock(), work(), held.lock();
    }
  }).detach();
  return hipSuccess;
}

// Streams of the usual priority are dealt out to the hardware queues in turn, so the job must be the only one to make any.
hipError_t hipStreamCreateWithFlags(hipStream_t* made, unsigned flags) {
  REQUIRE(capture_mode == hipStreamCaptureModeGlobal);
  return create_stream(made, flags);
}

constexpr int kLowestPriority = 1;
hipError_t hipDeviceGetStreamPriorityRange(int* lowest, int* highest) { return *lowest = kLowestPriority, *highest = -1, hipSuccess; }

hipError_t hipStreamCreateWithPriority(hipStream_t* made, unsigned flags, int priority) {
  REQUIRE(priority == kLowestPriority);
  return create_stream(made, flags);
}

hipError_t hipStreamDestroy(hipStream_t stream) { return stream->is_destroyed = true, hipSuccess; }
hipError_t hipStreamBeginCapture(hipStream_t stream, hipStreamCaptureMode) { return stream->capture = hipStreamCaptureStatusActive, hipSuccess; }

hipError_t hipStreamEndCapture(hipStream_t stream, hipGraph_t*) {
  const bool is_whole = stream->capture.exchange(hipStreamCaptureStatusNone) == hipStreamCaptureStatusActive;
  return is_whole ? hipSuccess : hipErrorStreamCaptureInvalidated;
}

hipError_t hipStreamIsCapturing(hipStream_t stream, hipStreamCaptureStatus* status) {
  if (stream->is_destroyed) return last_error = hipErrorContextIsDestroyed;
  return *status = stream->capture, hipSuccess;
}

hipError_t hipEventCreateWithFlags(hipEvent_t* event, unsigned flags) {
  REQUIRE(flags == hipEventDisableTiming);
  return *event = new ihipEvent_t{device, nullptr}, hipSuccess;
}

hipError_t hipEventRecord(hipEvent_t event, hipStream_t stream) {
  REQUIRE(event->device == stream->device && stream->capture == hipStreamCaptureStatusNone);
  event->stream = stream;
  event->pending++;
  return queue(stream, [=] { event->pending--; });
}

// As from ROCm 6.3, it looks at the event's stream. It takes its time first, so that a race with the job shows.
hipError_t hipEventQuery(hipEvent_t event) {
  usleep(1000);
  REQUIRE(!event->stream->is_destroyed);
  hipStreamCaptureStatus active = hipStreamCaptureStatusActive;
  if (event->stream->capture.compare_exchange_strong(active, hipStreamCaptureStatusInvalidated)) return hipErrorCapturedEvent;
  return event->pending ? last_error = hipErrorNotReady : hipSuccess;
}

hipError_t hipStreamSynchronize(hipStream_t stream) {
  std::unique_lock<std::mutex> held(lock);
  changed.wait(held, [&] { return stream->work.empty(); });
  return hipSuccess;
}

// An offload bundle: its entries, each with an offset, a size and a name.
hipError_t hipModuleLoadData(hipModule_t* module, const void* image) {
  const char *start = static_cast<const char*>(image), *next = start + 24;
  REQUIRE(memcmp(start, "__CLANG_OFFLOAD_BUNDLE__", 24) == 0);
  const auto word = [&](uint64_t value = 0) { return memcpy(&value, next, 8), next += 8, value; };
  for (uint64_t left = word(); left > 0; left--) {
    const uint64_t offset = word(), size = word(), length = word();
    if (std::string(next, length).find("gfx90a") != std::string::npos) return *module = new ihipModule_t{device, {start + offset, size}}, hipSuccess;
    next += length;
  }
  return hipErrorNoBinaryForGpu;
}

hipError_t hipModuleGetFunction(hipFunction_t* function, hipModule_t module, const char* name) {
  REQUIRE(module->image.find(name + std::string(".kd")) != std::string::npos);
  return *function = new ihipModuleSymbol_t{module->device, strcmp(name, "cclscope_clock") == 0}, hipSuccess;
}

hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned a, unsigned b, unsigned c, unsigned d, unsigned e, unsigned f,
                                 unsigned shared, hipStream_t stream, void** arguments, void** extra) {
  REQUIRE(a * b * c * d * e * f == 1 && shared == 0 && !extra && function->device == device && stream->device == device);
  const auto wide = [&](int index) { return *static_cast<uint64_t*>(arguments[index]); };
  const auto narrow = [&](int index) { return *static_cast<uint32_t*>(arguments[index]); };
  REQUIRE(is_mapped(wide(0)) && (function->is_clock || is_mapped(wide(1))));
  if (function->is_clock) return queue(stream, std::bind(cclscope_clock, (uint64_t*)wide(0)));
  return queue(stream, std::bind(cclscope_stamp, wide(0), (uint32_t*)wide(1), (uint32_t*)wide(2), narrow(3), narrow(4), narrow(5)));
}
