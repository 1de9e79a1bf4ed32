/* Guards memory that can be withdrawn. A thread enters the gate for each short, non-blocking copy,
 * so once the gate is closed and drained, nothing touches that memory again. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>

#define GATE_CLOSED 0x80000000U

struct gate {
    atomic_uint state; /* GATE_CLOSED, plus how many are inside */
};

static inline bool gate_enter(struct gate *gate)
{
    unsigned state = gate->state;
    while (!(state & GATE_CLOSED))
        if (atomic_compare_exchange_weak(&gate->state, &state, state + 1))
            return true;
    return false;
}

/* Returns true to the last one out of a closed gate, who must tell whoever waits for that. */
static inline bool gate_leave(struct gate *gate)
{
    return --gate->state == GATE_CLOSED;
}

static inline void gate_close(struct gate *gate)
{
    gate->state |= GATE_CLOSED;
}

static inline bool gate_is_closed(const struct gate *gate)
{
    return gate->state & GATE_CLOSED;
}

static inline bool gate_is_drained(const struct gate *gate)
{
    return gate->state == GATE_CLOSED;
}
