/* Preloaded, it stalls every write to a file while $STALL_FILE exists. */
#define _GNU_SOURCE
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

ssize_t write(int descriptor, const void* bytes, size_t size) {
  while (descriptor > STDERR_FILENO && access(getenv("STALL_FILE"), F_OK) == 0) usleep(1000);
  return syscall(SYS_write, descriptor, bytes, size);
}
