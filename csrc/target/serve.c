#include "target/serve.h"

#include "target/arrival.h"

#include <string.h>

#define MAX_QUEUED_REPLY_BYTES (128 * MIB)

/* Holds the grant and the regions, and lists their use counts. */
static pyxfer_status hold(struct target *target, const struct descriptors *slice,
                          struct served_slice *served, struct payload *payload)
{
    if (slice->grant) {
        served->arrival = arrival_hold(target, slice->grant);
        if (!served->arrival)
            return error_revoked(&served->outcome);
        payload->use_counts[payload->use_count_count++] = &served->arrival->users;
    }
    struct context *context = target->context;
    pthread_rwlock_rdlock(&context->regions_lock);
    for (size_t i = 0; i < slice->group_count; i++) {
        struct region *region = table_find_key(&context->regions, slice->groups[i].key);
        if (!region)
            break;
        served->regions[served->region_count++] = region_hold(region);
        if (!i || region != served->regions[i - 1])
            payload->use_counts[payload->use_count_count++] = &region->users;
    }
    pthread_rwlock_unlock(&context->regions_lock);
    return served->region_count < slice->group_count ? error_revoked(&served->outcome) : PYXFER_OK;
}

static void release(struct served_slice *served)
{
    while (served->region_count)
        region_release(served->regions[--served->region_count]);
    if (served->arrival)
        handle_release(served->arrival);
    served->arrival = NULL;
}

static pyxfer_status check_regions(uint32_t access, struct served_slice *served)
{
    const struct location *location = &served->regions[0]->local.location;
    for (size_t i = 0; i < served->region_count; i++) {
        const struct region *region = served->regions[i];
        if (!(region->access & access))
            return error_set(&served->outcome, PYXFER_DENIED, "the peer's region forbids this");
        if (memcmp(&region->local.location, location, sizeof *location) != 0)
            return error_set(&served->outcome, PYXFER_INVALID, "a slice mixes kinds of memory");
    }
    return PYXFER_OK;
}

static pyxfer_status out_of_range(struct served_slice *served, size_t group)
{
    return error_set(&served->outcome, PYXFER_OUT_OF_RANGE, "a piece lies outside the peer's %s",
                     region_label(served->regions[group]).text);
}

static pyxfer_status out_of_memory(struct served_slice *served)
{
    return error_set(&served->outcome, PYXFER_NO_MEMORY, "the peer is out of memory");
}

static pyxfer_status locate(const struct descriptors *slice, struct served_slice *served,
                            struct spans *spans)
{
    struct expansion *expansion = &served->expansion;
    expansion->spans.length = 0;
    struct iovec *next = writer_extend(&expansion->spans, slice->piece_count * sizeof *next);
    if (!next) {
        writer_free(&expansion->spans);
        return out_of_memory(served);
    }
    *spans = (struct spans){.next = next,
                            .count = slice->piece_count,
                            .bytes = slice->bytes,
                            .groups = expansion->groups};
    for (size_t i = 0; i < slice->group_count; i++) {
        const struct memory *memory = &served->regions[i]->local;
        if (!descriptors_locate(&slice->groups[i], memory, next))
            return out_of_range(served, i);
        next += slice->groups[i].count;
        expansion->groups[i] = (struct span_group){memory, next};
    }
    return PYXFER_OK;
}

/* The runs point at the offsets as they came, in a copy of the body that the listing keeps. */
static pyxfer_status list(const struct descriptors *slice, struct bytes body,
                          struct served_slice *served, struct listing *listing)
{
    listing->runs.length = listing->numbers.length = 0;
    struct piece_run *runs = writer_extend(&listing->runs, slice->group_count * sizeof *runs);
    put_raw(&listing->numbers, body.data, body.length);
    if (!runs || listing->numbers.failed) {
        listing_free(listing);
        return out_of_memory(served);
    }
    for (size_t i = 0; i < slice->group_count; i++) {
        const struct piece_group *group = &slice->groups[i];
        const uint8_t *kept = listing->numbers.data;
        runs[i] = (struct piece_run){
            .memory = &served->regions[i]->local,
            .stride = 1,
            .indexes = (const void *)(kept + (group->offsets - body.data)),
            .lengths = group->lengths ? (const void *)(kept + (group->lengths - body.data)) : NULL,
            .count = group->count,
            .length = group->length,
        };
        if (!pieces_fit(&runs[i], runs[i].memory->length))
            return out_of_range(served, i);
    }
    return PYXFER_OK;
}

/* Makes a payload in GPU memory or files, which takes over all that `served` holds. NULL if the
 * slice is refused. */
static struct deferred_payload *defer(struct rail *rail, const struct descriptors *slice,
                                      struct bytes body, struct served_slice *served,
                                      const struct payload *held)
{
    struct deferred_payload *payload = deferred_new(rail);
    if (!payload) {
        out_of_memory(served);
        return NULL;
    }
    if (list(slice, body, served, &payload->listing)) {
        deferred_discard(rail, payload);
        return NULL;
    }
    payload->owner = served->arrival;
    payload->file.is_used = served->regions[0]->local.file;
    payload->bytes = slice->bytes;
    payload->expires = slice->expires;
    payload->use_count_count = held->use_count_count;
    memcpy(payload->use_counts, held->use_counts, held->use_count_count * sizeof *held->use_counts);
    served->arrival = NULL;
    served->region_count = 0;
    return payload;
}

