/* The ROCm SMI library, with one GPU at 0002:c1:00.0. */
#include <stdbool.h>
#include <stdio.h>

#include <rocm_smi/rocm_smi.h>

static int users;

#define ANSWER(place, value) return *(place) = (value), RSMI_STATUS_SUCCESS

rsmi_status_t rsmi_init(uint64_t flags) {
  return flags == RSMI_INIT_FLAG_THRAD_ONLY_MUTEX ? users++, RSMI_STATUS_SUCCESS : RSMI_STATUS_INVALID_ARGS;
}
rsmi_status_t rsmi_num_monitor_devices(uint32_t* count) { ANSWER(count, users > 0); }
rsmi_status_t rsmi_dev_pci_id_get(uint32_t _, uint64_t* id) { ANSWER(id, 2ul << 32 | 0xc1 << 8); }
rsmi_status_t rsmi_dev_pci_replay_counter_get(uint32_t _, uint64_t* count) { ANSWER(count, 7); }
rsmi_status_t rsmi_dev_metrics_header_info_get(uint32_t _, metrics_table_header_t* header) { return RSMI_STATUS_NOT_SUPPORTED; }

rsmi_status_t rsmi_version_str_get(rsmi_sw_component_t component, char* text, uint32_t size) {
  return snprintf(text, size, component == RSMI_SW_COMP_DRIVER ? "6.10.5" : ""), RSMI_STATUS_SUCCESS;
}

rsmi_status_t rsmi_dev_temp_metric_get(uint32_t _, uint32_t sensor, rsmi_temperature_metric_t metric, int64_t* value) {
  if (sensor != RSMI_TEMP_TYPE_JUNCTION || metric != RSMI_TEMP_CURRENT) return RSMI_STATUS_NOT_SUPPORTED;
  ANSWER(value, 61000);
}

rsmi_status_t rsmi_dev_gpu_clk_freq_get(uint32_t _, rsmi_clk_type_t clock, rsmi_frequencies_t* all) {
  const rsmi_frequencies_t system = {.num_supported = 3, .current = 1, .frequency = {500e6, 1700e6, 2100e6}};
  const rsmi_frequencies_t memory = {.num_supported = 1, .frequency = {1300e6}};
  if (clock != RSMI_CLK_TYPE_SYS && clock != RSMI_CLK_TYPE_MEM) return RSMI_STATUS_NOT_SUPPORTED;
  ANSWER(all, clock == RSMI_CLK_TYPE_SYS ? system : memory);
}
