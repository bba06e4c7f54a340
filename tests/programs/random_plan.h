// Draws a random NCCL job from a seed. Every process draws the same plan, and random_job.cc carries out its share.
//
// A plan is correct NCCL: all ranks launch their communicators in one order, and every send has its receive.
#ifndef RANDOM_PLAN_H
#define RANDOM_PLAN_H

#include <stdint.h>

#include <algorithm>
#include <initializer_list>
#include <map>
#include <numeric>
#include <string>
#include <vector>

constexpr int kMostRanks = 4;
constexpr int kMostComms = 3;
constexpr int kStreams = 3;
// Large enough for NCCL to choose the Simple protocol, and small enough for an interpreted kernel.
constexpr size_t kLargestBytes = 128 << 10;
// On the virtual GPU, NCCL 2.14.3 hangs by itself on some groups that have both collectives and sends on one
// communicator, and when it replays a graph over sockets. It also overlooks all but the first stream of a communicator's
// group, so that results depend on timing. Releases from this one on get every kind of plan.
constexpr int kFirstUnrestricted = 22300;
constexpr int kFirstWithSplit = 21800;
constexpr int kFirstWithAllToAll = 22800;

// SplitMix64, since the standard library's distributions differ from one compiler to the next.
class Random {
 public:
  explicit Random(uint64_t seed) : state_(seed) {}

  size_t below(size_t limit) {
    uint64_t bits = state_ += 0x9e3779b97f4a7c15;
    bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
    return (bits ^ (bits >> 31)) % limit;
  }
  size_t between(size_t least, size_t most) { return least + below(most - least + 1); }
  bool percent(size_t chance) { return below(100) < chance; }

  template <typename T>
  T one_of(std::initializer_list<T> choices) {
    return choices.begin()[below(choices.size())];
  }
  template <typename T>
  void shuffle(std::vector<T>& items) {
    for (size_t left = items.size(); left > 1; left--) std::swap(items[left - 1], items[below(left)]);
  }

 private:
  uint64_t state_;
};

enum class Op { AllReduce, Reduce, ReduceScatter, AllGather, Broadcast, AllToAll, Gather, Scatter, Send, Recv };

// What is wrong with a call that the library must refuse.
enum class Flaw { None, Peer, DataType };

// One call by one rank.
struct Call {
  int rank;
  int comm;
  Op op;
  size_t count;
  int element_bytes = 4;
  // The root or the peer, as a rank of the communicator.
  int peer = 0;
  int stream = 0;
  bool in_place = false;
  Flaw flaw = Flaw::None;
};

// One communicator, or the communicators that one split makes.
struct Comm {
  // The communicator that it is split from, or -1 if it is made from a unique id.
  int parent = -1;
  // For each color, the job's ranks in the communicator's order. A rank may be in none.
  std::vector<std::vector<int>> teams;

  int color_of(int rank) const {
    for (size_t color = 0; color < teams.size(); color++) {
      if (std::count(teams[color].begin(), teams[color].end(), rank)) return color;
    }
    return -1;
  }
  bool has(int rank) const { return color_of(rank) >= 0; }
  int size_for(int rank) const { return teams[color_of(rank)].size(); }
  int position_of(int rank) const {
    const std::vector<int>& team = teams[color_of(rank)];
    return std::find(team.begin(), team.end(), rank) - team.begin();
  }
};

enum class Action {
  // Makes the communicator `subject`.
  Create,
  // Makes the calls as one launch, `repeats` times.
  Launch,
  // Makes the calls, which are flawed.
  Refuse,
  // Captures the calls as the graph `subject`.
  Capture,
  // Replays the graph `subject`, `repeats` times.
  Replay,
  // Waits for all streams, and prints the buffers and the communicators' states.
  Check,
  Destroy,
  Abort,
  // Makes a call that no other rank joins, and aborts the communicator `subject` while that call waits.
  AbortPending,
};

struct Step {
  Action action;
  int subject = 0;
  std::vector<Call> calls = {};
  int repeats = 1;
  // Whether even a single call is put in a group, and whether that group is inside another.
  bool grouped = false;
  bool nested = false;
  // Before each repetition. Pauses let cclscope's windows open and close between the calls.
  int pause_ms = 0;
};

