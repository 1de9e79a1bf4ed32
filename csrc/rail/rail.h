/* A rail is one connection to a peer: its handshake, its frames and their payloads. What the
 * frames mean is left to its role, initiator or target. It is a task, so "the owner" is the one
 * thread that is stepping it. */
#pragma once

#include "context/context.h"
#include "control/foreign.h"
#include "control/handshake.h"
#include "loop/task.h"
#include "rail/deferred.h"
#include "rail/payload.h"

#define MAX_RAIL_SLICES 128 /* given to a rail and not yet answered */
#define SMALL_LANE 255      /* the number of a lane that carries only small transfers */

/* One step moves about this much each way, so that a worker's other rails get their turn. */
#define STEP_BYTES MIB

struct rail;

/* The role. Unless marked "locked", these are unlocked calls by the owner, and one that fails
 * leaves the reason in the connection's error. */
struct rail_ops {
    /* Makes rail->connection, for a rail that started without one. */
    pyxfer_status (*open)(struct rail *rail, struct error *error);
    /* Called at each step until the rail is up. Returns 1 for progress, 0 for none, or -1. */
    int (*set_up)(struct rail *rail);
    /* Locked. Acts on a CHALLENGE, an OPEN, a JOIN or a WELCOME, whose proof has been checked.
     * After a probe, its answer stands for the WELCOME. */
    pyxfer_status (*handshake)(struct rail *rail, enum frame_type type, struct reader *in,
                               struct error *error);
    /* Acts on a frame once the rail is up, and may begin the incoming payload. After PENDING it
     * is given the same frame again, and nothing is read meanwhile. */
    pyxfer_status (*frame)(struct rail *rail, struct frame_header header, struct bytes body);
    /* All was sent: adds frames, and may begin the outgoing payload. Returns as set_up() does. */
    int (*next_output)(struct rail *rail);
    pyxfer_status (*payload_done)(struct rail *rail, bool was_sent);
    /* Optional: the frame of an outgoing deferred payload is the next in the stream. */
    void (*deferred_begins)(struct rail *rail, struct deferred_payload *payload);
    /* A deferred payload has ended, in its turn. Also called, to no purpose but letting go of what
     * the payload holds, when the rail has failed. */
    pyxfer_status (*deferred_done)(struct rail *rail, struct deferred_payload *payload,
                                   bool was_sent);
    /* Optional: collects one-sided completions. Returns as set_up() does. */
    int (*reap)(struct rail *rail);
    /* Locked, from rail_fail() on any thread. */
    void (*failed)(struct rail *rail);
    /* Locked. Nothing from it is written here any more, and the role frees it. */
    void (*closed)(struct rail *rail);
};

enum reading {
    READING_PREAMBLE,
    READING_FOREIGN, /* enough of another protocol to name it */
    READING_HEADER,
    READING_BODY,
    READING_NOTHING, /* the role has yet to take the last frame */
    READING_PAYLOAD,
    READING_DEFERRED,
};

struct rail_input {
    enum reading reading;
    struct iovec wanted;
    struct frame_header header;
    uint8_t foreign[FOREIGN_BYTES];
    struct writer body;
    struct payload payload;
    bool is_held; /* it waits for this process's GPU or disk, and so the peer cannot be heard */
};

struct rail_output {
    struct writer frames; /* they go before the payload */
    size_t frames_sent;
    struct payload payload;
    uint64_t position; /* bytes that the connection has taken */
    bool is_blocked, is_unflushed;
    bool has_more;   /* the role has more for next_output(), though nobody has woken the rail */
    bool needs_room; /* the role waits for room in the connection */
};

struct rail {
    struct task task;
    const struct rail_ops *ops;
    struct context *context;
    bool is_initiator;
    bool needs_probe;                   /* see probe.c */
    atomic_bool has_received, has_sent; /* since the session last looked */
    atomic_bool has_received_data;      /* more than a few frames at once */
    atomic_bool wants_sample;

    /* Under the lock. Only the owner changes the first five, and so may read them without it. */
    unsigned transport, lane;
    bool is_up;
    struct nic_counters *nic; /* NULL unless it is up and carries user data */
    struct rail_names {
        char local[MAX_END_NAME], remote[MAX_END_NAME], detail[2 * MAX_END_NAME];
    } names;
    struct error failure;
    uint64_t network_path; /* as in a sample; 0 unless it is up and crosses a network */
    struct connection_sample sample;

    /* The owner's. */
    struct connection *connection;
    int64_t closing_since;            /* of a connection that closes on another thread; else 0 */
    atomic_bool is_connection_closed; /* set by that thread */
    bool is_started, is_admitted, is_asleep, is_refusing;
    struct handshake handshake;
    enum frame_type expected; /* next in the handshake, or 0 for none */
    struct rail_input in;
    struct rail_output out;
    struct rail_deferred deferred;
    struct rail_gpu gpu;
    struct rail_files files;
};

/* Starts a rail that is zero but for `is_initiator`, `transport`, `lane` and perhaps `connection`.
 */
void rail_start(struct rail *rail, const struct rail_ops *ops, struct context *context,
                struct domain *domain);
/* For the owner, at the end of the handshake. Errors: NO_MEMORY. */
pyxfer_status rail_come_up(struct rail *rail, struct error *error);
/* Has its worker close it. Only the first reason counts. */
void rail_fail(struct rail *rail, const struct error *why);

/* Has its owner bring `sample` up to date. */
static inline void rail_request_sample(struct rail *rail)
{
    rail->wants_sample = true;
    task_wake(&rail->task);
}

static inline bool rail_has_failed(const struct rail *rail)
{
    return task_is(&rail->task, TASK_CLOSING);
}

/* NULL for the control connection. */
static inline const struct transport_ops *rail_transport(const struct rail *rail)
{
    return rail->transport < MAX_TRANSPORTS ? transport_table[rail->transport] : NULL;
}

/* The rest is unlocked, and for the owner. */

/* Ends the frame that the outgoing payload follows, padded so that the payload starts a line. */
void rail_end_payload_frame(struct rail *rail, size_t start);

/* Until it is up. The first acts on a frame, and the second on bytes that are no preamble. */
pyxfer_status rail_receive_handshake(struct rail *rail, struct bytes body);
pyxfer_status rail_receive_foreign(struct rail *rail);
/* Tells the initiator the connection's error, after which the rail fails. */
void rail_refuse(struct rail *rail);
/* On closing: counts a refusal that was not put into words, as of a caller that was too slow. */
void rail_count_if_dropped(struct rail *rail);

/* At the welcome, and at each heartbeat after it. The first returns false if none is needed. */
bool probe_start(struct rail *rail);
bool probe_has_passed(struct rail *rail);

/* The two halves of a step. Each returns 1 for progress, 0 for none, or -1. */
int rail_send(struct rail *rail);
int rail_receive(struct rail *rail);
