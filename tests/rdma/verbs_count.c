/* Counts what a process asks of libibverbs. Load it with LD_PRELOAD.
 *
 * verbs_count_take(), called through ctypes, returns the counts as JSON and starts them again.
 *
 * Posting and polling are inline functions that jump through the context's table, so that table is
 * patched when a device is opened. The ibv_wr_* interface is not seen.
 * "In flight" is per queue pair: posted, and not yet covered by a completion that was polled.
 * Reads of one byte are ferrule's probes. They count as `probes`, `doorbells` and `signalled`.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#undef ibv_reg_mr
#undef ibv_reg_mr_iova

#define COUNTERS(X) \
    X(open_device) X(alloc_pd) X(create_channel) X(create_cq) X(create_qp) X(create_srq) \
    X(modify_qp) X(reg_mr) X(reg_remote) X(reg_failed) X(reg_bytes) X(dereg_mr) X(doorbells) \
    X(send) X(read) X(probes) X(write) X(bind) X(invalidate) X(other) X(signalled) \
    X(inlined) X(bytes) X(recv_calls) X(recv) X(polls) X(completions) X(failed_completions) \
    X(arms) X(max_in_flight) X(max_rdma_in_flight) X(max_bytes_in_flight) X(max_registered) \
    X(max_remote_keys)
#define FIELD(name) unsigned long name;
static struct { COUNTERS(FIELD) } n;
static unsigned long registered, remote_keys;

enum { CONTEXTS = 64, PAIRS = 4096, KEYS = 65536, RING = 4096 };
struct total { unsigned long requests, rdma, bytes; };
struct pair {
    struct ibv_qp *qp;
    struct total posted, done, at_signal[RING];
    unsigned head, tail;
};
static struct { struct ibv_context *context; struct ibv_context_ops ops; } contexts[CONTEXTS];
static struct pair *pairs[PAIRS];
static struct ibv_mr *remote[KEYS];
static int pairs_used, keys_used;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static __thread int registering; /* one ibv_reg_mr* calls another */

static void lock(void) { pthread_mutex_lock(&mutex); }
static void unlock(void) { pthread_mutex_unlock(&mutex); }
#define ADD(name, amount) __atomic_fetch_add(&n.name, amount, __ATOMIC_RELAXED)
#define PEAK(name, value) (n.name = (value) > n.name ? (value) : n.name)

/* Python loads the library locally, where RTLD_NEXT does not look. */
static void *lookup(const char *name) {
    void *found = dlsym(dlopen("libibverbs.so.1", RTLD_NOW), name);
    if (!found) { fprintf(stderr, "verbs_count: no %s\n", name); abort(); }
    return found;
}
#define REAL(name) ({ static __typeof__(&name) f; f ? f : (f = lookup(#name)); })

static struct ibv_context_ops *ops_of(struct ibv_context *context) {
    for (int i = 0; i < CONTEXTS; i++)
        if (contexts[i].context == context) return &contexts[i].ops;
    abort();
}

static struct pair **find_pair(struct ibv_context *context, uint32_t number) {
    for (int i = 0; i < pairs_used; i++)
        if (pairs[i] && pairs[i]->qp->context == context && pairs[i]->qp->qp_num == number)
            return &pairs[i];
    return NULL;
}

static struct pair *pair_of(struct ibv_qp *qp) {
    struct pair **found = find_pair(qp->context, qp->qp_num);
    int i = 0;
    if (found) return *found;
    while (i < pairs_used && pairs[i]) i++;
    if (i == PAIRS || !(pairs[i] = calloc(1, sizeof(struct pair)))) abort();
    pairs_used += i == pairs_used;
    pairs[i]->qp = qp;
    return pairs[i];
}

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *first, struct ibv_send_wr **bad) {
    lock();
    struct pair *p = pair_of(qp);
    n.doorbells++;
    for (struct ibv_send_wr *w = first; w; w = w->next) {
        switch (w->opcode) {
        case IBV_WR_SEND: case IBV_WR_SEND_WITH_IMM: case IBV_WR_SEND_WITH_INV: n.send++; break;
        case IBV_WR_RDMA_READ:
            if (w->num_sge == 1 && w->sg_list->length == 1) n.probes++;
            else n.read++, p->posted.rdma++;
            break;
        case IBV_WR_RDMA_WRITE: case IBV_WR_RDMA_WRITE_WITH_IMM: n.write++; p->posted.rdma++; break;
        case IBV_WR_BIND_MW: n.bind++; break;
        case IBV_WR_LOCAL_INV: n.invalidate++; break;
        default: n.other++;
        }
        for (int i = 0; i < w->num_sge; i++) {
            n.bytes += w->sg_list[i].length;
            p->posted.bytes += w->sg_list[i].length;
        }
        p->posted.requests++;
        n.inlined += !!(w->send_flags & IBV_SEND_INLINE);
        if (w->send_flags & IBV_SEND_SIGNALED) {
            n.signalled++;
            p->at_signal[p->tail++ % RING] = p->posted;
        }
    }
    PEAK(max_in_flight, p->posted.requests - p->done.requests);
    PEAK(max_rdma_in_flight, p->posted.rdma - p->done.rdma);
    PEAK(max_bytes_in_flight, p->posted.bytes - p->done.bytes);
    unlock();
    return ops_of(qp->context)->post_send(qp, first, bad);
}

