#include "initiator/request.h"

#include "initiator/transfer.h"
#include "session/liveness.h"

#define HELD_HEARTBEAT_INTERVAL (100 * MILLISECOND)
/* A transfer this large would only push everything else out of the cache. */
#define STREAMING_BYTES (2 * MIB)

static bool is_streaming(const struct transfer *transfer)
{
    return transfer->batch.bytes >= STREAMING_BYTES;
}

/* Call it as one of the transfer's users, which also keeps the batch alive. */
static bool expand(const struct slice *slice, struct expansion *expansion)
{
    const struct transfer *transfer = slice->transfer;
    if (!batch_expand(&transfer->batch, slice->extent, slice->pieces, expansion))
        return false;
    expansion->pieces.writes = transfer->writes;
    expansion->pieces.local.streaming = is_streaming(transfer);
    return true;
}

static void begin_payload(struct payload *payload, struct rail_direction *direction,
                          struct slice *slice)
{
    direction->slice = slice;
    payload->left = slice->extent.bytes;
    payload->spans = direction->expansion.pieces.local;
    payload->is_revoked = false;
    payload->use_counts[0] = &slice->transfer->handle.users;
    payload->use_count_count = 1;
}

static size_t begin_frame(struct writer *out, const struct slice *slice, size_t group_count)
{
    const struct transfer *transfer = slice->transfer;
    size_t start = frame_begin(out, transfer->writes ? FRAME_WRITE : FRAME_READ,
                               is_streaming(transfer) ? FRAME_STREAMING : 0);
    descriptors_write_head(out, transfer->grant.key, slice->expires, slice->extent.bytes,
                           group_count);
    return start;
}

/* Unless the caller `is_user` of the transfer, its count is closed, and the pieces are never looked
 * at. NULL if there is no memory. */
static struct deferred_payload *new_deferred(struct outgoing_rail *rail, struct slice *slice,
                                             struct expansion *scratch, bool is_user)
{
    struct deferred_payload *payload = deferred_new(&rail->rail);
    if (!payload)
        return NULL;
    payload->owner = slice;
    payload->file.is_used = slice->is_in_file;
    payload->bytes = slice->extent.bytes;
    payload->use_counts[payload->use_count_count++] = &slice->transfer->handle.users;
    if (!is_user || slice->is_own ||
        batch_list(&slice->transfer->batch, slice->extent, slice->pieces, scratch,
                   &payload->listing))
        return payload;
    deferred_discard(&rail->rail, payload);
    return NULL;
}

/* Returns false if there is no memory. */
static bool write_deferred_frame(struct outgoing_rail *rail, struct slice *slice)
{
    const struct pieces *pieces = &rail->sending.expansion.pieces;
    bool has_buffers =
        slice->is_on_device && rail->rail.connection->ops->post && pieces->has_buffers;
    struct deferred_payload *payload = new_deferred(rail, slice, &rail->sending.expansion, true);
    if (!payload)
        return false;
    bool writes = slice->transfer->writes;
    struct writer *out = writes ? &payload->frame : &rail->rail.out.frames;
    const struct remote_run *remotes = (struct remote_run *)payload->listing.remotes.data;
    size_t count = listing_count(&payload->listing), start = begin_frame(out, slice, count);
    for (size_t i = 0; i < count; i++)
        descriptors_write_run(out, remotes[i].key, &remotes[i].run);
    if (has_buffers && !writes) {
        const struct location *location = &pieces->local.groups->memory->location;
        frame_add_flags(out, start, FRAME_BUFFERED);
        put_raw(out, location->uuid, sizeof location->uuid);
    }
    frame_end(out, start);
    slice->is_off_wire = writes && !out->failed;
    (slice->is_off_wire ? deferred_queue_outgoing : deferred_discard)(&rail->rail, payload);
    if (has_buffers && slice->is_off_wire)
        buffered_choose(&rail->rail, payload, pieces->remotes[0]->location.uuid);
    return !out->failed;
}

/* Returns false if there is no memory. */
static bool start_own(struct outgoing_rail *rail, struct slice *slice)
{
    struct expansion *expansion = &rail->sending.expansion;
    struct deferred_payload *payload =
        expand(slice, expansion) ? new_deferred(rail, slice, expansion, true) : NULL;
    slice->is_off_wire = payload;
    if (payload)
        file_payload_start_own(&rail->rail, payload, &expansion->pieces);
    return payload;
}

