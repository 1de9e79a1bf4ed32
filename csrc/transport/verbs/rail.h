/* A rail: one reliable queue pair. It carries a byte stream, written into a ring at the far end,
 * and one-sided reads and writes. connect.c makes and ends rails, and rail.c moves their data. */
#pragma once

#include "transport/verbs/verbs.h"

#define RING_BYTES (256 * KIB) /* each way */
#define RECEIVE_DEPTH 256
#define MIN_SEND_DEPTH 64
#define MAX_GATHER 8 /* entries in one work request */

/* One end of a rail, as it introduces itself to the other. */
struct endpoint {
    char name[MAX_END_NAME];
    uint8_t adapter;
    struct gid gid;
    uint16_t lid;
    bool needs_grh;
    uint8_t mtu;        /* as verbs numbers them */
    uint8_t read_depth; /* how many READs it can serve at once */
    uint32_t max_message, qp_number, psn, ring_key;
    uint64_t ring_address;
};

enum stage { STAGE_NEW, STAGE_CONNECTING, STAGE_SETTLED, STAGE_ABANDONED };

struct rail {
    struct pipe pipe;
    struct verbs *verbs;
    struct adapter *adapter;
    struct ibv_comp_channel *channel;
    struct ibv_cq *cq;
    struct ibv_qp *qp;
    struct ibv_mr *rings_mr;
    char *rings; /* the incoming one, then the outgoing one */
    struct endpoint local, remote;
    uint32_t send_depth, max_inline, max_gather, max_scatter;

    /* Set-up and failure, in which other threads take part. */
    struct list node;
    bool dials;
    enum stage stage;
    struct ibv_qp_attr attributes;
    _Atomic(const char *) failure;
    struct error refusal; /* what `failure` points to if connecting fails */

    bool open;    /* a packet has crossed */
    bool armed;   /* the next completion signals the descriptor */
    bool stalled; /* something found no room, and nothing has completed since */

    /* Work requests and slices. The counts wrap. */
    uint32_t posted, signalled, retired, receives_used;
    uint32_t slices_posted, slices_done, slices_reaped;
    uint32_t unflushed; /* slices to reap, up to the last read that a GPU must flush */
    struct {
        bool started;
        size_t span, group, done; /* `done` is bytes of that span */
    } cursor;

    /* Positions in the two streams. */
    uint64_t written, sent, freed;
    uint64_t arrived, consumed, credited;
};

static inline struct rail *rail_of(struct pipe *pipe)
{
    return CONTAINER_OF(pipe, struct rail, pipe);
}

static inline unsigned mtu_bytes(int mtu)
{
    return 128U << mtu;
}

/* connect.c */

pyxfer_status rail_dial(struct verbs *verbs, const struct path *path, const struct gid *local,
                        const struct gid *remote, int max_mtu, struct pipe **pipe,
                        struct error *error);
pyxfer_status rail_answer(struct transport *transport, struct bytes blob, struct pipe **pipe,
                          struct error *error);
int rail_introduce(struct pipe *pipe, struct writer *blob);
int rail_meet(struct pipe *pipe, struct bytes blob);
void rail_close(struct pipe *pipe);

/* Fails one rail, or all of one adapter's, from any thread. `reason` is static. */
void rails_break(struct verbs *verbs, const struct adapter *adapter, const struct rail *only,
                 const char *reason);

/* Has the NIC fetch a byte of registered memory and write it to itself, and waits for that. */
enum trial { TRIAL_PASSED, TRIAL_FAILED, TRIAL_UNCLEAR };
enum trial adapter_try(struct verbs *verbs, struct adapter *adapter, const void *address,
                       uint32_t key);

/* rail.c */

extern const struct pipe_ops rail_ops;

/* Both return 0 or an errno. The greeting is a packet of the full size that adds nothing to the
 * stream, and its completion opens the rail. */
int rail_post_receives(struct rail *rail, uint32_t count);
int rail_greet(struct rail *rail);

/* Returns -1, with the pipe's error set, if another thread has failed the rail; else 0. */
int rail_check(struct rail *rail);
