/* Completion queues and queue pairs. */
#pragma once

#include "double.h"

#include <stdatomic.h>

#define MAX_ENTRIES 32
#define MAX_INLINE 256

/* Each serves one queue pair. */
struct cq {
    struct ibv_cq verbs;
    struct ibv_wc *entries; /* a send's src_qp holds how many requests it retires in all */
    atomic_uint head, tail, retired;
    bool armed, in_use;
    int events; /* not yet acknowledged */
};

struct request {
    struct ibv_send_wr wr;
    struct ibv_sge entries[MAX_ENTRIES];
    char inlined[MAX_INLINE];
    uint32_t length, serial;
};

struct qp {
    struct ibv_qp verbs;
    struct ibv_qp_cap cap;
    struct ibv_qp_attr attributes;
    union ibv_gid gid;
    uint16_t lid, pkey;
    long gigabits, pinned;
    /* Writes that were acknowledged and are not in memory yet, the oldest first. */
    struct late_write {
        struct late_write *next;
        uint64_t address;
        uint32_t rkey, length;
        char bytes[];
    } * late_writes;
    long max_message, max_scatter;
    unsigned access;
    bool null, destroyed;
    int listener, outgoing, incoming;
    pthread_t requester, responder;
    struct request *queue;
    uint32_t posted, queued, finished, receives;
    struct {
        long doorbells, requests, entries, inlined, signalled, writes, reads, bytes;
    } counts; /* of one-sided requests */
    long ring_bytes;
};

/* completion.c. complete() is called under the lock. */
void complete(struct qp *qp, struct ibv_wc completion);
int poll_cq(struct ibv_cq *verbs, int most, struct ibv_wc *completions);
int req_notify_cq(struct ibv_cq *cq, int solicited_only);

/* wire.c. stop() is called under the lock. */
void stop(struct qp *qp);
void *run_requester(void *argument);
void *run_responder(void *argument);