static void count_receives(struct ibv_recv_wr *w) {
    ADD(recv_calls, 1);
    for (; w; w = w->next) ADD(recv, 1);
}
static int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *w, struct ibv_recv_wr **bad) {
    count_receives(w);
    return ops_of(qp->context)->post_recv(qp, w, bad);
}
static int post_srq_recv(struct ibv_srq *srq, struct ibv_recv_wr *w, struct ibv_recv_wr **bad) {
    count_receives(w);
    return ops_of(srq->context)->post_srq_recv(srq, w, bad);
}
static int req_notify_cq(struct ibv_cq *cq, int solicited) {
    ADD(arms, 1);
    return ops_of(cq->context)->req_notify_cq(cq, solicited);
}

static int poll_cq(struct ibv_cq *cq, int most, struct ibv_wc *done) {
    int count = ops_of(cq->context)->poll_cq(cq, most, done);
    ADD(polls, 1);
    for (int i = 0; i < count; i++) {
        lock();
        struct pair **p = find_pair(cq->context, done[i].qp_num);
        n.completions++;
        if (done[i].status)
            n.failed_completions++;
        else if (p && !(done[i].opcode & IBV_WC_RECV) && (*p)->head != (*p)->tail)
            (*p)->done = (*p)->at_signal[(*p)->head++ % RING];
        unlock();
    }
    return count;
}

struct ibv_context *ibv_open_device(struct ibv_device *device) {
    struct ibv_context *context = REAL(ibv_open_device)(device);
    int i = 0;
    if (!context) return NULL;
    lock();
    while (i < CONTEXTS && contexts[i].context) i++;
    if (i == CONTEXTS) abort();
    n.open_device++;
    contexts[i].ops = context->ops;
    contexts[i].context = context;
    context->ops.post_send = post_send;
    context->ops.post_recv = post_recv;
    context->ops.post_srq_recv = post_srq_recv;
    context->ops.poll_cq = poll_cq;
    context->ops.req_notify_cq = req_notify_cq;
    unlock();
    return context;
}

int ibv_close_device(struct ibv_context *context) {
    lock();
    for (int i = 0; i < CONTEXTS; i++)
        if (contexts[i].context == context) {
            context->ops = contexts[i].ops;
            contexts[i].context = NULL;
        }
    unlock();
    return REAL(ibv_close_device)(context);
}

int ibv_destroy_qp(struct ibv_qp *qp) {
    lock();
    struct pair **p = find_pair(qp->context, qp->qp_num);
    if (p) { free(*p); *p = NULL; }
    unlock();
    return REAL(ibv_destroy_qp)(qp);
}

static struct ibv_mr *note_mr(struct ibv_mr *mr, unsigned access) {
    int saved = errno, i = 0;
    if (--registering) return mr;
    lock();
    if (!mr) {
        n.reg_failed++;
    } else {
        n.reg_mr++;
        n.reg_bytes += mr->length;
        registered += mr->length;
        PEAK(max_registered, registered);
        while (i < keys_used && remote[i]) i++;
        if (access & (IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE) && i < KEYS) {
            remote[i] = mr;
            keys_used += i == keys_used;
            n.reg_remote++;
            remote_keys++;
            PEAK(max_remote_keys, remote_keys);
        }
    }
    unlock();
    errno = saved;
    return mr;
}
#define REGISTER(name, ...) (registering++, note_mr(REAL(name)(__VA_ARGS__), access))
struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *at, size_t size, int access) {
    return REGISTER(ibv_reg_mr, pd, at, size, access);
}
struct ibv_mr *ibv_reg_mr_iova(struct ibv_pd *pd, void *at, size_t size, uint64_t iova, int access) {
    return REGISTER(ibv_reg_mr_iova, pd, at, size, iova, access);
}
struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *at, size_t size, uint64_t iova,
                                unsigned access) {
    return REGISTER(ibv_reg_mr_iova2, pd, at, size, iova, access);
}
int ibv_dereg_mr(struct ibv_mr *mr) {
    lock();
    n.dereg_mr++;
    registered -= mr->length;
    for (int i = 0; i < keys_used; i++)
        if (remote[i] == mr) { remote[i] = NULL; remote_keys--; }
    unlock();
    return REAL(ibv_dereg_mr)(mr);
}

#define MADE(counter, call) ({ __typeof__(call) made = call; ADD(counter, made != NULL); made; })
struct ibv_pd *ibv_alloc_pd(struct ibv_context *c) { return MADE(alloc_pd, REAL(ibv_alloc_pd)(c)); }
struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *c) {
    return MADE(create_channel, REAL(ibv_create_comp_channel)(c));
}
struct ibv_cq *ibv_create_cq(struct ibv_context *c, int depth, void *user,
                             struct ibv_comp_channel *channel, int vector) {
    return MADE(create_cq, REAL(ibv_create_cq)(c, depth, user, channel, vector));
}
struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *attr) {
    return MADE(create_qp, REAL(ibv_create_qp)(pd, attr));
}
struct ibv_srq *ibv_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *attr) {
    return MADE(create_srq, REAL(ibv_create_srq)(pd, attr));
}
int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask) {
    ADD(modify_qp, 1);
    return REAL(ibv_modify_qp)(qp, attr, mask);
}

const char *verbs_count_take(void) {
    static char text[4096];
    char *end = text;
    lock();
    end += sprintf(end, "{\"registered_now\": %lu", registered);
    end += sprintf(end, ", \"remote_keys_now\": %lu", remote_keys);
#define PRINT(name) end += sprintf(end, ", \"" #name "\": %lu", n.name);
    COUNTERS(PRINT)
    sprintf(end, "}");
    memset(&n, 0, sizeof(n));
    unlock();
    return text;
}

__attribute__((constructor)) static void begin(void) { pthread_atfork(lock, unlock, unlock); }
