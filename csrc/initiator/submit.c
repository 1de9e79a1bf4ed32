/* What happens on the caller's thread: checking a batch, handing it in, and waiting. */
#include "base/text.h"
#include "initiator/transfer.h"

#include <stdlib.h>
#include <string.h>

/* Sending this much takes the caller less time than waking a worker would. */
#define INLINE_BYTES (64 * KIB)
/* About what it costs both ends to wake a worker for a reply. A lone transfer polls this long. */
#define INLINE_REPLY_TIME (15 * MICROSECOND)
#define MAX_MESSAGE_BACKLOG (64 * MIB)

/* A large batch takes milliseconds to check, so this holds the lock only for each lookup. */
static struct region *find_remote(void *context, uint64_t key, uint64_t address)
{
    struct pyxfer_peer *peer = context;
    domain_lock(&peer->domain);
    struct region *region =
        peer->session ? table_hold(&peer->session->regions, key, address) : NULL;
    domain_unlock(&peer->domain);
    return region;
}

static pyxfer_status check(struct transfer *transfer, struct error *error)
{
    struct resolver local = {
        .side = LOCAL,
        .is_written = !transfer->writes,
        .allows_unregistered = transfer->flags & PYXFER_ALLOW_UNREGISTERED,
        .find = context_find_region,
        .context = transfer->peer->context,
    };
    if (batch_resolve(&transfer->batch, &local, error))
        return error->status;
    batch_prefetch(&transfer->batch);
    /* If this fails, our copy of the peer's table may only be behind: it is tried again later. */
    transfer_check_remote(transfer, find_remote, transfer->peer, error);
    return PYXFER_OK;
}

/* The memory of the first GPU piece, or NULL. */
static const struct memory *first_on_device(const struct batch *batch)
{
    for (size_t i = 0; i < batch_range_count(batch); i++) {
        const struct memory *memory = &batch_ranges(batch)[i].sides[LOCAL].region->local;
        if (memory->location.kind != PYXFER_HOST_MEMORY)
            return memory;
    }
    return NULL;
}

static void device_is_ready(void *argument, const struct error *failure)
{
    struct transfer *transfer = argument;
    domain_lock(transfer->handle.domain);
    transfer->awaits_device = false;
    if (failure)
        transfer_end(transfer, failure);
    else
        transfer_advance(transfer);
    domain_unlock(transfer->handle.domain);
    handle_release(&transfer->handle);
}

static void follow_device(struct transfer *transfer, const struct location *location,
                          uint64_t after)
{
    struct context *context = transfer->peer->context;
    struct error error;
    if (context_begin_call(context, &error))
        return; /* closing ends the transfer */
    transfer->handle.references++;
    pyxfer_status status = device_after(
        context->devices, location->kind == PYXFER_HOST_MEMORY ? NULL : location,
        transfer->flags & PYXFER_AFTER_EVENT, after, device_is_ready, transfer, &error);
    if (status != PYXFER_PENDING)
        device_is_ready(transfer, status ? &error : NULL);
    context_end_call(context);
}

static pyxfer_status admit(struct transfer *transfer, struct error *error)
{
    struct pyxfer_peer *peer = transfer->peer;
    if (peer_check_open(peer, error))
        return error->status;
    if (peer->unfinished >= (size_t)peer->context->settings.max_pending ||
        (peer->session && channel_backlog(&peer->session->base.channel) > MAX_MESSAGE_BACKLOG))
        return error_set(error, PYXFER_BUSY,
                         "%zu transfers to %s are unfinished; wait for some, or raise max_pending",
                         peer->unfinished, peer->address);
    const struct region *gone = batch_unregistered_region(&transfer->batch, LOCAL);
    if (gone)
        return error_set(error, PYXFER_STALE, "the local %s was unregistered",
                         region_label(gone).text);
    if (!transfer_start(transfer))
        return error_no_memory(error);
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
        .priority = options->flags & PYXFER_HIGH_PRIORITY  ? PRIORITY_HIGH
                    : options->flags & PYXFER_LOW_PRIORITY ? PRIORITY_LOW
                                                           : PRIORITY_NORMAL,
        .request = options->request,
        .awaits_device = options->flags & (PYXFER_AFTER_STREAM | PYXFER_AFTER_EVENT),
        .commit_flags = (options->notification ? COMMIT_NOTIFIES : 0) |
                        (options->flags & PYXFER_HAS_REQUEST ? COMMIT_HAS_REQUEST : 0),
        .bytes_left = batch->bytes,
        .notification_length = length,
    };
    /* With no bytes to acknowledge, only a commit shows that the peer is there. */
    transfer->needs_commit = transfer->commit_flags || !batch->bytes;
    if (length)
        memcpy(transfer->notification, options->notification, length);
    handle_init(&transfer->handle, &peer->domain, &peer->context->completions, options->timeout);
    list_init(&transfer->in_queue);
    list_init(&transfer->unsent);
    return transfer;
}

