/* What transfers and arrivals share: a status that becomes final once, and ways to wait for it. */
#pragma once

#include "base/clock.h"
#include "core/engine.h"

struct pyxfer_transfer {
    struct pyxfer_engine *engine;
    atomic_uint status; /* PENDING until it is final; a futex */
    atomic_bool has_sleeper;
    atomic_uint references;
    bool is_arrival, is_watched;
    struct gate gate; /* closed once it is ending, which is when `error` is decided */
    int64_t submitted, deadline, finished;
    struct heap_node alarm;
    struct list completion_node;
    uint64_t tag;
    struct error error;
};

/* Unlocked. The handle must be the first member of a block from malloc(). */
void handle_init(struct pyxfer_transfer *handle, struct pyxfer_engine *engine, double timeout);
void handle_release(struct pyxfer_transfer *handle);

static inline bool handle_is_ending(const struct pyxfer_transfer *handle)
{
    return gate_is_closed(&handle->gate);
}

/* Has the timer call transfer_alarm() or arrival_alarm() then, unless the handle is final. */
void handle_set_alarm(struct pyxfer_transfer *handle, int64_t due);

/* Decides the outcome, which NULL makes a success. Returns false if it was decided before. */
bool handle_decide(struct pyxfer_transfer *handle, const struct error *why);
/* Makes the outcome final, and drops the engine's reference. */
void handle_finish(struct pyxfer_transfer *handle);

/* Unlocked. Both give the status, or PENDING at the deadline. handle_sleep() never spins. */
pyxfer_status handle_wait(struct pyxfer_transfer *handle, int64_t deadline);
pyxfer_status handle_sleep(struct pyxfer_transfer *handle, int64_t deadline);

pyxfer_status handles_wait_any(struct pyxfer_transfer *const *handles, size_t count,
                               int64_t deadline, size_t *index);

pyxfer_status handle_watch(struct pyxfer_transfer *handle, uint64_t tag, struct error *error);
void handle_unwatch(struct pyxfer_transfer *handle);
pyxfer_status completion_take(struct pyxfer_engine *engine, uint64_t *tag, struct error *error);
/* Brings the completion queue's descriptor up to date. */
void completions_show(struct pyxfer_engine *engine);
