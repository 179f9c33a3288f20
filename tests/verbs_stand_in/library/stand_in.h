/* A stand-in for libibverbs, with what Soft-RoCE lacks: InfiniBand addressing, GPU memory,
 * dma-bufs, adaptive routing and fatal events. rustnet and NCCL's built-in IB both run on it.
 *
 * It aborts where a caller breaks a rule of rdma-core's manual pages, and prints the attributes
 * that it is given. Like rdma-core before 32, it has no call that gives a whole GID table.
 *
 *   SYSFS_PATH       the host, as ../make-host writes it
 *   STAND_IN_WIRE    processes with the same value reach each other, each as a host of its own
 *   STAND_IN_FAULTS  "KIND UP DOWN": after every UP ms, `pairs`, the first `port` or `all` ports
 *                    fail for DOWN ms
 *   STAND_IN_CUDA    the real CUDA driver knows GPU memory; otherwise bit 62 of an address does
 *   STAND_IN_QUIET   nothing is printed */
#pragma once
#define _GNU_SOURCE
#include <errno.h>
#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#undef ibv_query_port
#undef ibv_reg_mr

#define RULE(holds) ((holds) ? (void)0 : (fprintf(stderr, "broken rule: %s\n", #holds), abort()))
#define COUNT(array) (sizeof(array) / sizeof(*(array)))
#define LOCKED __attribute__((cleanup(unlock))) int held = pthread_mutex_lock(&lock)
#define TRACE(...) (quiet ? 0 : printf(__VA_ARGS__))
enum { MAX_INLINE = 220, DEPTH = 1024, SLOTS = 1 << 14, NO_ANSWER = -1 };

struct nic {
    struct ibv_device device;
    /* The LID is 0 on RoCE. Packets pass only between NICs of one network. */
    unsigned guid, lid, mtu, ports, network, gigabits, ece, down;
    char gids[256];
};
struct context { struct ibv_context context; int events; struct context *next; };
struct place { char *at; bool on_gpu; };
struct region { struct ibv_mr mr; struct place bytes; unsigned access; bool mapped; };
struct queue { struct ibv_cq cq; unsigned head, tail; struct ibv_wc entries[]; };

/* A work request as the other end sees it. */
struct packet {
    uint64_t address, addend;
    uint32_t to, psn, mtu, network, opcode, key, immediate, len;
    bool placed;
};
struct work { struct packet packet; uint64_t id; struct ibv_sge sge; unsigned flags; long due; char data[MAX_INLINE]; };
struct pair {
    struct ibv_qp qp;
    struct ibv_qp_cap cap;
    struct ibv_qp_attr path;
    unsigned ece;
    /* Requests are posted, then done, and free their slots once a completion was given. */
    unsigned posted, done, freed, receives_posted, receives_used;
    long busy_until;
    uint64_t bytes, receives[DEPTH];
    struct pair *next_busy;
    bool listed;
    struct work work[];
};

/* What tests set and read, in the order of `Controls` in ../host.rs. */
extern struct controls {
    /* Only small writes work, as when PCIe keeps the NIC from the buffers. Reads fail. */
    _Atomic long large_writes_fail, reads_fail, registrations_fail;
    /* No packet moves; each write of over 64 KiB takes so many ms; a connection takes so many. */
    _Atomic long paused, large_write_ms, connect_ms;
    /* Writes of 64 KiB or more move no bytes, and none is late: only the caller's own work is left. */
    _Atomic long free;
    _Atomic long sends, receives, doorbells, pairs_made;
} stand_in;

#pragma GCC visibility push(hidden)
extern pthread_mutex_t lock;
extern struct region *regions[SLOTS];
extern struct pair *pairs[SLOTS];
/* The high half of this process's queue-pair numbers. */
extern unsigned host;
extern bool quiet;

static inline void unlock(int *held) { (void)held, pthread_mutex_unlock(&lock); }
static inline struct nic *nic_of(struct ibv_context *context) { return (struct nic *)context->device; }
static inline struct pair *pair_of(uint32_t number) {
    struct pair *pair = pairs[number % SLOTS];
    return pair && pair->qp.qp_num == number ? pair : NULL;
}

/* nic.c */
extern const struct ibv_context_ops operations;
void forget(struct pair *pair);
void fail(struct pair *pair);
void join_wire(const char *name);
void spawn(void *(*body)(void *), void *argument);

/* memory.c */
struct place locate(uint64_t address);
void move(struct place to, struct place from, size_t len);
#pragma GCC visibility pop
