/* A CUDA driver that does nothing, so that the time that a call takes with it is cclscope's own. */
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define DOES_NOTHING(name) int name() { return 0; }
#define GIVES_A_HANDLE(name) int name(uintptr_t* handle) { return *handle = 16, 0; }

DOES_NOTHING(cuInit)
DOES_NOTHING(cuCtxPushCurrent_v2)
DOES_NOTHING(cuCtxPopCurrent_v2)
DOES_NOTHING(cuThreadExchangeStreamCaptureMode)
DOES_NOTHING(cuMemHostRegister_v2)
DOES_NOTHING(cuMemcpyHtoDAsync_v2)
DOES_NOTHING(cuStreamSynchronize)
DOES_NOTHING(cuLaunchKernel)
DOES_NOTHING(cuEventRecord)
DOES_NOTHING(cuEventQuery)
GIVES_A_HANDLE(cuCtxGetCurrent)
GIVES_A_HANDLE(cuStreamCreate)
GIVES_A_HANDLE(cuModuleLoadData)
GIVES_A_HANDLE(cuModuleGetFunction)
GIVES_A_HANDLE(cuMemAlloc_v2)
GIVES_A_HANDLE(cuEventCreate)

int cuCtxGetDevice(int* device) { return *device = 0; }
int cuDriverGetVersion(int* version) { return *version = 12080, 0; }
int cuCtxGetId(void* context, uint64_t* id) { return *id = 0; }
int cuDeviceGetName(char* name) { return strcpy(name, "none"), 0; }
int cuDeviceGetPCIBusId(char* id) { return strcpy(id, "none"), 0; }
int cuMemHostGetDevicePointer_v2(void** on_device, void* memory) { return *on_device = memory, 0; }
int cuStreamIsCapturing(void* stream, int* status) { return *status = 0; }