struct Plan {
  int ranks;
  // The last process may have fewer. One thread drives all of a process's GPUs.
  int ranks_per_process;
  // Processes on different hosts talk over sockets.
  int processes_per_host;
  bool blocking;
  int exit_status;
  std::map<std::string, std::string> variables;
  std::vector<Comm> comms;
  std::vector<Step> steps;

  int processes() const { return (ranks + ranks_per_process - 1) / ranks_per_process; }
};

class Planner {
 public:
  // `version` is the library's, as ncclGetVersion gives it.
  static Plan draw(uint64_t seed, int version) {
    Planner planner(seed, version);
    planner.draw_layout();
    planner.draw_variables();
    planner.add_world();
    for (size_t left = planner.random_.between(6, 14); left > 0; left--) planner.add_step();
    planner.add_ending();
    return planner.plan_;
  }

 private:
  Planner(uint64_t seed, int version) : random_(seed), version_(version) {}

  void draw_layout() {
    plan_.ranks = random_.one_of({1, 2, 2, 2, 2, 2, 3, 3, 4, 4});
    plan_.ranks_per_process = random_.percent(70) ? 1 : random_.between(1, plan_.ranks);
    plan_.processes_per_host = random_.percent(40) ? plan_.processes() : random_.between(1, plan_.processes());
    plan_.blocking = random_.percent(75);
    plan_.exit_status = random_.one_of({0, 0, 0, 42});
  }

  void draw_variables() {
    auto& variables = plan_.variables;
    // Few threads and small buffers keep the virtual GPU quick.
    variables["NCCL_NTHREADS"] = "128";
    variables["NCCL_LL128_NTHREADS"] = "160";
    variables["NCCL_BUFFSIZE"] = "1048576";
    variables["NCCL_LL128_BUFFSIZE"] = "614400";
    variables["NCCL_MAX_NCHANNELS"] = random_.one_of({"1", "2", "2", "4"});
    variables["NCCL_MAX_P2P_NCHANNELS"] = variables["NCCL_MAX_NCHANNELS"];
    if (random_.percent(60)) variables["NCCL_PROTO"] = random_.one_of({"LL", "LL128", "Simple"});
    if (random_.percent(40)) variables["NCCL_ALGO"] = "Ring";
    if (random_.percent(35)) variables["NCCL_P2P_DISABLE"] = "1";
    if (random_.percent(15)) variables["NCCL_SHM_DISABLE"] = "1";
    if (random_.percent(40)) variables["CUDA_DEVICE_MAX_CONNECTIONS"] = "1";
  }

  void add_step() {
    const size_t choice = random_.below(100);
    if (choice < 58) {
      add_launch();
    } else if (choice < 68) {
      add_comm();
    } else if (choice < 76) {
      add_graph();
    } else if (choice < 84) {
      add_replay();
    } else if (choice < 89) {
      add_refusal();
    } else if (choice < 93 && living_.size() > 1) {
      add_close(living_[random_.between(1, living_.size() - 1)]);
    } else {
      plan_.steps.push_back({Action::Check});
    }
  }

  // The first communicator has every rank in order, so that a capture numbers the ranks as the job does.
  void add_world() {
    std::vector<int> everyone(plan_.ranks);
    std::iota(everyone.begin(), everyone.end(), 0);
    create({-1, {everyone}});
  }

  void add_comm() {
    if (plan_.comms.size() == kMostComms) return add_launch();
    std::vector<int> ranks = plan_.comms[0].teams[0];
    random_.shuffle(ranks);
    if (version_ < kFirstWithSplit || random_.percent(30)) {
      ranks.resize(random_.between(std::min(2, plan_.ranks), plan_.ranks));
      return create({-1, {ranks}});
    }
    if (plan_.ranks > 1 && random_.percent(25)) ranks.pop_back();
    const auto middle = ranks.begin() + random_.between((ranks.size() + 1) / 2, ranks.size());
    Comm split{0, {{ranks.begin(), middle}}};
    if (middle != ranks.end()) split.teams.emplace_back(middle, ranks.end());
    create(split);
  }

