/* A collective library that does nothing. With WITH_PLUGIN it gives the profiler plugin the callbacks that NCCL 2.28 makes
 * for an all-reduce within a host. */
#include <dlfcn.h>
#include <stdint.h>
#include <stdlib.h>

enum { GROUP = 1, COLL = 2, GROUP_API = 0x100, COLL_API = 0x200, GROUP_START_DONE = 23, GROUP_END_BEGUN = 24 };

struct plugin {
  const char* name;
  int (*init)(void**, uint64_t, int*, const char*, int, int, int, void*);
  int (*start)(void*, uint64_t*, uint64_t*);
  int (*stop)(uint64_t);
  int (*state)(uint64_t, int, void*);
};
struct id {
  char bytes[128];
};

static struct plugin* plugin;
static void* context;
static int mask;

int ncclGetVersion(int* version) { return *version = getenv("WITH_PLUGIN") ? 22809 : 22105, 0; }
int ncclCommUserRank(void* comm, int* rank) { return *rank = 0; }
int ncclCommCount(void* comm, int* size) { return *size = 8, 0; }
int ncclCommCuDevice(void* comm, int* device) { return *device = 0; }
int ncclCommGetAsyncError(void* comm, int* state) { return *state = 0; }

int ncclCommInitRank(void** comm, int size, struct id id, int rank) {
  const char* path = getenv("NCCL_PROFILER_PLUGIN");
  *comm = &context;
  if (!path || !getenv("WITH_PLUGIN")) return 0;
  plugin = dlsym(dlopen(path, RTLD_NOW), "ncclProfiler_v5");
  return plugin->init(&context, 0xabc, &mask, "", 1, size, rank, NULL);
}

static uint64_t start(uint64_t* descriptor) {
  uint64_t handle = 0;
  plugin->start(context, &handle, descriptor);
  return handle;
}

static void stop(uint64_t handle) {
  if (handle) plugin->stop(handle);
}

int ncclAllReduce(const void* in, void* out, size_t count, int type, int reduction, void* comm, void* stream) {
  if (!plugin) return 0;
  const uint64_t name = (uint64_t) "AllReduce", float32 = (uint64_t) "ncclFloat32";
  const uint64_t group_api = start((uint64_t[]){GROUP_API, 0, 0, 0});
  if (group_api) plugin->state(group_api, GROUP_START_DONE, NULL);
  const uint64_t call = start((uint64_t[]){COLL_API, group_api, 0, name, count, float32, 0, (uint64_t)stream, 0});
  stop(call);
  if (group_api) plugin->state(group_api, GROUP_END_BEGUN, NULL);
  const uint64_t group = start((uint64_t[]){GROUP, 0, 0});
  stop(start((uint64_t[]){COLL, call, 0, 0, name, (uint64_t)in, (uint64_t)out, count, 0, float32, 1, (uint64_t) "RING", (uint64_t) "LL", group}));
  stop(group);
  stop(group_api);
  return 0;
}
