/* NVML for the tests of set-up and health. The virtual GPU has the functions that are not here. GPU 1 has every fault. */
#include <nvml.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { LINKS = 12, FIRST_BUS = 0xe0 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static unsigned long long samples;

static int is_faulty(nvmlDevice_t device) { return (size_t)device == 2 && !getenv("FAKE_HEALTHY"); }

#define ANSWER(place, value) return *(place) = (value), NVML_SUCCESS

/* As a real library's would, it destroys what a call under way needs. */
__attribute__((destructor)) static void unload(void) {
  if (pthread_mutex_trylock(&lock)) abort();
}

nvmlReturn_t nvmlSystemGetDriverVersion(char* text, unsigned size) { return snprintf(text, size, "570.1"), NVML_SUCCESS; }
nvmlReturn_t nvmlDeviceGetName(nvmlDevice_t _, char* text, unsigned size) { return snprintf(text, size, "A100"), NVML_SUCCESS; }
nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned index, nvmlDevice_t* device) { ANSWER(device, (nvmlDevice_t)(index + 1ul)); }
nvmlReturn_t nvmlDeviceGetHandleByPciBusId_v2(const char* address, nvmlDevice_t* device) {
  return nvmlDeviceGetHandleByIndex_v2(strtoul(strchr(address, ':') + 1, NULL, 16) - FIRST_BUS, device);
}
nvmlReturn_t nvmlDeviceGetPciInfo_v3(nvmlDevice_t device, nvmlPciInfo_t* pci) {
  ANSWER(pci, (nvmlPciInfo_t){.bus = FIRST_BUS + (size_t)device - 1});
}

nvmlReturn_t nvmlDeviceGetCurrPcieLinkWidth(nvmlDevice_t device, unsigned* width) { ANSWER(width, is_faulty(device) ? 8 : 16); }
nvmlReturn_t nvmlDeviceGetMaxPcieLinkWidth(nvmlDevice_t _, unsigned* width) { ANSWER(width, 16); }
nvmlReturn_t nvmlDeviceGetCurrPcieLinkGeneration(nvmlDevice_t device, unsigned* number) { ANSWER(number, is_faulty(device) ? 1 : 4); }
nvmlReturn_t nvmlDeviceGetMaxPcieLinkGeneration(nvmlDevice_t _, unsigned* number) { ANSWER(number, 4); }
nvmlReturn_t nvmlDeviceGetPcieReplayCounter(nvmlDevice_t _, unsigned* count) { return NVML_ERROR_NOT_SUPPORTED; }

nvmlReturn_t nvmlDeviceGetClockInfo(nvmlDevice_t device, nvmlClockType_t type, unsigned* mhz) {
  pthread_mutex_lock(&lock);
  if (getenv("FAKE_CALL_US")) usleep(atoi(getenv("FAKE_CALL_US")));
  samples++;
  pthread_mutex_unlock(&lock);
  ANSWER(mhz, type != NVML_CLOCK_SM ? 1593 : is_faulty(device) ? 705 : 1410);
}
nvmlReturn_t nvmlDeviceGetMaxClockInfo(nvmlDevice_t _, nvmlClockType_t type, unsigned* mhz) { ANSWER(mhz, 1410); }
nvmlReturn_t nvmlDeviceGetTemperature(nvmlDevice_t device, nvmlTemperatureSensors_t _, unsigned* celsius) {
  ANSWER(celsius, is_faulty(device) ? 91 : 50);
}
nvmlReturn_t nvmlDeviceGetCurrentClocksEventReasons(nvmlDevice_t device, unsigned long long* reasons) {
  ANSWER(reasons, is_faulty(device) ? nvmlClocksThrottleReasonHwThermalSlowdown : nvmlClocksEventReasonSwPowerCap);
}

nvmlReturn_t nvmlDeviceGetNvLinkState(nvmlDevice_t device, unsigned link, nvmlEnableState_t* state) {
  if (link >= LINKS) return NVML_ERROR_INVALID_ARGUMENT;
  ANSWER(state, is_faulty(device) && link < 2 ? NVML_FEATURE_DISABLED : NVML_FEATURE_ENABLED);
}

nvmlReturn_t nvmlDeviceGetFieldValues(nvmlDevice_t device, int count, nvmlFieldValue_t* fields) {
  for (nvmlFieldValue_t* field = fields; field < fields + count; field++) {
    field->nvmlReturn = NVML_SUCCESS;
    if (field->fieldId == NVML_FI_DEV_NVLINK_SPEED_MBPS_COMMON) {
      field->valueType = NVML_VALUE_TYPE_UNSIGNED_INT;
      field->value.uiVal = 25000;
    } else if (field->fieldId == NVML_FI_DEV_NVLINK_ERROR_DL_CRC) {
      /* Every link has errors from before the job. One gets two more with each sample, which reads two clocks. */
      field->valueType = NVML_VALUE_TYPE_UNSIGNED_LONG_LONG;
      field->value.ullVal = 1000 + (is_faulty(device) && field->scopeId == 5 ? samples : 0);
    } else {
      field->nvmlReturn = NVML_ERROR_NOT_SUPPORTED;
    }
  }
  return NVML_SUCCESS;
}
