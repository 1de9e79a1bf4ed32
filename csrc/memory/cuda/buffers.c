#include "memory/cuda/buffers.h"

#include <stdlib.h>

/* When no buffer has changed hands for this long, those that hold them wait for frozen peers. */
#define PATIENCE (100 * MILLISECOND)

static void fill_pool(struct buffer_pool *pool, struct memory memory, struct gpu_buffer *buffers)
{
    *pool = (struct buffer_pool){.memory = memory, .lock = PTHREAD_MUTEX_INITIALIZER};
    list_init(&pool->idle);
    list_init(&pool->line);
    for (; pool->idle_count < memory.length / GPU_BUFFER_STRIDE; pool->idle_count++) {
        struct gpu_buffer *buffer = &buffers[pool->idle_count];
        buffer->pool = pool;
        buffer->address = memory.address + pool->idle_count * GPU_BUFFER_STRIDE;
        list_append(&pool->idle, &buffer->node);
    }
}

struct gpu_buffers *gpu_buffers_open(const struct location *location, size_t count,
                                     struct error *error)
{
    struct gpu_buffers *buffers = calloc(1, sizeof *buffers + 2 * count * sizeof *buffers->buffers);
    if (!buffers) {
        error_no_memory(error);
        return NULL;
    }
    CUstreamCaptureMode mode;
    CUdeviceptr address = 0;
    size_t half = count * GPU_BUFFER_STRIDE;
    pyxfer_status status = gpu_enter(gpu_in(location), &mode, error);
    if (!status) {
        status = cuda_check(cuda.cuMemAlloc_v2(&address, 2 * half + 1),
                            "allocate the buffers that `rdma_gpu_buffers` asks for", error);
        gpu_leave(mode);
    }
    if (status) {
        free(buffers);
        return NULL;
    }
    char *start = (char *)(uintptr_t)address;
    struct memory memory = {.address = start, .length = half, .location = *location};
    fill_pool(&buffers->outgoing, memory, buffers->buffers);
    memory.address += half;
    memory.access = PYXFER_REMOTE_WRITE;
    fill_pool(&buffers->incoming, memory, buffers->buffers + count);
    memory.address += half;
    memory.length = 1;
    memory.access = PYXFER_REMOTE_READ;
    buffers->readable = memory;
    return buffers;
}

void gpu_buffers_close(struct gpu_buffers *buffers)
{
    CUstreamCaptureMode mode;
    if (!gpu_enter(gpu_in(&buffers->readable.location), &mode, &(struct error){0})) {
        cuda.cuMemFree_v2((uintptr_t)buffers->outgoing.memory.address);
        gpu_leave(mode);
    }
    free(buffers);
}

/* Needs the lock. */
static void leave_line(struct buffer_user *user)
{
    if (!user->awaited)
        return;
    list_remove(&user->in_line);
    user->awaited->line_length--;
    user->awaited = NULL;
}

void buffer_leave_line(struct buffer_user *user)
{
    struct buffer_pool *pool = user->awaited;
    if (!pool)
        return;
    pthread_mutex_lock(&pool->lock);
    leave_line(user);
    pthread_mutex_unlock(&pool->lock);
}

/* Needs the lock. One that has a buffer already leaves one for whoever may come. */
static bool may_take(const struct buffer_pool *pool, const struct buffer_user *user)
{
    if (user->held)
        return pool->idle_count > pool->line_length + 1;
    size_t ahead = 0;
    for (const struct list *node = pool->line.next;
         node != &pool->line && node != &user->in_line && ahead < pool->idle_count;
         node = node->next)
        ahead++;
    return pool->idle_count > ahead;
}

pyxfer_status buffer_take(struct buffer_pool *pool, struct buffer_user *user,
                          struct gpu_buffer **buffer)
{
    if (user->awaited != pool)
        buffer_leave_line(user);
    pyxfer_status status = PYXFER_PENDING;
    int64_t now = clock_now();
    pthread_mutex_lock(&pool->lock);
    if (may_take(pool, user)) {
        *buffer = CONTAINER_OF(list_pop(&pool->idle), struct gpu_buffer, node);
        (*buffer)->user = user;
        user->held++;
        pool->idle_count--;
        pool->last_change = now;
        status = PYXFER_OK;
    } else if (!user->held && now - pool->last_change > PATIENCE) {
        status = PYXFER_BUSY;
    } else if (!user->held && !user->awaited) {
        list_append(&pool->line, &user->in_line);
        pool->line_length++;
        user->awaited = pool;
    }
    if (status != PYXFER_PENDING)
        leave_line(user);
    pthread_mutex_unlock(&pool->lock);
    return status;
}

void buffer_release(struct gpu_buffer *buffer)
{
    if (!buffer)
        return;
    struct buffer_pool *pool = buffer->pool;
    buffer->user->held--;
    int64_t now = clock_now();
    pthread_mutex_lock(&pool->lock);
    list_append(pool->idle.next, &buffer->node);
    pool->idle_count++;
    pool->last_change = now;
    pthread_mutex_unlock(&pool->lock);
}