/* `borrowed` is the rail that the caller is to progress, or NULL. */
static pyxfer_status wait_until(struct pyxfer_transfer *handle, struct task *borrowed,
                                int64_t deadline)
{
    if (!borrowed)
        return handle_wait(handle, deadline);
    task_progress(borrowed, &handle->status, deadline);
    return handle_sleep(handle, deadline);
}

pyxfer_status transfer_submit(struct pyxfer_peer *peer, bool writes, struct batch *batch,
                              const pyxfer_transfer_options *options,
                              struct pyxfer_transfer **handle, struct error *error)
{
    struct transfer *transfer = transfer_new(peer, writes, batch, options);
    if (!transfer) {
        batch_free(batch);
        return error_no_memory(error);
    }
    struct location location = HOST_LOCATION;
    struct task *borrowed = NULL;
    bool follows_device = transfer->awaits_device, is_alone = false;
    pyxfer_status status = check(transfer, error);
    if (!status) {
        const struct memory *on_device = follows_device ? first_on_device(&transfer->batch) : NULL;
        location = on_device ? on_device->location : location;
        domain_lock(&peer->domain);
        status = admit(transfer, error);
        is_alone = peer->unfinished == 1;
        if (!status && !follows_device && (options->wait != 0 || batch->bytes <= INLINE_BYTES))
            borrowed = task_borrow_woken(&peer->domain);
        domain_unlock(&peer->domain);
    }
    if (status) {
        batch_free(&transfer->batch);
        handle_release(&transfer->handle);
        return status;
    }
    *handle = &transfer->handle;
    if (follows_device)
        follow_device(transfer, &location, options->after);
    if (options->wait != 0)
        wait_until(*handle, borrowed, clock_after(transfer->handle.submitted, options->wait));
    else if (borrowed)
        task_progress(borrowed, &transfer->handle.status,
                      is_alone && borrowed->replies_quickly ? clock_now() + INLINE_REPLY_TIME : 0);
    return PYXFER_OK;
}

/* Borrows a rail that has slices out and that nobody is stepping yet. */
static struct task *borrow_rail(const struct transfer *transfer)
{
    struct task *borrowed = NULL;
    domain_lock(transfer->handle.domain);
    if (transfer->session)
        SESSION_EACH_RAIL (member, &transfer->session->base)
            if (!borrowed && member->has_slices && task_borrow(&member->rail->task))
                borrowed = &member->rail->task;
    domain_unlock(transfer->handle.domain);
    return borrowed;
}

pyxfer_status transfer_wait(struct pyxfer_transfer *handle, double timeout)
{
    if (handle->status != PYXFER_PENDING)
        return handle->status;
    return wait_until(handle, borrow_rail(transfer_of(handle)), clock_after(clock_now(), timeout));
}

void transfer_cancel(struct pyxfer_transfer *handle)
{
    static const struct error why = {PYXFER_CANCELLED, "the transfer was cancelled"};
    domain_lock(handle->domain);
    transfer_end(transfer_of(handle), &why);
    domain_unlock(handle->domain);
}

void transfer_describe(struct pyxfer_transfer *handle, int64_t end, pyxfer_transfer_info *info)
{
    const struct transfer *transfer = transfer_of(handle);
    bool may_change = handle->status == PYXFER_PENDING;
    if (may_change)
        domain_lock(handle->domain);
    info->retries = transfer->retries;
    info->bytes = transfer->batch.bytes;
    info->pieces = transfer->batch.pieces;
    info->queued = clock_seconds((transfer->started ? transfer->started : end) - handle->submitted);
    for (unsigned index = 0; index < MAX_TRANSPORTS; index++)
        if (transfer->transports_used >> index & 1)
            text_append(info->transports, sizeof info->transports, ",", transport_name(index));
    if (may_change)
        domain_unlock(handle->domain);
}