static void write_frame(struct outgoing_rail *rail, struct slice *slice)
{
    const struct transfer *transfer = slice->transfer;
    const struct pieces *pieces = &rail->sending.expansion.pieces;
    struct writer *out = &rail->rail.out.frames;
    size_t start = begin_frame(out, slice, pieces->group_count);
    const struct iovec *first = pieces->local.next;
    for (size_t i = 0; i < pieces->group_count; i++) {
        const struct iovec *end = pieces->local.groups[i].end;
        descriptors_write_group(out, CONTAINER_OF(pieces->remotes[i], struct region, remote)->key,
                                pieces->remote_offsets + (first - pieces->local.next), first,
                                (size_t)(end - first));
        first = end;
    }
    if (transfer->writes) {
        rail_end_payload_frame(&rail->rail, start);
        begin_payload(&rail->rail.out.payload, &rail->sending, slice);
    } else {
        frame_end(out, start);
    }
}

/* Once for a transfer, while the NIC works: what counts is a remap before its first slice. */
static void start_page_check(struct devices *devices, struct transfer *transfer)
{
    if (transfer->page_check)
        return;
    for (size_t i = 0; i < batch_range_count(&transfer->batch); i++)
        device_doubt(&batch_ranges(&transfer->batch)[i].sides[LOCAL].region->local);
    transfer->page_check = device_ask(devices, DEVICE_CHECK_DOUBTED);
}

static enum posting post(struct outgoing_rail *rail, struct slice *slice)
{
    struct connection *connection = rail->rail.connection;
    struct pieces *pieces = &rail->sending.expansion.pieces;
    struct devices *devices = rail->rail.context->devices;
    if (slice->is_on_device && !rail->posting)
        slice->remaps = device_remap_count(devices);
    enum posting result =
        connection->ops->post ? connection->ops->post(connection, pieces) : POST_DECLINED;
    rail->posting = result == POST_PARTLY ? slice : NULL;
    rail->rail.out.needs_room = rail->posting;
    rail->rail.task.has_worked |= result == POST_DONE;
    slice->needs_flush = result != POST_DECLINED && pieces->needs_flush;
    slice->needs_local_flush = result != POST_DECLINED && pieces->needs_local_flush;
    if (result != POST_DECLINED && pieces->is_pinned)
        start_page_check(devices, slice->transfer);
    return result;
}

static pyxfer_status start_slice(struct outgoing_rail *rail, struct slice *slice)
{
    struct domain *domain = rail->rail.task.domain;
    struct error *error = &rail->rail.connection->error;
    struct use_count *users = &slice->transfer->handle.users;
    if (!use_count_acquire(users)) {
        domain_lock(domain);
        schedule_drop(rail, slice);
        domain_unlock(domain);
        return PYXFER_OK;
    }
    rail->rail.task.has_worked = true;
    /* A file has no address to give a NIC. */
    if (slice->is_own || slice->is_in_file) {
        bool has_started =
            slice->is_own ? start_own(rail, slice) : write_deferred_frame(rail, slice);
        use_count_release(users);
        return has_started ? PYXFER_OK : error_no_memory(error);
    }
    bool expands = !slice->is_on_device || rail->rail.connection->ops->post;
    if (expands && !expand(slice, &rail->sending.expansion)) {
        use_count_release(users);
        return error_no_memory(error);
    }
    enum posting result = post(rail, slice);
    if (result == POST_DECLINED) {
        bool is_written = !slice->is_on_device || write_deferred_frame(rail, slice);
        if (!slice->is_on_device)
            write_frame(rail, slice);
        use_count_release(users);
        return is_written ? PYXFER_OK : error_no_memory(error);
    }
    /* The NIC stays a user until the slice is reaped or the connection is closed. */
    domain_lock(domain);
    list_move(&rail->load.posted, &slice->node);
    domain_unlock(domain);
    return result == POST_FAILED ? error->status : PYXFER_OK;
}

