/* Devices, regions and queues, and the faults that tests ask for. */
#include "stand_in.h"
#include <arpa/inet.h>
#include <fcntl.h>
#include <sys/mman.h>

enum { MELLANOX = 0x15b3 };

struct controls stand_in;
pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
struct region *regions[SLOTS];
struct pair *pairs[SLOTS];
unsigned host;
bool quiet;
static struct nic nics[32];
static unsigned nic_count, last_key, last_pair;
static struct context *contexts;

static void *refuse(int cause) { return errno = cause, NULL; }

/* Raises an asynchronous event, and takes the NIC's ports down or up with it. */
void stand_in_event(int nic, enum ibv_event_type type) {
    LOCKED;
    struct ibv_async_event event = {.element.port_num = 1, .event_type = type};
    nics[nic].down = type != IBV_EVENT_PORT_ACTIVE;
    for (struct context *open = contexts; open; open = open->next)
        if (nic_of(&open->context) == &nics[nic]) RULE(write(open->events, &event, sizeof event) > 0 || errno == EAGAIN);
}

void stand_in_break_pairs(void) {
    LOCKED;
    for (int i = 0; i < SLOTS; i++)
        if (pairs[i] && pairs[i]->qp.state == IBV_QPS_RTS) fail(pairs[i]);
}

/* Gives the NIC and the bytes sent of each queue pair since the last call, and returns how many. */
size_t stand_in_loads(uint64_t (*loads)[2], size_t room) {
    LOCKED;
    size_t count = 0;
    for (int i = 0; i < SLOTS && count < room; i++) {
        if (!pairs[i]) continue;
        loads[count][0] = nic_of(pairs[i]->qp.context) - nics;
        loads[count++][1] = pairs[i]->bytes;
        pairs[i]->bytes = 0;
    }
    return count;
}

static void *cause_faults(void *text) {
    char kind[8];
    unsigned up, down;
    RULE(sscanf(text, "%7s %u %u", kind, &up, &down) == 3);
    unsigned failing = !strcmp(kind, "all") ? nic_count : !strcmp(kind, "port");
    /* Not before the job has started to send. */
    while (stand_in.sends < 100) usleep(1000);
    for (;;) {
        usleep(up * 1000);
        if (!failing) stand_in_break_pairs();
        for (unsigned i = 0; i < failing; i++) stand_in_event(i, IBV_EVENT_PORT_ERR);
        usleep(down * 1000);
        for (unsigned i = 0; i < failing; i++) stand_in_event(i, IBV_EVENT_PORT_ACTIVE);
    }
}

/* Devices. */

int ibv_fork_init(void) { return 0; }
const char *ibv_get_sysfs_path(void) { return getenv("SYSFS_PATH"); }
const char *ibv_get_device_name(struct ibv_device *device) { return device->name; }
const char *ibv_wc_status_str(enum ibv_wc_status status) { return status ? "failure" : "success"; }
const char *ibv_event_type_str(enum ibv_event_type type) { return "an event of the stand-in"; }
void ibv_free_device_list(struct ibv_device **list) { free(list); }

static void start(void) {
    char path[4096];
    snprintf(path, sizeof path, "%s/nics", ibv_get_sysfs_path());
    FILE *file = fopen(path, "re");
    RULE(file);
    for (struct nic *nic = nics; fscanf(file, "%63s %x %u %u %u %u %u %x %u %255s", nic->device.name, &nic->guid, &nic->lid, &nic->mtu,
                                        &nic->ports, &nic->network, &nic->gigabits, &nic->ece, &nic->down, nic->gids) == 10; nic++) {
        snprintf(nic->device.ibdev_path, IBV_SYSFS_PATH_MAX, "%s/class/infiniband/%s", ibv_get_sysfs_path(), nic->device.name);
        RULE(++nic_count < COUNT(nics));
    }
    fclose(file);
    if (!(quiet = getenv("STAND_IN_QUIET"))) setvbuf(stdout, NULL, _IOLBF, 0);
    if (getenv("STAND_IN_WIRE")) join_wire(getenv("STAND_IN_WIRE"));
    if (getenv("STAND_IN_FAULTS") && host <= 1) spawn(cause_faults, getenv("STAND_IN_FAULTS"));
}

