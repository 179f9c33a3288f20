/* The data path. Within a process, whoever posts or polls moves the bytes, with no system call.
 * There, writes to relaxed-order regions land late, after the writes that follow them, which is the
 * worst that the specification allows. Between processes, threads send them over Unix sockets. */
#include "stand_in.h"
#include <sys/socket.h>
#include <sys/un.h>
#include <time.h>

enum { LATE_NS = 300000, LARGE = 1 << 16, HOSTS = 256 };

/* The queue pairs with unfinished work for this process. */
static struct pair *busy;
static pthread_cond_t for_the_wire = PTHREAD_COND_INITIALIZER;
static const char *wire;

static long now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000L + time.tv_nsec;
}

static bool is_write(const struct packet *packet) {
    return packet->opcode == IBV_WR_RDMA_WRITE || packet->opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
}

static struct region *region_of(uint32_t key) {
    struct region *region = regions[key % SLOTS];
    return region && region->mr.lkey == key ? region : NULL;
}

static struct place reach(struct ibv_qp *qp, uint32_t key, uint64_t address, size_t len, unsigned access) {
    struct region *region = region_of(key);
    if (!region || region->mr.pd != qp->pd || (region->access & access) != access) return (struct place){};
    uint64_t offset = address - (uint64_t)region->mr.addr;
    if (offset > region->mr.length || len > region->mr.length - offset) return (struct place){};
    return (struct place){region->bytes.at + offset, region->bytes.on_gpu};
}

static void complete(struct ibv_cq *cq, struct ibv_wc wc) {
    struct queue *queue = (struct queue *)cq;
    RULE(queue->tail - queue->head < (unsigned)cq->cqe);
    queue->entries[queue->tail++ % cq->cqe] = wc;
}

/* The responder's part. `bytes` are what a write brings, or take the answer. */
static int respond(struct packet *packet, struct place bytes, bool place_only) {
    struct pair *pair = pair_of(packet->to);
    if (!pair || pair->qp.state < IBV_QPS_RTR || pair->qp.state == IBV_QPS_ERR) return NO_ANSWER;
    struct nic *nic = nic_of(pair->qp.context);
    bool notifies = packet->opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
    if (nic->down || stand_in.paused || nic->network != packet->network || packet->psn != pair->path.rq_psn ||
        (notifies && pair->receives_used == pair->receives_posted))
        return NO_ANSWER;
    RULE(packet->mtu == pair->path.path_mtu && 128u << packet->mtu <= nic->mtu);
    if (packet->len && !packet->placed) {
        unsigned access = is_write(packet) ? IBV_ACCESS_REMOTE_WRITE
                          : packet->opcode == IBV_WR_RDMA_READ ? IBV_ACCESS_REMOTE_READ : IBV_ACCESS_REMOTE_ATOMIC;
        struct place here = reach(&pair->qp, packet->key, packet->address, packet->len, access);
        if (!here.at || !(pair->path.qp_access_flags & access)) return IBV_WC_REM_ACCESS_ERR;
        if (access == IBV_ACCESS_REMOTE_WRITE) {
            if (!stand_in.free || packet->len < LARGE) move(here, bytes, packet->len);
        } else if (access == IBV_ACCESS_REMOTE_READ) {
            move(bytes, here, packet->len);
            TRACE("read on %s at %#lx\n", nic->device.name, packet->address);
        } else {
            uint64_t word;
            move((struct place){(char *)&word}, here, 8);
            move(bytes, (struct place){(char *)&word}, 8);
            word += packet->addend;
            move(here, (struct place){(char *)&word}, 8);
        }
        packet->placed = true;
    }
    if (notifies && !place_only)
        complete(pair->qp.recv_cq, (struct ibv_wc){
            .wr_id = pair->receives[pair->receives_used++ % DEPTH], .opcode = IBV_WC_RECV_RDMA_WITH_IMM, .qp_num = packet->to,
            .wc_flags = IBV_WC_WITH_IMM, .byte_len = packet->len, .imm_data = packet->immediate});
    return IBV_WC_SUCCESS;
}

/* The requester's part: whether `work` can leave, and its bytes. */
static int prepare(struct pair *pair, struct work *work, struct place *bytes) {
    struct packet *packet = &work->packet;
    if (pair->qp.state == IBV_QPS_ERR) return IBV_WC_WR_FLUSH_ERR;
    if (nic_of(pair->qp.context)->down || stand_in.paused || (work->due && now() < work->due)) return NO_ANSWER;
    *bytes = work->flags & IBV_SEND_INLINE || !packet->len ? (struct place){work->data}
                                                           : reach(&pair->qp, work->sge.lkey, work->sge.addr, packet->len, 0);
    if (!bytes->at || (stand_in.large_writes_fail && packet->len > LARGE)) return IBV_WC_LOC_PROT_ERR;
    return stand_in.reads_fail && packet->opcode == IBV_WR_RDMA_READ ? IBV_WC_RETRY_EXC_ERR : IBV_WC_SUCCESS;
}

