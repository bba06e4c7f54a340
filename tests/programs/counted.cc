// Launches the kernel in counted.ptx, whose text is the argument, on 2 blocks of 2 warps: once with its flags set
// beforehand, and once with flags that come late.
#include <dlfcn.h>
#include <unistd.h>

#include <cstdlib>

template <typename... Arguments>
static void driver(const char* name, Arguments... arguments) {
  static void* library = dlopen("libcuda.so.1", RTLD_NOW);
  if (reinterpret_cast<int (*)(Arguments...)>(dlsym(library, name))(arguments...) != 0) abort();
}

// The virtual GPU's memory is the host's.
static volatile struct {
  unsigned passes, has_begun, may_copy, result;
} flags;

int main(int, char** arguments) {
  const unsigned passes = 10;
  void *module, *kernel, *stream;
  driver("cuInit", 0);
  driver("cuModuleLoadData", &module, arguments[1]);
  driver("cuModuleGetFunction", &kernel, module, "counted");
  driver("cuStreamCreateWithPriority", &stream, 0, 0);
  volatile void* address = &flags;
  void* parameters[] = {&address};
  for (int is_late = 0; is_late < 2; is_late++) {
    flags.has_begun = 0;
    flags.passes = flags.may_copy = is_late ? 0 : passes;
    driver("cuLaunchKernel", kernel, 2ul, 1ul, 1ul, 64ul, 1ul, 1ul, 0ul, stream, &parameters[0], static_cast<void*>(nullptr));
    while (!flags.has_begun) usleep(1000);
    usleep(20000);
    flags.passes = passes;
    usleep(20000);
    flags.may_copy = 1;
    driver("cuStreamSynchronize", stream);
  }
}
