/* Payloads in this process's GPU memory. A launch can wait milliseconds or seconds for its turn, so
 * a rail has several under way in each direction, and goes on with its frames meanwhile. Each copy
 * is one of the memory's users until it has ended, or has been taken back.
 *
 * Payloads in files share the queues, as answers keep their order: see file.h. */
#pragma once

#include "base/use_count.h"
#include "batch/listing.h"
#include "rail/buffered.h"
#include "rail/file.h"
#include "transport/staging.h"

#define MAX_GPU_COPIES 8 /* in each direction */
#define MAX_OUTGOING_GPU_PAYLOADS 4

struct rail;

/* The role fills in all down to `frame`. */
struct gpu_payload {
    void *owner;
    uint64_t bytes;
    uint64_t expires; /* 0 for never */
    size_t use_count_count;
    struct use_count *use_counts[MAX_SLICE_GROUPS + 1];
    struct listing listing; /* it may point at what only the memory's users may read */
    struct writer frame;    /* that an outgoing one follows */

    struct list node;
    uint64_t left;        /* still to cross the connection */
    struct error outcome; /* REVOKED, TIMED_OUT, or the GPU's failure */
    struct piece_cursor unlisted;
    unsigned copies; /* that have not been finished with */
    bool has_begun;  /* its frame has gone to the connection */
    size_t frame_sent;
    struct buffered buffered;
    struct file_payload file; /* the role also sets its `is_used` */
};

/* One copy of a payload. */
struct gpu_copy {
    struct gpu_payload *payload;
    struct copy *copy; /* NULL once it is given back */
    bool is_running;
    int64_t ended;
    struct iovec unsent; /* of what it has packed */
    char *spilled;       /* where that was moved, to free the copy */
};

struct gpu_queue {
    struct list payloads;
    unsigned payload_count;
    struct gpu_copy copies[MAX_GPU_COPIES]; /* the oldest first */
    unsigned copy_count;
};

struct rail_gpu {
    struct gpu_queue in, out, own;
    struct gpu_intake intake;
    int64_t intake_began;
    struct copy_user packer;
    bool is_preparing; /* the connection is preparing the first outgoing one, which makes it a user
                        */
    bool is_waiting;   /* for the GPU, in this step */
    int64_t last_progress;
    struct list spares;
    struct rail_buffers buffers;
    struct rail_files files;
};

/* All unlocked, and for the rail's owner. */

void gpu_init(struct rail *rail);
/* Takes all copies back, and ends the payloads. False while it has to wait for the GPU. */
bool gpu_close(struct rail *rail);

/* NULL if there is no memory. It must be passed to one of the next three. */
struct gpu_payload *gpu_payload_new(struct rail *rail);
void gpu_payload_discard(struct rail *rail, struct gpu_payload *payload);
/* Queues it. Frames that are written later may overtake it, until gpu_begins() is called. */
void gpu_payload_send(struct rail *rail, struct gpu_payload *payload);
/* The payload of the frame that has just come. */
void gpu_payload_receive(struct rail *rail, struct gpu_payload *payload);

/* For send.c and receive.c. gpu_send() and gpu_receive() return the bytes that crossed, or -1. */

/* Starts what it can of the outgoing payloads' copies, and looks at those under way. */
void gpu_pack(struct rail *rail);
/* Sets `is_blocked` if the connection has no room. */
ssize_t gpu_send(struct rail *rail);
/* Whether a payload is partly sent, so that nothing else can be. */
bool gpu_is_in_mid_frame(const struct rail *rail);
ssize_t gpu_receive(struct rail *rail);
/* Ends the incoming payloads whose copies have ended. Returns 1 if there were any, 0, or -1. */
int gpu_collect(struct rail *rail);
/* The same for the engine's own slices of files, in any order. */
int gpu_collect_own(struct rail *rail);
/* At the end of a step: sees to it that the rail is stepped again while the GPU is at work. */
void gpu_schedule_poll(struct rail *rail, bool has_progressed);
bool gpu_may_sleep(const struct rail *rail);

/* For gpu_send.c, gpu_receive.c, buffered.c and file.c. */

/* Makes the caller a user of the memory, unless the payload has failed, or does so now. */
bool gpu_payload_acquire(struct gpu_payload *payload);
void gpu_payload_release(const struct gpu_payload *payload);
/* Whether it has failed, or does so now, being revoked or expired. */
bool gpu_payload_has_failed(struct gpu_payload *payload);
/* Whether one of its copies has ended, or could be taken back because it has failed. If so, the
 * copy is a user of the memory no more. */
bool gpu_payload_poll(struct rail *rail, struct gpu_payload *payload, struct copy *copy);
/* Tells the role that its frame is the next in the stream. */
void gpu_payload_begin(struct rail *rail, struct gpu_payload *payload);
/* Sends some of its frame, and returns the bytes or -1. */
ssize_t gpu_send_frame(struct rail *rail, struct gpu_payload *payload);
/* Takes what the connection has returned for it, and ends it if none is left. */
ssize_t gpu_note_sent(struct rail *rail, struct gpu_payload *payload, ssize_t sent);
/* Tells the role, and takes it off the queue. */
pyxfer_status gpu_payload_end(struct rail *rail, struct gpu_queue *queue,
                              struct gpu_payload *payload);
/* Starts a copy, which takes the caller's place as a user. */
struct gpu_copy *gpu_queue_start(struct gpu_queue *queue, struct gpu_payload *payload,
                                 struct copy *copy);
/* Notes which copies have ended, and takes back those of payloads that have failed. */
void gpu_queue_poll(struct rail *rail, struct gpu_queue *queue);
/* Removes a copy that is not running. */
void gpu_queue_remove(struct gpu_queue *queue, struct gpu_copy *copy);
/* Has the connection give up the payload that it is preparing. False while that has to wait. */
bool gpu_stop_preparing(struct rail *rail);
void gpu_drop_intake(struct rail *rail);