struct ibv_device **ibv_get_device_list(int *count) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start);
    struct ibv_device **list = calloc(nic_count + 1, sizeof *list);
    for (unsigned i = 0; i < nic_count; i++) list[i] = &nics[i].device;
    *count = nic_count;
    return list;
}

struct ibv_context *ibv_open_device(struct ibv_device *device) {
    LOCKED;
    int events[2];
    RULE(pipe2(events, O_CLOEXEC) == 0 && fcntl(events[1], F_SETFL, O_NONBLOCK) == 0);
    struct context *open = malloc(sizeof *open);
    *open = (struct context){{.device = device, .ops = operations, .async_fd = events[0]}, events[1], contexts};
    return &(contexts = open)->context;
}

int ibv_close_device(struct ibv_context *context) {
    LOCKED;
    struct context **link = &contexts;
    while (&(*link)->context != context) link = &(*link)->next;
    close(context->async_fd), close((*link)->events);
    *link = (*link)->next;
    return free(context), 0;
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attr) {
    *attr = (struct ibv_device_attr){.sys_image_guid = htobe64(nic_of(context)->guid), .vendor_id = 0x2c9, .max_qp = 1 << 17,
        .max_qp_rd_atom = 8, .max_qp_init_rd_atom = 8, .atomic_cap = IBV_ATOMIC_HCA, .phys_port_cnt = nic_of(context)->ports};
    return 0;
}

/* Four lanes of 50 Gbit/s, whatever the port has: these fields cannot express a bond, or XDR. */
int ibv_query_port(struct ibv_context *context, uint8_t port, struct _compat_ibv_port_attr *attr) {
    LOCKED;
    struct nic *nic = nic_of(context);
    RULE(port >= 1 && port <= nic->ports);
    *(struct ibv_port_attr *)attr = (struct ibv_port_attr){.state = nic->down ? IBV_PORT_DOWN : IBV_PORT_ACTIVE,
        .active_mtu = __builtin_ctz(nic->mtu) - 7, .gid_tbl_len = 8, .pkey_tbl_len = 4, .lid = nic->lid ? nic->lid + port - 1 : 0,
        .active_width = 2, .active_speed = 64, .link_layer = nic->lid ? IBV_LINK_LAYER_INFINIBAND : IBV_LINK_LAYER_ETHERNET};
    return 0;
}

int ibv_query_port_speed(struct ibv_context *context, uint32_t port, uint64_t *speed) {
    return *speed = nic_of(context)->gigabits * 10, *speed ? 0 : EOPNOTSUPP;
}

int ibv_query_gid(struct ibv_context *context, uint8_t port, int index, union ibv_gid *gid) {
    char list[sizeof nics->gids], *rest = strcpy(list, nic_of(context)->gids), *text = NULL;
    for (int i = 0; i <= index; i++) text = strsep(&rest, ",");
    if (!text || !inet_pton(AF_INET6, text, gid)) *gid = (union ibv_gid){};
    return index < 8 ? 0 : (errno = EINVAL, -1);
}

int ibv_query_pkey(struct ibv_context *context, uint8_t port, int index, __be16 *key) {
    return *key = htobe16(index ? 0x8000 + 0x10 * index : 0xffff), index < 4 ? 0 : -1;
}

int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event) {
    return read(context->async_fd, event, sizeof *event) == sizeof *event ? 0 : -1;
}

void ibv_ack_async_event(struct ibv_async_event *event) { TRACE("acknowledged event %d\n", event->event_type); }

