/* What libfabric gives with nothing on top: two processes that move the traffic of `rustnet bench`.
 * bare DEVICE MILLISECONDS prints half the round trip of 8 bytes in µs, and GB/s at 1 MiB. */
#include <rdma/fi_cm.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_tagged.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { DEPTH = 8, LARGE = 1 << 20 };
#define MUST(call) ((call) < 0 ? (fprintf(stderr, "bare: %s failed\n", #call), exit(1)) : (void)0)
#define POST(call) for (ssize_t code; (code = (call)) != 0; progress()) MUST(code == -FI_EAGAIN ? 0 : code)

static struct fid_ep *ep;
static struct fid_cq *cq;
static fi_addr_t peer;
static size_t sent, received, last_len;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static void progress(void) {
    struct fi_cq_msg_entry entry;
    ssize_t count = fi_cq_read(cq, &entry, 1);
    MUST(count == -FI_EAGAIN ? 0 : count);
    if (count != 1) sched_yield();
    else if (entry.flags & FI_RECV) received++, last_len = entry.len;
    else sent++;
}

/* Waits for the next small message, and says whether it is full. An empty one ends a phase. */
static int hear(void) {
    static char room[8];
    size_t before = received;
    POST(fi_recv(ep, room, sizeof room, NULL, FI_ADDR_UNSPEC, room));
    while (received == before) progress();
    return last_len > 0;
}

static void say(size_t len) { POST(fi_inject(ep, "12345678", len, peer)); }

static double ping_pong(int first, double seconds) {
    size_t count = 0;
    double start = now();
    for (; first && now() - start < seconds; count += 16)
        for (int i = 0; i < 16; i++) say(8), hear();
    if (first) say(0), hear();
    while (!first && hear()) say(8);
    if (!first) say(0);
    return (now() - start) / count / 2 * 1e6;
}

static double stream(int first, char *slots, size_t count) {
    double start = now();
    size_t *done = first ? &sent : &received;
    *done = 0;
    for (size_t posted = 0; *done < count;) {
        char *slot = slots + posted % DEPTH * LARGE;
        if (posted == count || posted - *done == DEPTH) {
            progress();
            continue;
        }
        if (first) POST(fi_tsend(ep, slot, LARGE, NULL, peer, posted, slot));
        else POST(fi_trecv(ep, slot, LARGE, NULL, FI_ADDR_UNSPEC, posted, 0, slot));
        posted++;
    }
    first ? (void)hear() : say(0);
    return (double)count * LARGE / (now() - start) / 1e9;
}

int main(int argc, char **argv) {
    if (argc != 3 || !getenv("FI_PROVIDER")) return fputs("usage: FI_PROVIDER=NAME bare DEVICE MILLISECONDS\n", stderr), 2;
    int line[2], status = 0;
    MUST(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, line));
    int first = fork() != 0;
    double seconds = atof(argv[2]) / 1e3;
    alarm(10 + 4 * seconds);

    struct fi_info *hints = fi_allocinfo(), *info;
    hints->caps = FI_MSG | FI_TAGGED;
    hints->ep_attr->type = FI_EP_RDM;
    *hints->domain_attr = (struct fi_domain_attr){
        .name = argv[1], .threading = FI_THREAD_DOMAIN, .resource_mgmt = FI_RM_ENABLED,
        .control_progress = FI_PROGRESS_MANUAL, .data_progress = FI_PROGRESS_MANUAL};
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_av *av;
    MUST(fi_getinfo(FI_VERSION(1, 15), NULL, NULL, 0, hints, &info));
    MUST(fi_fabric(info->fabric_attr, &fabric, NULL));
    MUST(fi_domain(fabric, info, &domain, NULL));
    MUST(fi_cq_open(domain, &(struct fi_cq_attr){.format = FI_CQ_FORMAT_MSG}, &cq, NULL));
    MUST(fi_av_open(domain, &(struct fi_av_attr){.type = FI_AV_TABLE}, &av, NULL));
    MUST(fi_endpoint(domain, info, &ep, NULL));
    MUST(fi_ep_bind(ep, &cq->fid, FI_SEND | FI_RECV));
    MUST(fi_ep_bind(ep, &av->fid, 0));
    MUST(fi_enable(ep));
    char address[256];
    size_t len = sizeof address, count;
    MUST(fi_getname(&ep->fid, address, &len));
    MUST(write(line[first], address, len));
    MUST(read(line[first], address, sizeof address));
    MUST(fi_av_insert(av, address, 1, &peer, 0, NULL) - 1);

    int *slots = aligned_alloc(4096, DEPTH * LARGE);
    for (size_t i = 0; i < DEPTH * LARGE / sizeof *slots; i++) slots[i] = mrand48();
    ping_pong(first, seconds / 4);
    double latency = ping_pong(first, seconds);
    /* The warm-up says how many messages fill the time. */
    count = DEPTH + stream(first, (char *)slots, 8 * DEPTH) * 1e9 * seconds / LARGE;
    MUST(first ? write(line[first], &count, sizeof count) : read(line[first], &count, sizeof count));
    double bandwidth = stream(first, (char *)slots, count);
    if (first) printf("%.3f %.3f\n", latency, bandwidth);
    ping_pong(first, 0);
    fi_close(&ep->fid);
    if (first) wait(&status);
    return status != 0;
}
