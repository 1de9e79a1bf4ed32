/* Deferred payloads in this process's GPU memory. Each copy is one of the memory's users until it
 * has ended, or has been taken back. */
#pragma once

#include "rail/buffered.h"
#include "transport/staging.h"

#define MAX_GPU_COPIES 8 /* in each direction */

struct deferred_queue;

/* One copy of a payload. */
struct gpu_copy {
    struct deferred_payload *payload;
    struct copy *copy; /* NULL once it is given back */
    bool is_running;
    int64_t ended;
    struct iovec unsent; /* of what it has packed */
    char *spilled;       /* where that was moved, to free the copy */
};

struct rail_gpu {
    struct gpu_intake intake;
    int64_t intake_began;
    struct copy_user packer;
    /* The connection is preparing the first outgoing payload, which makes it a user. */
    bool is_preparing;
    struct rail_buffers buffers;
};

/* All unlocked, and for the rail's owner. */

/* Starts what it can of the outgoing payloads' copies, and looks at those under way. */
void gpu_pack(struct rail *rail);
/* As deferred_send() and deferred_receive(), for the payload whose turn it is. */
ssize_t gpu_send(struct rail *rail, struct deferred_payload *payload);
ssize_t gpu_receive(struct rail *rail, struct deferred_payload *payload);

/* Whether one of its copies has ended, or could be taken back because it has failed. If so, the
 * copy is a user of the memory no more. */
bool gpu_copy_poll(struct rail *rail, struct deferred_payload *payload, struct copy *copy);
/* Starts a copy, which takes the caller's place as a user. */
struct gpu_copy *gpu_copies_add(struct deferred_queue *queue, struct deferred_payload *payload,
                                struct copy *copy);
/* Notes which copies have ended, and takes back those of payloads that have failed. */
void gpu_copies_poll(struct rail *rail, struct deferred_queue *queue);
/* Removes a copy that is not running. */
void gpu_copies_remove(struct deferred_queue *queue, struct gpu_copy *copy);
/* Has the connection give up the payload that it is preparing. False while that has to wait. */
bool gpu_stop_preparing(struct rail *rail);
void gpu_drop_intake(struct rail *rail);
