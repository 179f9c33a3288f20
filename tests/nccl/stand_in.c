/* Stands in for both libcuda.so.1 and libnccl.so.2, so that `rustnet nccl` can be tested without a
 * GPU. GPU memory is host memory, and ranks exchange files in $STAND_IN_DIR. It uses no plugin.
 *
 * Sends happen at once, and receives when their stream is polled. $STAND_IN_FAULT makes rank 1
 * misbehave: `wrong` spoils one byte of a large broadcast and `wrong-receive` of every receive,
 * `hang` never ends a broadcast, `crash` dies in one, `fall-back` logs another network for the first
 * communicator, and `forget` for all after the first is destroyed.
 * $STAND_IN_FAULT=no-gpu fails the driver's start. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MAX_RANKS = 16, NOT_READY = 600, UINT32 = 3, FLOAT = 7, DOUBLE = 8, MAX = 2 };

typedef struct { char name[128]; } Id;

typedef struct Receive {
  struct Receive *next;
  char path[512];
  void *to;
  size_t count;
  int type, add, largest, spoil;
} Receive;

typedef struct { Receive *head; } Stream;

typedef struct {
  Id id;
  int rank, size, splits;
  int sent[MAX_RANKS], received[MAX_RANKS];
  Stream *stream;
} Comm;

static int destroyed;

/* Each communicator takes one buffer of GPU memory, kept as a byte for each MiB in a file of all ranks. */
static long take_memory(long mebibytes) {
  char path[512];
  snprintf(path, sizeof path, "%s/memory", getenv("STAND_IN_DIR"));
  FILE *file = fopen(path, "a");
  fprintf(file, "%*s", (int)mebibytes, "");
  long taken = (fseek(file, 0, SEEK_END), ftell(file));
  return fclose(file), taken << 20;
}

static int fault(const char *name) {
  const char *chosen = getenv("STAND_IN_FAULT");
  return chosen && !strcmp(chosen, name);
}

static size_t width(int type) { return type == DOUBLE ? 8 : 4; }

static void mailbox(char *path, const Comm *c, int from, int to, int number) {
  snprintf(path, 512, "%s/%s-%d-%d-%d", getenv("STAND_IN_DIR"), c->id.name, from, to, number);
}

int ncclSend(const void *from, size_t count, int type, int peer, Comm *c, Stream *s) {
  char path[512], draft[520];
  mailbox(path, c, c->rank, peer, c->sent[peer]++);
  snprintf(draft, sizeof draft, "%s.draft", path);
  FILE *file = fopen(draft, "w");
  return !file || fwrite(from, width(type), count, file) != count || fclose(file) || rename(draft, path);
}

static Receive *expect(void *to, size_t count, int type, int peer, int add, Comm *c, Stream *s) {
  Receive *r = calloc(1, sizeof *r), **last = &s->head;
  *r = (Receive){.to = to, .count = count, .type = type, .add = add};
  mailbox(r->path, c, peer, c->rank, c->received[peer]++);
  while (*last) last = &(*last)->next;
  c->stream = s;
  return *last = r;
}

int ncclRecv(void *to, size_t count, int type, int peer, Comm *c, Stream *s) {
  expect(to, count, type, peer, 0, c, s)->spoil = fault("wrong-receive") && c->rank == 1;
  return 0;
}

int cuStreamQuery(Stream *s) {
  for (Receive *r; (r = s->head); s->head = r->next, free(r)) {
    FILE *file = fopen(r->path, "r");
    if (!file) return NOT_READY;
    void *data = r->add ? malloc(r->count * width(r->type)) : r->to;
    if (fread(data, width(r->type), r->count, file) != r->count || fclose(file) || unlink(r->path)) return 1;
    for (size_t i = 0; r->add && i < r->count; i++) {
      uint32_t *word = (uint32_t *)r->to + i, other = ((uint32_t *)data)[i];
      if (r->type == UINT32) *word = !r->largest ? *word + other : *word > other ? *word : other;
      if (r->type == FLOAT) ((float *)r->to)[i] += ((float *)data)[i];
      if (r->type == DOUBLE) ((double *)r->to)[i] += ((double *)data)[i];
    }
    if (r->add) free(data);
    if (r->spoil) ((char *)r->to)[r->count * width(r->type) - 1] ^= 1;
  }
  return 0;
}

int cuStreamSynchronize(Stream *s) {
  int code;
  while ((code = cuStreamQuery(s)) == NOT_READY) usleep(50);
  return code;
}

int ncclReduce(const void *from, void *to, size_t count, int type, int op, int root, Comm *c, Stream *s) {
  for (int peer = 0; c->rank == root && peer < c->size; peer++) expect(to, count, type, peer, peer, c, s)->largest = op == MAX;
  return ncclSend(from, count, type, root, c, s);
}

int ncclAllReduce(const void *from, void *to, size_t count, int type, int op, Comm *c, Stream *s) {
  int failed = 0;
  if (count > 1000 && !memcmp(from, (const char *)from + 4, 1000)) printf("sent a constant\n");
  for (int root = 0; root < c->size; root++) failed |= ncclReduce(from, to, count, type, op, root, c, s);
  return failed;
}

int ncclReduceScatter(const char *from, void *to, size_t count, int type, int op, Comm *c, Stream *s) {
  int failed = 0;
  for (int root = 0; root < c->size; root++)
    failed |= ncclReduce(from + root * count * width(type), to, count, type, op, root, c, s);
  return failed;
}

