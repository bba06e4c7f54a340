// cclscope: finds the runtime when the job starts, so that nothing has to link against it.
#ifndef CCLSCOPE_LOADER_H
#define CCLSCOPE_LOADER_H

#include <dlfcn.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>

#include "abi.h"

// `cclscope patch` defines this as the place where its own runtime was.
#ifndef CCLSCOPE_RUNTIME_PATH
#define CCLSCOPE_RUNTIME_PATH "libcclscope.so"
#endif

namespace cclscope {
namespace detail {

inline void* open_runtime() {
  if (void* preloaded = dlsym(RTLD_DEFAULT, "cclscope_get_api")) return preloaded;
  const int flags = RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE;
  const char* chosen = getenv("CCLSCOPE_LIB");
  const bool is_chosen = chosen && *chosen;
  void* library = dlopen(is_chosen ? chosen : "libcclscope.so", flags);
  if (!library && !is_chosen) library = dlopen(CCLSCOPE_RUNTIME_PATH, flags);
  return library ? dlsym(library, "cclscope_get_api") : nullptr;
}

inline const cclscope_api* load_api() {
  const auto is_set = [](const char* name) { return getenv(name) && *getenv(name); };
  if (!is_set("CCLSCOPE_DIR") && !is_set("NPKIT_DUMP_DIR") && !is_set("MSCCLPP_NPKIT_DUMP_DIR")) return nullptr;
  const auto get_api = reinterpret_cast<decltype(&cclscope_get_api)>(open_runtime());
  const char* why = dlerror();
  const cclscope_api* api = get_api ? get_api(CCLSCOPE_ABI_VERSION) : nullptr;
  if (api && api->size >= offsetof(cclscope_api, call_done)) return api;
  fprintf(stderr, "cclscope: not recording: %s. Set CCLSCOPE_LIB to the path of libcclscope.so.\n",
          get_api || !why ? "the runtime is older than this program" : why);
  return nullptr;
}

// Null when the job isn't being profiled.
inline const cclscope_api* api() {
  static const cclscope_api* const loaded = load_api();
  return loaded;
}

}  // namespace detail
}  // namespace cclscope
#endif
