#include "core/worker.h"

#include "base/process.h"
#include "base/spin.h"
#include "core/listener.h"
#include "core/timer.h"

#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/timerfd.h>
#include <unistd.h>

/* However busy it is, a worker looks at its sleeping rails this often. */
#define LOOK_INTERVAL (80 * MICROSECOND)
#define MOST_SPINS 10

static const enum source timer_source = SOURCE_TIMER;

static int watch(int epoll_fd, int operation, int fd, uint32_t events, const enum source *source)
{
    struct epoll_event event = {.events = events, .data.ptr = (void *)source};
    return epoll_ctl(epoll_fd, operation, fd, &event);
}

static bool watch_rail(struct rail *rail, uint32_t events)
{
    if (rail->is_watched && rail->epoll_events == events)
        return true;
    if (watch(rail->worker->epoll_fd, rail->is_watched ? EPOLL_CTL_MOD : EPOLL_CTL_ADD,
              rail->pipe->fd, events, &rail->source)) {
        error_from_errno(&rail->pipe->error, "cannot watch a connection");
        return !rail_break(rail);
    }
    rail->is_watched = true;
    rail->epoll_events = events;
    return true;
}

void worker_unwatch(struct rail *rail)
{
    if (rail->is_watched)
        watch(rail->worker->epoll_fd, EPOLL_CTL_DEL, rail->pipe->fd, 0, NULL);
    rail->is_watched = false;
}

void worker_watch_listener(struct pyxfer_engine *engine, struct listener *listener)
{
    watch(engine->workers->epoll_fd, EPOLL_CTL_MOD, listener->fd, listener->paused ? 0 : EPOLLIN,
          &listener->source);
}

void worker_wake(struct worker *worker)
{
    if (atomic_exchange(&worker->asleep, false))
        eventfd_write(worker->bell_fd, 1);
}

void worker_hand(struct rail *rail)
{
    struct worker *worker = rail->worker;
    rail->driver = DRIVER_AWAITED;
    list_move(&worker->inbox, &rail->work_node);
    worker->has_mail = true;
    rail->engine->workers_to_wake |= UINT64_C(1) << (worker - rail->engine->workers);
}

bool worker_lend(struct rail *rail)
{
    if (!rail->is_placed || rail->dead ||
        (rail->driver != DRIVER_NONE && rail->driver != DRIVER_AWAITED))
        return false;
    list_remove(&rail->work_node);
    rail->driver = DRIVER_CALLER;
    return true;
}

/* Lower is better: near the NIC, then apart from the session's other rails, then lightly loaded. */
static uint64_t unfitness(const struct worker *worker, const struct rail *rail, int node)
{
    uint64_t siblings = 0;
    if (rail->is_up)
        LIST_EACH (other, &rail->session->rails, struct rail, node)
            siblings += other != rail && other->worker == worker && other->is_placed &&
                        other->slot == rail->slot;
    bool is_far = node >= 0 && worker->numa_node >= 0 && worker->numa_node != node;
    return (uint64_t)is_far << 48 | siblings << 32 | worker->rail_count;
}

static void assign(struct rail *rail, int node)
{
    struct pyxfer_engine *engine = rail->engine;
    if (rail->worker)
        rail->worker->rail_count--;
    struct worker *best = &engine->workers[rail->slot != CONTROL_SLOT];
    for (struct worker *other = best + 1;
         best != engine->workers && other <= engine->workers + engine->worker_count; other++)
        if (unfitness(other, rail, node) < unfitness(best, rail, node))
            best = other;
    if (node >= 0 && best->numa_node < 0)
        thread_pin(best->thread, engine->settings.sysfs, best->numa_node = node);
    rail->worker = best;
    best->rail_count++;
}

void worker_adopt(struct rail *rail)
{
    assign(rail, -1);
}

/* Only after its handshake do we know which session a rail serves. */
static void place(struct rail *rail)
{
    struct pyxfer_engine *engine = rail->engine;
    worker_unwatch(rail);
    list_remove(&rail->work_node);
    engine_lock(engine);
    assign(rail, rail->pipe->numa_node);
    rail->is_placed = true;
    worker_hand(rail);
    engine_unlock(engine);
}

