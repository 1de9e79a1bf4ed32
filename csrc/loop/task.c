#include "loop/task.h"

#include "base/process.h"
#include "base/spin.h"
#include "loop/worker.h"

#include <sys/epoll.h>

#define MOST_SPINS 10

/* Lower is better: near the NIC, then apart from its siblings, then lightly loaded. */
static uint64_t worker_cost(const struct worker *worker, int numa_node, uint64_t siblings)
{
    bool is_far = numa_node >= 0 && worker->numa_node >= 0 && worker->numa_node != numa_node;
    return (uint64_t)is_far << 48 | siblings << 32 | worker->task_count;
}

static unsigned choose_worker(struct loop *loop, int numa_node, const unsigned *siblings)
{
    pthread_mutex_lock(&loop->lock);
    unsigned best = 1;
    for (unsigned other = 2; other <= loop->worker_count; other++)
        if (worker_cost(&loop->threads[other], numa_node, siblings[other]) <
            worker_cost(&loop->threads[best], numa_node, siblings[best]))
            best = other;
    struct worker *worker = &loop->threads[best];
    if (numa_node >= 0 && worker->numa_node < 0)
        thread_pin(worker->thread, loop->settings->sysfs, worker->numa_node = numa_node);
    pthread_mutex_unlock(&loop->lock);
    return best;
}

void task_start(struct task *task, const struct task_ops *ops, struct domain *domain,
                bool on_worker)
{
    static const unsigned no_siblings[MAX_THREADS];
    task->ops = ops;
    task->domain = domain;
    task->watched_fd = -1;
    task->home = on_worker ? choose_worker(domain->loop, -1, no_siblings) : 0;
    task->worker = &domain->loop->threads[task->home];
    task->worker->task_count++;
    list_init(&task->node);
    task_wake(task);
}

void task_place(struct task *task, enum thread_kind kind, int numa_node, const unsigned *siblings)
{
    struct loop *loop = task->domain->loop;
    loop->threads[task->home].task_count--;
    if (kind == WORKER_THREAD)
        task->home = choose_worker(loop, numa_node, siblings);
    else
        task->home = kind == CONTROL_THREAD ? 0 : loop->thread_count - 1;
    loop->threads[task->home].task_count++;
    task->is_moving = true;
}

void task_finish(struct task *task)
{
    task->domain->loop->threads[task->home].task_count--;
}

void task_wake(struct task *task)
{
    if (task_signal(task, TASK_WOKEN))
        list_append(&task->domain->woken_tasks, &task->node);
}

void task_close(struct task *task)
{
    if (task_signal(task, TASK_CLOSING))
        list_append(&task->domain->woken_tasks, &task->node);
}

void task_poke(struct task *task)
{
    if (task_signal(task, TASK_POKED))
        worker_post(task);
}

bool task_step(struct task *task)
{
    task_clear(task, TASK_POKED);
    return task->ops->step(task);
}

bool task_watch(struct task *task, int fd, uint32_t events)
{
    if (task->watched_fd == fd && task->watched_events == events)
        return true;
    if (epoll_ctl(task->worker->epoll_fd, task->watched_fd == fd ? EPOLL_CTL_MOD : EPOLL_CTL_ADD,
                  fd, &(struct epoll_event){.events = events, .data.ptr = task}))
        return false;
    task->watched_fd = fd;
    task->watched_events = events;
    return true;
}

void task_unwatch(struct task *task)
{
    if (task->watched_fd >= 0)
        epoll_ctl(task->worker->epoll_fd, EPOLL_CTL_DEL, task->watched_fd, NULL);
    task->watched_fd = -1;
}

bool task_park(struct task *task, int64_t *poll_due)
{
    enum task_sleep sleep = task_is(task, TASK_CLOSING) ? TASK_STAYS_AWAKE : task->ops->sleep(task);
    if (poll_due)
        *poll_due = task->poll_due;
    else if (task->poll_due)
        return false;
    unsigned work =
        TASK_CLOSING | TASK_READABLE | TASK_POKED | (sleep == TASK_SLEEPS ? TASK_WOKEN : 0);
    for (unsigned state = task->state; sleep != TASK_STAYS_AWAKE && !(state & work);)
        if (atomic_compare_exchange_weak(&task->state, &state, state & ~(unsigned)TASK_OWNED))
            return true;
    return false;
}

/* After a step, keep polling for `spin` plus a quarter of the time spent working, up to ten times
 * `spin`, as one end of a large transfer often stalls briefly. */
bool task_keeps_polling(struct task *task, int64_t step_began, int64_t now)
{
    if (task->has_worked) {
        int64_t spin = task->domain->loop->settings->spin;
        int64_t longer = MAX(task->poll_until - step_began, spin) + (now - step_began) / 4;
        task->poll_until = now + (longer / MOST_SPINS >= spin ? MOST_SPINS * spin : longer);
    }
    task->has_worked = false;
    return now < task->poll_until;
}

static bool suits_caller(const struct task *task)
{
    return task->is_placed && !task_is(task, TASK_CLOSING);
}

struct task *task_borrow_woken(struct domain *domain, bool only_quick)
{
    LIST_EACH (task, &domain->woken_tasks, struct task, node)
        if (suits_caller(task) && (task->replies_quickly || !only_quick)) {
            list_remove(&task->node);
            return task;
        }
    return NULL;
}

bool task_borrow(struct task *task)
{
    return suits_caller(task) && (task_signal(task, 0) || worker_take_back(task));
}

void task_progress(struct task *task, const atomic_uint *status, int64_t deadline)
{
    struct spin *spin = spin_of_thread();
    task->has_worked = true;
    for (int64_t now = clock_now();;) {
        int64_t began = now;
        task->poll_due = 0;
        bool progress = task_step(task);
        if (*status != PYXFER_PENDING || !suits_caller(task) || (now = clock_now()) >= deadline ||
            !(task_keeps_polling(task, began, now) && (progress || spin_is_allowed(spin, now))))
            break;
        /* So that the reply does not wake the worker. Send first, as this is a system call. */
        if (task->needs_muting && task->watched_fd >= 0)
            task_watch(task, task->watched_fd, 0);
        spin_pause(spin, progress, now);
    }
    spin->idle_since = 0;
    if (!task_park(task, NULL))
        worker_post(task);
}
