/* The threads that drive rails. Each polls while there is work, briefly after, and then sleeps.
 * The first has the timer, the listeners and the control connections, and no user data: a copy that
 * waits for a busy GPU must not hold up any deadline, fence or heartbeat. */
#pragma once

#include "core/handle.h"
#include "core/rail.h"

struct worker {
    _Alignas(CACHE_LINE) enum source source;
    struct pyxfer_engine *engine;
    pthread_t thread;
    bool is_running;
    int epoll_fd, bell_fd;
    atomic_bool has_mail, asleep, stopping;
    struct list active; /* the thread's own: the rails that it drives */

    /* Under the engine's lock. */
    struct list inbox;
    unsigned rail_count;
    int numa_node; /* that it is pinned to, or -1 */
};

/* Unlocked. */
pyxfer_status workers_start(struct pyxfer_engine *engine, struct error *error);
void workers_stop(struct pyxfer_engine *engine);
void workers_free(struct pyxfer_engine *engine);
void worker_wake(struct worker *worker);

/* Gives a new rail a worker. */
void worker_adopt(struct rail *rail);
/* Makes the rail's worker its driver. */
void worker_hand(struct rail *rail);
/* Makes the calling thread its driver, unless one has started. If so, call worker_stand_in(). */
bool worker_lend(struct rail *rail);
void worker_watch_listener(struct pyxfer_engine *engine, struct listener *listener);

/* Unlocked, for the rail's driver. */
void worker_unwatch(struct rail *rail);
/* Drives a rail on the caller's thread, which saves two wake-ups, until the handle is final, the
 * rail falls idle or the deadline passes. Then gives it back. */
void worker_stand_in(struct rail *rail, const struct pyxfer_transfer *handle, int64_t deadline);
