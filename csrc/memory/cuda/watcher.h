/* Tells when the application's GPU work is done. It polls events on a thread of its own, because a
 * host function would stall the application's stream, and is never called after a GPU fault. */
#pragma once

#include "base/list.h"
#include "memory/cuda/gpu.h"

#include <pthread.h>

struct watcher {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    struct list fresh; /* watches that the thread has not seen yet */
    bool started, closing;
    pthread_t thread;
};

void watcher_init(struct watcher *watcher);
void watcher_close(struct watcher *watcher);

/* See device_after(). `gpu` may be NULL. */
pyxfer_status watcher_add(struct watcher *watcher, struct gpu *gpu, bool is_event, void *handle,
                          void (*ready)(void *, const struct error *), void *argument,
                          struct error *error);
