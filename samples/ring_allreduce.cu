// A ring all-reduce between processes, with the probes that `cclscope patch` puts into NCCL. `cclscope demo` runs it.
// The ranks pass their data through host memory, so it needs no link between the GPUs, and may share one.
//
//   ring_allreduce [RANKS [ITERATIONS]] [--delay=RANK] [--skip=RANK] [--compute=MS]
//   ring_allreduce --probe          fails if there is no GPU
//
// With --delay that rank comes 100 ms late each time. With --skip it leaves the last all-reduce out, so that the others
// hang until they give up. With --compute every rank sleeps that long in each step, in place of a model's compute.
#include <cclscope.h>
#include <cclscope/collective.h>

#include "ranks.h"

using namespace cclscope::detail;

constexpr unsigned kChannels = 2;
constexpr unsigned kChunk = 16384;  // elements that a channel passes on at a time

// Where a rank receives on one channel. The counters say how many chunks have been put in and taken out.
struct Mailbox {
  alignas(128) volatile unsigned filled;
  alignas(128) volatile unsigned emptied;
  alignas(128) volatile float slots[2][kChunk];
};

struct Job {
  float* data;
  Mailbox* mailboxes;
  unsigned rank, ranks;
  cclscope_channel* channels;
  uint64_t work;
};

// One block's end of the ring.
struct Link {
  Mailbox &in, &out;
  cclscope_ring& ring;
  uint32_t events;  // none but for the first thread

  DEVICE void probe(uint32_t when, uint32_t code, uint32_t payload) {
    if (events & when) append(ring, code, payload);
  }

  template <bool Receives, bool Sends, bool Reads, bool Writes>
  DEVICE void step(float* chunk) {
    const uint32_t bytes = kChunk * sizeof(float);
    const unsigned received = in.emptied, sent = out.filled;
    probe(CCLSCOPE_EVENTS_PRIMITIVE, CCLSCOPE_CODE_WAITING_PRIMITIVE | primitive_key(Receives, Sends, Reads, Writes), bytes);
    if (thread_index() == 0) {
      while ((Receives && in.filled == received) || (Sends && sent - out.emptied == 2)) relax();
      fence();
    }
    sync_block();
    probe(CCLSCOPE_EVENTS_PHASE, CCLSCOPE_CODE_PHASE | kReduceCopy, bytes);
    for (unsigned i = thread_index(); i < kChunk; i += thread_count()) {
      const float sum = (Receives ? in.slots[received % 2][i] : 0) + (Reads ? chunk[i] : 0);
      if (Sends) out.slots[sent % 2][i] = sum;
      if (Writes) chunk[i] = sum;
    }
    fence();
    sync_block();
    if (thread_index() == 0 && Receives) in.emptied = received + 1;
    if (thread_index() == 0 && Sends) out.filled = sent + 1;
    sync_block();
  }
};

KERNEL all_reduce(Job job) {
  SHARED cclscope_channel channel;
  const unsigned index = block_index(), ranks = job.ranks;
  const unsigned previous = (job.rank + ranks - 1) % ranks, next = (job.rank + 1) % ranks;
  Link link = {job.mailboxes[job.rank * kChannels + index], job.mailboxes[next * kChannels + index], channel.groups[0], 0};
  if (thread_index() == 0) {
    channel = job.channels[index];
    link.events = begin_work(channel, index, job.work);
  }
  link.probe(CCLSCOPE_EVENTS_PRIMITIVE, CCLSCOPE_CODE_GROUP_BEGIN, work_tag(job.work));
  link.probe(CCLSCOPE_EVENTS_PRIMITIVE, CCLSCOPE_CODE_RECV_PEER, previous);
  link.probe(CCLSCOPE_EVENTS_PRIMITIVE, CCLSCOPE_CODE_SEND_PEER, next);

  // Each chunk goes round once to be summed, and once more to be handed out.
  const auto chunk = [&](unsigned step) { return job.data + (index * ranks + (job.rank + 2 * ranks - step) % ranks) * kChunk; };
  unsigned step = 0;
  link.step<false, true, true, false>(chunk(step++));
  while (step < ranks - 1) link.step<true, true, true, false>(chunk(step++));
  link.step<true, true, true, true>(chunk(step++));
  while (step < 2 * ranks - 2) link.step<true, true, false, true>(chunk(step++));
  link.step<true, false, false, true>(chunk(step));

  link.probe(CCLSCOPE_EVENTS_PRIMITIVE, CCLSCOPE_CODE_GROUP_END, 0);
  if (thread_index() == 0) {
    end_work(channel, index, job.work);
    job.channels[index] = channel;
  }
}

