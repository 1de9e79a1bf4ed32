/* The reads or the writes of one slice, between files and host memory. */
#pragma once

#include "base/codec.h"
#include "base/list.h"
#include "base/use_count.h"
#include "memory/file/file.h"

/* One system call: consecutive bytes of a file, and the spans that they come from or go to. */
struct file_op {
    struct file *file;
    uint64_t offset;
    uint32_t first_span, span_count, bytes;
    /* What the queue needs to know, as only the memory's users may look at the file. */
    uint64_t device;
    uint64_t inode; /* its key */
    bool is_direct, is_durable;
    bool needs_staging; /* it is direct, but its spans are not aligned */
};

/* Zero it to start. It can be used again and again. */
struct disk_job {
    struct writer ops, spans;

    /* The owner sets these before disk_start(). */
    bool writes;
    uint64_t expires;                    /* 0 for never */
    struct use_count *const *use_counts; /* held during each call, and not in the queue */
    size_t use_count_count;
    /* Called once, on any thread, with no lock held. The job is its owner's again. */
    void (*done)(struct disk_job *job);

    struct error outcome; /* REVOKED, TIMED_OUT, or the file's failure */

    /* Under the queue's lock. */
    struct list node;
    size_t next_op;
    unsigned takers;
    bool is_cancelled;
};

static inline struct file_op *job_ops(const struct disk_job *job)
{
    return (struct file_op *)job->ops.data;
}

static inline size_t job_op_count(const struct disk_job *job)
{
    return job->ops.length / sizeof(struct file_op);
}

/* These three make a job, and are for a user of the files. job_seal() returns false if there was no
 * memory. Pieces that are neighbours in a file share a call. */
void job_clear(struct disk_job *job);
void job_add(struct disk_job *job, struct file *file, uint64_t offset, struct iovec span);
bool job_seal(struct disk_job *job);
void job_free(struct disk_job *job);
