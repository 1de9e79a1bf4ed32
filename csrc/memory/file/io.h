/* Reading and writing a file, on a thread that may wait for it. */
#pragma once

#include "memory/file/job.h"
#include "memory/file/uring.h"

#define MAX_TAKE_BYTES (2 * MIB) /* a huge page */

/* Some of a job's calls: all on one file, all direct or none, and at most URING_DEPTH. */
struct take {
    struct disk_job *job;
    const struct file_op *ops;
    unsigned count;
    uint64_t bytes;
    bool is_staged; /* they are direct, and their bytes are copied through the stage */
};

/* A buffered write has nothing to wait for. A ring would only pass it on to another thread. */
static inline bool io_suits_ring(const struct disk_job *job, const struct file_op *op)
{
    return op->is_direct || !job->writes;
}

/* For a user of the job's memory. `ring` may be NULL, and `stage` is NULL or has MAX_TAKE_BYTES.
 * Adds to `direct_bytes` those that went past the page cache. */
pyxfer_status io_run(const struct take *take, struct uring *ring, char *stage,
                     uint64_t *direct_bytes, struct error *error);
