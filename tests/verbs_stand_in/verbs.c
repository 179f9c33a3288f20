/* A stand-in for libibverbs, with what Soft-RoCE lacks: InfiniBand addressing, GPU memory,
 * dma-bufs, adaptive routing and fatal events. It moves data within one process.
 *
 * It aborts where a caller breaks a rule of rdma-core's manual pages, and prints the attributes
 * that it is given. Writes to relaxed-order regions land late, after the writes that follow them,
 * which is the worst that the specification allows. Like rdma-core before 32, it has no call that
 * gives a whole GID table. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#undef ibv_query_port
#undef ibv_reg_mr

#define RULE(holds) ((holds) ? (void)0 : (fprintf(stderr, "broken rule: %s\n", #holds), abort()))
#define GPU (1ull << 62) /* set in a host address, as in gin/libcuda.c */
#define COUNT(array) (sizeof(array) / sizeof(*(array)))
#define LOCKED __attribute__((cleanup(unlock))) int held = pthread_mutex_lock(&lock)
enum { MAX_INLINE = 100, LATE_NS = 300000, SLOTS = 4096 };

static struct nic {
    const char *name;
    uint64_t guid;
    uint16_t lid; /* 0 on RoCE */
    enum ibv_mtu mtu;
    const char *gids[8];
    bool down;
    int events[2];
    struct ibv_device device;
} nics[] = {
    {"mlx5_0", 0xa, 7, IBV_MTU_4096, {"fe80::7"}},
    {"mlx5_1", 0xa, 8, IBV_MTU_2048, {"fe80::8"}},
    /* On subnet 2, and reached from others through LID 0x99. */
    {"mlx5_2", 0xb, 9, IBV_MTU_4096, {"fe80::9", "fec0:0:99:2::9"}},
    {"mlx5_3", 0xc, 0, IBV_MTU_1024,
     {"fe80::3", "fe80::3", NULL, NULL, "::ffff:127.0.0.3", "::ffff:127.0.0.3", NULL, "::1"}},
    {"mlx5_4", 0xd, 10, IBV_MTU_4096, {"fe80::a"}, true},
};

struct region { struct ibv_mr mr; char *bytes; unsigned access; bool mapped; };
struct queue { struct ibv_cq cq; struct ibv_wc entries[SLOTS]; unsigned head, tail; };
struct work { struct ibv_send_wr wr; struct ibv_sge sge; char data[MAX_INLINE]; long due; bool placed; };
struct pair {
    struct ibv_qp qp;
    struct ibv_qp_cap cap;
    struct ibv_qp_attr path;
    struct work work[256];
    /* Requests are posted, then done, and free their slots once a completion was given. */
    unsigned posted, done, freed, receives;
    uint64_t receive_id;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct region *regions[SLOTS];
static struct pair *pairs[SLOTS];
static unsigned last_key, last_pair;
static _Atomic bool large_writes_fail, reads_fail;

static void unlock(int *held) { (void)held, pthread_mutex_unlock(&lock); }
static void *refuse(int cause) { return errno = cause, NULL; }

static struct nic *nic_of(struct ibv_context *context) {
    return (struct nic *)((char *)context->device - offsetof(struct nic, device));
}

static long now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000L + time.tv_nsec;
}

/* For tests: from now on only small writes work, as when PCIe keeps the NIC from the buffers. */
void stand_in_break_large_writes(void) { large_writes_fail = true; }

/* For tests: reads fail while this is set, with the port up. */
void stand_in_break_reads(bool broken) { reads_fail = broken; }

/* For tests: raises an asynchronous event, and takes the port down or up with it. */
void stand_in_event(int nic, enum ibv_event_type type) {
    LOCKED;
    struct ibv_async_event event = {.element.port_num = 1, .event_type = type};
    nics[nic].down = type != IBV_EVENT_PORT_ACTIVE;
    RULE(write(nics[nic].events[1], &event, sizeof event) == sizeof event);
}

/* The data path. */

static char *reach(struct ibv_qp *qp, uint32_t key, uint64_t address, size_t len, unsigned access) {
    struct region *region = key < SLOTS ? regions[key] : NULL;
    if (!region || region->mr.pd != qp->pd || (region->access & access) != access) return NULL;
    uint64_t offset = address - (uint64_t)region->mr.addr;
    return offset <= region->mr.length && len <= region->mr.length - offset ? region->bytes + offset : NULL;
}

static void complete(struct ibv_cq *cq, struct ibv_wc wc) {
    struct queue *queue = (struct queue *)cq;
    RULE(queue->tail - queue->head < (unsigned)cq->cqe);
    queue->entries[queue->tail++ % SLOTS] = wc;
}