int ncclAllGather(const void *from, char *to, size_t count, int type, Comm *c, Stream *s) {
  int failed = 0;
  for (int peer = 0; peer < c->size; peer++) {
    failed |= ncclSend(from, count, type, peer, c, s);
    expect(to + peer * count * width(type), count, type, peer, 0, c, s);
  }
  return failed;
}

int ncclBroadcast(const void *from, void *to, size_t count, int type, int root, Comm *c, Stream *s) {
  int failed = 0;
  for (int peer = 0; c->rank == root && peer < c->size; peer++) failed |= ncclSend(from, count, type, peer, c, s);
  Receive *r = expect(to, count, type, root, 0, c, s);
  if (c->rank != 1) return failed;
  r->spoil = fault("wrong") && count > 1000000;
  if (fault("hang")) strcat(r->path, "-never");
  if (fault("crash")) printf("NCCL WARN the last words\n"), abort();
  return failed;
}

int ncclGetUniqueId(Id *id) {
  uint64_t random;
  memset(id, 0, sizeof *id);
  return getentropy(&random, sizeof random) || sprintf(id->name, "%lx", random) < 0;
}

int ncclCommInitRank(Comm **comm, int size, Id id, int rank) {
  const int lost = rank == 1 && (fault("fall-back") || (fault("forget") && destroyed));
  const char *net = lost || !strcmp(getenv("NCCL_NET_PLUGIN"), "none") ? "Socket" : "rustnet";
  printf("NCCL INFO Using network %s\nNCCL INFO Channel 00/0 [send] via NET/%s/0\n", net, net);
  const char *shown[] = {"NCCL_HOSTID", "NCCL_SOCKET_IFNAME", "NCCL_OOB_NET_ENABLE", "NCCL_MIN_NCHANNELS",
                         "CUDA_DEVICE_MAX_CONNECTIONS", "CUDA_DEVICE_MAX_COPY_CONNECTIONS"};
  for (size_t i = 0; i < sizeof shown / sizeof *shown; i++)
    if (getenv(shown[i])) printf("%s=%s\n", shown[i], getenv(shown[i]));
  take_memory(getenv("NCCL_BUFFSIZE") ? atol(getenv("NCCL_BUFFSIZE")) >> 20 : 4);
  *comm = malloc(sizeof **comm);
  **comm = (Comm){.id = id, .rank = rank, .size = size};
  return 0;
}

int ncclCommSplit(Comm *c, int colour, int key, Comm **part, void *config) {
  Stream stream = {0};
  double mine = colour < 0 ? -1 : key, keys[MAX_RANKS];
  if (ncclAllGather(&mine, (char *)keys, 1, DOUBLE, c, &stream) || cuStreamSynchronize(&stream)) return 1;
  c->stream = NULL;
  int rank = 0, size = 0;
  for (int peer = 0; peer < c->size; peer++)
    if (keys[peer] >= 0) size++, rank += keys[peer] < key;
  Id id = c->id;
  sprintf(id.name + strlen(id.name), ".%d", c->splits++);
  return colour < 0 ? 0 : ncclCommInitRank(part, size, id, rank);
}

int ncclCommAbort(Comm *c) { return c->stream->head = NULL, 0; }
int ncclCommDestroy(Comm *c) { return destroyed = 1, 0; }
int ncclCommCount(Comm *c, int *size) { return *size = c->size, 0; }
int ncclCommUserRank(Comm *c, int *rank) { return *rank = c->rank, 0; }
int ncclCommGetAsyncError(Comm *c, int *code) { return *code = 0; }
int ncclGetVersion(int *code) { return *code = 29901, 0; }
const char *ncclGetErrorString(int code) { return "the stand-in failed"; }
int ncclGroupStart(void) { return 0; }
int ncclGroupEnd(void) { return 0; }

int cuInit(unsigned flags) { return fault("no-gpu") ? 100 : 0; }
int cuGetErrorString(int code, const char **text) { return *text = "the stand-in failed", 0; }
int cuDeviceGetCount(int *count) { return *count = 1, 0; }
int cuDeviceGet(int *device, int ordinal) { return *device = ordinal, 0; }
int cuDeviceGetName(char *name, int room, int device) { return snprintf(name, room, "a stand-in") < 0; }
int cuDeviceGetUuid_v2(char *uuid, int device) { return !memset(uuid, 1, 16); }
int cuDevicePrimaryCtxRetain(void **context, int device) { return 0; }
int cuCtxSetCurrent(void *context) { return 0; }
int cuStreamCreate(Stream **s, unsigned flags) { return !(*s = calloc(1, sizeof **s)); }
int cuMemAlloc_v2(void **memory, size_t len) { return !(*memory = malloc(len)); }
int cuMemGetInfo_v2(size_t *free, size_t *total) { return *total = 1L << 40, *free = *total - take_memory(0), 0; }
int cuMemFree_v2(void *memory) { return free(memory), 0; }
int cuMemsetD8Async(void *to, unsigned char byte, size_t len, Stream *s) { return !memset(to, byte, len); }
int cuMemcpyHtoDAsync_v2(void *to, void *from, size_t len, Stream *s) { return !memcpy(to, from, len); }
int cuMemcpyDtoHAsync_v2(void *to, void *from, size_t len, Stream *s) { return !memcpy(to, from, len); }
int cuMemcpyDtoDAsync_v2(void *to, void *from, size_t len, Stream *s) { return !memcpy(to, from, len); }
