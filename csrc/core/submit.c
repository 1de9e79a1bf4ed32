/* What happens on the caller's thread: checking a batch, handing it in, and waiting. */
#include "core/chain.h"
#include "core/transfer.h"
#include "core/worker.h"

#include <stdlib.h>
#include <string.h>

/* Sending this much takes the caller less time than waking a worker would. */
#define INLINE_BYTES (64 * KIB)
#define MAX_MESSAGE_BACKLOG (64 * MIB)

/* A large batch takes milliseconds to check, so these hold the lock only for each lookup. */
static struct region *find_local(void *context, uint64_t key, uint64_t address)
{
    struct pyxfer_engine *engine = context;
    engine_lock(engine);
    struct region *region = table_hold(&engine->regions, key, address);
    engine_unlock(engine);
    return region;
}

static struct region *find_remote(void *context, uint64_t key, uint64_t address)
{
    struct pyxfer_peer *peer = context;
    engine_lock(peer->engine);
    struct region *region =
        peer->session ? table_hold(&peer->session->regions, key, address) : NULL;
    engine_unlock(peer->engine);
    return region;
}

static pyxfer_status check(struct transfer *transfer, struct error *error)
{
    struct resolver local = {
        .side = LOCAL,
        .is_written = !transfer->writes,
        .allows_unregistered = transfer->flags & PYXFER_ALLOW_UNREGISTERED,
        .find = find_local,
        .context = transfer->handle.engine,
    };
    if (batch_resolve(&transfer->batch, &local, error))
        return error->status;
    batch_prefetch(&transfer->batch);
    /* If this fails, our copy of the peer's table may only be behind: it is tried again later. */
    transfer_check_remote(transfer, find_remote, transfer->peer, error);
    return PYXFER_OK;
}

/* Readies the GPUs that registration has not, and gives the place of the first GPU piece. */
static pyxfer_status prepare_devices(const struct transfer *transfer, struct place *first,
                                     struct error *error)
{
    struct pyxfer_engine *engine = transfer->handle.engine;
    for (size_t i = batch_run_count(&transfer->batch); i--;) {
        const struct region *region = batch_runs(&transfer->batch)[i].sides[LOCAL].region;
        if (region->local.place.kind == PYXFER_HOST_MEMORY)
            continue;
        *first = region->local.place;
        if (region->key)
            continue;
        if (engine_begin_slow_call(engine, error))
            return error->status;
        pyxfer_status status = device_prepare(engine->devices, first, error);
        engine_end_slow_call(engine);
        if (status)
            return status;
    }
    return PYXFER_OK;
}

static void device_is_ready(void *argument, const struct error *failure)
{
    struct transfer *transfer = argument;
    struct pyxfer_engine *engine = transfer->handle.engine;
    engine_lock(engine);
    transfer->awaits_device = false;
    if (failure)
        transfer_end(transfer, failure);
    else
        transfer_advance(transfer);
    engine_unlock(engine);
    handle_release(&transfer->handle);
}

static void follow_device(struct transfer *transfer, const struct place *place, uint64_t after)
{
    struct pyxfer_engine *engine = transfer->handle.engine;
    struct error error;
    if (engine_begin_slow_call(engine, &error))
        return; /* closing has ended the transfer */
    transfer->handle.references++;
    pyxfer_status status = device_after(
        engine->devices, place->kind == PYXFER_HOST_MEMORY ? NULL : place,
        transfer->flags & PYXFER_AFTER_EVENT, after, device_is_ready, transfer, &error);
    if (status != PYXFER_PENDING)
        device_is_ready(transfer, status ? &error : NULL);
    engine_end_slow_call(engine);
}

static pyxfer_status admit(struct transfer *transfer, struct error *error)
{
    struct pyxfer_peer *peer = transfer->peer;
    struct pyxfer_engine *engine = peer->engine;
    if (peer_check_open(peer, error))
        return error->status;
    if (peer->unfinished >= (size_t)engine->settings.max_pending ||
        (peer->session && channel_backlog(&peer->session->channel) > MAX_MESSAGE_BACKLOG))
        return error_set(error, PYXFER_BUSY,
                         "%zu transfers to %s are unfinished; wait for some, or raise max_pending",
                         peer->unfinished, peer->address);
    const struct region *gone = batch_withdrawn_region(&transfer->batch, LOCAL);
    if (gone)
        return error_set(error, PYXFER_STALE, "the local %s was unregistered",
                         region_label(gone).text);
    if (!chain_join(transfer))
        return error_no_memory(error);
    transfer->id = ++engine->last_serial;
    transfer->handle.references++;
    list_append(&peer->transfers, &transfer->node);
    peer->unfinished++;
    handle_set_alarm(&transfer->handle, transfer->handle.deadline);
    peer_connect(peer);
    transfer_advance(transfer);
    return PYXFER_OK;
}

