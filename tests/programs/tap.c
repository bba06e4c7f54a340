/* A profiler plugin that writes down the callbacks that it gets, for replay.c: to the file TAP_FILE.RANK. It knows the
 * size of each version's descriptor and nothing of its layout, so a replay gives a plugin the library's own bytes.
 *
 *   version N
 *   init HASH RANK SIZE       all 0 before version 4
 *   start ID WORD...          a word is hexadecimal, "TEXT, @ID, or pHIGH for one whose low half is the process's id
 *   state ID STATE WORD...
 *   stop ID
 */
#define _GNU_SOURCE
#include <ctype.h>
#include <dlfcn.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MARK UINT64_C(0x7a70000000000000)
/* Collectives, sends and receives, proxy operations and steps, and channels. */
#define EVENTS 0x5e

static const int kWords[] = {0, 15, 16, 15, 13, 14, 14};
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static FILE* file;
static int version;
static uint64_t next_id;
static Dl_info library;

static void put(const uint64_t* words, int count) {
  while (count > 0 && !words[count - 1]) count--;
  for (int index = 0; index < count; index++) {
    const uint64_t word = words[index];
    const char* text = (const char*)word;
    Dl_info place;
    int is_text = dladdr(text, &place) && place.dli_fbase == library.dli_fbase && *text;
    for (const char* c = text; is_text && *c; c++) is_text = isalnum(*c) || *c == '_';
    if (is_text) fprintf(file, " \"%s", text);
    else if (word >> 48 == MARK >> 48) fprintf(file, " @%" PRIu64, word ^ MARK);
    else if ((uint32_t)word == (uint32_t)getpid()) fprintf(file, " p%" PRIx64, word >> 32);
    else fprintf(file, " %" PRIx64, word);
  }
  fputc('\n', file);
  pthread_mutex_unlock(&lock);
}

static int init(int used, void** context, int* mask, uint64_t hash, int rank, int size) {
  char path[4096];
  snprintf(path, sizeof path, "%s.%s", getenv("TAP_FILE"), getenv("NCCL_HOSTID"));
  file = fopen(path, "w"), version = used, *context = &version, *mask = EVENTS;
  /* Channel events crash NCCL 2.31, whichever plugin asks for them. */
  if (getenv("TAP_NO_CHANNELS")) *mask &= ~0x40;
  dladdr(mask, &library);
  return fprintf(file, "version %d\ninit %" PRIx64 " %d %d\n", version, hash, rank, size) < 0;
}

static int start(void* context, uint64_t* handle, const uint64_t* descriptor) {
  (void)context;
  pthread_mutex_lock(&lock);
  *handle = MARK | ++next_id;
  fprintf(file, "start %" PRIu64, next_id);
  put(descriptor, kWords[version]);
  return 0;
}

static int stop(uint64_t handle) {
  pthread_mutex_lock(&lock);
  fprintf(file, "stop %" PRIu64, handle ^ MARK);
  put(NULL, 0);
  return 0;
}

static int state(uint64_t handle, int which, const uint64_t* arguments) {
  pthread_mutex_lock(&lock);
  fprintf(file, "state %" PRIu64 " %d", handle ^ MARK, which);
  put(arguments, !arguments ? 0 : version < 4 ? 2 : 1);
  return 0;
}

static int finalize(void) { return fclose(file); }

#define TABLE(n) void* ncclProfiler_v##n[] = {"tap", init_##n, start, stop, state, finalize};
#define EARLY(n) \
  static int init_##n(void** context, int* mask) { return init(n, context, mask, 0, 0, 0); } \
  TABLE(n)
#define LATE(n) \
  static int init_##n(void** context, uint64_t hash, int* mask, const char* name, int hosts, int size, int rank) { \
    return (void)name, (void)hosts, init(n, context, mask, hash, rank, size); \
  } \
  TABLE(n)

static int init_4(void** context, int* mask, const char* name, uint64_t hash, int hosts, int size, int rank) {
  return (void)name, (void)hosts, init(4, context, mask, hash, rank, size);
}
EARLY(1) EARLY(2) EARLY(3) TABLE(4) LATE(5) LATE(6)
