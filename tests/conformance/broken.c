/* A small net plugin over Unix sockets. It keeps every required rule, except for the one that the
 * variable FAULT tells it to break. */
#define _GNU_SOURCE
#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

#include "net_v12.h"

#define DEPTH 32
#define FAULT(name) (strcmp(fault, name) == 0)
/* With the stand-in for the driver, whose GPU memory is the host's. */
#define TAKES_GPU (strncmp(fault, "gpu", 3) == 0)

typedef struct comm comm;

typedef struct {
  comm *comm;
  char *data;
  size_t room, size; /* `size` is also the header on the wire */
  size_t moved;      /* of the header and then the payload */
  double posted;
} request;

struct comm {
  int fd, sends, greeted, generation, *listener_open;
  unsigned posted, moved, reported;
  request requests[DEPTH];
  char *forgotten; /* a buffer that is no longer registered */
};

typedef struct {
  int fd, pending, *open;
} listener;

typedef struct {
  struct sockaddr_un address;
  int fd; /* of a connect in progress; 0 before the first call */
} handle;

static const char *fault = "";
static int generation;   /* how often the global state was torn down */
static char *last_done;  /* the buffer of the latest receive */
static int last_socket;

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + time.tv_nsec / 1e9;
}

static void wait_for(int fd, short event) { poll(&(struct pollfd){fd, event, 0}, 1, -1); }

static void spawn(void *(*body)(void *)) {
  pthread_t thread;
  pthread_create(&thread, NULL, body, NULL);
  pthread_detach(thread);
}

/* This thread runs none of the plugin's code, so it survives unloading however late it starts. */
static void spawn_sleeper(void) { spawn((void *(*)(void *))pause); }

static void *spin(void *unused) {
  for (;;) now();
  return NULL;
}

static void hang_up(void) { shutdown(last_socket, SHUT_RDWR); }

static ncclResult_t init(void **context, uint64_t id, ncclNetCommConfig_t *config,
                         ncclDebugLogger_t log, ncclProfilerCallback_t profiler) {
  const char *filter = getenv("NCCL_SOCKET_IFNAME");
  if (filter && strcmp(filter, "lo") != 0) {
    if (FAULT("setting-as-format")) log(NCCL_LOG_WARN, ~0ul, "", 0, filter, 1, 1, 1, 1, 1, 1, 1);
    log(NCCL_LOG_WARN, FAULT("hidden-warning") ? NCCL_NET : ~0ul, "", 0, "no device: %s", filter);
    return ncclInternalError;
  }
  if (FAULT("init-only-once") && generation) return ncclInternalError;
  if (FAULT("thread-outlives-unload")) spawn_sleeper();
  if (FAULT("busy-thread")) spawn(spin);
  if (FAULT("exit-handler-in-child")) atexit(hang_up);
  *context = calloc(1, sizeof(int));
  return ncclSuccess;
}

static ncclResult_t finalize(void *context) {
  if (FAULT("finalize-needs-context")) *(volatile int *)context = 0;
  if (FAULT("finalize-ends-all") || FAULT("init-only-once")) generation++;
  free(context);
  return ncclSuccess;
}

static ncclResult_t devices(int *count) {
  *count = 2;
  return ncclSuccess;
}

static ncclResult_t properties(int device, ncclNetProperties_v12_t *out) {
  static char reused[8];
  if (device < 0 || device > 1) return ncclInvalidArgument;
  *out = (ncclNetProperties_v12_t){
      .name = device && !FAULT("same-names") ? "unix1" : "unix0",
      .guid = device,
      .ptrSupport = NCCL_PTR_HOST | (TAKES_GPU ? NCCL_PTR_CUDA : 0),
      .speed = 10000,
      .maxComms = 65536,
      .maxRecvs = FAULT("ignores-tags") ? 8 : 1,
      .vProps = {1, {device}},
      .maxP2pBytes = 1 << 30,
      .maxCollBytes = 1 << 29,
      .maxMultiRequestSize = 1,
      .railId = FAULT("rail-zero") ? 0 : -1,
      .planeId = FAULT("rail-zero") ? 0 : -1,
  };
  if (FAULT("temporary-name")) out->name = strcpy(reused, out->name);
  if (FAULT("struct-overrun")) memset(out + 1, 0, 8);
  if (FAULT("no-p2p-limit") && device) out->maxP2pBytes = 0;
  return ncclSuccess;
}

