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
#define MAX_UNCOUNTED 65536

/* A large batch takes milliseconds to check, so this holds the lock only for each lookup. */
static struct region *find_remote(void *context, const struct region_query *query)
{
    struct pyxfer_peer *peer = context;
    domain_lock(&peer->domain);
    struct region *region = peer->session ? table_hold(&peer->session->regions, query) : NULL;
    domain_unlock(&peer->domain);
    return region;
}

static pyxfer_status check_local(const struct transfer *transfer, struct batch *batch,
                                 struct error *error)
{
    struct resolver local = {
        .side = LOCAL,
        .is_written = !transfer->writes,
        .allows_unregistered = transfer->flags & PYXFER_ALLOW_UNREGISTERED,
        .find = context_find_region,
        .context = transfer->peer->context,
    };
    return batch_resolve(batch, &local, error);
}

static pyxfer_status check(struct transfer *transfer, struct error *error)
{
    if (check_local(transfer, &transfer->batch, error))
        return error->status;
    if (transfer->awaits_pieces) {
        transfer->batch.bytes = transfer->batch.pieces = transfer->bytes_left = 0;
        return PYXFER_OK;
    }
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

static bool has_room(const struct transfer *transfer)
{
    const struct pyxfer_peer *peer = transfer->peer;
    if (transfer->flags & PYXFER_LENIENT)
        return peer->unfinished < PYXFER_LENIENT_MAX_PENDING;
    if (transfer_is_uncounted(transfer))
        return peer->uncounted < MAX_UNCOUNTED;
    return peer->unfinished - peer->uncounted < (size_t)peer->context->settings.max_pending &&
           !(peer->session && channel_backlog(&peer->session->base.channel) > MAX_MESSAGE_BACKLOG);
}

static pyxfer_status check_registered(const struct batch *batch, struct error *error)
{
    const struct region *gone = batch_unregistered_region(batch, LOCAL);
    if (gone)
        return error_set(error, PYXFER_STALE, "the local %s was unregistered",
                         region_label(gone).text);
    return PYXFER_OK;
}

/* Its pieces are known. */
static void launch(struct transfer *transfer)
{
    struct pyxfer_peer *peer = transfer->peer;
    if (transfer->part) {
        struct part_scope scope = request_scope(peer, transfer->request);
        gaps_fill(&peer->initiator->parts, &scope, &transfer->batch);
    }
    peer_connect(peer);
    transfer_advance(transfer);
}

static pyxfer_status admit(struct transfer *transfer, struct error *error)
{
    struct pyxfer_peer *peer = transfer->peer;
    if (peer_check_open(peer, error))
        return error->status;
    if (!has_room(transfer))
        return error_set(error, PYXFER_BUSY, "%zu transfers to %s are unfinished; wait for some%s",
                         peer->unfinished, peer->address,
                         transfer->flags & PYXFER_LENIENT ? "" : ", or raise max_pending");
    if (check_registered(&transfer->batch, error))
        return error->status;
    if (!transfer_start(transfer))
        return error_no_memory(error);
    /* One that waits for its pieces does not connect: its caller may yet learn a new address. */
    (transfer->awaits_pieces ? transfer_advance : launch)(transfer);
    if (transfer->flags & PYXFER_ABORT)
        transfers_end_aborted(transfer);
    return PYXFER_OK;
}

static struct request_id request_of(const pyxfer_transfer_options *options)
{
    return options->flags & PYXFER_HAS_REQUEST ? request_id(options->request, options->request_text)
                                               : (struct request_id){0};
}

static struct transfer *transfer_new(struct pyxfer_peer *peer, bool writes,
                                     const struct batch *batch,
                                     const pyxfer_transfer_options *options)
{
    size_t length = options->notification ? options->notification_length : 0;
    struct request_id request = request_of(options);
    bool is_part = options->flags & PYXFER_HAS_REQUEST && !(options->flags & PYXFER_ABORT);
    struct transfer *transfer =
        malloc(sizeof *transfer + length + (request.text ? request_id_room(request) : 0));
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
        .request = request,
        .awaits_pieces = options->flags & PYXFER_PIECES_LATER,
        .awaits_device = options->flags & (PYXFER_AFTER_STREAM | PYXFER_AFTER_EVENT),
        .commit_flags =
            (options->notification ? COMMIT_NOTIFIES : 0) | (is_part ? COMMIT_HAS_REQUEST : 0),
        .bytes_left = batch->bytes,
        .notification_length = length,
    };
    /* With no bytes to acknowledge, only a commit shows that the peer is there. */
    transfer->needs_commit = transfer->commit_flags || !batch->bytes;
    if (length)
        memcpy(transfer->notification, options->notification, length);
    if (request.text)
        transfer->request = request_id_keep(request, transfer->notification + length);
    handle_init(&transfer->handle, &peer->domain, &peer->context->completions, options->timeout);
    list_init(&transfer->in_queue);
    list_init(&transfer->unsent);
    list_init(&transfer->in_notifiers);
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
        /* Where sending takes a system call, a worker can send several transfers in one. */
        if (!status && !follows_device && (options->wait != 0 || batch->bytes <= INLINE_BYTES))
            borrowed = task_borrow_woken(&peer->domain, !is_alone && options->wait == 0);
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

void transfer_refused(struct pyxfer_peer *peer, const struct batch *batch,
                      const pyxfer_transfer_options *options)
{
    if (batch && !batch->bytes)
        return;
    domain_lock(&peer->domain);
    struct part_scope scope = request_scope(peer, request_of(options));
    gaps_add(&peer->initiator->parts, &scope, batch);
    domain_unlock(&peer->domain);
}

void transfer_fill_gaps(struct pyxfer_peer *peer, const struct batch *batch,
                        const pyxfer_transfer_options *options)
{
    domain_lock(&peer->domain);
    struct part_scope scope = request_scope(peer, request_of(options));
    gaps_fill(&peer->initiator->parts, &scope, batch);
    domain_unlock(&peer->domain);
}

/* Gives the transfer the batch, and `batch` the one that it had. */
static void swap_in(struct transfer *transfer, struct batch *batch, bool is_last)
{
    struct batch first = transfer->batch;
    transfer->batch = *batch;
    *batch = first;
    transfer->awaits_pieces = false;
    transfer->bytes_left = transfer->batch.bytes;
    transfer->needs_commit = transfer->commit_flags || !transfer->bytes_left;
    if (is_last && transfer->flags & PYXFER_MORE) {
        transfer->flags &= ~(uint32_t)PYXFER_MORE;
        transfer->commit_flags |= transfer->session ? COMMIT_IS_LAST : 0;
    }
}

pyxfer_status transfer_supply(struct pyxfer_transfer *handle, struct batch *batch, bool is_last,
                              struct error *error)
{
    struct transfer *transfer = transfer_of(handle);
    domain_lock(handle->domain);
    pyxfer_status status = PYXFER_OK;
    struct error why;
    if (!transfer->awaits_pieces) {
        status = error_set(error, PYXFER_INVALID, "the transfer has its pieces already");
    } else if (check_local(transfer, batch, &why) || check_registered(batch, &why)) {
        transfer_end(transfer, &why);
    } else if (!handle_is_completing(handle)) {
        swap_in(transfer, batch, is_last);
        launch(transfer);
    }
    domain_unlock(handle->domain);
    batch_free(batch);
    return status;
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

void transfer_cancel(struct pyxfer_transfer *handle, const struct error *why)
{
    domain_lock(handle->domain);
    transfer_end(transfer_of(handle), why);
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

bool transfer_may_have_notified(struct pyxfer_transfer *handle)
{
    const struct transfer *transfer = transfer_of(handle);
    return handle->status == PYXFER_PENDING ||
           (transfer->awaits_commit && transfer->commit_flags & COMMIT_NOTIFIES);
}
