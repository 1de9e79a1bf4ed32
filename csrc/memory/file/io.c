#include "memory/file/io.h"

#include <errno.h>
#include <inttypes.h>

/* What is left of a take. */
struct progress {
    struct file *file;
    bool writes;
    unsigned count;
    struct uring_request requests[URING_DEPTH];
    struct spans spans[URING_DEPTH];
    struct iovec staged[URING_DEPTH];
};

static pyxfer_status failed_at(const struct progress *progress, uint64_t offset, int number,
                               struct error *error)
{
    errno = number;
    return error_from_errno(error, "cannot %s the file of the %s at offset %" PRIu64,
                            progress->writes ? "write" : "read", progress->file->label, offset);
}

static pyxfer_status too_short(const struct file *file, int64_t size, uint64_t end,
                               struct error *error)
{
    if (size < 0)
        return error_from_errno(error, "cannot find the size of the file of the %s", file->label);
    return error_set(error, PYXFER_SYSTEM_ERROR,
                     "the file of the %s %s %" PRId64 " bytes, but a piece ends at %" PRIu64,
                     file->label, (uint64_t)size < file->least_size ? "has shrunk to" : "has only",
                     size, end);
}

/* A write would grow it again, and the bytes that it has lost would then read as zeros. */
static pyxfer_status check_size(const struct file *file, uint64_t end, int64_t *size,
                                struct error *error)
{
    uint64_t least = file->least_size;
    *size = file_size(file);
    return *size < 0 || (uint64_t)*size < MIN(least, end) ? too_short(file, *size, end, error)
                                                          : PYXFER_OK;
}

/* That may have happened all the same, if it shrank under a write. Then nothing in it is trusted
 * until somebody has given it its size back. */
static pyxfer_status check_whole(struct file *file, struct error *error)
{
    if (!file->may_have_holes)
        return PYXFER_OK;
    if (file_size(file) < (int64_t)file->least_size)
        return error_set(error, PYXFER_SYSTEM_ERROR,
                         "the file of the %s has shrunk while it was being written", file->label);
    file->may_have_holes = false;
    return PYXFER_OK;
}

static void call(struct uring_request *request, bool writes)
{
    request->result = (writes ? pwritev : preadv)(
        request->fd, request->spans->next, (int)request->spans->count, (off_t)request->offset);
    if (request->result < 0)
        request->result = -errno;
}

static void advance(struct progress *progress, unsigned i)
{
    size_t bytes = (size_t)MAX(progress->requests[i].result, 0);
    spans_skip(&progress->spans[i], bytes);
    progress->requests[i].offset += bytes;
}

/* Direct I/O gives the first two for an alignment or a kind of memory that it does not take. */
static bool may_work_buffered(ssize_t result)
{
    return result >= 0 || result == -EINVAL || result == -EFAULT || result == -EAGAIN ||
           result == -EINTR;
}

/* Gives each request one try. Adds what they have moved to `bytes`. */
static pyxfer_status try_all(struct progress *progress, int fd, struct uring *ring, uint64_t *bytes,
                             struct error *error)
{
    struct uring_request *requests = progress->requests;
    for (unsigned i = 0; i < progress->count; i++)
        requests[i].fd = fd;
    bool is_direct = fd == progress->file->direct_fd, takes_turn = !is_direct || progress->writes;
    if (takes_turn)
        inode_enter(progress->file->inode, is_direct ? INODE_DIRECT_WRITE : INODE_CACHED);
    if (ring)
        uring_run(ring, progress->writes, requests, progress->count);
    for (unsigned i = 0; !ring && i < progress->count; i++)
        call(&requests[i], progress->writes);
    if (takes_turn)
        inode_leave(progress->file->inode);
    for (unsigned i = 0; i < progress->count; i++) {
        if (!may_work_buffered(requests[i].result))
            return failed_at(progress, requests[i].offset, (int)-requests[i].result, error);
        *bytes += (uint64_t)MAX(requests[i].result, 0);
        advance(progress, i);
    }
    return PYXFER_OK;
}