static int delayed = -1, skipping = -1, compute_ms = 0;

static int run_rank(unsigned rank, unsigned ranks, int iterations, uint64_t comm_id, void* mailboxes) {
  if (device_count() == 0) fail("ring_allreduce", "there is no GPU");
  use_device(rank % device_count());
  cclscope_channel channels[kChannels] = {};
  const uint32_t comm = open_comm({comm_id, rank, ranks, CCLSCOPE_BACKEND, kChannels, "ring sample"}, channels);

  std::vector<float> values(kChannels * ranks * kChunk);
  const size_t bytes = values.size() * sizeof(float);
  Job job = {static_cast<float*>(allocate(bytes)),
             static_cast<Mailbox*>(map_to_device(mailboxes, ranks * kChannels * sizeof(Mailbox))),
             rank,
             ranks,
             static_cast<cclscope_channel*>(allocate(sizeof channels)),
             0};
  copy(job.channels, channels, sizeof channels);
  cclscope_part parts[kChannels];
  for (unsigned index = 0; index < kChannels; index++) parts[index] = {bytes / kChannels, index, 4 + 2 * (2 * ranks - 1)};

  for (int iteration = 0; iteration < iterations; iteration++) {
    if (skipping >= 0 && iteration == iterations - 1) {
      if (int(rank) == skipping) break;
      signal(SIGALRM, [](int) { _exit(0); });
      alarm(2);
    }
    CCLSCOPE_HOST_SPAN("step");
    if (int(rank) == delayed) {
      CCLSCOPE_HOST_SPAN("load batch");
      usleep(100000);
    }
    if (compute_ms > 0) {
      CCLSCOPE_HOST_SPAN("pretend to compute");
      usleep(1000 * compute_ms);
    }
    {
      CCLSCOPE_HOST_SPAN("fill", bytes);
      for (size_t i = 0; i < values.size(); i++) values[i] = float((i + iteration) % 251 * (rank + 1));
      copy(job.data, values.data(), bytes);
    }
    {
      Call call;
      const cclscope_call_info info = {values.size(), sizeof(float), CCLSCOPE_DATATYPE_FLOAT32, CCLSCOPE_OP_ALL_REDUCE, -1};
      job.work = plan_work(call.begin(comm, info), {parts, kChannels, CCLSCOPE_ALGORITHM_RING, CCLSCOPE_PROTOCOL_SIMPLE, -1, false, false});
      run(all_reduce, kChannels, job);
    }
    CCLSCOPE_HOST_SPAN("check", bytes);
    copy(values.data(), job.data, bytes);
    for (size_t i = 0; i < values.size(); i++) {
      if (values[i] != float((i + iteration) % 251 * (ranks * (ranks + 1) / 2))) fail("ring_allreduce", "a sum is wrong");
    }
  }
  close_comm(comm);
  return 0;
}

static bool take_option(const char* argument) {
  return sscanf(argument, "--delay=%d", &delayed) == 1 || sscanf(argument, "--skip=%d", &skipping) == 1 ||
         sscanf(argument, "--compute=%d", &compute_ms) == 1;
}

int main(int count, char** arguments) {
  if (count == 2 && !strcmp(arguments[1], "--probe")) return device_count() == 0;
  while (count > 1 && take_option(arguments[count - 1])) count--;
  const int ranks = count > 1 ? atoi(arguments[1]) : 4, iterations = count > 2 ? atoi(arguments[2]) : 8;
  if (count > 3 || ranks < 2 || ranks > 64 || iterations < 1) fail("usage", "ring_allreduce [RANKS (2 to 64) [ITERATIONS]] [--delay=RANK] [--skip=RANK] [--compute=MS]");
  void* mailboxes = share(ranks * kChannels * sizeof(Mailbox));
  const uint64_t comm_id = ticks() ^ uint64_t(getpid()) << 40;
  if (run_ranks(ranks, [&](int rank) { return run_rank(rank, ranks, iterations, comm_id, mailboxes); })) return 1;
  printf("%d all-reduces on %d ranks, every element right.\n", iterations - (skipping >= 0), ranks);
}