static struct work *oldest(struct pair *pair) { return &pair->work[pair->done % pair->cap.max_send_wr]; }
static bool is_remote(struct pair *pair) { return pair->path.dest_qp_num >> 16 != host; }

static void finish(struct pair *pair, int status) {
    struct work *work = oldest(pair);
    pair->done++;
    if (status) pair->qp.state = IBV_QPS_ERR;
    if (status || work->flags & IBV_SEND_SIGNALED) {
        enum ibv_wc_opcode opcode = is_write(&work->packet) ? IBV_WC_RDMA_WRITE
                                    : work->packet.opcode == IBV_WR_RDMA_READ ? IBV_WC_RDMA_READ : IBV_WC_FETCH_ADD;
        complete(pair->qp.send_cq, (struct ibv_wc){.wr_id = work->id, .status = status, .opcode = opcode, .qp_num = pair->qp.qp_num});
        pair->freed = pair->done;
    }
}

/* Completes requests in order. With nobody to answer, it retries for ever. */
static void run(void) {
    for (struct pair **link = &busy, *pair; (pair = *link);) {
        while (pair->done != pair->posted) {
            struct place bytes;
            int status = prepare(pair, oldest(pair), &bytes);
            if (!status) status = respond(&oldest(pair)->packet, bytes, false);
            if (status == NO_ANSWER) break;
            finish(pair, status);
        }
        if ((pair->listed = pair->done != pair->posted)) link = &pair->next_busy;
        else *link = pair->next_busy;
    }
}

void forget(struct pair *pair) {
    struct pair **link = &busy;
    while (*link && *link != pair) link = &(*link)->next_busy;
    if (*link) *link = pair->next_busy;
}

void fail(struct pair *pair) {
    pair->qp.state = IBV_QPS_ERR;
    while (pair->done != pair->posted) finish(pair, IBV_WC_WR_FLUSH_ERR);
    while (pair->receives_used != pair->receives_posted)
        complete(pair->qp.recv_cq, (struct ibv_wc){.wr_id = pair->receives[pair->receives_used++ % DEPTH],
                                                   .status = IBV_WC_WR_FLUSH_ERR, .qp_num = pair->qp.qp_num});
}

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad) {
    LOCKED;
    struct pair *pair = (struct pair *)qp;
    RULE(bad && qp->state >= IBV_QPS_RTS);
    for (stand_in.doorbells++; wr; wr = wr->next, stand_in.sends++) {
        RULE(pair->posted - pair->freed < pair->cap.max_send_wr && wr->num_sge <= 1);
        struct work *work = &pair->work[pair->posted++ % pair->cap.max_send_wr];
        struct packet *packet = &work->packet;
        bool adds = wr->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;
        work->id = wr->wr_id, work->flags = wr->send_flags, work->due = 0;
        work->sge = wr->num_sge ? *wr->sg_list : (struct ibv_sge){};
        *packet = (struct packet){
            wr->wr.rdma.remote_addr, wr->wr.atomic.compare_add, pair->path.dest_qp_num, pair->path.sq_psn, pair->path.path_mtu,
            nic_of(qp->context)->network, wr->opcode, adds ? wr->wr.atomic.rkey : wr->wr.rdma.rkey, wr->imm_data, work->sge.length};
        RULE(is_write(packet) || adds || wr->opcode == IBV_WR_RDMA_READ);
        pair->bytes += packet->len;
        if (wr->send_flags & IBV_SEND_INLINE) {
            RULE(is_write(packet) && packet->len <= pair->cap.max_inline_data);
            memcpy(work->data, (void *)work->sge.addr, packet->len);
        }
        struct region *target = is_write(packet) && !is_remote(pair) && !stand_in.free ? region_of(packet->key) : NULL;
        struct place bytes;
        if (stand_in.large_write_ms && packet->len > LARGE)
            work->due = pair->busy_until = (pair->busy_until > now() ? pair->busy_until : now()) + stand_in.large_write_ms * 1000000;
        else if (target && target->access & IBV_ACCESS_RELAXED_ORDERING) work->due = now() + LATE_NS;
        else if (target && now() > pair->busy_until && !prepare(pair, work, &bytes)) respond(packet, bytes, true);
    }
    if (is_remote(pair)) return pthread_cond_signal(&for_the_wire);
    if (!pair->listed) pair->next_busy = busy, busy = pair, pair->listed = true;
    run();
    return 0;
}

static int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad) {
    LOCKED;
    struct pair *pair = (struct pair *)qp;
    RULE(bad && qp->state != IBV_QPS_RESET);
    for (; wr; wr = wr->next, stand_in.receives++) {
        RULE(pair->receives_posted - pair->receives_used < pair->cap.max_recv_wr);
        pair->receives[pair->receives_posted++ % DEPTH] = wr->wr_id;
    }
    return 0;
}

