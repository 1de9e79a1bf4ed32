#include "core/handle.h"

#include "base/futex.h"
#include "core/timer.h"

#include <sched.h>
#include <stdlib.h>

void handle_init(struct pyxfer_transfer *handle, struct pyxfer_engine *engine, double timeout)
{
    handle->engine = engine;
    atomic_init(&handle->status, PYXFER_PENDING);
    atomic_init(&handle->references, 1);
    handle->submitted = clock_now();
    handle->deadline = timeout > 0 ? clock_after(handle->submitted, timeout)
                                   : handle->submitted + engine->settings.timeout;
    list_init(&handle->completion_node);
}

void handle_release(struct pyxfer_transfer *handle)
{
    if (!--handle->references)
        free(handle);
}

void handle_set_alarm(struct pyxfer_transfer *handle, int64_t due)
{
    heap_put(&handle->engine->alarms, &handle->alarm, due);
    timer_set(handle->engine, due);
}

bool handle_decide(struct pyxfer_transfer *handle, const struct error *why)
{
    if (handle_is_ending(handle))
        return false;
    if (why)
        handle->error = *why;
    gate_close(&handle->gate);
    return true;
}

void completions_show(struct pyxfer_engine *engine)
{
    beacon_set(&engine->completion_beacon,
               !list_empty(&engine->completions) || engine->has_stopped);
}

static void queue_completion(struct pyxfer_transfer *handle)
{
    if (handle->is_watched && handle->status != PYXFER_PENDING) {
        list_append(&handle->engine->completions, &handle->completion_node);
        completions_show(handle->engine);
    }
}

void handle_finish(struct pyxfer_transfer *handle)
{
    heap_remove(&handle->engine->alarms, &handle->alarm);
    handle->finished = clock_now();
    handle->status = handle->error.status;
    if (handle->has_sleeper)
        engine_wake_futex(handle->engine, &handle->status);
    queue_completion(handle);
    engine_announce(handle->engine);
    handle_release(handle);
}

pyxfer_status handle_sleep(struct pyxfer_transfer *handle, int64_t deadline)
{
    while (handle->status == PYXFER_PENDING && clock_now() < deadline) {
        handle->has_sleeper = true;
        futex_wait(&handle->status, PYXFER_PENDING, deadline);
    }
    return handle->status;
}

pyxfer_status handle_wait(struct pyxfer_transfer *handle, int64_t deadline)
{
    int64_t until = MIN(clock_now() + handle->engine->settings.spin, deadline);
    while (handle->status == PYXFER_PENDING && clock_now() < until)
        sched_yield();
    return handle_sleep(handle, deadline);
}

pyxfer_status handles_wait_any(struct pyxfer_transfer *const *handles, size_t count,
                               int64_t deadline, size_t *index)
{
    for (;;) {
        for (size_t i = 0; i < count; i++)
            if (handles[i]->status != PYXFER_PENDING) {
                *index = i;
                return PYXFER_OK;
            }
        if (clock_now() >= deadline)
            return PYXFER_PENDING;
        engine_wait(handles[0]->engine, deadline);
    }
}

pyxfer_status handle_watch(struct pyxfer_transfer *handle, uint64_t tag, struct error *error)
{
    if (handle->is_watched)
        return error_set(error, PYXFER_EXISTS, "the transfer is being watched already");
    handle->is_watched = true;
    handle->tag = tag;
    queue_completion(handle);
    return PYXFER_OK;
}

void handle_unwatch(struct pyxfer_transfer *handle)
{
    handle->is_watched = false;
    list_remove(&handle->completion_node);
    completions_show(handle->engine);
}

pyxfer_status completion_take(struct pyxfer_engine *engine, uint64_t *tag, struct error *error)
{
    struct pyxfer_transfer *handle =
        LIST_FRONT(&engine->completions, struct pyxfer_transfer, completion_node);
    if (!handle)
        return engine->has_stopped ? engine_check_open(engine, error) : PYXFER_PENDING;
    *tag = handle->tag;
    handle_unwatch(handle);
    return PYXFER_OK;
}