/* Messages and heartbeats go first, then one slice. */
int request_next_output(struct rail *base)
{
    struct outgoing_rail *rail = outgoing_rail_of(base);
    bool was_posting = rail->posting;
    if (was_posting && post(rail, rail->posting) == POST_FAILED)
        return -1;
    bool had_room = !was_posting && !rail->is_queue_full;
    rail->is_queue_full = base->deferred.out.payload_count == MAX_OUTGOING_DEFERRED;
    bool has_room = !rail->posting && !rail->is_queue_full;
    /* The target's pings go unread while we wait for our GPU or disk. */
    bool beats = base->in.is_held && clock_now() >= rail->heartbeat_due;
    if (!task_is(&base->task, TASK_WOKEN) && (had_room || !has_room) && !beats)
        return 0;
    domain_lock(base->task.domain);
    if (beats) {
        rail->heartbeat_due = clock_now() + HELD_HEARTBEAT_INTERVAL;
        liveness_send_heartbeat(&rail->member);
    }
    bool has_more = session_write_frames(&rail->member);
    bool takes_slice = has_room && !rail_has_failed(base);
    struct slice *slice = takes_slice ? schedule_next(rail) : NULL;
    if (has_more || (takes_slice && !list_empty(&rail->load.queued)))
        task_wake(&base->task);
    else
        task_clear(&base->task, TASK_WOKEN);
    domain_unlock(base->task.domain);
    return !slice ? 0 : start_slice(rail, slice) ? -1 : 1;
}

pyxfer_status request_payload_done(struct rail *rail, bool was_sent)
{
    if (was_sent)
        outgoing_rail_of(rail)->sending.slice = NULL;
    return PYXFER_OK;
}

/* The oldest slice that the target has had and not answered. */
static struct slice *oldest_unanswered(const struct outgoing_rail *rail)
{
    LIST_EACH (slice, &rail->load.streamed, struct slice, node)
        if (!slice->is_off_wire)
            return slice;
    return NULL;
}

void request_deferred_begins(struct rail *base, struct deferred_payload *payload)
{
    struct outgoing_rail *rail = outgoing_rail_of(base);
    struct slice *slice = rail->sending.slice = payload->owner;
    slice->is_off_wire = false;
    domain_lock(base->task.domain);
    list_move(&rail->load.streamed, &slice->node);
    domain_unlock(base->task.domain);
}

pyxfer_status request_deferred_done(struct rail *base, struct deferred_payload *payload,
                                    bool was_sent)
{
    struct outgoing_rail *rail = outgoing_rail_of(base);
    struct slice *slice = payload->owner;
    slice->is_copying = false;
    if (was_sent && payload->has_begun)
        rail->sending.slice = NULL;
    if (payload->outcome.status == PYXFER_PEER_LOST ||
        (!payload->outcome.status && !slice->is_off_wire))
        return PYXFER_OK;
    struct pyxfer_transfer *handle = &slice->transfer->handle;
    domain_lock(base->task.domain);
    if (payload->outcome.status)
        transfer_end(slice->transfer, &payload->outcome);
    if (slice->is_off_wire && handle_is_completing(handle))
        schedule_drop(rail, slice);
    else if (slice->is_off_wire)
        schedule_complete(rail, slice, NULL);
    domain_unlock(base->task.domain);
    return PYXFER_OK;
}

static pyxfer_status receive_deferred(struct outgoing_rail *rail, struct slice *slice,
                                      bool is_buffered, struct error *error)
{
    struct use_count *users = &slice->transfer->handle.users;
    bool is_user = use_count_acquire(users);
    struct deferred_payload *payload =
        new_deferred(rail, slice, &rail->receiving.expansion, is_user);
    if (is_user)
        use_count_release(users);
    if (!payload)
        return error_no_memory(error);
    rail->receiving.slice = slice;
    slice->is_copying = true;
    deferred_queue_incoming(&rail->rail, payload);
    return is_buffered ? buffered_accept(&rail->rail, payload) : PYXFER_OK;
}

static pyxfer_status receive_data(struct outgoing_rail *rail, bool is_buffered, struct error *error)
{
    struct slice *slice = oldest_unanswered(rail);
    if (!slice || slice->transfer->writes || rail->receiving.slice ||
        (is_buffered && !slice->is_on_device))
        return wire_violation(error, "data that nobody asked for");
    if (slice->is_on_device || slice->is_in_file)
        return receive_deferred(rail, slice, is_buffered, error);
    struct use_count *users = &slice->transfer->handle.users;
    /* If the count is closed, the payload finds it so too, and never looks at the spans. */
    if (use_count_acquire(users)) {
        bool expanded = expand(slice, &rail->receiving.expansion);
        use_count_release(users);
        if (!expanded)
            return error_no_memory(error);
    }
    begin_payload(&rail->rail.in.payload, &rail->receiving, slice);
    return PYXFER_OK;
}

