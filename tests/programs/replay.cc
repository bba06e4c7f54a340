// Gives a profiler plugin the callbacks that tap.c wrote down: replay PLUGIN FILE [ROUNDS]
//
// As in NCCL, an event that got no handle gets no further callback. A file of version 6 can be given to the later tables
// by changing its first line. With ROUNDS it replays that many more times, and prints what the callbacks cost.
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <set>
#include <sstream>
#include <string>
#include <vector>

static thread_local long allocations;
extern "C" void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void*, size_t);
extern "C" void* malloc(size_t size) { return allocations++, __libc_malloc(size); }
extern "C" void* calloc(size_t count, size_t size) { return allocations++, __libc_calloc(count, size); }
extern "C" void* realloc(void* old, size_t size) { return allocations++, __libc_realloc(old, size); }

struct Table {
  const char* name;
  void* init;
  int (*start)(void*, uint64_t*, uint64_t*);
  int (*stop)(uint64_t, void*);
  int (*state)(uint64_t, int, uint64_t*);
  int (*finalize)(void*);
};

struct Callback {
  enum { kStart, kState, kStop } verb;
  size_t id;
  int state;
  std::vector<uint64_t> words;
  std::vector<std::pair<size_t, size_t>> handles;  // Which words are those of which events.
  bool is_task;
};

static Table* table;
static void* context;
static int mask;
static std::vector<uint64_t> handles(1 << 16);

static void check(int status) {
  if (status) fputs("replay: a callback failed\n", stderr), exit(1);
}

static void log(int, unsigned long, const char*, int, const char*, ...) {}

static void init(int version, uint64_t hash, int rank, int size) {
  if (version < 4) return check(((int (*)(void**, int*))table->init)(&context, &mask));
  typedef int (*Init)(void**, uint64_t, uint64_t, uint64_t, int, int, int, decltype(&log), void*);
  const uint64_t name = uint64_t(""), where = uint64_t(&mask);
  const Init function = Init(table->init);
  check(version == 4 ? function(&context, where, name, hash, size, size, rank, log, nullptr)
                     : function(&context, hash, where, name, size, size, rank, log, nullptr));
}

// Returns whether the plugin was called.
static bool call(Callback& callback) {
  uint64_t& handle = handles[callback.id];
  for (const auto& place : callback.handles) callback.words[place.first] = handles[place.second];
  if (callback.verb == Callback::kStart) return check(table->start(context, &handle, callback.words.data())), true;
  if (handle) check(callback.verb == Callback::kStop ? table->stop(handle, nullptr) : table->state(handle, callback.state, callback.words.data()));
  return handle;
}

static Callback parse(const std::string& verb, std::istream& line, int version) {
  static std::set<std::string> texts;
  Callback callback = {verb == "start" ? Callback::kStart : verb == "stop" ? Callback::kStop : Callback::kState, 0, 0, {}, {}, {}};
  line >> callback.id;
  if (verb == "state") line >> callback.state;
  auto& words = callback.words;
  for (std::string word; line >> word;) {
    // Version 8 has two words of times before its unions.
    if (version == 8 && words.size() == (verb == "start" ? 3 : 0)) words.insert(words.end(), 2, 0);
    const char* rest = word.c_str() + 1;
    if (word[0] == '@') callback.handles.emplace_back(words.size(), atol(rest));
    words.push_back(word[0] == '"'   ? uint64_t(texts.insert(rest).first->c_str())
                    : word[0] == 'p' ? strtoull(rest, nullptr, 16) << 32 | getpid()
                                     : strtoull(word.c_str(), nullptr, 16));
  }
  words.resize(24);
  const uint64_t type = version < 5 ? words[0] & 255 : words[0];
  callback.is_task = verb == "start" && (type == 2 || type == 4);
  return callback;
}

static double nanos() { return std::chrono::duration<double, std::nano>(std::chrono::steady_clock::now().time_since_epoch()).count(); }

static double median(std::vector<double> values) {
  std::nth_element(values.begin(), values.begin() + values.size() / 2, values.end());
  return values[values.size() / 2];
}

static double time_rounds(std::vector<Callback>& callbacks, int rounds, long& calls) {
  const double start = nanos();
  for (int round = 0; round < rounds; round++) {
    for (Callback& callback : callbacks) calls += call(callback);
  }
  return (nanos() - start) / rounds;
}

// In batches with busy pauses between them, so that no plugin gains by dropping what its queue can't take. What the replay
// itself takes is found with callbacks that do nothing and leave each handle as it is, and is taken off.
static void measure(std::vector<Callback>& callbacks, int rounds) {
  const int kBatch = std::max(1, std::min(50, rounds / 10));
  Table idle = {"", nullptr, [](void*, uint64_t*, uint64_t*) { return 0; }, [](uint64_t, void*) { return 0; },
                [](uint64_t, int, uint64_t*) { return 0; }, nullptr};
  Table* const measured = table;
  // No plugin pays for touching its pools for the first time, if the system allows this.
  mlockall(MCL_CURRENT);
  std::vector<double> batches;
  long calls = 0, ignored = 0, allocated = 0, operations = 0, declined = 0;
  for (int batch = 0; batch < rounds / kBatch; batch++) {
    for (const double start = nanos(); nanos() < start + 6e6;) continue;
    table = &idle;
    time_rounds(callbacks, kBatch, ignored);
    const double own = time_rounds(callbacks, kBatch, ignored);
    table = measured;
    const long before = allocations;
    const double all = time_rounds(callbacks, kBatch, calls);
    allocated += allocations - before;
    batches.push_back(all - own);
  }
  for (const Callback& callback : callbacks) {
    operations += callback.is_task;
    declined += callback.is_task && !handles[callback.id];
  }
  const double replayed = double(batches.size()) * kBatch;
  printf("%-20s %6.1f ns per callback, %5.0f ns and %.2f allocations per operation, %ld of %ld operations declined\n", table->name,
         median(batches) * replayed / calls, median(batches) / operations, allocated / replayed / operations, declined, operations);
}

int main(int count, char** arguments) {
  void* plugin = count > 2 ? dlopen(arguments[1], RTLD_NOW) : nullptr;
  if (!plugin) return fprintf(stderr, "replay: %s\n", count > 2 ? dlerror() : "usage: replay PLUGIN FILE [ROUNDS]"), 2;
  std::ifstream file(arguments[2]);
  std::vector<Callback> callbacks;
  int version = 0;
  for (std::string text, verb; std::getline(file, text);) {
    std::istringstream line(text);
    line >> verb;
    if (verb == "version") {
      line >> version;
      table = static_cast<Table*>(dlsym(plugin, ("ncclProfiler_v" + std::to_string(version)).c_str()));
      check(!table);
    } else if (verb == "init") {
      uint64_t hash;
      int rank, size;
      line >> std::hex >> hash >> std::dec >> rank >> size;
      init(version, hash, rank, size);
    } else {
      callbacks.push_back(parse(verb, line, version));
    }
  }
  check(!table);
  for (Callback& callback : callbacks) call(callback);
  // What the plugin has put on a stream needs a moment to run.
  usleep(100000);
  if (count > 3) measure(callbacks, atoi(arguments[3]));
  check(table->finalize(context));
}
