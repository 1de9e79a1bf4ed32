/* The engine: the state that everything else hangs from.
 *
 * One lock guards all bookkeeping in the core, and is never held over a copy or a wait. Unless a
 * comment says "unlocked", a core function is called with it held.
 */
#pragma once

#include "base/address.h"
#include "base/beacon.h"
#include "base/heap.h"
#include "base/histogram.h"
#include "base/list.h"
#include "control/secret.h"
#include "core/region.h"

#define NAME_SIZE (PYXFER_MAX_NAME + 1)
/* Where a transport's slot is expected: the connection that a session was opened on. */
#define CONTROL_SLOT MAX_TRANSPORTS

struct rail;
struct worker;

struct traffic {
    uint64_t bytes_sent, bytes_received, slices, errors, retries;
};

/* What one transport has done on one local NIC, with all peers there have been. */
struct nic {
    struct list node;
    unsigned slot;
    char name[MAX_END_NAME];
    struct traffic traffic;
    struct histogram latency;
};

/* What an epoll event points at. */
enum source { SOURCE_RAIL, SOURCE_LISTENER, SOURCE_TIMER, SOURCE_BELL };

struct listener {
    enum source source;
    int fd;
    unsigned slot;
    bool paused, has_failed;
};

struct pyxfer_engine {
    pthread_mutex_t lock;
    /* Wake-ups wait for the unlock, lest the woken thread preempt the lock's holder. */
    uint64_t workers_to_wake;
    atomic_uint *futexes_to_wake[8];
    size_t futex_count;
    /* While this points at NULL, the lock's holder offers to drive the next idle rail. */
    struct rail **volunteer;
    atomic_uint changes; /* counts up whenever anything ends, for engine_wait() */
    bool has_waiters;
    unsigned slow_calls;       /* using the transports or the devices without the lock */
    bool closed, has_stopped;  /* the second once every transfer is final */
    struct error still_mapped; /* set by closing, if a peer has not let go of a region */

    /* Fixed once it is open. */
    atomic_uint references;
    unsigned epoch;
    pthread_mutex_t closing;
    struct settings settings;
    struct log log;
    struct secret secret;
    struct devices *devices;
    uint64_t generation;
    char name[NAME_SIZE], address[MAX_ADDRESS_TEXT];
    struct transport *transports[MAX_TRANSPORTS]; /* NULL where `absences` says why */
    struct error absences[MAX_TRANSPORTS];
    int listening_fd;
    struct listener *listeners;
    size_t listener_count;
    struct worker *workers;
    unsigned worker_count; /* not counting the first */

    struct region_table regions;
    unsigned withdrawing; /* regions whose fence is under way */
    uint64_t last_serial; /* numbers regions, transfers, grants, rails and withdrawals */
    struct list peers, sessions, nics;
    struct list strangers; /* accepted rails that have no session yet, the oldest first */
    size_t stranger_count;
    struct list draining; /* ended transfers whose memory is still in use */

    struct list arrivals;         /* those that are not ending */
    struct list fenced_arrivals;  /* those that wait only for their gates to drain */
    struct list fencing_sessions; /* those that have withdrawn claims */
    struct map arrivals_by_request, arrivals_by_grant;
    struct map parked_claims; /* grouped by request */

    struct list completions, notifications;
    struct beacon completion_beacon, notification_beacon;
    size_t notification_bytes;

    int timer_fd;
    int64_t timer_due, tick_due;
    struct heap alarms; /* of transfers and arrivals */

    pyxfer_counters counters;
    char last_fallback[512];
};

/* Unlocked. */
pyxfer_status engine_open(const char *const *settings, struct pyxfer_engine **engine,
                          struct error *error);
void engine_close(struct pyxfer_engine *engine);
void engine_release(struct pyxfer_engine *engine);

static inline void engine_lock(struct pyxfer_engine *engine)
{
    pthread_mutex_lock(&engine->lock);
}

void engine_unlock(struct pyxfer_engine *engine);
void engine_wake_futex(struct pyxfer_engine *engine, atomic_uint *word);

/* Lets go of the lock until the next engine_announce(), or the deadline. May return early. */
void engine_wait(struct pyxfer_engine *engine, int64_t deadline);
void engine_announce(struct pyxfer_engine *engine);

/* Finishes whatever was waiting for memory to be left alone. */
void engine_settle(struct pyxfer_engine *engine);
/* Unlocked. Leaves a gate, and settles if that drained it. */
void engine_leave_gate(struct pyxfer_engine *engine, struct gate *gate);

pyxfer_status engine_check_open(const struct pyxfer_engine *engine, struct error *error);

/* Unlocked. Closing waits for what lies between these two. */
pyxfer_status engine_begin_slow_call(struct pyxfer_engine *engine, struct error *error);
void engine_end_slow_call(struct pyxfer_engine *engine);

const char *slot_name(unsigned slot);
/* Reads a transport's name; CONTROL_SLOT + 1 if this release does not know it. */
unsigned get_slot(struct reader *in);
