/* A rail is one pipe to a peer, and the protocol that runs over it.
 *
 * One thread at a time drives a rail, without the lock: its worker, or a caller who is waiting
 * anyway. Others queue work under the lock and kick it. Only its worker tears it down.
 */
#pragma once

#include "base/clock.h"
#include "control/handshake.h"
#include "core/batch.h"
#include "core/session.h"
#include "transport/staging.h"

#define MAX_RAIL_SLICES 128 /* dealt to a rail and not yet finished */

/* One step moves about this much each way, so that a worker's other rails get their turn. */
#define STEP_BYTES MIB

/* User data in mid-frame. If a gate closes, filler takes its place, and the stream stays whole. */
struct payload {
    uint64_t left; /* still to cross the pipe */
    struct spans spans;
    uint64_t expires; /* 0 for never */
    bool withdrawn;
    struct staging staging;
    size_t gate_count;
    struct gate *gates[MAX_SLICE_GROUPS + 1];
};

static inline bool payload_has_expired(const struct payload *payload)
{
    return payload->expires && (uint64_t)clock_now() >= payload->expires;
}

/* One direction of a rail. */
struct flow {
    struct payload payload;
    struct expansion expansion;
    struct slice *slice; /* at the initiator: whose payload this is */
    /* At the target: what the payload holds on to, and how it has gone. */
    struct region *regions[MAX_SLICE_GROUPS];
    size_t region_count;
    struct pyxfer_transfer *arrival;
    uint64_t bytes;
    struct error outcome;
};

enum reading { READING_PREAMBLE, READING_HEADER, READING_BODY, READING_PAYLOAD };
enum driver {
    DRIVER_NONE,
    DRIVER_AWAITED, /* it is in its worker's inbox */
    DRIVER_WORKER,
    DRIVER_CALLER,
};

struct rail {
    enum source source;
    struct pyxfer_engine *engine;
    atomic_bool kicked;    /* there is work under the lock */
    atomic_bool signalled; /* epoll saw the pipe's descriptor */
    atomic_bool heard;     /* since the last tick */
    atomic_bool spoke;
    atomic_bool dead;

    /* Under the lock. The driver alone changes its session, slot, is_up and is_placed, and so
     * may read those without it. */
    struct session *session; /* NULL for a stranger */
    unsigned slot;
    struct list node;
    bool dialled, is_up, is_placed;
    bool fenced; /* the target has closed its end */
    uint64_t id;
    size_t link; /* of a dialled rail */
    unsigned lane;
    struct worker *worker;
    struct list work_node;
    enum driver driver;
    struct error failure;
    struct writer introduction; /* the peer's, until the driver takes it */
    bool is_introducing;        /* the pipe's own is still to come */
    bool owes_heartbeat, wants_answer, is_pinged;
    unsigned silence, suspicion; /* in ticks */
    uint64_t born;               /* at the target: the last withdrawal before it */
    char local_name[MAX_END_NAME], remote_name[MAX_END_NAME], detail[2 * MAX_END_NAME];
    struct nic *nic;
    struct traffic traffic;
    struct unseen unseen;

    /* The slices dealt to it: not begun, in the stream, and with the NIC. */
    struct list queued, streamed, posted;
    atomic_uint slice_count;
    uint64_t slice_bytes;
    unsigned bulk_count; /* of those that count against the window */
    uint64_t bulk_bytes;
    uint64_t window, last_dealt;

    /* The driver's own. */
    struct pipe *pipe;
    bool is_watched;
    uint32_t epoll_events;
    bool asleep, blocked, unflushed, refusing;
    bool worked; /* more than a heartbeat has crossed, so more may follow */
    int64_t warm_until;
    struct handshake handshake;
    enum frame_type expected; /* next in the handshake; 0 before it starts */
    enum reading reading;
    struct iovec wanted;
    struct frame_header header;
    struct writer body;
    struct writer out; /* frames, which go before the outgoing payload */
    size_t out_sent;
    uint64_t stream_position; /* bytes that the pipe has taken */
    struct writer replies;    /* at the target: ACK frames, and READ frames still to be served */
    size_t replies_done, reply_count;
    struct slice *posting; /* partly with the NIC */
    struct flow incoming, outgoing;
};

/* rail.c. rail_new() kicks it, and gives NULL if there is no memory. */
struct rail *rail_new(struct pyxfer_engine *engine, struct session *session, unsigned slot,
                      struct pipe *pipe);
void rail_kick(struct rail *rail);
void rail_fail(struct rail *rail, const struct error *why);
struct rail *rail_find(struct session *session, uint64_t id);
void rail_count(struct rail *rail, const struct traffic *more);

static inline const struct transport_ops *rail_transport(const struct rail *rail)
{
    return rail->slot < MAX_TRANSPORTS ? transport_table[rail->slot] : NULL;
}

/* The rest is unlocked, and for the rail's driver. */

/* Does some of the work that is ready, without blocking. Returns whether there was any. */
bool rail_step(struct rail *rail);
void rail_tear_down(struct rail *rail);
/* Fails the rail with its pipe's error, and returns -1. */
int rail_break(struct rail *rail);

/* rail_send.c and rail_receive.c. Each returns 1 for progress, 0 for none, or -1. */
int rail_send(struct rail *rail);
int rail_receive(struct rail *rail);
bool rail_has_output(const struct rail *rail);
/* Ends the frame that the outgoing payload follows, padded so that the payload starts a line. */
void rail_end_payload_frame(struct rail *rail, size_t start);
/* Moves some of a payload. Returns the bytes, or -1. */
ssize_t payload_move(struct rail *rail, struct payload *payload, bool sending);

/* Each of the following leaves its failure in the pipe's error. */

/* greeting.c: the handshake. */
pyxfer_status greeting_start(struct rail *rail);
pyxfer_status greeting_receive(struct rail *rail, struct bytes body);
/* Tells the dialler the pipe's error, after which the rail fails. */
void greeting_refuse(struct rail *rail);

/* serve.c: the target's side of a slice. */
pyxfer_status serve_write(struct rail *rail, struct bytes body);
pyxfer_status serve_queue_read(struct rail *rail, struct bytes body);
pyxfer_status serve_next_reply(struct rail *rail);
pyxfer_status serve_finish(struct rail *rail, struct flow *flow);
void serve_release(struct flow *flow);

/* request.c: the initiator's side of a slice. */
pyxfer_status request_start(struct rail *rail, struct slice *slice);
pyxfer_status request_post(struct rail *rail);
pyxfer_status request_receive_data(struct rail *rail);
pyxfer_status request_receive_ack(struct rail *rail, struct bytes body);
int request_reap(struct rail *rail);