/* The queue pair that packets reach, if their address leads to it. */
static struct pair *peer_of(struct pair *pair) {
    struct pair *peer = pairs[pair->path.dest_qp_num % SLOTS];
    if (!peer || peer->qp.state < IBV_QPS_RTR || peer->qp.state == IBV_QPS_ERR) return NULL;
    struct nic *from = nic_of(pair->qp.context), *to = nic_of(peer->qp.context);
    RULE(pair->path.path_mtu == peer->path.path_mtu && pair->path.path_mtu <= from->mtu);
    RULE(pair->path.sq_psn == peer->path.rq_psn);
    return from->down || to->down ? NULL : peer;
}

static enum ibv_wc_status place(struct pair *pair, struct pair *peer, struct work *work) {
    struct ibv_send_wr *wr = &work->wr;
    size_t len = work->sge.length;
    char *local = wr->send_flags & IBV_SEND_INLINE ? work->data
                                                   : reach(&pair->qp, work->sge.lkey, work->sge.addr, len, 0);
    if (!local || (large_writes_fail && len > 1 << 16)) return IBV_WC_LOC_PROT_ERR;
    if (reads_fail && wr->opcode == IBV_WR_RDMA_READ) return IBV_WC_RETRY_EXC_ERR;
    if (wr->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
        char *word = reach(&peer->qp, wr->wr.atomic.rkey, wr->wr.atomic.remote_addr, 8, IBV_ACCESS_REMOTE_ATOMIC);
        if (!word) return IBV_WC_REM_ACCESS_ERR;
        *(uint64_t *)local = __atomic_fetch_add((uint64_t *)word, wr->wr.atomic.compare_add, __ATOMIC_SEQ_CST);
    } else {
        bool reads = wr->opcode == IBV_WR_RDMA_READ;
        char *remote = reach(&peer->qp, wr->wr.rdma.rkey, wr->wr.rdma.remote_addr, len,
                             reads ? IBV_ACCESS_REMOTE_READ : IBV_ACCESS_REMOTE_WRITE);
        if (!remote) return IBV_WC_REM_ACCESS_ERR;
        memcpy(reads ? local : remote, reads ? remote : local, len);
        if (reads) printf("read on %s at %#lx\n", nic_of(pair->qp.context)->name, wr->wr.rdma.remote_addr);
    }
    work->placed = true;
    return IBV_WC_SUCCESS;
}

/* Completes requests in order. With nobody to answer, it retries for ever. */
static void run(struct pair *pair) {
    for (; pair->done != pair->posted; pair->done++) {
        struct work *work = &pair->work[pair->done % COUNT(pair->work)];
        enum ibv_wc_status status = IBV_WC_WR_FLUSH_ERR;
        if (pair->qp.state != IBV_QPS_ERR) {
            struct pair *peer = peer_of(pair);
            if (!peer || now() < work->due) return;
            status = work->placed ? IBV_WC_SUCCESS : place(pair, peer, work);
            if (status) pair->qp.state = IBV_QPS_ERR;
            else if (work->wr.opcode == IBV_WR_RDMA_WRITE_WITH_IMM) {
                RULE(peer->receives-- > 0);
                complete(peer->qp.recv_cq, (struct ibv_wc){.wr_id = peer->receive_id, .opcode = IBV_WC_RECV_RDMA_WITH_IMM,
                                                           .byte_len = work->sge.length, .imm_data = work->wr.imm_data});
            }
        }
        if (status || work->wr.send_flags & IBV_SEND_SIGNALED) {
            complete(pair->qp.send_cq, (struct ibv_wc){.wr_id = work->wr.wr_id, .status = status});
            pair->freed = pair->done + 1;
        }
    }
}

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad) {
    LOCKED;
    struct pair *pair = (struct pair *)qp;
    RULE(bad && qp->state >= IBV_QPS_RTS);
    for (; wr; wr = wr->next) {
        RULE(pair->posted - pair->freed < pair->cap.max_send_wr && wr->num_sge == 1);
        struct work *work = &pair->work[pair->posted++ % COUNT(pair->work)];
        *work = (struct work){*wr, *wr->sg_list};
        bool writes = wr->opcode == IBV_WR_RDMA_WRITE || wr->opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
        if (wr->send_flags & IBV_SEND_INLINE) {
            RULE(writes && work->sge.length <= pair->cap.max_inline_data);
            memcpy(work->data, (void *)work->sge.addr, work->sge.length);
        }
        struct region *target = writes ? regions[wr->wr.rdma.rkey % SLOTS] : NULL;
        struct pair *peer = qp->state == IBV_QPS_ERR ? NULL : peer_of(pair);
        if (target && target->access & IBV_ACCESS_RELAXED_ORDERING) work->due = now() + LATE_NS;
        else if (target && peer) place(pair, peer, work);
    }
    run(pair);
    return 0;
}

