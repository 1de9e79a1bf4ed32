/* What all parts of an engine share. Each member is fixed at opening, or locks for itself. */
#pragma once

#include "base/address.h"
#include "batch/region.h"
#include "completion/handle.h"
#include "completion/notification.h"
#include "context/nics.h"
#include "context/refusals.h"
#include "control/handshake.h"
#include "loop/loop.h"

#define NAME_SIZE (PYXFER_MAX_NAME + 1)
/* Where a transport's index is expected: the connection that a session was opened on. */
#define CONTROL_TRANSPORT MAX_TRANSPORTS

struct context {
    struct settings settings;
    struct log log;
    struct secret secret;
    struct encryption encryption;
    struct devices *devices;
    struct disk *disk;
    uint64_t generation;
    char name[NAME_SIZE], address[MAX_ADDRESS_TEXT];
    char local_address[MAX_ADDRESS_TEXT];         /* where this process reaches it */
    char address_reason[96];                      /* why peers are told `address` */
    struct transport *transports[MAX_TRANSPORTS]; /* NULL where `absences` says why */
    struct error absences[MAX_TRANSPORTS];

    struct loop loop;
    struct completion_queue completions;
    struct notification_queue notifications;
    struct nics nics;
    struct refusals refusals;

    /* Calls that use the transports or the devices with no lock. It closes with the engine. */
    struct use_count calls;
    _Atomic uint64_t last_serial; /* numbers regions, transfers, grants, rails and revocations */

    /* The only lock in serving a slice: a leaf. Writers hold the target's domain too. */
    pthread_rwlock_t regions_lock;
    struct region_table regions;
    atomic_size_t region_count;
};

static inline pyxfer_status context_check_open(const struct context *context, struct error *error)
{
    return use_count_is_closed(&context->calls) ? error_engine_closed(error) : PYXFER_OK;
}

/* Closing waits for what lies between these two. */
static inline pyxfer_status context_begin_call(struct context *context, struct error *error)
{
    return use_count_acquire(&context->calls) ? PYXFER_OK : error_engine_closed(error);
}

static inline void context_end_call(struct context *context)
{
    use_count_release(&context->calls);
}

/* Loads the secret, and with one, what encryption needs: a peer may ask for that at any time. */
pyxfer_status context_load_secret(struct context *context, struct error *error);
/* DENIED, with the reason, if the settings leave a transport out. */
pyxfer_status context_check_transport(const struct context *context, unsigned index,
                                      struct error *absence);

/* As table_hold() and table_next() on the engine's own regions. Both give a held one, or NULL. */
struct region *context_find_region(void *argument, const struct region_query *query);
struct region *context_next_region(struct context *context, struct region_cursor cursor);

const char *transport_name(unsigned index);
/* Reads a transport's name, and gives its index: CONTROL_TRANSPORT + 1 if it is unknown. */
unsigned get_transport(struct reader *in);
