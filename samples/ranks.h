// Starts a sample's ranks as processes of one host.
#ifndef SAMPLES_RANKS_H
#define SAMPLES_RANKS_H

#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "gpu.h"

// Zeroed memory that the processes forked after this share.
inline void* share(size_t bytes) {
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) fail("mmap", strerror(errno));
  return memory;
}

// Returns 0 if `body(rank)` does in every process. The first failure ends the others, which would wait for ever.
// The caller must not have used a GPU: a forked child can't.
template <typename Body>
int run_ranks(int ranks, Body body) {
  fflush(nullptr);
  std::vector<pid_t> children;
  for (int rank = 0; rank < ranks; rank++) {
    children.push_back(fork());
    if (children.back() < 0) fail("fork", strerror(errno));
    if (children.back() > 0) continue;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    exit(body(rank));
  }
  int status = 0;
  for (int left = ranks; left > 0 && status == 0; left--) {
    const pid_t ended = wait(&status);
    for (pid_t& child : children) child = child == ended ? 0 : child;
  }
  for (pid_t child : children) {
    if (child) kill(child, SIGKILL);
  }
  return status != 0;
}
#endif