static ncclResult_t listen_on(void *context, int device, void *bytes, void **out) {
  static handle shared;
  handle mine = {.address.sun_family = AF_UNIX};
  listener *self = calloc(1, sizeof *self);
  if (FAULT("one-queue-for-all") && shared.fd) {
    self->fd = dup(shared.fd);
    mine.address = shared.address;
  } else {
    self->fd = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    getrandom(mine.address.sun_path + 1, 16, 0);
    if (bind(self->fd, (void *)&mine.address, sizeof mine.address) || listen(self->fd, 1000))
      return ncclSystemError;
    if (FAULT("one-queue-for-all")) shared = (handle){mine.address, dup(self->fd)};
  }
  if (FAULT("comm-needs-listener")) *(self->open = malloc(sizeof(int))) = 1;
  memcpy(bytes, &mine, sizeof mine);
  if (FAULT("write-past-handle")) ((char *)bytes)[NCCL_NET_HANDLE_MAXSIZE] = 0;
  *out = self;
  return ncclSuccess;
}

static comm *new_comm(int fd, int sends) {
  comm *self = calloc(1, sizeof *self);
  self->fd = last_socket = fd;
  self->sends = sends;
  self->generation = generation;
  if (FAULT("thread-per-comm")) spawn_sleeper();
  return self;
}

/* Set-up: the connecting side sends one byte, and the accepting side answers with one. */
static ncclResult_t connect_to(void *context, int device, void *bytes, void **out,
                               ncclNetDeviceHandle_t **offload) {
  handle mine;
  char byte;
  memcpy(&mine, bytes, sizeof mine);
  *out = NULL;
  if (FAULT("needs-device-handle")) *(void *volatile *)offload = NULL;
  if (!mine.fd) {
    mine.fd = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (connect(mine.fd, (void *)&mine.address, sizeof mine.address)) return ncclRemoteError;
    if (FAULT("greets-on-first-send")) return *out = new_comm(mine.fd, 1), ncclSuccess;
    send(mine.fd, "", 1, MSG_NOSIGNAL);
    memcpy(bytes, &mine, sizeof mine);
  }
  if (FAULT("blocking-connect")) wait_for(mine.fd, POLLIN);
  if (FAULT("sleeping-connect")) usleep(100000);
  if (recv(mine.fd, &byte, 1, 0) == 1) *out = new_comm(mine.fd, 1);
  return ncclSuccess;
}

