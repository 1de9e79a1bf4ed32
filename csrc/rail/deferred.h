/* Payloads that wait for this process's GPU (gpu.h) or disk (file.h). That can take milliseconds or
 * seconds, so a rail has several under way in each direction, and goes on with its frames
 * meanwhile. Both kinds share the queues, as answers keep their order. */
#pragma once

#include "base/use_count.h"
#include "batch/listing.h"
#include "rail/file.h"
#include "rail/gpu.h"

#define MAX_OUTGOING_DEFERRED 4

/* The role fills in all down to `frame`. */
struct deferred_payload {
    void *owner;
    uint64_t bytes;
    uint64_t expires; /* 0 for never */
    size_t use_count_count;
    struct use_count *use_counts[MAX_SLICE_GROUPS + 1];
    struct listing listing; /* it may point at what only the memory's users may read */
    struct writer frame;    /* that an outgoing one follows */

    struct list node;
    uint64_t left;        /* still to cross the connection */
    struct error outcome; /* REVOKED, TIMED_OUT, or the GPU's or the disk's failure */
    struct piece_cursor unlisted;
    unsigned copies; /* that have not been finished with */
    bool has_begun;  /* its frame has gone to the connection */
    size_t frame_sent;
    struct buffered buffered;
    struct file_payload file; /* the role also sets its `is_used` */
};

struct deferred_queue {
    struct list payloads;
    unsigned payload_count;
    struct gpu_copy copies[MAX_GPU_COPIES]; /* the oldest first */
    unsigned copy_count;
};

struct rail_deferred {
    struct deferred_queue in, out, own;
    bool is_waiting; /* in this step, for what only polling can tell of */
    int64_t last_progress;
    struct list spares;
};

static inline struct deferred_payload *deferred_first(const struct deferred_queue *queue)
{
    return LIST_FRONT(&queue->payloads, struct deferred_payload, node);
}

/* All unlocked, and for the rail's owner. */

void deferred_init(struct rail *rail);
/* Takes all copies and disk jobs back, and ends the payloads. False while it has to wait for
 * either. */
bool deferred_close(struct rail *rail);

/* NULL if there is no memory. It must be passed to one of the next three. */
struct deferred_payload *deferred_new(struct rail *rail);
void deferred_discard(struct rail *rail, struct deferred_payload *payload);
/* Queues it. Frames that are written later may overtake it, until deferred_begins() is called. */
void deferred_queue_outgoing(struct rail *rail, struct deferred_payload *payload);
/* The payload of the frame that has just come. */
void deferred_queue_incoming(struct rail *rail, struct deferred_payload *payload);

/* For send.c and receive.c. Each ssize_t is the bytes that crossed, or -1. */

/* Sets `is_blocked` if the connection has no room. */
ssize_t deferred_send(struct rail *rail);
/* Whether a payload is partly sent, so that nothing else can be. */
bool deferred_is_in_mid_frame(const struct rail *rail);
ssize_t deferred_receive(struct rail *rail);
/* Ends the incoming payloads that are in place. Returns 1 if there were any, 0, or -1. */
int deferred_collect(struct rail *rail);
/* The same for the engine's own slices of files, in any order. */
int deferred_collect_own(struct rail *rail);
/* At the end of a step: sees to it that the rail is stepped again while the GPU is at work. */
void deferred_schedule_poll(struct rail *rail, bool has_progressed);
bool deferred_may_sleep(const struct rail *rail);

/* For gpu_send.c, gpu_receive.c, buffered.c and file.c. */

/* Makes the caller a user of the memory, unless the payload has failed, or does so now. */
bool deferred_acquire(struct deferred_payload *payload);
void deferred_release(const struct deferred_payload *payload);
/* Whether it has failed, or does so now, being revoked or expired. */
bool deferred_has_failed(struct deferred_payload *payload);
/* Tells the role that its frame is the next in the stream. */
void deferred_begin(struct rail *rail, struct deferred_payload *payload);
/* Both send some, and return the bytes or -1. */
ssize_t deferred_send_span(struct rail *rail, struct iovec *rest);
ssize_t deferred_send_frame(struct rail *rail, struct deferred_payload *payload);
/* Takes what the connection has returned for it, and ends it if none is left. */
ssize_t deferred_note_sent(struct rail *rail, struct deferred_payload *payload, ssize_t sent);
/* Tells the role, and takes it off the queue. */
pyxfer_status deferred_end(struct rail *rail, struct deferred_queue *queue,
                           struct deferred_payload *payload);
