/* Preloaded, this counts the work requests of any plugin that finds libibverbs with dlvsym. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <infiniband/verbs.h>

/* Those posted to send queues, and to receive queues. */
_Atomic uint64_t work_requests[2];

static struct ibv_context *(*real_open)(struct ibv_device *);
static struct ibv_context_ops real;

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *first, struct ibv_send_wr **bad) {
    for (struct ibv_send_wr *wr = first; wr; wr = wr->next) work_requests[0]++;
    return real.post_send(qp, first, bad);
}

static int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *first, struct ibv_recv_wr **bad) {
    for (struct ibv_recv_wr *wr = first; wr; wr = wr->next) work_requests[1]++;
    return real.post_recv(qp, first, bad);
}

static struct ibv_context *open_device(struct ibv_device *device) {
    struct ibv_context *context = real_open(device);
    if (context) {
        real = context->ops;
        context->ops.post_send = post_send;
        context->ops.post_recv = post_recv;
    }
    return context;
}

void *dlvsym(void *library, const char *name, const char *version) {
    void *(*next)(void *, const char *, const char *) = dlsym(RTLD_NEXT, "dlvsym");
    void *symbol = next(library, name, version);
    if (!symbol || strcmp(name, "ibv_open_device")) return symbol;
    real_open = symbol;
    return open_device;
}