/* NCCL insists on these, and uses them only where it is asked to. */
struct ibv_ah *ibv_create_ah(struct ibv_pd *pd, struct ibv_ah_attr *attr) { return refuse(EOPNOTSUPP); }
int ibv_destroy_ah(struct ibv_ah *ah) { return EINVAL; }
struct ibv_srq *ibv_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *attr) { return refuse(EOPNOTSUPP); }
int ibv_destroy_srq(struct ibv_srq *srq) { return EINVAL; }

/* Memory. */

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context) {
    struct ibv_pd *pd = calloc(1, sizeof *pd);
    return pd->context = context, pd;
}

int ibv_dealloc_pd(struct ibv_pd *pd) { return free(pd), 0; }

static struct ibv_mr *add_region(struct ibv_pd *pd, uint64_t address, struct place bytes, size_t len, unsigned access, bool mapped) {
    RULE(access & IBV_ACCESS_LOCAL_WRITE || !(access & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC)));
    for (int tries = 0; regions[++last_key % SLOTS]; tries++) RULE(tries < SLOTS);
    struct region *region = regions[last_key % SLOTS] = malloc(sizeof *region);
    *region = (struct region){{pd->context, pd, (void *)address, len, 0, last_key, last_key}, bytes, access, mapped};
    TRACE("register %zu bytes%s%s on %s\n", len, mapped ? " dma-buf" : "", access & IBV_ACCESS_RELAXED_ORDERING ? " relaxed" : " strict",
          pd->context->device->name);
    return &region->mr;
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *address, size_t len, uint64_t iova, unsigned access) {
    LOCKED;
    if (stand_in.registrations_fail && len >= 1 << 20) return refuse(EFAULT);
    return add_region(pd, iova, locate((uint64_t)address), len, access, false);
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *address, size_t len, int access) {
    RULE(!(access & IBV_ACCESS_OPTIONAL_RANGE));
    return ibv_reg_mr_iova2(pd, address, len, (uint64_t)address, access);
}

struct ibv_mr *ibv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t len, uint64_t iova, int fd, int access) {
    LOCKED;
    if (!nic_of(pd->context)->lid || getenv("STAND_IN_CUDA")) return refuse(EOPNOTSUPP);
    RULE(offset % getpagesize() == iova % getpagesize());
    char *bytes = fd < 0 ? MAP_FAILED : mmap(NULL, len, PROT_READ | PROT_WRITE, MAP_SHARED, fd, offset);
    return bytes == MAP_FAILED ? refuse(EBADF) : add_region(pd, iova, (struct place){bytes}, len, access, true);
}

int ibv_dereg_mr(struct ibv_mr *mr) {
    LOCKED;
    struct region *region = (struct region *)mr;
    TRACE("release %zu bytes\n", mr->length);
    if (region->mapped) munmap(region->bytes.at, mr->length);
    regions[mr->lkey % SLOTS] = NULL;
    return free(region), 0;
}

/* Queues. */

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int entries, void *user, struct ibv_comp_channel *channel, int vector) {
    struct queue *queue = malloc(sizeof *queue + entries * sizeof *queue->entries);
    RULE(!vector);
    *queue = (struct queue){{.context = context, .channel = channel, .cq_context = user, .cqe = entries}};
    return &queue->cq;
}

int ibv_destroy_cq(struct ibv_cq *cq) {
    LOCKED;
    for (int i = 0; i < SLOTS; i++) RULE(!pairs[i] || pairs[i]->qp.send_cq != cq);
    return free(cq), 0;
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *attr) {
    LOCKED;
    /* The first size that rustnet tries is refused, so that it must try another. */
    if (attr->cap.max_inline_data >= MAX_INLINE && !stand_in.free) return refuse(EINVAL);
    RULE(attr->qp_type == IBV_QPT_RC && attr->cap.max_recv_wr <= DEPTH);
    for (int tries = 0; pairs[++last_pair % SLOTS]; tries++) RULE(tries < SLOTS);
    struct pair *pair = pairs[last_pair % SLOTS] = malloc(sizeof *pair + attr->cap.max_send_wr * sizeof *pair->work);
    *pair = (struct pair){{.context = pd->context, .qp_context = attr->qp_context, .pd = pd, .send_cq = attr->send_cq,
        .recv_cq = attr->recv_cq, .qp_num = host << 16 | (last_pair & 0xffff), .qp_type = IBV_QPT_RC}, attr->cap};
    stand_in.pairs_made++;
    return &pair->qp;
}

