/* glibc aborts if it has no memory to note a thread's destructor. The linker sends the runtime's requests here, and those
 * that would abort are dropped, which leaks a little of that thread's state. */
#include <stdlib.h>

int __real___cxa_thread_atexit_impl(void (*destructor)(void*), void* object, void* library);

__attribute__((visibility("hidden"))) int __wrap___cxa_thread_atexit_impl(void (*destructor)(void*), void* object, void* library) {
  /* Too large for the caches of small blocks, which calloc doesn't look into. */
  void* volatile room = malloc(4096);
  if (!room) return 0;
  free(room);
  return __real___cxa_thread_atexit_impl(destructor, object, library);
}