static int poll_cq(struct ibv_cq *cq, int room, struct ibv_wc *wc) {
    struct queue *queue = (struct queue *)cq;
    /* A caller that spins must not keep the lock from the wire's threads. */
    if (!__atomic_load_n(&busy, __ATOMIC_RELAXED) && queue->head == __atomic_load_n(&queue->tail, __ATOMIC_RELAXED)) return 0;
    LOCKED;
    run();
    int count = 0;
    while (count < room && queue->head != queue->tail) wc[count++] = queue->entries[queue->head++ % cq->cqe];
    return count;
}

const struct ibv_context_ops operations = {.poll_cq = poll_cq, .post_send = post_send, .post_recv = post_recv};

/* The wire. */

static bool put(int socket, const void *bytes, size_t len) {
    for (ssize_t count; len; len -= count, bytes += count)
        if ((count = send(socket, bytes, len, MSG_NOSIGNAL)) < 0 && (count = 0, errno != EINTR)) return false;
    return true;
}

static bool get(int socket, void *bytes, size_t len) {
    for (ssize_t count; len; len -= count, bytes += count)
        if (!(count = read(socket, bytes, len)) || (count < 0 && (count = 0, errno != EINTR))) return false;
    return true;
}

static struct sockaddr_un address_of(unsigned number) {
    struct sockaddr_un address = {AF_UNIX};
    snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "verbs-stand-in-%u-%s", number, wire);
    return address;
}

void spawn(void *(*body)(void *), void *argument) {
    pthread_t thread;
    RULE(pthread_create(&thread, NULL, body, argument) == 0 && pthread_detach(thread) == 0);
}

static void *serve(void *argument) {
    int socket = (long)argument;
    struct packet packet;
    char *bytes = NULL;
    while (get(socket, &packet, sizeof packet) && (bytes = realloc(bytes, packet.len + 1)) &&
           get(socket, bytes, is_write(&packet) * packet.len)) {
        pthread_mutex_lock(&lock);
        int status = respond(&packet, (struct place){bytes}, false);
        pthread_mutex_unlock(&lock);
        if (!put(socket, &status, sizeof status) || !put(socket, bytes, !is_write(&packet) * packet.len)) break;
    }
    return close(socket), free(bytes), NULL;
}

static void *admit(void *listener) {
    for (;;) {
        long socket = accept4((long)listener, NULL, NULL, SOCK_CLOEXEC);
        if (socket >= 0) spawn(serve, (void *)socket);
    }
    return NULL;
}

static int ask(struct packet *packet, char *bytes) {
    static int sockets[HOSTS];
    int *peer = &sockets[packet->to >> 16], status;
    struct sockaddr_un address = address_of(packet->to >> 16);
    bool open = *peer || !connect(*peer = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0), (void *)&address, sizeof address);
    if (open && put(*peer, packet, sizeof *packet) && put(*peer, bytes, is_write(packet) * packet->len) &&
        get(*peer, &status, sizeof status) && get(*peer, bytes, !is_write(packet) * packet->len))
        return status;
    return close(*peer), *peer = 0, NO_ANSWER;
}

/* Sends one request of each queue pair in turn. */
static void *transmit(void *unused) {
    char *bytes = NULL;
    for (LOCKED;;) {
        bool moved = false, waiting = false;
        for (unsigned slot = 0; slot < SLOTS && slot <= stand_in.pairs_made; slot++) {
            struct pair *pair = pairs[slot];
            if (!pair || pair->done == pair->posted || !is_remote(pair)) continue;
            struct packet packet = oldest(pair)->packet;
            struct place local, copy = {bytes = realloc(bytes, packet.len + 1)};
            unsigned number = pair->qp.qp_num, turn = pair->done;
            int status = prepare(pair, oldest(pair), &local);
            waiting = true;
            if (!status) {
                if (is_write(&packet)) move(copy, local, packet.len);
                pthread_mutex_unlock(&lock);
                status = ask(&packet, bytes);
                pthread_mutex_lock(&lock);
                if (!pair_of(number) || pair->done != turn) continue;
                if (!status && !is_write(&packet)) {
                    local = reach(&pair->qp, oldest(pair)->sge.lkey, oldest(pair)->sge.addr, packet.len, 0);
                    if (local.at) move(local, copy, packet.len);
                    else status = IBV_WC_LOC_PROT_ERR;
                }
            }
            if (status != NO_ANSWER) finish(pair, status), moved = true;
        }
        if (!waiting) pthread_cond_wait(&for_the_wire, &lock);
        else if (!moved) pthread_mutex_unlock(&lock), usleep(200), pthread_mutex_lock(&lock);
    }
    return unused;
}

void join_wire(const char *name) {
    long listener = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    struct sockaddr_un address;
    wire = name;
    do RULE(++host < HOSTS), address = address_of(host);
    while (bind(listener, (void *)&address, sizeof address));
    RULE(listen(listener, HOSTS) == 0);
    spawn(admit, (void *)listener);
    spawn(transmit, NULL);
}
