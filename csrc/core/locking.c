/* The engine's lock, and waiting for changes under it. */
#include "base/futex.h"
#include "core/arrival.h"
#include "core/transfer.h"
#include "core/worker.h"

#include <string.h>

void engine_unlock(struct pyxfer_engine *engine)
{
    uint64_t workers = engine->workers_to_wake;
    size_t futex_count = engine->futex_count;
    atomic_uint *futexes[LENGTH(engine->futexes_to_wake)];
    memcpy(futexes, engine->futexes_to_wake, sizeof futexes);
    engine->workers_to_wake = engine->futex_count = 0;
    pthread_mutex_unlock(&engine->lock);
    for (; workers; workers &= workers - 1)
        worker_wake(&engine->workers[__builtin_ctzll(workers)]);
    for (size_t i = 0; i < futex_count; i++)
        futex_wake(futexes[i]);
}

void engine_wake_futex(struct pyxfer_engine *engine, atomic_uint *word)
{
    if (engine->futex_count < LENGTH(engine->futexes_to_wake))
        engine->futexes_to_wake[engine->futex_count++] = word;
    else
        futex_wake(word);
}

void engine_wait(struct pyxfer_engine *engine, int64_t deadline)
{
    unsigned seen = engine->changes;
    engine->has_waiters = true;
    engine_unlock(engine);
    futex_wait(&engine->changes, seen, deadline);
    engine_lock(engine);
}

void engine_announce(struct pyxfer_engine *engine)
{
    if (engine->has_waiters) {
        engine->has_waiters = false;
        engine->changes++;
        engine_wake_futex(engine, &engine->changes);
    }
}

void engine_settle(struct pyxfer_engine *engine)
{
    transfers_settle(engine);
    arrivals_settle(engine);
    engine_announce(engine);
}

void engine_leave_gate(struct pyxfer_engine *engine, struct gate *gate)
{
    if (gate_leave(gate)) {
        engine_lock(engine);
        engine_settle(engine);
        engine_unlock(engine);
    }
}

pyxfer_status engine_check_open(const struct pyxfer_engine *engine, struct error *error)
{
    return engine->closed ? error_set(error, PYXFER_CLOSED, "the engine is closed") : PYXFER_OK;
}

pyxfer_status engine_begin_slow_call(struct pyxfer_engine *engine, struct error *error)
{
    engine_lock(engine);
    pyxfer_status status = engine_check_open(engine, error);
    engine->slow_calls += !status;
    engine_unlock(engine);
    return status;
}

void engine_end_slow_call(struct pyxfer_engine *engine)
{
    engine_lock(engine);
    engine->slow_calls--;
    engine_announce(engine);
    engine_unlock(engine);
}
