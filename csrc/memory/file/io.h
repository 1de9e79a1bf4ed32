/* Reading and writing a file, on a thread that may wait for it. */
#pragma once

#include "memory/file/job.h"
#include "memory/file/uring.h"

/* Some of a job's calls: all on one file, all direct or none, and at most URING_DEPTH. */
struct take {
    struct disk_job *job;
    const struct file_op *ops;
    unsigned count;
    uint64_t bytes;
};

/* A buffered write has nothing to wait for. A ring would only pass it on to another thread. */
static inline bool io_suits_ring(const struct disk_job *job, const struct file_op *op)
{
    return op->is_direct || !job->writes;
}

/* For a user of the job's memory. `ring` may be NULL. Adds to `direct_bytes` those that went past
 * the page cache. */
pyxfer_status io_run(const struct take *take, struct uring *ring, uint64_t *direct_bytes,
                     struct error *error);