/* No payload follows its frame, so it is answered at once. */
static pyxfer_status refuse_buffered(struct incoming_rail *rail)
{
    struct rail *base = &rail->rail;
    if (!rail->write.outcome.status)
        return wire_violation(&base->connection->error, "a GPU's buffer for host memory");
    return buffered_accept(base, NULL) ? base->connection->error.status
                                       : serve_payload_done(base, false);
}

/* Fails only for a malformed slice. One that is refused has the reason as its outcome. Answers keep
 * their order, so only deferred payloads may follow one that is under way: for others this is
 * PENDING.
 */
static pyxfer_status begin(struct incoming_rail *rail, struct frame_header header,
                           struct bytes body)
{
    struct rail *base = &rail->rail;
    bool is_write = header.type == FRAME_WRITE;
    struct served_slice *served = is_write ? &rail->write : &rail->read;
    struct payload *payload = is_write ? &base->in.payload : &base->out.payload;
    struct descriptors slice;
    if (descriptors_read(body, &slice, &base->connection->error))
        return base->connection->error.status;
    served->outcome.status = PYXFER_OK;
    payload->use_count_count = 0;
    struct deferred_payload *deferred = NULL;
    bool is_buffered = header.flags & FRAME_BUFFERED && base->connection->ops->find_buffers;
    if (!hold(rail->target, &slice, served, payload) &&
        !check_regions(is_write ? PYXFER_REMOTE_WRITE : PYXFER_REMOTE_READ, served) &&
        location_memory(&served->regions[0]->local.location) != PYXFER_HOST_MEMORY) {
        if (is_buffered && served->regions[0]->local.file)
            return wire_violation(&base->connection->error, "a GPU's buffer for a file");
        deferred = defer(base, &slice, body, served, payload);
    }
    if (deferred && is_write) {
        deferred_queue_incoming(base, deferred);
        if (is_buffered)
            return buffered_accept(base, deferred);
    } else if (deferred) {
        frame_end(&deferred->frame, frame_begin(&deferred->frame, FRAME_DATA, 0));
        deferred_queue_outgoing(base, deferred);
        if (is_buffered) /* the reader's GPU ends the body, which is never shorter than that */
            buffered_choose(base, deferred, body.data + body.length - UUID_BYTES);
    } else if ((is_write ? &base->deferred.in : &base->deferred.out)->payload_count) {
        release(served);
        return PYXFER_PENDING;
    } else if (is_write && is_buffered) {
        return refuse_buffered(rail);
    } else {
        payload->is_revoked = served->outcome.status || locate(&slice, served, &payload->spans);
        payload->expires = slice.expires;
        payload->spans.streaming = header.flags & FRAME_STREAMING;
        payload->left = served->bytes = slice.bytes;
    }
    return deferred && deferred->frame.failed ? error_no_memory(&base->connection->error)
                                              : PYXFER_OK;
}

static pyxfer_status count_reply(struct incoming_rail *rail)
{
    struct error *error = &rail->rail.connection->error;
    rail->rail.out.has_more = true;
    if (++rail->reply_count > MAX_RAIL_SLICES ||
        rail->replies.length - rail->replies_done > MAX_QUEUED_REPLY_BYTES)
        return wire_violation(error, "too many slices at once");
    return rail->replies.failed ? error_no_memory(error) : PYXFER_OK;
}

/* The part of a commit that takes the driver. The messages behind it wait, to keep their order. */
static pyxfer_status flush_if_asked(struct incoming_rail *rail, struct bytes message)
{
    struct devices *devices = rail->rail.context->devices;
    struct reader in = reader_of(message);
    get_u64(&in); /* its position: flushing for a repeat does no harm */
    bool commits = get_u8(&in) == MESSAGE_COMMIT;
    get_u64(&in);
    rail->flush.status = PYXFER_OK;
    if (!commits || !(get_u8(&in) & COMMIT_FLUSHES))
        return PYXFER_OK;
    if (!rail->flush_ticket) {
        rail->flush_ticket = device_ask(devices, DEVICE_FLUSH | DEVICE_CHECK_ALL);
        rail->rail.deferred.last_progress = clock_now();
    }
    if (device_poll(devices, rail->flush_ticket, &rail->flush) == PYXFER_PENDING)
        return PYXFER_PENDING;
    rail->flush_ticket = 0;
    return PYXFER_OK;
}

