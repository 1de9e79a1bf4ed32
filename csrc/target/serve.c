#include "target/serve.h"

#include "target/arrival.h"

#include <string.h>

#define MAX_QUEUED_REPLY_BYTES (128 * MIB)

static pyxfer_status revoked(struct error *error)
{
    return error_set(error, PYXFER_REVOKED, "the peer withdrew the region or the request");
}

/* Holds the grant and the regions, and lists their use counts. */
static pyxfer_status hold(struct target *target, const struct descriptors *slice,
                          struct served_slice *served, struct payload *payload)
{
    if (slice->grant) {
        served->arrival = arrival_hold(target, slice->grant);
        if (!served->arrival)
            return revoked(&served->outcome);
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
    return served->region_count < slice->group_count ? revoked(&served->outcome) : PYXFER_OK;
}

static void release(struct served_slice *served)
{
    while (served->region_count)
        region_release(served->regions[--served->region_count]);
    if (served->arrival)
        handle_release(served->arrival);
    served->arrival = NULL;
}

static pyxfer_status locate(const struct descriptors *slice, uint32_t access,
                            struct served_slice *served, struct spans *spans)
{
    struct expansion *expansion = &served->expansion;
    expansion->spans.length = 0;
    struct iovec *next = writer_extend(&expansion->spans, slice->piece_count * sizeof *next);
    if (!next) {
        writer_free(&expansion->spans);
        return error_set(&served->outcome, PYXFER_NO_MEMORY, "the peer is out of memory");
    }
    const struct place *place = &served->regions[0]->local.place;
    *spans = (struct spans){.next = next,
                            .count = slice->piece_count,
                            .bytes = slice->bytes,
                            .groups = expansion->groups,
                            .on_device = place->kind != PYXFER_HOST_MEMORY};
    for (size_t i = 0; i < slice->group_count; i++) {
        const struct region *region = served->regions[i];
        if (!(region->access & access))
            return error_set(&served->outcome, PYXFER_DENIED, "the peer's region forbids this");
        if (memcmp(&region->local.place, place, sizeof *place) != 0)
            return error_set(&served->outcome, PYXFER_INVALID, "a slice mixes kinds of memory");
        if (!descriptors_locate(&slice->groups[i], &region->local, next))
            return error_set(&served->outcome, PYXFER_OUT_OF_RANGE,
                             "a piece lies outside the peer's %s", region_label(region).text);
        next += slice->groups[i].count;
        expansion->groups[i] = (struct span_group){&region->local, next};
    }
    return PYXFER_OK;
}

/* Fails only for a malformed slice. One that is refused has the reason as its outcome. */
static pyxfer_status begin(struct incoming_rail *rail, struct frame_header header,
                           struct bytes body)
{
    bool is_write = header.type == FRAME_WRITE;
    struct served_slice *served = is_write ? &rail->write : &rail->read;
    struct payload *payload = is_write ? &rail->rail.in.payload : &rail->rail.out.payload;
    struct descriptors slice;
    if (descriptors_read(body, &slice, &rail->rail.pipe->error))
        return rail->rail.pipe->error.status;
    served->outcome.status = PYXFER_OK;
    payload->use_count_count = 0;
    payload->is_revoked = hold(rail->target, &slice, served, payload) ||
                          locate(&slice, is_write ? PYXFER_REMOTE_WRITE : PYXFER_REMOTE_READ,
                                 served, &payload->spans);
    payload->expires = slice.expires;
    payload->spans.streaming = header.flags & FRAME_STREAMING;
    payload->left = served->bytes = slice.bytes;
    return PYXFER_OK;
}

static pyxfer_status count_reply(struct incoming_rail *rail)
{
    struct error *error = &rail->rail.pipe->error;
    rail->rail.out.has_more = true;
    if (++rail->reply_count > MAX_RAIL_SLICES ||
        rail->replies.length - rail->replies_done > MAX_QUEUED_REPLY_BYTES)
        return wire_violation(error, "too many slices at once");
    return rail->replies.failed ? error_no_memory(error) : PYXFER_OK;
}

/* The part of a commit that may block, and so is done before the lock is taken. */
static void flush_if_asked(struct incoming_rail *rail, struct bytes message)
{
    struct reader in = reader_of(message);
    get_u64(&in); /* its position: flushing for a repeat does no harm */
    bool commits = get_u8(&in) == MESSAGE_COMMIT;
    get_u64(&in);
    rail->flush.status = PYXFER_OK;
    if (commits && get_u8(&in) & COMMIT_FLUSHES)
        device_flush_remote_writes(rail->rail.context->devices, &rail->flush);
}

pyxfer_status serve_receive_frame(struct rail *base, struct frame_header header, struct bytes body)
{
    struct incoming_rail *rail = incoming_rail_of(base);
    if (header.type == FRAME_WRITE && rail_transport(base))
        return begin(rail, header, body);
    if (header.type == FRAME_READ && rail_transport(base)) {
        put_raw(&rail->replies, &header, sizeof header);
        put_raw(&rail->replies, body.data, body.length);
        return count_reply(rail);
    }
    if (header.type == FRAME_MESSAGE)
        flush_if_asked(rail, body);
    else if (header.type != FRAME_HEARTBEAT)
        return wire_violation(&base->pipe->error, "a frame that has no place here");
    return session_receive_frame(&rail->member, header, body, &rail->traffic);
}

pyxfer_status serve_payload_done(struct rail *base, bool was_sent)
{
    struct incoming_rail *rail = incoming_rail_of(base);
    struct served_slice *served = was_sent ? &rail->read : &rail->write;
    const struct payload *payload = was_sent ? &base->out.payload : &base->in.payload;
    if (payload->is_revoked && !served->outcome.status) {
        if (payload_has_expired(payload))
            error_set(&served->outcome, PYXFER_TIMED_OUT, "the slice had expired");
        else
            revoked(&served->outcome);
    }
    release(served);
    struct traffic more = {.slices = !served->outcome.status, .errors = !!served->outcome.status};
    *(was_sent ? &more.bytes_sent : &more.bytes_received) = more.slices * served->bytes;
    nic_count(base->nic, &rail->traffic, &more, 0);

    /* A write's answer must wait behind those of earlier reads. */
    struct writer *out = was_sent ? &base->out.frames : &rail->replies;
    size_t start = frame_begin(out, FRAME_ACK, 0);
    put_outcome(out, &served->outcome);
    frame_end(out, start);
    return was_sent ? PYXFER_OK : count_reply(rail);
}

static pyxfer_status serve_read(struct incoming_rail *rail, struct frame_header header,
                                struct bytes body)
{
    struct rail *base = &rail->rail;
    if (begin(rail, header, body))
        return base->pipe->error.status;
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
    pyxfer_status status = PYXFER_OK;
    if (header.type == FRAME_READ)
        status =
            serve_read(rail, header, (struct bytes){frame + sizeof header, header.body_length});
    else
        put_raw(&rail->rail.out.frames, frame, size);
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
    return rail->reply_count && next_reply(rail) ? -1 : 0;
}

void serve_free(struct incoming_rail *rail)
{
    release(&rail->write);
    release(&rail->read);
    expansion_free(&rail->write.expansion);
    expansion_free(&rail->read.expansion);
    writer_free(&rail->replies);
}