/* Leaves the rail with no driver, unless there is work after all. */
static bool park(struct rail *rail)
{
    struct pyxfer_engine *engine = rail->engine;
    if (rail->dead || (!rail->blocked && rail_has_output(rail)))
        return false;
    int events =
        rail->pipe->ops->sleep(rail->pipe, rail->blocked || rail->unflushed || rail->posting);
    rail->asleep = true;
    if (events < 0)
        rail_break(rail);
    if (events <= 0 || !watch_rail(rail, (uint32_t)events))
        return false;
    engine_lock(engine);
    bool parks =
        !rail->dead && !rail->signalled && (!rail->kicked || (rail->blocked && rail->is_up));
    if (parks) {
        list_remove(&rail->work_node);
        rail->driver = DRIVER_NONE;
    }
    engine_unlock(engine);
    return parks;
}

/* Whether more is likely to come before a sleeping thread could be woken for it. Working earns a
 * quarter of its time in further polling, as one end of a large transfer often stalls briefly. */
static bool is_warm(struct rail *rail, int64_t step_began, int64_t now)
{
    if (rail->worked) {
        int64_t spin = rail->engine->settings.spin;
        int64_t earned = MAX(rail->warm_until - step_began, spin) + (now - step_began) / 4;
        rail->warm_until = now + (earned / MOST_SPINS > spin ? MOST_SPINS * spin : earned);
    }
    rail->worked = false;
    return now < rail->warm_until;
}

void worker_stand_in(struct rail *rail, const struct pyxfer_transfer *handle, int64_t deadline)
{
    struct pyxfer_engine *engine = rail->engine;
    rail->worked = true;
    /* After the first step, as the send need not wait for it: keep the worker asleep. */
    bool is_muted = rail->pipe->ops->wake;
    static _Thread_local struct spin spin;
    for (int64_t now = clock_now();;) {
        int64_t began = now;
        bool progress = rail_step(rail);
        if (handle->status != PYXFER_PENDING || rail->dead || (now = clock_now()) >= deadline ||
            !is_warm(rail, began, now))
            break;
        is_muted = is_muted || watch_rail(rail, 0);
        spin_pause(&spin, progress, now);
    }
    spin.idle_since = 0;
    if (!park(rail)) {
        engine_lock(engine);
        worker_hand(rail);
        engine_unlock(engine);
    }
}

/* Steps each rail once, and returns whether any had work. */
static bool drive(struct worker *worker, int64_t now)
{
    bool any = false;
    LIST_EACH (rail, &worker->active, struct rail, work_node) {
        bool progress = rail_step(rail);
        any |= progress;
        int64_t began = now;
        now = progress ? clock_now() : now;
        bool stays = is_warm(rail, began, now) || progress;
        if (rail->dead) {
            list_remove(&rail->work_node);
            rail_tear_down(rail);
        } else if (rail->is_up && !rail->is_placed) {
            place(rail);
        } else if ((rail->dialled && !rail->slice_count) || !stays) {
            /* With nothing in flight, at once, so that the next caller finds it free. */
            park(rail);
        }
    }
    return any;
}

static void signal_rail(struct worker *worker, struct rail *rail)
{
    rail->signalled = true;
    engine_lock(worker->engine);
    if (rail->driver == DRIVER_NONE)
        worker_hand(rail);
    engine_unlock(worker->engine);
}

static void handle_event(struct worker *worker, enum source *source)
{
    struct pyxfer_engine *engine = worker->engine;
    eventfd_t count = 0;
    switch (*source) {
    case SOURCE_RAIL:
        signal_rail(worker, CONTAINER_OF(source, struct rail, source));
        break;
    case SOURCE_LISTENER:
        listener_attend(engine, CONTAINER_OF(source, struct listener, source));
        break;
    case SOURCE_TIMER:
        eventfd_read(engine->timer_fd, &count);
        engine_lock(engine);
        timer_run(engine);
        engine_unlock(engine);
        break;
    case SOURCE_BELL:
        eventfd_read(worker->bell_fd, &count);
        break;
    }
}

