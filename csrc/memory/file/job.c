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

/* The one that goes on at this offset, or else a new one. NULL if there is no memory. */
static struct file_op *op_at(struct disk_job *job, struct file *file, uint64_t offset)
{
    struct file_op *op = job->ops.length ? &job_ops(job)[job_op_count(job) - 1] : NULL;
    if (op && op->file == file && op->offset + op->bytes == offset && op->bytes < MAX_OP_BYTES &&
        op->span_count < IOV_MAX)
        return op;
    if ((op = writer_extend(&job->ops, sizeof *op)))
        *op = (struct file_op){.file = file,
                               .offset = offset,
                               .first_span = (uint32_t)(job->spans.length / sizeof(struct iovec)),
                               .device = file->device,
                               .is_durable = file->is_durable};
    return op;
}

void job_add(struct disk_job *job, struct file *file, uint64_t offset, struct iovec span)
{
    for (struct file_op *op;
         span.iov_len && !job->spans.failed && (op = op_at(job, file, offset));) {
        struct iovec part = {span.iov_base, MIN(span.iov_len, MAX_OP_BYTES - op->bytes)};
        struct iovec *last =
            op->span_count ? &spans_in(job)[op->first_span + op->span_count - 1] : NULL;
        if (last && (char *)last->iov_base + last->iov_len == part.iov_base) {
            last->iov_len += part.iov_len;
        } else {
            put_raw(&job->spans, &part, sizeof part);
            op->span_count++;
        }
        op->bytes += (uint32_t)part.iov_len;
        offset += part.iov_len;
        span = (struct iovec){(char *)span.iov_base + part.iov_len, span.iov_len - part.iov_len};
    }
}

static bool is_aligned(const struct file_op *op, const struct iovec *spans)
{
    uint64_t addresses = 0, positions = op->offset;
    for (size_t i = 0; i < op->span_count; i++) {
        addresses |= (uintptr_t)spans[i].iov_base;
        positions |= spans[i].iov_len;
    }
    return !(addresses % op->file->address_alignment) && !(positions % op->file->offset_alignment);
}

bool job_seal(struct disk_job *job)
{
    if (job->ops.failed || job->spans.failed)
        return false;
    for (struct file_op *op = job_ops(job); op < job_ops(job) + job_op_count(job); op++)
        op->is_direct = op->file->direct_fd >= 0 && is_aligned(op, spans_in(job) + op->first_span);
    return true;
}

void job_free(struct disk_job *job)
{
    writer_free(&job->ops);
    writer_free(&job->spans);
}
