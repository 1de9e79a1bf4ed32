#include "memory/file/job.h"

#include <limits.h>

/* So that threads share a large piece, and a fence waits for little. */
#define MAX_OP_BYTES MIB

static struct iovec *spans_in(const struct disk_job *job)
{
    return (struct iovec *)job->spans.data;
}

void job_clear(struct disk_job *job)
{
    if (job->ops.failed || job->spans.failed)
        job_free(job);
    job->ops.length = job->spans.length = 0;
}

static struct iovec *last_span(const struct disk_job *job, const struct file_op *op)
{
    return &spans_in(job)[op->first_span + op->span_count - 1];
}

static bool follows(const struct iovec *last, struct iovec span)
{
    return (char *)last->iov_base + last->iov_len == span.iov_base;
}

/* One span of an odd length would take direct I/O from the whole blocks before it. */
static bool may_join(const struct disk_job *job, const struct file_op *op, struct iovec span)
{
    const struct iovec *last = last_span(job, op);
    uint32_t block = op->file->offset_alignment;
    return op->bytes < MAX_OP_BYTES && op->span_count < IOV_MAX &&
           (op->file->direct_fd < 0 || follows(last, span) ||
            !(last->iov_len % block) == !(span.iov_len % block));
}

/* The one that the span continues, or else a new one. NULL if there is no memory. */
static struct file_op *op_for(struct disk_job *job, struct file *file, uint64_t offset,
                              struct iovec span)
{
    if (job->spans.failed)
        return NULL;
    struct file_op *op = job->ops.length ? &job_ops(job)[job_op_count(job) - 1] : NULL;
    if (op && op->file == file && op->offset + op->bytes == offset && may_join(job, op, span))
        return op;
    if ((op = writer_extend(&job->ops, sizeof *op)))
        *op = (struct file_op){.file = file,
                               .offset = offset,
                               .first_span = (uint32_t)(job->spans.length / sizeof span),
                               .device = file->device,
                               .inode = file->inode->key,
                               .is_durable = file->is_durable};
    return op;
}

void job_add(struct disk_job *job, struct file *file, uint64_t offset, struct iovec span)
{
    for (struct file_op *op; span.iov_len && (op = op_for(job, file, offset, span));) {
        struct iovec part = {span.iov_base, MIN(span.iov_len, MAX_OP_BYTES - op->bytes)};
        if (op->span_count && follows(last_span(job, op), part)) {
            last_span(job, op)->iov_len += part.iov_len;
        } else {
            put_raw(&job->spans, &part, sizeof part);
            op->span_count++;
        }
        op->bytes += (uint32_t)part.iov_len;
        offset += part.iov_len;
        span = (struct iovec){(char *)span.iov_base + part.iov_len, span.iov_len - part.iov_len};
    }
}

static bool has_aligned_spans(const struct disk_job *job, const struct file_op *op)
{
    const struct iovec *first = &spans_in(job)[op->first_span];
    for (const struct iovec *span = first; span < first + op->span_count; span++)
        if ((uintptr_t)span->iov_base % op->file->address_alignment ||
            span->iov_len % op->file->offset_alignment)
            return false;
    return true;
}

bool job_seal(struct disk_job *job)
{
    if (job->ops.failed || job->spans.failed)
        return false;
    for (struct file_op *op = job_ops(job); op < job_ops(job) + job_op_count(job); op++) {
        uint32_t block = op->file->offset_alignment;
        op->is_direct = op->file->direct_fd >= 0 && !(op->offset % block) && !(op->bytes % block);
        op->needs_staging = op->is_direct && !has_aligned_spans(job, op);
    }
    return true;
}

void job_free(struct disk_job *job)
{
    writer_free(&job->ops);
    writer_free(&job->spans);
}
