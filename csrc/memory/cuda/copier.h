/* One engine's copies on one GPU, and the thread that makes all their driver calls. Any of those
 * can wait: for room in a queue, or for a lock that another thread holds until the GPU is idle. */
#pragma once

#include "base/codec.h"
#include "base/json.h"
#include "base/log.h"
#include "base/settings.h"
#include "memory/cuda/copy.h"
#include "memory/cuda/move.h"

#define MOVE_BYTES (16 * KIB) /* longer pieces are cut, so that warps share the work evenly */
/* Each piece needs a move, or shares one and needs two addresses. */
#define TABLE_BYTES                                                                                \
    (COPY_MAX_PIECES * (sizeof(struct move) / 2 + 2 * sizeof(uint64_t)) +                          \
     COPY_MAX_BYTES / MOVE_BYTES * sizeof(struct move) + 64 * KIB)

/* All of a copy that the GPU sees. Moves fill the table from its start, and addresses from its end.
 */
struct pinned {
    _Alignas(COPY_ALIGNMENT) char buffer[COPY_BUFFER_BYTES + COPY_ALIGNMENT];
    _Alignas(COPY_ALIGNMENT) struct {
        atomic_uint has_started, is_cancelled; /* a struct launch_flags */
    } flags;
    _Alignas(COPY_ALIGNMENT) union {
        struct move moves[TABLE_BYTES / sizeof(struct move)];
        uint64_t addresses[TABLE_BYTES / sizeof(uint64_t)];
    };
};

enum copy_state { COPY_LISTING, COPY_QUEUED, COPY_LAUNCHED, COPY_ENDED };

/* It is its user's while it is being listed and once it has ended, and the thread's in between. */
struct copy {
    struct copier *copier;
    struct pinned *pinned;
    _Atomic enum copy_state state;

    /* Under the copier's lock. */
    struct copy_user *user;
    struct list in_idle;

    size_t pieces, move_count, address_count;
    uint64_t bytes;
    struct writer large_runs; /* of struct move, for the copy engines */
    struct writer page_uses, counters;
    bool has_large_runs, needs_flush;
    struct error failure;

    /* The thread's own. */
    CUstream stream;
    CUevent event;
    bool is_recorded;
    int64_t launched, poll_due;
};

enum copier_state { COPIER_PREPARING, COPIER_READY, COPIER_FAILED };

struct copier {
    struct gpu *gpu;
    const struct settings *settings;
    struct log *log;
    pthread_t thread;
    atomic_uint state; /* a futex */
    /* Fixed while it is not being prepared. */
    struct error failure;
    CUfunction kernel; /* NULL leaves all to the copy engines */
    struct error no_kernel;
    struct pinned *pinned;

    atomic_uint news; /* the futex on which the thread sleeps */
    atomic_bool is_asleep, is_closing;

    pthread_mutex_t lock; /* a leaf */
    struct list idle, line;
    size_t idle_count;
    atomic_uint line_length;

    size_t count;
    struct copy copies[];
};

/* Starts the thread, which prepares the GPU. Quick. NULL on failure. */
struct copier *copier_open(struct gpu *gpu, const struct settings *settings, struct log *log,
                           struct error *error);
/* Waits for the GPU. */
void copier_close(struct copier *copier);
/* Waits until it is prepared. If that has failed before, it is tried again. */
pyxfer_status copier_wait_ready(struct copier *copier, struct error *error);
void copier_wake(struct copier *copier);
void copier_report(const struct copier *copier, struct json *json);

/* In device.c. Opens one on first need. */
struct copier *device_copier(struct devices *devices, const struct location *location,
                             struct error *error);

/* In copy.c, for the thread. copy_finish() hands a copy back to its user. */
void copy_finish(struct copy *copy);
void copy_clear(struct copy *copy);
void copy_add_moves(struct copy *copy, struct move run);

/* In launch.c, for the thread. Each returns true while the GPU has work of the copy. */
bool copy_launch(struct copy *copy);
bool copy_query(struct copy *copy);

/* In self_test.c. Has the kernel move a known pattern with `copy`, which nobody else has yet. */
pyxfer_status kernel_self_test(struct copy *copy, struct error *error);
