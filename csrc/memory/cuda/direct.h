/* GPU memory that NICs read and write directly. Nobody here takes part in those transfers, so what
 * they need of the driver is done beside them, on a thread: flushing what was written, and checking
 * that the pages which the NICs hold are still those of the region. */
#pragma once

#include "base/list.h"
#include "memory/cuda/pages.h"
#include "memory/device.h"

struct direct {
    struct remap_handler handler;
    _Atomic uint64_t gpus_to_flush; /* a bit for each */
    _Atomic uint64_t remap_count;

    pthread_mutex_t pins_lock; /* held over driver calls and the handler */
    struct list pins;

    pthread_mutex_t lock; /* a leaf */
    pthread_t thread;
    bool is_started, is_closing;
    unsigned requests;
    atomic_uint wakeups;  /* a futex */
    uint64_t asked, done; /* tickets */
    struct error flushed; /* how the last flush ended */
};

void direct_init(struct direct *direct);
void direct_close(struct direct *direct);

/* In device.c. */
struct direct *devices_direct(struct devices *devices);
