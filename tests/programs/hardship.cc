// Jobs that run out of memory or leave in unusual ways: hardship CASE. The runtime is preloaded.
#include <cclscope.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <thread>
#include <vector>

static void span() { CCLSCOPE_HOST_SPAN("work"); }

// Takes blocks of `smallest` bytes and more until there are none. Returns them as a list.
static void* take_all_memory(size_t smallest) {
  const rlimit limit = {2ul << 30, 2ul << 30};
  setrlimit(RLIMIT_AS, &limit);
  void* list = nullptr;
  for (size_t size = 1 << 28; size >= smallest; size /= 2) {
    while (void* block = malloc(size)) {
      *static_cast<void**>(block) = list;
      list = block;
    }
  }
  return list;
}

static void give_back(void* list) {
  while (list) {
    void* next = *static_cast<void**>(list);
    free(list);
    list = next;
  }
}

// Eight threads record their first events while the memory is gone. So does the main one, if it has none before.
static int out_of_memory(size_t smallest, bool records_before) {
  if (records_before) span();
  std::atomic<int> stage{0}, done{0};
  std::vector<std::thread> threads;
  for (int index = 0; index < 8; index++) {
    threads.emplace_back([&] {
      while (stage < 1) usleep(1000);
      for (int count = 0; count < 1000; count++) span();
      done++;
      while (stage < 2) usleep(1000);
    });
  }
  usleep(100000);
  void* list = take_all_memory(smallest);
  stage = 1;
  span();
  while (done < 8) usleep(1000);
  usleep(100000);
  give_back(list);
  stage = 2;
  for (std::thread& thread : threads) thread.join();
  puts("survived");
  return 0;
}

// Ten children record ten spans each and leave at once: by _exit, or by _exit in a signal handler.
static int brief_children() {
  span();
  for (int index = 0; index < 10; index++) {
    if (fork() == 0) {
      for (int count = 0; count < 10; count++) span();
      signal(SIGTERM, [](int) { _exit(7); });
      if (index % 2) raise(SIGTERM);
      _exit(7);
    }
    int status;
    if (wait(&status) < 0 || !WIFEXITED(status) || WEXITSTATUS(status) != 7) return 1;
  }
  if (vfork() == 0) _exit(0);
  wait(nullptr);
  span();
  return 0;
}

static std::chrono::steady_clock::time_point between_handlers;

// The runtime has two exit handlers once it has opened a device. This prints how long the one that runs last waits.
static int two_exit_handlers() {
  atexit([] { printf("%f\n", std::chrono::duration<double>(std::chrono::steady_clock::now() - between_handlers).count()); });
  span();
  atexit([] { between_handlers = std::chrono::steady_clock::now(); });
  cclscope::recorder(nullptr, 1, CCLSCOPE_BACKEND_HOST);
  return 0;
}

int main(int, char** arguments) {
  const std::string name = arguments[1];
  if (name == "no-large-blocks") return out_of_memory(1 << 20, true);
  if (name == "no-blocks") return out_of_memory(8, true);
  if (name == "no-blocks-at-first") return out_of_memory(8, false);
  if (name == "brief-children") return brief_children();
  if (name == "two-exit-handlers") return two_exit_handlers();
  return 2;
}
