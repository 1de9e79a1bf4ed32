/* Copies on a GPU that never make their caller wait: no call here enters the driver, bar
 * copy_wait(). Take a copy, list what it is to move, start it, poll it, and release it. The GPU's
 * copier thread checks that the memory is mapped, launches, and polls an event. */
#pragma once

#include "base/list.h"
#include "memory/cuda/pages.h"

/* What one copy takes at most, in all. */
#define COPY_MAX_PIECES 16384
#define COPY_MAX_BYTES (256 * MIB)

/* The kernel is fastest where both ends of a piece agree modulo this. The buffer has that much room
 * to spare, so that its bytes can start so. */
#define COPY_ALIGNMENT 128
#define COPY_BUFFER_BYTES (4 * MIB)

struct copy;
struct devices;

/* Whoever takes copies, one thread at a time. Zero it to start. */
struct copy_user {
    unsigned held;
    struct copier *awaited;
    struct list in_line;
};

/* Gives PENDING while none is free, or while the GPU is being prepared. Users that hold none are
 * served in turn, so one that stops asking calls copy_leave_line(). Errors: DEVICE, NO_MEMORY. */
pyxfer_status copy_take(struct devices *devices, const struct location *location,
                        struct copy_user *user, struct copy **copy, struct error *error);
void copy_leave_line(struct copy_user *user);

/* A copy that was started may go on, so see copy_poll() or copy_cancel() first. Accepts NULL. */
void copy_release(struct copy *copy);

/* Whether others wait for a copy. Then do not keep this one while waiting for a peer. */
bool copy_is_wanted(const struct copy *copy);

/* Its pinned memory, which has the same address for the GPU. */
char *copy_buffer(const struct copy *copy);
const struct gpu *copy_gpu(const struct copy *copy);
/* How many more pieces it takes, and how many more bytes. */
size_t copy_pieces_left(const struct copy *copy);
uint64_t copy_bytes_left(const struct copy *copy);

/* One end of some pieces: `run` counted from `address`, or with no run, pieces that lie end to end
 * from there. Unless `pages` is NULL, the copy fails before it moves anything if they are not all
 * mapped. Otherwise a bad address breaks CUDA for the whole process. */
struct copy_end {
    CUdeviceptr address;
    const struct piece_run *run;
    struct page_map *pages;
};

/* Pieces of this process's own memory. */
static inline struct copy_end copy_end_of(const struct piece_run *run)
{
    return (struct copy_end){(uintptr_t)run->memory->address, run, run->memory->pages};
}

/* Lists `count` pieces of `length` bytes. They are moved in any order. */
void copy_add(struct copy *copy, struct copy_end to, struct copy_end from, uint32_t count,
              uint32_t length);
/* Lists pieces that are only to be checked. They count as pieces, but not as bytes. */
void copy_add_check(struct copy *copy, struct copy_end end, uint32_t count, uint32_t length);
/* Adds one to `users` until the GPU has finished with the copy, or it is released unstarted. */
void copy_count_in(struct copy *copy, atomic_uint *users);

/* It reads what a NIC has written, which some GPUs show only after a flush. */
void copy_flush_first(struct copy *copy);

void copy_start(struct copy *copy);

/* OK once all bytes are visible to the CPU and to later kernels, else PENDING. After a failure
 * nothing more is touched. Errors: DEVICE, NO_MEMORY, CANCELLED, and those of pages_check(). */
pyxfer_status copy_poll(const struct copy *copy, struct error *error);
/* Polls until it has ended. Only for threads that may block. */
pyxfer_status copy_wait(const struct copy *copy, struct error *error);

/* Returns true if it will touch no memory from now on. That holds for a kernel that the GPU has not
 * reached, but not for work given to a copy engine: then go on polling. */
bool copy_cancel(struct copy *copy);

/* The GPU that the engine copies on, or NULL unless there is exactly one. */
const struct gpu *device_only_gpu(const struct devices *devices);

/* How long to pause between polls of work that started `age` ago. */
static inline int64_t copy_pause(int64_t age)
{
    return MIN(age / 8, MILLISECOND);
}