static pyxfer_status finish_buffered(struct progress *progress, unsigned i, struct error *error)
{
    struct uring_request *request = &progress->requests[i];
    if ((request->fd = file_buffered_fd(progress->file)) < 0)
        return failed_at(progress, request->offset, errno, error);
    while (request->spans->bytes) {
        call(request, progress->writes);
        if (!request->result)
            return too_short(progress->file, file_size(progress->file),
                             request->offset + request->spans->bytes, error);
        if (request->result < 0 && request->result != -EINTR)
            return failed_at(progress, request->offset, (int)-request->result, error);
        advance(progress, i);
    }
    return PYXFER_OK;
}

static pyxfer_status finish_all(struct progress *progress, struct error *error)
{
    unsigned i = 0;
    while (i < progress->count && !progress->spans[i].bytes)
        i++;
    if (i == progress->count)
        return PYXFER_OK;
    inode_enter(progress->file->inode, INODE_CACHED);
    pyxfer_status status = PYXFER_OK;
    for (; i < progress->count && !status; i++)
        status = finish_buffered(progress, i, error);
    inode_leave(progress->file->inode);
    return status;
}

static pyxfer_status make_durable(struct file *file, int fd, struct error *error)
{
    errno = inode_sync(file->inode, fd);
    return errno ? error_from_errno(error, "cannot sync the file of the %s", file->label)
                 : PYXFER_OK;
}

static void note_size(struct file *file, uint64_t size)
{
    for (uint64_t least = file->least_size;
         least < size && !atomic_compare_exchange_weak(&file->least_size, &least, size);)
        ;
}

static struct spans spans_of_op(const struct disk_job *job, const struct file_op *op)
{
    return (struct spans){.next = (struct iovec *)job->spans.data + op->first_span,
                          .count = op->span_count,
                          .bytes = op->bytes};
}

/* To the stage for a write, and from it for a read. */
static void copy_staged(const struct take *take, char *stage)
{
    for (const struct file_op *op = take->ops; op < take->ops + take->count; stage += op++->bytes) {
        struct spans spans = spans_of_op(take->job, op);
        if (take->job->writes)
            host_gather(&spans, stage, op->bytes);
        else
            host_scatter(&spans, stage, op->bytes);
    }
}

/* Returns where the last of its bytes ends in the file. */
static uint64_t begin(struct progress *progress, const struct take *take, char *stage)
{
    progress->file = take->ops->file;
    progress->writes = take->job->writes;
    progress->count = take->count;
    uint64_t end = 0;
    for (unsigned i = 0; i < take->count; i++) {
        const struct file_op *op = &take->ops[i];
        progress->staged[i] = (struct iovec){stage, op->bytes};
        progress->spans[i] = stage ? spans_of(&progress->staged[i]) : spans_of_op(take->job, op);
        progress->requests[i] =
            (struct uring_request){.offset = op->offset, .spans = &progress->spans[i]};
        if (stage)
            stage += op->bytes;
        end = MAX(end, op->offset + op->bytes);
    }
    return end;
}

pyxfer_status io_run(const struct take *take, struct uring *ring, char *stage,
                     uint64_t *direct_bytes, struct error *error)
{
    struct file *file = take->ops->file;
    struct progress progress; /* no initialiser: it is large */
    uint64_t end = begin(&progress, take, stage);
    if (stage && progress.writes)
        copy_staged(take, stage);
    bool is_direct = take->ops->is_direct;
    int fd = is_direct ? file->direct_fd : file_buffered_fd(file);
    if (fd < 0)
        return failed_at(&progress, take->ops->offset, errno, error);
    int64_t size = 0;
    if ((progress.writes && (check_whole(file, error) || check_size(file, end, &size, error))) ||
        ((is_direct || ring) &&
         try_all(&progress, fd, ring, is_direct ? direct_bytes : &(uint64_t){0}, error)) ||
        finish_all(&progress, error))
        return error->status;
    if (stage && !progress.writes)
        copy_staged(take, stage);
    if (!progress.writes)
        return check_whole(file, error);
    note_size(file, end);
    if (file_size(file) < size)
        file->may_have_holes = true;
    if (check_whole(file, error))
        return error->status;
    return file->is_durable ? make_durable(file, fd, error) : PYXFER_OK;
}