static int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad) {
    LOCKED;
    struct pair *pair = (struct pair *)qp;
    RULE(bad && qp->state != IBV_QPS_RESET);
    for (; wr; wr = wr->next) {
        RULE(pair->receives++ < pair->cap.max_recv_wr);
        pair->receive_id = wr->wr_id;
    }
    return 0;
}

static int poll_cq(struct ibv_cq *cq, int room, struct ibv_wc *wc) {
    LOCKED;
    struct queue *queue = (struct queue *)cq;
    for (unsigned i = 1; i <= last_pair; i++)
        if (pairs[i]) run(pairs[i]);
    int count = 0;
    while (count < room && queue->head != queue->tail) wc[count++] = queue->entries[queue->head++ % SLOTS];
    return count;
}

/* Devices. */

int ibv_fork_init(void) { return 0; }
const char *ibv_get_sysfs_path(void) { return getenv("SYSFS_PATH"); }
const char *ibv_wc_status_str(enum ibv_wc_status status) { return status ? "failure" : "success"; }
void ibv_free_device_list(struct ibv_device **list) { free(list); }

struct ibv_device **ibv_get_device_list(int *count) {
    struct ibv_device **list = calloc(COUNT(nics) + 1, sizeof *list);
    for (size_t i = 0; i < COUNT(nics); i++) {
        list[i] = &nics[i].device;
        strcpy(list[i]->name, nics[i].name);
        snprintf(list[i]->ibdev_path, IBV_SYSFS_PATH_MAX, "%s/class/infiniband/%s", ibv_get_sysfs_path(), nics[i].name);
    }
    *count = COUNT(nics);
    return list;
}

struct ibv_context *ibv_open_device(struct ibv_device *device) {
    struct ibv_context *context = calloc(1, sizeof *context);
    context->device = device;
    context->ops = (struct ibv_context_ops){.poll_cq = poll_cq, .post_send = post_send, .post_recv = post_recv};
    RULE(pipe2(nic_of(context)->events, O_CLOEXEC) == 0);
    context->async_fd = nic_of(context)->events[0];
    setvbuf(stdout, NULL, _IOLBF, 0);
    return context;
}

int ibv_close_device(struct ibv_context *context) {
    close(nic_of(context)->events[0]), close(nic_of(context)->events[1]), free(context);
    return 0;
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attr) {
    *attr = (struct ibv_device_attr){.sys_image_guid = htobe64(nic_of(context)->guid), .vendor_id = 0x2c9,
        .max_qp_rd_atom = 8, .max_qp_init_rd_atom = 8, .atomic_cap = IBV_ATOMIC_HCA, .phys_port_cnt = 1};
    return 0;
}

int ibv_query_port(struct ibv_context *context, uint8_t port, struct _compat_ibv_port_attr *attr) {
    LOCKED;
    struct nic *nic = nic_of(context);
    RULE(port == 1);
    *(struct ibv_port_attr *)attr = (struct ibv_port_attr){.state = nic->down ? IBV_PORT_DOWN : IBV_PORT_ACTIVE,
        .active_mtu = nic->mtu, .gid_tbl_len = COUNT(nic->gids), .lid = nic->lid, .active_width = 2, .active_speed = 64,
        .link_layer = nic->lid ? IBV_LINK_LAYER_INFINIBAND : IBV_LINK_LAYER_ETHERNET};
    return 0;
}

int ibv_query_gid(struct ibv_context *context, uint8_t port, int index, union ibv_gid *gid) {
    const char *text = index < 8 ? nic_of(context)->gids[index] : NULL;
    return port == 1 && text && inet_pton(AF_INET6, text, gid) ? 0 : (errno = EINVAL, -1);
}

int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event) {
    return read(context->async_fd, event, sizeof *event) == sizeof *event ? 0 : -1;
}

void ibv_ack_async_event(struct ibv_async_event *event) { printf("acknowledged event %d\n", event->event_type); }

/* Memory. */

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context) {
    struct ibv_pd *pd = calloc(1, sizeof *pd);
    return pd->context = context, pd;
}

int ibv_dealloc_pd(struct ibv_pd *pd) { return free(pd), 0; }

