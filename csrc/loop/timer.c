/* Each domain has a heap of timers, and the loop a heap of domains. So setting a timer takes the
 * loop's lock only if it is the domain's earliest, which a transfer's deadline seldom is. */
#include "loop/timer.h"

#include "loop/loop.h"

#include <sys/timerfd.h>

/* Needs the loop's lock. */
static void arm(struct loop *loop, int64_t due)
{
    if (due >= loop->timer_due)
        return;
    loop->timer_due = due;
    struct itimerspec once = {.it_value = clock_timespec(MAX(due, 1))};
    timerfd_settime(loop->timer_fd, TFD_TIMER_ABSTIME, &once, NULL);
}

static void tell_loop(struct domain *domain, int64_t due)
{
    if (due >= domain->timers_due)
        return;
    struct loop *loop = domain->loop;
    domain->timers_due = due;
    pthread_mutex_lock(&loop->lock);
    heap_put(&loop->domains, &domain->in_loop, due);
    arm(loop, due);
    pthread_mutex_unlock(&loop->lock);
}

void timer_set(struct domain *domain, struct timer *timer, int64_t due)
{
    heap_put(&domain->timers, &timer->node, due);
    tell_loop(domain, due);
}

void timers_forget(struct domain *domain)
{
    pthread_mutex_lock(&domain->loop->lock);
    heap_remove(&domain->loop->domains, &domain->in_loop);
    pthread_mutex_unlock(&domain->loop->lock);
}

/* Gives a held domain that is due, or else arms the descriptor for the next. */
static struct domain *take_due(struct loop *loop, int64_t now)
{
    struct domain *due = NULL;
    pthread_mutex_lock(&loop->lock);
    for (struct heap_node *least; !due && (least = loop->domains.least) && least->key <= now;) {
        struct domain *domain = CONTAINER_OF(least, struct domain, in_loop);
        heap_remove(&loop->domains, least);
        due = domain_try_hold(domain) ? domain : NULL;
    }
    if (!due) {
        loop->timer_due = NEVER;
        arm(loop, loop->domains.least ? loop->domains.least->key : NEVER);
    }
    pthread_mutex_unlock(&loop->lock);
    return due;
}

void timers_run(struct loop *loop)
{
    int64_t now = clock_now();
    for (struct domain *domain; (domain = take_due(loop, now));) {
        domain_lock(domain);
        struct heap_node *least = NULL;
        while ((least = domain->timers.least) && least->key <= now) {
            struct timer *timer = CONTAINER_OF(least, struct timer, node);
            timer_cancel(domain, timer);
            timer->fire(timer);
        }
        domain->timers_due = NEVER;
        tell_loop(domain, least ? least->key : NEVER);
        domain_unlock(domain);
        domain_release(domain);
    }
}