  void create(const Comm& comm) {
    // NCCL doesn't allow a split while the parent has operations in flight.
    if (comm.parent >= 0) plan_.steps.push_back({Action::Check});
    living_.push_back(plan_.comms.size());
    plan_.comms.push_back(comm);
    plan_.steps.push_back({Action::Create, living_.back()});
  }

  int any_comm() { return living_[random_.below(living_.size())]; }

  // Mostly small, sometimes empty, and seldom a multiple of anything.
  size_t any_count(int element_bytes, size_t share = 1) {
    const size_t choice = random_.below(100);
    if (choice < 8) return 0;
    const size_t most_bytes = choice < 45 ? 256 : choice < 80 ? 8 << 10 : kLargestBytes / share;
    return random_.between(1, most_bytes / element_bytes);
  }

  int any_element_bytes() { return random_.one_of({1, 2, 4, 4, 8}); }

  Op any_collective() {
    if (version_ >= kFirstWithAllToAll && random_.percent(15)) return random_.one_of({Op::AllToAll, Op::Gather, Op::Scatter});
    return random_.one_of({Op::AllReduce, Op::AllReduce, Op::Reduce, Op::ReduceScatter, Op::AllGather, Op::Broadcast});
  }

  // The libraries built for the tests reduce only floats. A `root` below 0 is drawn.
  void add_collective(std::vector<Call>& calls, int comm, Op op, int root = -1) {
    const bool reduces = op == Op::AllReduce || op == Op::Reduce || op == Op::ReduceScatter;
    for (const std::vector<int>& team : plan_.comms[comm].teams) {
      Call call{0, comm, op, 0};
      call.element_bytes = reduces ? 4 : any_element_bytes();
      call.count = any_count(call.element_bytes, team.size());
      call.peer = (root < 0 ? random_.below(kMostRanks) : root) % team.size();
      call.stream = random_.below(kStreams);
      call.in_place = (op == Op::AllReduce || op == Op::Broadcast) && random_.percent(30);
      for (int rank : team) {
        call.rank = rank;
        calls.push_back(call);
      }
    }
  }

  // A send and its receive for so many in a hundred of all pairs, a rank and itself included, each of its own size.
  void add_transfers(std::vector<Call>& calls, int comm, size_t chance) {
    const int stream = random_.below(kStreams);
    for (const std::vector<int>& team : plan_.comms[comm].teams) {
      for (int from = 0; from < int(team.size()); from++) {
        for (int to = 0; to < int(team.size()); to++) {
          if (!random_.percent(chance)) continue;
          const int element_bytes = any_element_bytes();
          const size_t count = any_count(element_bytes);
          calls.push_back({team[from], comm, Op::Send, count, element_bytes, to, stream});
          calls.push_back({team[to], comm, Op::Recv, count, element_bytes, from, stream});
        }
      }
    }
  }

  void add_pattern(std::vector<Call>& calls, int comm) {
    bool transfers = random_.percent(35);
    for (const Call& earlier : calls) {
      if (earlier.comm == comm && version_ < kFirstUnrestricted) transfers = earlier.op == Op::Send || earlier.op == Op::Recv;
    }
    if (transfers) {
      add_transfers(calls, comm, random_.one_of({100, 40}));
    } else if (random_.percent(80)) {
      add_collective(calls, comm, any_collective());
    } else {
      // An all-gather of unequal parts, as frameworks write it.
      for (size_t root = 0; root < plan_.comms[comm].teams[0].size(); root++) add_collective(calls, comm, Op::Broadcast, root);
    }
  }