static struct ibv_mr *add_region(struct ibv_pd *pd, uint64_t address, char *bytes, size_t len, unsigned access, bool mapped) {
    RULE(access & IBV_ACCESS_LOCAL_WRITE && ++last_key < SLOTS);
    struct region *region = regions[last_key] = malloc(sizeof *region);
    *region = (struct region){{pd->context, pd, (void *)address, len, 0, last_key, last_key}, bytes, access, mapped};
    printf("register %zu bytes%s%s\n", len, mapped ? " dma-buf" : "", access & IBV_ACCESS_RELAXED_ORDERING ? " relaxed" : " strict");
    return &region->mr;
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *address, size_t len, uint64_t iova, unsigned access) {
    LOCKED;
    return add_region(pd, iova, (char *)((uint64_t)address & ~GPU), len, access, false);
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *address, size_t len, int access) {
    RULE(!(access & IBV_ACCESS_OPTIONAL_RANGE));
    return ibv_reg_mr_iova2(pd, address, len, (uint64_t)address, access);
}

struct ibv_mr *ibv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t len, uint64_t iova, int fd, int access) {
    LOCKED;
    if (!nic_of(pd->context)->lid) return refuse(EOPNOTSUPP);
    RULE(offset % getpagesize() == iova % getpagesize());
    char *bytes = fd < 0 ? MAP_FAILED : mmap(NULL, len, PROT_READ | PROT_WRITE, MAP_SHARED, fd, offset);
    return bytes == MAP_FAILED ? refuse(EBADF) : add_region(pd, iova, bytes, len, access, true);
}

int ibv_dereg_mr(struct ibv_mr *mr) {
    LOCKED;
    struct region *region = (struct region *)mr;
    printf("release %zu bytes\n", mr->length);
    if (region->mapped) munmap(region->bytes, mr->length);
    regions[mr->lkey] = NULL;
    return free(region), 0;
}

/* Queues. */

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int entries, void *user, struct ibv_comp_channel *channel, int vector) {
    struct queue *queue = calloc(1, sizeof *queue);
    RULE(entries <= SLOTS && !vector);
    queue->cq = (struct ibv_cq){.context = context, .channel = channel, .cq_context = user, .cqe = entries};
    return &queue->cq;
}

int ibv_destroy_cq(struct ibv_cq *cq) {
    LOCKED;
    for (unsigned i = 1; i <= last_pair; i++) RULE(!pairs[i] || pairs[i]->qp.send_cq != cq);
    return free(cq), 0;
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *attr) {
    LOCKED;
    if (attr->cap.max_inline_data > MAX_INLINE) return refuse(EINVAL);
    RULE(attr->qp_type == IBV_QPT_RC && attr->cap.max_send_wr <= COUNT(pairs[0]->work) && ++last_pair < SLOTS);
    struct pair *pair = pairs[last_pair] = calloc(1, sizeof *pair);
    pair->qp = (struct ibv_qp){.context = pd->context, .pd = pd, .send_cq = attr->send_cq, .recv_cq = attr->recv_cq, .qp_num = last_pair};
    pair->cap = attr->cap;
    return &pair->qp;
}

int ibv_destroy_qp(struct ibv_qp *qp) {
    LOCKED;
    pairs[qp->qp_num] = NULL;
    return free(qp), 0;
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask) {
    LOCKED;
    /* From the table in ibv_modify_qp(3). */
    static const int required[] = {
        [IBV_QPS_INIT] = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
        [IBV_QPS_RTR] = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
        [IBV_QPS_RTS] = IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_TIMEOUT,
    };
    struct ibv_qp_attr *path = &((struct pair *)qp)->path;
    RULE(attr->qp_state == qp->state + 1 && mask == (IBV_QP_STATE | required[attr->qp_state]));
    RULE(attr->max_rd_atomic <= 8 && attr->max_dest_rd_atomic <= 8);
    if (attr->qp_state == IBV_QPS_INIT) {
        if (attr->pkey_index > 3) return EINVAL;
        path->pkey_index = attr->pkey_index;
    } else if (attr->qp_state == IBV_QPS_RTR) {
        attr->pkey_index = path->pkey_index, *path = *attr;
    } else {
        struct ibv_ah_attr *to = &path->ah_attr;
        char gid[INET6_ADDRSTRLEN];
        path->sq_psn = attr->sq_psn;
        printf("connect %s lid=%d sl=%d mtu=%d pkey=%d timeout=%d retries=%d", nic_of(qp->context)->name, to->dlid,
               to->sl, 128 << path->path_mtu, path->pkey_index, attr->timeout, attr->retry_cnt);
        if (to->is_global)
            printf(" from=%d to=%s tc=%d", to->grh.sgid_index, inet_ntop(AF_INET6, &to->grh.dgid, gid, sizeof gid), to->grh.traffic_class);
        printf(";\n");
    }
    qp->state = attr->qp_state;
    return 0;
}