static void look_up(struct worker *worker)
{
    struct epoll_event events[64];
    bool sleeps = list_empty(&worker->active);
    worker->asleep = sleeps;
    sleeps = sleeps && !worker->has_mail && !worker->stopping;
    int count = epoll_wait(worker->epoll_fd, events, LENGTH(events), sleeps ? -1 : 0);
    worker->asleep = false;
    for (int i = 0; i < count; i++)
        handle_event(worker, events[i].data.ptr);
}

static void take_mail(struct worker *worker)
{
    engine_lock(worker->engine);
    worker->has_mail = false;
    LIST_EACH (rail, &worker->inbox, struct rail, work_node) {
        list_move(&worker->active, &rail->work_node);
        rail->driver = DRIVER_WORKER;
    }
    engine_unlock(worker->engine);
}

static void *run(void *argument)
{
    struct worker *worker = argument;
    struct spin spin = {0};
    bool progress = false;
    for (int64_t last_look = 0; !worker->stopping;) {
        int64_t now = clock_now();
        if (list_empty(&worker->active) || spin_pause(&spin, progress, now) ||
            now - last_look > LOOK_INTERVAL) {
            look_up(worker);
            last_look = now = clock_now();
        }
        if (worker->has_mail)
            take_mail(worker);
        progress = drive(worker, now);
    }
    return NULL;
}

static bool open_descriptors(struct pyxfer_engine *engine)
{
    for (unsigned i = 0; i <= engine->worker_count; i++) {
        struct worker *worker = &engine->workers[i];
        if ((worker->epoll_fd = epoll_create1(EPOLL_CLOEXEC)) < 0 ||
            (worker->bell_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) < 0 ||
            watch(worker->epoll_fd, EPOLL_CTL_ADD, worker->bell_fd, EPOLLIN, &worker->source))
            return false;
    }
    int first = engine->workers->epoll_fd;
    for (size_t i = 0; i < engine->listener_count; i++)
        if (watch(first, EPOLL_CTL_ADD, engine->listeners[i].fd, EPOLLIN,
                  &engine->listeners[i].source))
            return false;
    engine->timer_fd = timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK);
    return engine->timer_fd >= 0 &&
           !watch(first, EPOLL_CTL_ADD, engine->timer_fd, EPOLLIN, &timer_source);
}

pyxfer_status workers_start(struct pyxfer_engine *engine, struct error *error)
{
    engine->workers = aligned_alloc(CACHE_LINE, (engine->worker_count + 1) * sizeof(struct worker));
    if (!engine->workers)
        return error_no_memory(error);
    for (unsigned i = 0; i <= engine->worker_count; i++) {
        struct worker *worker = &engine->workers[i];
        *worker = (struct worker){.source = SOURCE_BELL,
                                  .engine = engine,
                                  .epoll_fd = -1,
                                  .bell_fd = -1,
                                  .numa_node = -1};
        list_init(&worker->active);
        list_init(&worker->inbox);
    }
    if (!open_descriptors(engine))
        return error_from_errno(error, "cannot make the workers' descriptors");
    /* The first starts last, as it lets callers in, whose rails the others must then serve. */
    for (unsigned i = engine->worker_count + 1; i--;) {
        struct worker *worker = &engine->workers[i];
        if (thread_start(&worker->thread, i ? "pyxfer-worker" : "pyxfer-control", run, worker,
                         error))
            return error->status;
        worker->is_running = true;
    }
    return PYXFER_OK;
}

void workers_stop(struct pyxfer_engine *engine)
{
    for (unsigned i = 0; engine->workers && i <= engine->worker_count; i++) {
        struct worker *worker = &engine->workers[i];
        worker->stopping = true;
        worker_wake(worker);
        if (worker->is_running)
            pthread_join(worker->thread, NULL);
        if (worker->epoll_fd >= 0)
            close(worker->epoll_fd);
    }
    if (engine->timer_fd >= 0)
        close(engine->timer_fd);
}

/* The bells outlast the threads, as a late engine_unlock() may still ring one. */
void workers_free(struct pyxfer_engine *engine)
{
    for (unsigned i = 0; engine->workers && i <= engine->worker_count; i++)
        if (engine->workers[i].bell_fd >= 0)
            close(engine->workers[i].bell_fd);
    free(engine->workers);
}