int ibv_destroy_qp(struct ibv_qp *qp) {
    LOCKED;
    forget((struct pair *)qp);
    pairs[qp->qp_num % SLOTS] = NULL;
    return free(qp), 0;
}

int ibv_query_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask, struct ibv_qp_init_attr *init) {
    LOCKED;
    *attr = ((struct pair *)qp)->path, attr->qp_state = qp->state, init->cap = ((struct pair *)qp)->cap;
    return 0;
}

/* A queue pair uses the options that both it and its peer have, if it is given the peer's in time. */
int ibv_query_ece(struct ibv_qp *qp, struct ibv_ece *ece) {
    *ece = (struct ibv_ece){MELLANOX, qp->state < IBV_QPS_RTR ? nic_of(qp->context)->ece : ((struct pair *)qp)->ece};
    return nic_of(qp->context)->ece ? 0 : EOPNOTSUPP;
}

int ibv_set_ece(struct ibv_qp *qp, struct ibv_ece *ece) {
    RULE(qp->state < IBV_QPS_RTR && ece->vendor_id == MELLANOX && !ece->comp_mask);
    ((struct pair *)qp)->ece = ece->options & nic_of(qp->context)->ece;
    return nic_of(qp->context)->ece ? 0 : EOPNOTSUPP;
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask) {
    if (stand_in.connect_ms && attr->qp_state == IBV_QPS_RTR) usleep(stand_in.connect_ms * 1000);
    LOCKED;
    /* From the table in ibv_modify_qp(3). */
    static const int required[] = {
        [IBV_QPS_INIT] = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
        [IBV_QPS_RTR] = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
        [IBV_QPS_RTS] = IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_TIMEOUT,
    };
    struct pair *pair = (struct pair *)qp;
    struct ibv_qp_attr *path = &pair->path;
    if (attr->qp_state == IBV_QPS_ERR) return fail(pair), 0;
    RULE(attr->qp_state == qp->state + 1 && mask == (IBV_QP_STATE | required[attr->qp_state]));
    RULE(attr->max_rd_atomic <= 8 && attr->max_dest_rd_atomic <= 8);
    if (attr->qp_state == IBV_QPS_INIT) {
        if (attr->pkey_index > 3) return EINVAL;
        *path = *attr;
    } else if (attr->qp_state == IBV_QPS_RTR) {
        path->ah_attr = attr->ah_attr, path->path_mtu = attr->path_mtu, path->min_rnr_timer = attr->min_rnr_timer;
        path->dest_qp_num = attr->dest_qp_num, path->rq_psn = attr->rq_psn;
    } else {
        struct ibv_ah_attr *to = &path->ah_attr;
        char gid[INET6_ADDRSTRLEN], header[128] = "";
        path->sq_psn = attr->sq_psn;
        if (to->is_global)
            sprintf(header, " from=%d to=%s tc=%d", to->grh.sgid_index, inet_ntop(AF_INET6, &to->grh.dgid, gid, sizeof gid), to->grh.traffic_class);
        TRACE("connect %s lid=%d sl=%d mtu=%d pkey=%d timeout=%d retries=%d%s; port=%d hops=%d rnr=%d/%d ece=%#x\n",
              qp->context->device->name, to->dlid, to->sl, 128 << path->path_mtu, path->pkey_index, attr->timeout, attr->retry_cnt,
              header, to->port_num, to->grh.hop_limit, path->min_rnr_timer, attr->rnr_retry, pair->ece);
    }
    qp->state = attr->qp_state;
    return 0;
}