static struct transfer *transfer_new(struct pyxfer_peer *peer, bool writes,
                                     const struct batch *batch,
                                     const pyxfer_transfer_options *options)
{
    size_t length = options->notification ? options->notification_length : 0;
    struct transfer *transfer = malloc(sizeof *transfer + length);
    if (!transfer)
        return NULL;
    *transfer = (struct transfer){
        .peer = peer,
        .batch = *batch,
        .writes = writes,
        .flags = options->flags,
        .request = options->request,
        .awaits_device = options->flags & (PYXFER_AFTER_STREAM | PYXFER_AFTER_EVENT),
        .commit_flags = (options->notification ? COMMIT_NOTIFIES : 0) |
                        (options->flags & PYXFER_HAS_REQUEST ? COMMIT_CLAIMED : 0),
        .bytes_left = batch->bytes,
        .notification_length = length,
    };
    /* With no bytes to acknowledge, only a commit shows that the peer is there. */
    transfer->needs_commit = transfer->commit_flags || !batch->bytes;
    if (length)
        memcpy(transfer->notification, options->notification, length);
    handle_init(&transfer->handle, peer->engine, options->timeout);
    list_init(&transfer->queue_node);
    list_init(&transfer->unsent);
    return transfer;
}

/* Makes the caller the driver of a rail that has slices out and that nobody is driving yet. */
static struct rail *borrow_rail(const struct transfer *transfer)
{
    struct pyxfer_engine *engine = transfer->handle.engine;
    struct rail *borrowed = NULL;
    engine_lock(engine);
    if (transfer->session)
        LIST_EACH (rail, &transfer->session->rails, struct rail, node)
            if (!borrowed && rail->slice_count && worker_lend(rail))
                borrowed = rail;
    engine_unlock(engine);
    return borrowed;
}

/* `rail` is the one that the caller is to drive, or NULL. */
static pyxfer_status wait_driving(struct transfer *transfer, struct rail *rail, int64_t deadline)
{
    if (!rail)
        return handle_wait(&transfer->handle, deadline);
    worker_stand_in(rail, &transfer->handle, deadline);
    return handle_sleep(&transfer->handle, deadline);
}

pyxfer_status transfer_submit(struct pyxfer_peer *peer, bool writes, struct batch *batch,
                              const pyxfer_transfer_options *options,
                              struct pyxfer_transfer **handle, struct error *error)
{
    struct pyxfer_engine *engine = peer->engine;
    struct transfer *transfer = transfer_new(peer, writes, batch, options);
    if (!transfer) {
        batch_free(batch);
        return error_no_memory(error);
    }
    struct place place = HOST_PLACE;
    struct rail *rail = NULL;
    bool follows_device = transfer->awaits_device;
    pyxfer_status status = check(transfer, error);
    if (!status && !(status = prepare_devices(transfer, &place, error))) {
        bool helps = !follows_device && (options->wait != 0 || batch->bytes <= INLINE_BYTES);
        engine_lock(engine);
        engine->volunteer = helps ? &rail : NULL;
        status = admit(transfer, error);
        engine->volunteer = NULL;
        engine_unlock(engine);
    }
    if (status) {
        batch_free(&transfer->batch);
        free(transfer);
        return status;
    }
    *handle = &transfer->handle;
    if (follows_device)
        follow_device(transfer, &place, options->after);
    if (options->wait != 0)
        wait_driving(transfer, rail, clock_after(transfer->handle.submitted, options->wait));
    else if (rail)
        worker_stand_in(rail, &transfer->handle, 0);
    return PYXFER_OK;
}

pyxfer_status transfer_wait(struct transfer *transfer, double timeout)
{
    if (transfer->handle.status != PYXFER_PENDING)
        return transfer->handle.status;
    return wait_driving(transfer, borrow_rail(transfer), clock_after(clock_now(), timeout));
}
