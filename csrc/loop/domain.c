#include "loop/domain.h"

#include "base/clock.h"
#include "base/futex.h"
#include "loop/timer.h"
#include "loop/worker.h"

#include <string.h>

void domain_init(struct domain *domain, struct loop *loop, void (*destroy)(struct domain *))
{
    *domain = (struct domain){.mutex = PTHREAD_ADAPTIVE_MUTEX_INITIALIZER_NP,
                              .loop = loop,
                              .references = 1,
                              .destroy = destroy,
                              .timers_due = NEVER};
    list_init(&domain->woken_tasks);
}

void domain_release(struct domain *domain)
{
    if (--domain->references)
        return;
    timers_forget(domain);
    if (domain->destroy)
        domain->destroy(domain);
}

bool domain_try_hold(struct domain *domain)
{
    for (unsigned references = domain->references; references;)
        if (atomic_compare_exchange_weak(&domain->references, &references, references + 1))
            return true;
    return false;
}

void domain_unlock(struct domain *domain)
{
    if (!domain->woken_futex_count && list_empty(&domain->woken_tasks)) {
        pthread_mutex_unlock(&domain->mutex);
        return;
    }
    struct list tasks;
    list_init(&tasks);
    while (!list_empty(&domain->woken_tasks))
        list_append(&tasks, list_pop(&domain->woken_tasks));
    atomic_uint *futexes[LENGTH(domain->woken_futexes)];
    size_t futex_count = domain->woken_futex_count;
    memcpy(futexes, domain->woken_futexes, sizeof futexes);
    domain->woken_futex_count = 0;
    pthread_mutex_unlock(&domain->mutex);

    while (!list_empty(&tasks))
        worker_post(CONTAINER_OF(list_pop(&tasks), struct task, node));
    for (size_t i = 0; i < futex_count; i++)
        futex_wake(futexes[i]);
}

void domain_wake_futex(struct domain *domain, atomic_uint *word)
{
    if (domain->woken_futex_count < LENGTH(domain->woken_futexes))
        domain->woken_futexes[domain->woken_futex_count++] = word;
    else
        futex_wake(word);
}

void domain_wait(struct domain *domain, int64_t deadline)
{
    unsigned seen = domain->broadcasts;
    domain->has_waiters = true;
    domain_unlock(domain);
    futex_wait(&domain->broadcasts, seen, deadline);
    domain_lock(domain);
}

void domain_broadcast(struct domain *domain)
{
    if (domain->has_waiters) {
        domain->has_waiters = false;
        domain->broadcasts++;
        domain_wake_futex(domain, &domain->broadcasts);
    }
}