static ncclResult_t accept_on(void *opaque, void **out, ncclNetDeviceHandle_t **offload) {
  listener *self = opaque;
  char byte;
  *out = NULL;
  if (self->pending <= 0) {
    if (FAULT("blocking-accept")) wait_for(self->fd, POLLIN);
    self->pending = accept4(self->fd, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
  }
  if (self->pending > 0 && recv(self->pending, &byte, 1, 0) == 1) {
    send(self->pending, "", 1, MSG_NOSIGNAL);
    comm *accepted = *out = new_comm(self->pending, 0);
    accepted->listener_open = self->open;
    self->pending = 0;
  }
  return ncclSuccess;
}

static ncclResult_t close_listener(void *opaque) {
  listener *self = opaque;
  if (!FAULT("leaks-listeners")) close(self->fd);
  if (self->pending > 0) close(self->pending);
  if (self->open) *self->open = 0;
  free(self);
  return ncclSuccess;
}

/* Two ways to fill a buffer that end with the right bytes, but mislead whoever polls it. */
static ssize_t receive_badly(int fd, char *to, size_t len) {
  static char staged[4096];
  ssize_t got = recv(fd, staged, len < sizeof staged ? len : sizeof staged, 0);
  if (got <= 0) return got;
  if (FAULT("decrypts-in-place")) memset(to, 0x55, got);
  if (FAULT("stripes-inside-a-line") && got > 64) memcpy(to + 64, staged + 64, got - 64);
  usleep(5000);
  memcpy(to, staged, got);
  return got;
}

/* Moves the bytes of the oldest unfinished request, as far as the socket allows. */
static ncclResult_t advance(comm *self) {
  if (self->moved == self->posted) return ncclSuccess;
  request *r = &self->requests[self->moved % DEPTH];
  const size_t header = sizeof r->size;
  while (r->moved < header || r->moved < header + r->size) {
    int in_header = r->moved < header;
    char *at = in_header ? (char *)&r->size + r->moved : r->data + r->moved - header;
    size_t len = in_header ? header - r->moved : header + r->size - r->moved;
    ssize_t got;
    if (self->sends) {
      if (FAULT("drops-empty-messages") && !r->size) break;
      if (FAULT("blocking-send")) wait_for(self->fd, POLLOUT);
      got = send(self->fd, at, len, FAULT("sigpipe") ? 0 : MSG_NOSIGNAL);
    } else if (!in_header && r->size > r->room && !FAULT("overruns-receive")) {
      return ncclInvalidUsage;
    } else if (!in_header && (FAULT("decrypts-in-place") || FAULT("stripes-inside-a-line"))) {
      got = receive_badly(self->fd, at, len);
    } else {
      got = recv(self->fd, at, len, 0);
    }
    if (got == 0 && FAULT("ignores-lost-peer")) return ncclSuccess;
    if (got <= 0) return got < 0 && errno == EAGAIN ? ncclSuccess : ncclRemoteError;
    r->moved += got;
  }
  self->moved++;
  return ncclSuccess;
}

static ncclResult_t post(comm *self, void *data, size_t size, void **out) {
  int shallow = FAULT("eight-requests") || FAULT("stale-request");
  unsigned oldest = self->moved < self->reported ? self->moved : self->reported;
  if (self->posted - oldest == (shallow ? 8 : DEPTH)) {
    if (!FAULT("stale-request")) *out = NULL;
    return ncclSuccess;
  }
  request *r = &self->requests[self->posted++ % DEPTH];
  *r = (request){self, data, size, size, 0, now()};
  if (!FAULT("keeps-the-marker") || *out != (void *)NCCL_NET_OPTIONAL_RECV_COMPLETION) *out = r;
  return ncclSuccess;
}

static ncclResult_t isend(void *opaque, void *data, size_t size, int tag, void *region,
                          void *parent, void **out) {
  comm *self = opaque;
  if (FAULT("greets-on-first-send") && !self->greeted++) send(self->fd, "", 1, MSG_NOSIGNAL);
  if (FAULT("done-while-queued")) data = memcpy(malloc(size), data, size);
  return post(self, data, size, out);
}

static ncclResult_t irecv(void *self, int n, void **data, size_t *sizes, int *tags, void **regions,
                          void **parents, void **out) {
  return n == 1 ? post(self, data[0], sizes[0], out) : ncclInternalError;
}

static ncclResult_t iflush(void *self, int n, void **data, int *sizes, void **regions, void **out) {
  if (FAULT("gpu-flush-writes")) *(char *)*data ^= 1;
  if (FAULT("gpu-overrun")) ((char *)*data)[*sizes] = 0;
  return TAKES_GPU ? ncclSuccess : ncclInternalError;
}

static ncclResult_t test(void *opaque, int *done, int *sizes) {
  request *r = opaque;
  comm *self = r->comm;
  if (FAULT("finalize-ends-all") && self->generation != generation) return ncclInternalError;
  if (self->listener_open && !*self->listener_open) return ncclInternalError;
  if (FAULT("late-duplicate") && last_done) *last_done = 1, last_done = NULL;
  ncclResult_t result = advance(self);
  if (result != ncclSuccess) return result;
  int early = self->sends && (FAULT("send-done-early") || FAULT("done-while-queued"));
  *done = early || self->moved > self->reported;
  if (!*done) return FAULT("impatient") && now() > r->posted + 0.2 ? ncclRemoteError : ncclSuccess;
  self->reported++;
  if (!self->sends && r->size) last_done = r->data;
  if (FAULT("sizes-as-size_t")) memcpy(sizes, &r->size, sizeof r->size);
  if (sizes || FAULT("needs-sizes")) *sizes = FAULT("reports-posted-size") ? r->room : r->size;
  return ncclSuccess;
}

static ncclResult_t reg(void *self, void *data, size_t size, int kind, void **region) {
  *region = data;
  return kind == NCCL_PTR_HOST || (TAKES_GPU && !FAULT("gpu-refused")) ? ncclSuccess : ncclInternalError;
}

static ncclResult_t dereg(void *opaque, void *region) {
  comm *self = opaque;
  if (FAULT("write-after-dereg") && !self->sends && self->moved != self->posted)
    self->forgotten = self->requests[self->moved % DEPTH].data;
  while (FAULT("send-done-early") && self->moved < self->reported && !advance(self)) usleep(100);
  return ncclSuccess;
}

static ncclResult_t close_comm(void *opaque) {
  comm *self = opaque;
  if (!self && !FAULT("close-needs-comm")) return ncclSuccess;
  if (self->forgotten) *self->forgotten = 1;
  shutdown(self->fd, SHUT_WR);
  if (FAULT("close-waits-for-peer")) wait_for(self->fd, POLLRDHUP);
  shutdown(self->fd, SHUT_RD);
  close(self->fd);
  free(self);
  return ncclSuccess;
}

ncclNet_v12_t ncclNetPlugin_v12 = {
    .name = "broken", .init = init, .devices = devices, .getProperties = properties,
    .listen = listen_on, .connect = connect_to, .accept = accept_on, .regMr = reg,
    .deregMr = dereg, .isend = isend, .irecv = irecv, .iflush = iflush, .test = test,
    .closeSend = close_comm, .closeRecv = close_comm, .closeListen = close_listener,
    .finalize = finalize,
};

__attribute__((constructor)) static void choose_fault(void) {
  if (getenv("FAULT")) fault = getenv("FAULT");
  if (FAULT("no-iflush")) ncclNetPlugin_v12.iflush = NULL;
  if (FAULT("odd-name")) ncclNetPlugin_v12.name = "<b>\"&\033[31m";
}
