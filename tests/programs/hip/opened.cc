// Opens the library itself, so its one all-reduce reaches the runtime only through the runtime's `dlsym`.
#include <assert.h>
#include <dlfcn.h>
#include <hip/hip_runtime_api.h>

struct Id {
  char bytes[128];
};

template <typename... Arguments>
static int call(void* library, const char* name, Arguments... arguments) {
  return reinterpret_cast<int (*)(Arguments...)>(dlsym(library, name))(arguments...);
}

int main() {
  // The runtime comes after this program, but not after itself: the real `dlsym` must see who the caller is.
  assert(dlsym(RTLD_NEXT, "cclscope_get_api"));
  assert(!dlsym(RTLD_DEFAULT, "ncclAllReduce"));
  void* library = dlopen("librccl.so.1", RTLD_NOW);
  assert(library && !dlsym(library, "ncclAlltoAll") && dlerror());

  hipStream_t stream;
  void* comm;
  float values[3] = {};
  assert(hipStreamCreateWithFlags(&stream, hipStreamNonBlocking) == hipSuccess);
  assert(call(library, "ncclCommInitRank", &comm, 2, Id{}, 0) == 0);
  assert(call(library, "ncclAllReduce", values, values, size_t(3), 7, 0, comm, stream) == 0);
  assert(hipStreamSynchronize(stream) == hipSuccess);
  return call(library, "ncclCommDestroy", comm);
}
