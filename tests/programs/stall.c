/* Preloaded, it stands for the capture's file system: that stalls while $STALL_FILE exists, and is full after
 * $FULL_AFTER bytes. */
#define _GNU_SOURCE
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

ssize_t write(int descriptor, const void* bytes, size_t size) {
  static long written;
  char thread[17] = "";
  prctl(PR_GET_NAME, thread);
  if (descriptor > STDERR_FILENO && !strcmp(thread, "cclscope-write")) {
    while (getenv("STALL_FILE") && access(getenv("STALL_FILE"), F_OK) == 0) usleep(1000);
    if (getenv("FULL_AFTER") && (written += size) > atol(getenv("FULL_AFTER"))) return errno = ENOSPC, -1;
  }
  return syscall(SYS_write, descriptor, bytes, size);
}
