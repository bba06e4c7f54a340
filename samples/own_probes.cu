// A kernel with probes of its own.
//
//   CCLSCOPE_DIR=capture own_probes && cclscope trace capture -o trace.json
#include <cclscope.h>

#include "gpu.h"

constexpr unsigned kBlocks = 4, kPerBlock = 8192, kRounds = 3;

KERNEL smooth(cclscope::Recorder recorder, float* data, float* scratch) {
  // In code for GPUs only, `cclscope::Probe probe(recorder);` says the same.
  cclscope::Probe probe(recorder, block_index(), thread_index() == 0);
  CCLSCOPE_SPAN(probe, "smooth");
  data += block_index() * kPerBlock;
  scratch += block_index() * kPerBlock;
  for (unsigned round = 0; round < kRounds; round++) {
    {
      CCLSCOPE_SPAN(probe, "add neighbours", kPerBlock * sizeof(float));
      for (unsigned i = thread_index(); i < kPerBlock; i += thread_count()) scratch[i] = data[i] + data[(i + 1) % kPerBlock];
      sync_block();  // One thread records. With the barrier inside it, a span covers the whole block's work.
    }
    CCLSCOPE_MARK(probe, "half way");
    CCLSCOPE_SPAN(probe, "write back", kPerBlock * sizeof(float));
    for (unsigned i = thread_index(); i < kPerBlock; i += thread_count()) data[i] = scratch[i];
    sync_block();
  }
}

int main() {
  std::vector<float> values(kBlocks * kPerBlock, 1);
  const size_t bytes = values.size() * sizeof(float);
  float *data = static_cast<float*>(allocate(bytes)), *scratch = static_cast<float*>(allocate(bytes));
  copy(data, values.data(), bytes);
  for (int launch = 0; launch < 2; launch++) {
    const cclscope::Recorder recorder = cclscope::recorder(nullptr, kBlocks);
    CCLSCOPE_HOST_SPAN("launch and wait");
    run(smooth, kBlocks, recorder, data, scratch);
  }
  copy(values.data(), data, bytes);
  for (float value : values) {
    if (value != 1 << 2 * kRounds) fail("own_probes", "a value is wrong");
  }
  puts("Every element right.");
}
