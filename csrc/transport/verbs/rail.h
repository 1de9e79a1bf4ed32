/* A rail: one reliable queue pair. It carries a byte stream, written into a ring at the far end,
 * and one-sided reads and writes. */
#pragma once

#include "transport/verbs/verbs.h"

#define RING_BYTES (256 * KIB) /* each way */
#define MAX_RECEIVE_DEPTH 256
#define MIN_DEPTH 64      /* of both queues */
#define STREAM_RESERVE 32 /* requests that slices leave to the stream */
#define PSN_MASK 0xffffff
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
    uint32_t send_depth, receive_depth, max_inline, max_gather, max_scatter;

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

static inline uint32_t rail_free_requests(const struct rail *rail)
{
    return rail->send_depth - (rail->posted - rail->retired);
}

static inline uint32_t rail_max_message(const struct rail *rail)
{
    return MIN(rail->local.max_message, rail->remote.max_message);
}

static inline unsigned mtu_bytes(int mtu)
{
    return 128U << mtu;
}

/* queue_pair.c */

/* Also fills in the rest of `local`. Close it whatever the result. */
pyxfer_status queue_pair_open(struct rail *rail, struct error *error);
/* Settles everything, so that queue_pair_connect() needs nothing of the engine's. */
void queue_pair_agree(struct rail *rail, const struct endpoint *remote);
/* Returns 0 or an errno. On RoCE it resolves the peer's address, which can take a second. */
int queue_pair_connect(struct rail *rail);
void queue_pair_stop(struct rail *rail);
void queue_pair_close(struct rail *rail);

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

/* Each of these returns 0, or -1 with the pipe's error set. */

/* Fails if another thread has failed the rail. */
int rail_check(struct rail *rail);
/* Takes in what has completed. */
int rail_poll(struct rail *rail);
/* Posts a chain of `count` requests that ends with `last`. */
int rail_post_chain(struct rail *rail, struct ibv_send_wr *last, uint32_t count, bool signal);

/* slices.c */

enum posting slices_post(struct pipe *pipe, struct pieces *pieces);
int slices_reap(struct pipe *pipe);