static pyxfer_status receive_ack(struct outgoing_rail *rail, struct bytes body, struct error *error)
{
    struct slice *slice = oldest_unanswered(rail);
    struct reader in = reader_of(body);
    struct error outcome;
    get_outcome(&in, &outcome);
    if (in.failed || !slice || slice == rail->sending.slice ||
        (!outcome.status && !slice->transfer->writes && slice != rail->receiving.slice))
        return wire_violation(error, "an acknowledgement of bytes that never crossed");
    rail->receiving.slice = NULL;
    slice->is_off_wire = slice->is_copying;
    domain_lock(rail->rail.task.domain);
    if (!slice->is_copying)
        schedule_complete(rail, slice, outcome.status ? &outcome : NULL);
    else if (outcome.status)
        transfer_end(slice->transfer, &outcome);
    domain_unlock(rail->rail.task.domain);
    return PYXFER_OK;
}

pyxfer_status request_receive_frame(struct rail *base, struct frame_header header,
                                    struct bytes body)
{
    struct outgoing_rail *rail = outgoing_rail_of(base);
    switch (header.type) {
    case FRAME_ACK:
        return receive_ack(rail, body, &base->connection->error);
    case FRAME_DATA:
        return receive_data(rail, header.flags & FRAME_BUFFERED, &base->connection->error);
    case FRAME_HEARTBEAT:
    case FRAME_MESSAGE: /* only initiators move one-sided bytes, so there are none to count */
        return session_receive_frame(&rail->member, header, body, &(struct traffic){0});
    default:
        return wire_violation(&base->connection->error, "a frame that has no place here");
    }
}

/* Returns how many of the slices that the NIC has finished need nothing more of the GPU's driver,
 * or -1. */
static int confirm_reaped(struct outgoing_rail *rail)
{
    struct devices *devices = rail->rail.context->devices;
    if (!rail->confirming) {
        bool needs_flush = false;
        const struct list *node = rail->load.posted.next;
        for (rail->ticket = 0; rail->confirming < rail->reaped; rail->confirming++) {
            const struct slice *slice = CONTAINER_OF(node, struct slice, node);
            needs_flush |= slice->needs_local_flush;
            rail->ticket = MAX(rail->ticket, slice->transfer->page_check);
            node = node->next;
        }
        if (needs_flush)
            rail->ticket = device_ask(devices, DEVICE_FLUSH);
        if (rail->ticket)
            rail->rail.deferred.last_progress = clock_now();
    }
    pyxfer_status status = rail->ticket
                               ? device_poll(devices, rail->ticket, &rail->rail.connection->error)
                               : PYXFER_OK;
    rail->rail.deferred.is_waiting |= status == PYXFER_PENDING;
    if (status)
        return status == PYXFER_PENDING ? 0 : -1;
    int count = rail->confirming;
    rail->reaped -= count;
    rail->confirming = 0;
    return count;
}

static int reap_posted(struct outgoing_rail *rail)
{
    struct rail *base = &rail->rail;
    int count = list_empty(&rail->load.posted) ? 0 : base->connection->ops->reap(base->connection);
    if (count < 0 || !(rail->reaped += count))
        return count;
    atomic_store_explicit(&base->has_received, true, memory_order_relaxed);
    if ((count = confirm_reaped(rail)) <= 0)
        return count;
    base->task.has_worked = true;
    struct one_sided_bytes *unreported = &rail->member.unreported;
    domain_lock(base->task.domain);
    for (int i = 0; i < count; i++) {
        struct slice *slice = CONTAINER_OF(rail->load.posted.next, struct slice, node);
        *(slice->transfer->writes ? &unreported->written : &unreported->read) +=
            slice->extent.bytes;
        transfer_release_memory(slice->transfer);
        /* The NIC may have used old pages. If it has, the next try is staged. */
        if (slice->is_on_device && slice->remaps != device_remap_count(base->context->devices))
            schedule_drop(rail, slice);
        else
            schedule_complete(rail, slice, NULL);
    }
    domain_unlock(base->task.domain);
    return 1;
}

int request_reap(struct rail *base)
{
    int collected = base->deferred.own.payload_count ? deferred_collect_own(base) : 0;
    int reaped = collected < 0 ? -1 : reap_posted(outgoing_rail_of(base));
    return reaped ? reaped : collected;
}