pyxfer_status serve_receive_frame(struct rail *base, struct frame_header header, struct bytes body)
{
    struct incoming_rail *rail = incoming_rail_of(base);
    if (header.type == FRAME_WRITE && rail_transport(base))
        return base->deferred.in.payload_count < MAX_RAIL_SLICES ? begin(rail, header, body)
                                                                 : PYXFER_PENDING;
    if (header.type == FRAME_READ && rail_transport(base)) {
        if (base->deferred.in.payload_count)
            return PYXFER_PENDING;
        put_raw(&rail->replies, &header, sizeof header);
        put_raw(&rail->replies, body.data, body.length);
        return count_reply(rail);
    }
    if (header.type == FRAME_MESSAGE && flush_if_asked(rail, body))
        return PYXFER_PENDING;
    if (header.type != FRAME_MESSAGE && header.type != FRAME_HEARTBEAT)
        return wire_violation(&base->connection->error, "a frame that has no place here");
    return session_receive_frame(&rail->member, header, body, &rail->traffic);
}

static pyxfer_status answer(struct incoming_rail *rail, const struct error *outcome, uint64_t bytes,
                            bool was_sent)
{
    struct rail *base = &rail->rail;
    if (rail_has_failed(base))
        return PYXFER_OK;
    struct traffic more = {.slices = !outcome->status, .errors = !!outcome->status};
    *(was_sent ? &more.bytes_sent : &more.bytes_received) = more.slices * bytes;
    nic_count(base->nic, &rail->traffic, &more, 0);

    /* A write's answer must wait behind those of earlier reads. */
    struct writer *out = was_sent ? &base->out.frames : &rail->replies;
    size_t start = frame_begin(out, FRAME_ACK, 0);
    put_outcome(out, outcome);
    frame_end(out, start);
    return was_sent ? PYXFER_OK : count_reply(rail);
}

pyxfer_status serve_deferred_done(struct rail *base, struct deferred_payload *payload,
                                  bool was_sent)
{
    const struct piece_run *runs = listing_runs(&payload->listing);
    for (size_t i = 0; i < listing_count(&payload->listing); i++)
        region_release(CONTAINER_OF(runs[i].memory, struct region, local));
    if (payload->owner)
        handle_release(payload->owner);
    return answer(incoming_rail_of(base), &payload->outcome, payload->bytes, was_sent);
}

pyxfer_status serve_payload_done(struct rail *base, bool was_sent)
{
    struct incoming_rail *rail = incoming_rail_of(base);
    struct served_slice *served = was_sent ? &rail->read : &rail->write;
    const struct payload *payload = was_sent ? &base->out.payload : &base->in.payload;
    if (payload->is_revoked && !served->outcome.status) {
        if (slice_has_expired(payload->expires))
            error_expired(&served->outcome);
        else
            error_revoked(&served->outcome);
    }
    release(served);
    return answer(rail, &served->outcome, served->bytes, was_sent);
}

static pyxfer_status serve_read(struct incoming_rail *rail, struct frame_header header,
                                struct bytes body)
{
    struct rail *base = &rail->rail;
    pyxfer_status status = begin(rail, header, body);
    if (status || !base->out.payload.left)
        return status;
    if (rail->read.outcome.status) {
        base->out.payload.left = 0;
        return serve_payload_done(base, true);
    }
    rail_end_payload_frame(base, frame_begin(&base->out.frames, FRAME_DATA, 0));
    return PYXFER_OK;
}

static pyxfer_status next_reply(struct incoming_rail *rail)
{
    struct writer *replies = &rail->replies;
    const uint8_t *frame = replies->data + rail->replies_done;
    struct frame_header header;
    memcpy(&header, frame, sizeof header);
    size_t size = sizeof header + header.body_length;
    unsigned deferred = rail->rail.deferred.out.payload_count;
    pyxfer_status status = PYXFER_PENDING;
    if (header.type == FRAME_READ && deferred < MAX_OUTGOING_DEFERRED) {
        status =
            serve_read(rail, header, (struct bytes){frame + sizeof header, header.body_length});
    } else if (header.type != FRAME_READ && !deferred) {
        put_raw(&rail->rail.out.frames, frame, size);
        status = PYXFER_OK;
    }
    if (status == PYXFER_PENDING) {
        rail->rail.out.has_more = false; /* the deferred payloads keep the rail going */
        return status;
    }
    rail->rail.out.has_more = --rail->reply_count;
    rail->replies_done += size;
    if (rail->replies_done > replies->length / 2) {
        replies->length -= rail->replies_done;
        memmove(replies->data, replies->data + rail->replies_done, replies->length);
        rail->replies_done = 0;
    }
    return status;
}

/* Messages and heartbeats go first, then one reply. */
int serve_next_output(struct rail *base)
{
    struct incoming_rail *rail = incoming_rail_of(base);
    if (task_is(&base->task, TASK_WOKEN)) {
        domain_lock(base->task.domain);
        if (!session_write_frames(&rail->member))
            task_clear(&base->task, TASK_WOKEN);
        domain_unlock(base->task.domain);
    }
    pyxfer_status status = rail->reply_count ? next_reply(rail) : PYXFER_PENDING;
    return status == PYXFER_PENDING ? 0 : status ? -1 : 1;
}

void serve_free(struct incoming_rail *rail)
{
    release(&rail->write);
    release(&rail->read);
    expansion_free(&rail->write.expansion);
    expansion_free(&rail->read.expansion);
    writer_free(&rail->replies);
}
