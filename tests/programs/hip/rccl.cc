// A stand-in for librccl, whose all-reduce of N elements takes N milliseconds. With WITH_PLUGIN it tells the profiler
// plugin, in the words of ABI v4, and with times in ticks as RCCL does.
#include <dlfcn.h>
#include <unistd.h>

#include "device.h"

struct Plugin {
  const char* name;
  int (*init)(void**, int*, const char*, uint64_t, int, int, int, void (*)(int, unsigned long, const char*, int, const char*, ...));
  int (*start)(void*, void**, uint64_t*);
  int (*stop)(void*);
  int (*state)(void*, int, uint64_t*);
  int (*finalize)(void*);
};
struct Id {
  char bytes[128];
};
struct Launch {
  size_t count;
  void* task;
};

static Plugin* plugin;
static void* context;
static int mask, device;

static void log(int, unsigned long, const char*, int, const char*, ...) {}

static void kernel(void* data) {
  const Launch* launch = static_cast<Launch*>(data);
  uint64_t words[16] = {0x40, uint64_t(launch->task), 0, 0, cclscope::detail::ticks()};
  usleep(launch->count * 1000);
  uint64_t end = cclscope::detail::ticks();
  void* channel = nullptr;
  if (launch->task && (mask & 0x40)) plugin->start(context, &channel, words);
  if (channel) plugin->state(channel, 22, &end), plugin->stop(channel);
}

extern "C" {
int ncclGetVersion(int* version) { return *version = getenv("WITH_PLUGIN") ? 22707 : 22105, 0; }
int ncclCommUserRank(void*, int* rank) { return *rank = 0, 0; }
int ncclCommGetAsyncError(void*, int* state) { return *state = 0, 0; }
int ncclCommCount(void*, int* size) { return *size = 2, 0; }
int ncclCommCuDevice(void*, int* ordinal) { return *ordinal = device, 0; }
int ncclCommDestroy(void*) { return plugin ? plugin->finalize(context) : 0; }

int ncclCommInitRank(void** comm, int size, Id, int rank) {
  *comm = &context;
  if (hipGetDevice(&device) != hipSuccess || !getenv("WITH_PLUGIN")) return 0;
  plugin = static_cast<Plugin*>(dlsym(dlopen(getenv("NCCL_PROFILER_PLUGIN"), RTLD_NOW), "ncclProfiler_v4"));
  return plugin->init(&context, &mask, "", 0xabc, 1, size, rank, log);
}

int ncclAllReduce(const void* in, void* out, size_t count, int, int, void*, hipStream_t stream) {
  static uint64_t seq;
  void *group = nullptr, *task = nullptr;
  if (plugin) {
    uint64_t words[16] = {1};
    plugin->start(context, &group, words);
    uint64_t coll[16] = {2, uint64_t(group), 0, seq++, uint64_t("AllReduce"), uint64_t(in), uint64_t(out), count, 0, uint64_t("ncclFloat32"), 1, uint64_t("RING"), uint64_t("SIMPLE")};
    plugin->start(context, &task, coll);
    for (void* event : {task, group}) event && plugin->stop(event);
  }
  return hipLaunchHostFunc(stream, kernel, new Launch{count, task});
}
}