  std::vector<Call> any_calls() {
    std::vector<Call> calls;
    for (int left = random_.one_of({1, 1, 1, 2, 3}); left > 0; left--) add_pattern(calls, any_comm());
    for (Call& call : calls) {
      if (version_ < kFirstUnrestricted) call.stream = (plan_.steps.size() + call.comm) % kStreams;
    }
    // Ranks that launched two communicators in different orders could wait for each other.
    std::stable_sort(calls.begin(), calls.end(), [](const Call& a, const Call& b) { return a.comm < b.comm; });
    // A thread with several GPUs goes through them for each operation, or through the operations for each GPU.
    if (random_.percent(40)) {
      std::stable_sort(calls.begin(), calls.end(), [](const Call& a, const Call& b) { return a.comm * kMostRanks + a.rank < b.comm * kMostRanks + b.rank; });
    }
    return calls;
  }

  Step any_launch() {
    Step step{Action::Launch, 0, any_calls()};
    step.grouped = random_.percent(30);
    step.nested = random_.percent(15);
    step.pause_ms = random_.percent(50) ? 0 : random_.below(120);
    return step;
  }

  void add_launch() {
    Step step = any_launch();
    if (random_.percent(25)) {
      // A training loop: the same small calls again and again.
      for (Call& call : step.calls) call.count %= 64;
      step.repeats = random_.between(2, 12);
      step.pause_ms /= 3;
    }
    plan_.steps.push_back(step);
  }

  bool may_use_sockets() const {
    return plan_.processes_per_host < plan_.processes() || plan_.variables.count("NCCL_SHM_DISABLE");
  }

  // As in frameworks, the calls run once before their capture, which makes their connections.
  void add_graph() {
    if (version_ < kFirstUnrestricted && may_use_sockets()) return add_launch();
    Step step = any_launch();
    const int stream = random_.below(kStreams);
    for (Call& call : step.calls) call.stream = stream;
    plan_.steps.push_back(step);
    step.action = Action::Capture;
    step.subject = graphs_made_++;
    plan_.steps.push_back(step);
    graphs_.push_back(step.subject);
    add_replay();
  }

  void add_replay() {
    if (graphs_.empty()) return add_launch();
    Step step{Action::Replay, graphs_[random_.below(graphs_.size())]};
    step.repeats = random_.between(1, 3);
    step.pause_ms = random_.below(40);
    plan_.steps.push_back(step);
  }

  // By one rank, or by all.
  void add_refusal() {
    // A refusal stays in the state of a non-blocking communicator, and makes that useless.
    if (!plan_.blocking) return add_launch();
    Step step{Action::Refuse};
    add_collective(step.calls, any_comm(), random_.one_of({Op::Broadcast, Op::Reduce}));
    if (random_.percent(50)) step.calls.resize(1);
    const Flaw flaw = random_.one_of({Flaw::Peer, Flaw::DataType});
    for (Call& call : step.calls) call.flaw = flaw;
    step.grouped = random_.percent(50);
    plan_.steps.push_back(step);
  }

  // Closing a communicator destroys all graphs first, since it would wait for those that use it.
  void add_close(int comm) {
    plan_.steps.push_back({Action::Check});
    plan_.steps.push_back({random_.percent(70) ? Action::Destroy : Action::Abort, comm});
    living_.erase(std::find(living_.begin(), living_.end(), comm));
    graphs_.clear();
  }

  // Some communicators are left open, as many jobs leave them.
  void add_ending() {
    while (living_.size() > 1 && random_.percent(85)) add_close(living_.back());
    const size_t choice = random_.below(100);
    if (choice < 20 && plan_.ranks > 1 && plan_.ranks_per_process == 1) {
      // All ranks make the call once, so that the lone one needs no connection.
      Step step{Action::Launch};
      for (int rank = 0; rank < plan_.ranks; rank++) step.calls.push_back({rank, 0, Op::AllReduce, 100});
      plan_.steps.push_back(step);
      plan_.steps.push_back({Action::Check});
      plan_.steps.push_back({Action::AbortPending, 0, {step.calls[random_.below(plan_.ranks)]}});
    } else if (choice < 90) {
      add_close(0);
    } else {
      plan_.steps.push_back({Action::Check});
    }
  }

  Random random_;
  const int version_;
  Plan plan_;
  // The communicators and the graphs that can be used.
  std::vector<int> living_;
  std::vector<int> graphs_;
  int graphs_made_ = 0;
};
#endif
