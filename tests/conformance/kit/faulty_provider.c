/* Preloaded in front of libfabric, this makes its endpoints fail once `provider_fault` is set: with
 * 1 every send is an error, and with 2 nothing completes. No endpoint can be opened after that. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_tagged.h>

_Atomic int provider_fault;

static struct fi_ops_fabric real_fabric, our_fabric;
static struct fi_ops_domain real_domain, our_domain;
static struct fi_ops_tagged real_tagged, our_tagged;
static struct fi_ops_cq real_cq, our_cq;

/* Points an object at a copy of its table. */
#define HOOK(table, real, ours) (real.size ? 0 : (real = ours = *(table), 0), (table) = &ours)

static ssize_t send_tagged(struct fid_ep *ep, const void *data, size_t len, void *memory, fi_addr_t to,
                           uint64_t tag, void *context) {
    return provider_fault == 1 ? -FI_EIO : real_tagged.send(ep, data, len, memory, to, tag, context);
}

static ssize_t read_queue(struct fid_cq *cq, void *entries, size_t count) {
    return provider_fault == 2 ? -FI_EAGAIN : real_cq.read(cq, entries, count);
}

static int open_endpoint(struct fid_domain *domain, struct fi_info *info, struct fid_ep **ep, void *context) {
    int code = provider_fault ? -FI_ENODEV : real_domain.endpoint(domain, info, ep, context);
    if (!code) HOOK((*ep)->tagged, real_tagged, our_tagged), our_tagged.send = send_tagged;
    return code;
}

static int open_queue(struct fid_domain *domain, struct fi_cq_attr *attr, struct fid_cq **cq, void *context) {
    int code = real_domain.cq_open(domain, attr, cq, context);
    if (!code) HOOK((*cq)->ops, real_cq, our_cq), our_cq.read = read_queue;
    return code;
}

static int open_domain(struct fid_fabric *fabric, struct fi_info *info, struct fid_domain **domain, void *context) {
    int code = real_fabric.domain(fabric, info, domain, context);
    if (code) return code;
    HOOK((*domain)->ops, real_domain, our_domain);
    our_domain.endpoint = open_endpoint, our_domain.cq_open = open_queue;
    return 0;
}

int fi_fabric(struct fi_fabric_attr *attr, struct fid_fabric **fabric, void *context) {
    int (*real)(struct fi_fabric_attr *, struct fid_fabric **, void *) = dlsym(RTLD_NEXT, "fi_fabric");
    int code = real(attr, fabric, context);
    if (!code) HOOK((*fabric)->ops, real_fabric, our_fabric), our_fabric.domain = open_domain;
    return code;
}
