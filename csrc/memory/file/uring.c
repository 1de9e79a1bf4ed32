#include "memory/file/uring.h"

#include <errno.h>
#include <linux/io_uring.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

struct uring {
    int fd;
    struct io_uring_params layout;
    struct iovec queues, entries; /* the two mappings */
};

static bool map(int fd, off_t which, size_t length, struct iovec *mapping)
{
    void *start = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_SHARED, fd, which);
    *mapping = (struct iovec){start, start == MAP_FAILED ? 0 : length};
    return mapping->iov_len && !madvise(start, length, MADV_DONTFORK);
}

static void *member(const struct uring *ring, size_t offset)
{
    return (char *)ring->queues.iov_base + offset;
}

static long enter(const struct uring *ring, unsigned to_submit, unsigned to_await)
{
    return syscall(SYS_io_uring_enter, ring->fd, to_submit, to_await, IORING_ENTER_GETEVENTS, NULL,
                   0L);
}

static bool set_up(struct uring *ring)
{
    struct io_uring_params *layout = &ring->layout;
    if ((ring->fd = (int)syscall(SYS_io_uring_setup, URING_DEPTH, layout)) < 0)
        return false;
    errno = ENOSYS; /* before Linux 5.4 */
    size_t length = MAX(layout->sq_off.array + layout->sq_entries * sizeof(unsigned),
                        layout->cq_off.cqes + layout->cq_entries * sizeof(struct io_uring_cqe));
    if (!(layout->features & IORING_FEAT_SINGLE_MMAP) ||
        !map(ring->fd, IORING_OFF_SQ_RING, length, &ring->queues) ||
        !map(ring->fd, IORING_OFF_SQES, layout->sq_entries * sizeof(struct io_uring_sqe),
             &ring->entries))
        return false;
    unsigned *order = member(ring, layout->sq_off.array);
    for (unsigned i = 0; i < layout->sq_entries; i++)
        order[i] = i;
    return !enter(ring, 0, 0);
}

struct uring *uring_open(void)
{
    struct uring *ring = calloc(1, sizeof *ring);
    if (!ring || set_up(ring))
        return ring;
    int number = errno;
    uring_close(ring);
    errno = number;
    return NULL;
}

void uring_close(struct uring *ring)
{
    if (!ring)
        return;
    if (ring->queues.iov_len)
        munmap(ring->queues.iov_base, ring->queues.iov_len);
    if (ring->entries.iov_len)
        munmap(ring->entries.iov_base, ring->entries.iov_len);
    if (ring->fd >= 0)
        close(ring->fd);
    free(ring);
}

/* Returns how many results it has taken. */
static unsigned reap(struct uring *ring, struct uring_request *requests)
{
    const struct io_cqring_offsets *at = &ring->layout.cq_off;
    const struct io_uring_cqe *results = member(ring, at->cqes);
    atomic_uint *head = member(ring, at->head);
    unsigned first = *head, end = *(atomic_uint *)member(ring, at->tail);
    for (unsigned i = first; i != end; i++) {
        const struct io_uring_cqe *result = &results[i % ring->layout.cq_entries];
        requests[result->user_data].result = result->res;
    }
    *head = end;
    return end - first;
}

void uring_run(struct uring *ring, bool writes, struct uring_request *requests, unsigned count)
{
    struct io_uring_sqe *entries = ring->entries.iov_base;
    atomic_uint *tail = member(ring, ring->layout.sq_off.tail);
    unsigned first = *tail, submitted = 0;
    for (unsigned i = 0; i < count; i++) {
        requests[i].result = -EAGAIN;
        entries[(first + i) % ring->layout.sq_entries] =
            (struct io_uring_sqe){.opcode = writes ? IORING_OP_WRITEV : IORING_OP_READV,
                                  .fd = requests[i].fd,
                                  .off = requests[i].offset,
                                  .addr = (uintptr_t)requests[i].spans->next,
                                  .len = (unsigned)requests[i].spans->count,
                                  .user_data = i};
    }
    *tail = first + count;
    /* Whatever fails, this waits for all that the kernel has taken: it is using the memory. */
    for (unsigned done = 0; done < count; done += reap(ring, requests)) {
        long taken = enter(ring, count - submitted, count - done);
        if (taken > 0) {
            submitted += (unsigned)taken;
        } else if (taken < 0 && errno != EINTR) {
            *tail = first + (count = submitted);
            sched_yield();
        }
    }
}
