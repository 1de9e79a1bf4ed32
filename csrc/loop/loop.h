/* An engine's threads. The first is the control thread: it has the timers, the listeners and the
 * control connections, and no user data, so that no copy holds up a deadline, a fence or a
 * heartbeat. Then come the workers. The last has only the rails for small transfers: as it mostly
 * sleeps, the kernel gives it a core at once, however busy the workers are. */
#pragma once

#include "base/heap.h"
#include "base/settings.h"

#include <pthread.h>

#define MAX_THREADS 65

struct loop {
    const struct settings *settings;
    struct worker *threads;
    unsigned thread_count, worker_count;

    pthread_mutex_t lock; /* a leaf, for what follows and for where workers are pinned */
    struct heap domains;  /* by their earliest timers */
    int timer_fd;
    int64_t timer_due;
};

/* All unlocked. After loop_init(), the last two may be called whatever else has failed. */
void loop_init(struct loop *loop, const struct settings *settings);
pyxfer_status loop_start(struct loop *loop, unsigned worker_count, struct error *error);
void loop_stop(struct loop *loop);
void loop_free(struct loop *loop);
