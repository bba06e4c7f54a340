// What a probe costs on this GPU, in nanoseconds for each event. Without CCLSCOPE_DIR, the probes are off.
#include <cclscope.h>

#include <algorithm>
#include <chrono>

#include "gpu.h"

constexpr int kSpans = 8192, kLaunches = 9;  // A launch fills a quarter of the ring.

template <bool Probed>
KERNEL spin(cclscope::Recorder recorder, int spans, unsigned* result) {
  cclscope::Probe probe(recorder, block_index(), thread_index() == 0);
  CCLSCOPE_SPAN(probe, "spin");
  if (thread_index() != 0) return;
  unsigned value = *result;
  const auto work = [&] { value = value * 1664525 + (value >> 7); };
#if CCLSCOPE_HAS_GPU
#pragma unroll 1
#endif
  for (int span = 0; span < spans; span++) {
    if (Probed) {
      CCLSCOPE_SPAN(probe, "work", 4);
      work();
    } else {
      work();
    }
  }
  *result = value;
}

// The shortest of the launches, in nanoseconds.
template <bool Probed>
static double time_of(unsigned* result) {
  double best = 1e18;
  for (int launch = 0; launch < kLaunches; launch++) {
    const cclscope::Recorder recorder = cclscope::recorder(nullptr, 1);
    std::this_thread::sleep_for(std::chrono::milliseconds(30));
    CCLSCOPE_HOST_SPAN("launch and wait");
    const auto start = std::chrono::steady_clock::now();
    run(spin<Probed>, 1, recorder, kSpans, result);
    best = std::min(best, std::chrono::duration<double, std::nano>(std::chrono::steady_clock::now() - start).count());
  }
  return best;
}

int main() {
  if (device_count() == 0) fail("probe_cost", "there is no GPU");
  const unsigned seed = 1;
  unsigned* result = static_cast<unsigned*>(allocate(sizeof seed));
  copy(result, &seed, sizeof seed);
  const double bare = time_of<false>(result), probed = time_of<true>(result);
  printf("%.2f ns for each event\n", (probed - bare) / (2 * kSpans));
}
