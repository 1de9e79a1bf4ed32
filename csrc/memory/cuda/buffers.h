/* An engine's buffers in one GPU's memory, for NICs to move packed pieces between. All peers share
 * them. Each direction has its own, or two engines could each fill theirs and wait for the other's.
 */
#pragma once

#include "memory/cuda/copy.h"

#define GPU_BUFFER_BYTES COPY_BUFFER_BYTES
#define GPU_BUFFER_STRIDE (GPU_BUFFER_BYTES + COPY_ALIGNMENT)

struct buffer_pool {
    struct memory memory;

    pthread_mutex_t lock; /* a leaf */
    struct list idle, line;
    size_t idle_count, line_length;
    int64_t last_change;
};

/* Whoever takes buffers, one thread at a time. Zero it to start. */
struct buffer_user {
    unsigned held;
    struct buffer_pool *awaited;
    struct list in_line;
};

struct gpu_buffer {
    struct list node; /* its user may put it on a list */
    struct buffer_pool *pool;
    struct buffer_user *user;
    char *address;
};

struct gpu_buffers {
    struct buffer_pool outgoing, incoming;
    struct memory readable; /* a byte that peers read, to flush what they have written */
    struct gpu_buffer buffers[];
};

/* Both may wait for the GPU. `count` is for each direction. NULL on failure. */
struct gpu_buffers *gpu_buffers_open(const struct location *location, size_t count,
                                     struct error *error);
void gpu_buffers_close(struct gpu_buffers *buffers);

/* Gives PENDING while none is free. Users that hold none are served in turn, so one that stops
 * asking calls buffer_leave_line(). They get BUSY once the others seem to be keeping theirs. */
pyxfer_status buffer_take(struct buffer_pool *pool, struct buffer_user *user,
                          struct gpu_buffer **buffer);
void buffer_leave_line(struct buffer_user *user);
/* Accepts NULL. */
void buffer_release(struct gpu_buffer *buffer);
