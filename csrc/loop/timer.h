/* Timers. Each fires once, on the control thread, with its domain locked. */
#pragma once

#include "base/clock.h"
#include "loop/domain.h"

/* For the few things that give no signal when they are done. */
#define POLL_INTERVAL MILLISECOND

/* Zero it and set `fire` to start. Cancel it before it is freed. */
struct timer {
    struct heap_node node;
    void (*fire)(struct timer *timer);
};

void timer_set(struct domain *domain, struct timer *timer, int64_t due);

static inline void timer_cancel(struct domain *domain, struct timer *timer)
{
    heap_remove(&domain->timers, &timer->node);
}

static inline bool timer_is_set(const struct timer *timer)
{
    return timer->node.link;
}

/* Sets it, unless it will fire by then anyway. */
static inline void timer_set_by(struct domain *domain, struct timer *timer, int64_t due)
{
    if (!timer_is_set(timer) || due < timer->node.key)
        timer_set(domain, timer, due);
}

/* For the loop itself, unlocked. */
void timers_run(struct loop *loop);
void timers_forget(struct domain *domain);
