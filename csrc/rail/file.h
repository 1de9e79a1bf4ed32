/* Deferred payloads in this process's files. They cross the connection from or to a buffer.
 *
 * A slice between this engine's own host memory and its own file needs neither. Its payload waits
 * in a queue of its own, and the peer, which is this engine, never hears of it. */
#pragma once

#include "batch/batch.h"
#include "memory/file/job.h"

#define MAX_FILE_SLICE (16 * MIB) /* that a peer may send: it takes a buffer of that size */

struct deferred_payload;
struct rail;

/* A payload's part in this. */
struct file_payload {
    bool is_used;        /* the role sets it, if the pieces lie in files */
    bool is_listed;      /* an incoming one has its buffer and its job */
    bool is_running;     /* the job is the disk's, as far as the rail has seen */
    atomic_bool is_done; /* the disk has given it back */
    struct rail *rail;
    struct disk_job job;
    struct iovec buffer;   /* it stays with a spare payload */
    struct writer regions; /* pointers: those that an own slice holds as its target */
};

struct rail_files {
    size_t buffered;   /* bytes in all its payloads' buffers */
    atomic_uint pokes; /* that disk threads have yet to give the rail */
};

/* All unlocked, and for the rail's owner. */

/* For a payload whose pieces lie in files, as it joins its queue. */
void file_payload_start(struct rail *rail, struct deferred_payload *payload, bool is_outgoing);
/* For a user of the transfer. It takes the payload, which ends as one that was never sent. */
void file_payload_start_own(struct rail *rail, struct deferred_payload *payload,
                            const struct pieces *pieces);
/* Whether the disk has no more to do for it. True for any other payload. */
bool file_payload_poll(struct rail *rail, struct deferred_payload *payload);
/* For any payload, as it ends and as it is freed. */
void file_payload_end(struct rail *rail, struct deferred_payload *payload);
void file_payload_free(struct deferred_payload *payload);

/* As deferred_send() and deferred_receive(), for the payload whose turn it is. */
ssize_t file_send(struct rail *rail, struct deferred_payload *payload);
ssize_t file_receive(struct rail *rail, struct deferred_payload *payload);
