/* The target's side of a slice. It checks each one again, and trusts nothing from the wire. */
#include "core/arrival.h"
#include "core/rail.h"

#include <string.h>

#define MAX_QUEUED_REPLY_BYTES (128 * MIB)

static pyxfer_status withdrawn(struct error *error)
{
    return error_set(error, PYXFER_REVOKED, "the peer withdrew the region or the request");
}

/* Holds the grant and the regions, and lists their gates. */
static pyxfer_status hold(struct pyxfer_engine *engine, const struct descriptors *slice,
                          struct flow *flow)
{
    struct payload *payload = &flow->payload;
    if (slice->grant) {
        flow->arrival = arrival_hold(engine, slice->grant);
        if (!flow->arrival)
            return withdrawn(&flow->outcome);
        payload->gates[payload->gate_count++] = &flow->arrival->gate;
    }
    for (size_t i = 0; i < slice->group_count; i++) {
        struct region *region = table_find_key(&engine->regions, slice->groups[i].key);
        if (!region)
            return withdrawn(&flow->outcome);
        flow->regions[flow->region_count++] = region_hold(region);
        if (!i || region != flow->regions[i - 1])
            payload->gates[payload->gate_count++] = &region->gate;
    }
    return PYXFER_OK;
}

static pyxfer_status locate(const struct descriptors *slice, uint32_t access, struct flow *flow)
{
    struct expansion *expansion = &flow->expansion;
    expansion->spans.length = 0;
    struct iovec *next = writer_extend(&expansion->spans, slice->piece_count * sizeof *next);
    if (!next) {
        writer_free(&expansion->spans);
        return error_set(&flow->outcome, PYXFER_NO_MEMORY, "the peer is out of memory");
    }
    const struct place *place = &flow->regions[0]->local.place;
    flow->payload.spans = (struct spans){.next = next,
                                         .count = slice->piece_count,
                                         .bytes = slice->bytes,
                                         .groups = expansion->groups,
                                         .on_device = place->kind != PYXFER_HOST_MEMORY};
    for (size_t i = 0; i < slice->group_count; i++) {
        const struct region *region = flow->regions[i];
        if (!(region->access & access))
            return error_set(&flow->outcome, PYXFER_DENIED, "the peer's region forbids this");
        if (memcmp(&region->local.place, place, sizeof *place) != 0)
            return error_set(&flow->outcome, PYXFER_INVALID, "a slice mixes kinds of memory");
        if (!descriptors_locate(&slice->groups[i], &region->local, next))
            return error_set(&flow->outcome, PYXFER_OUT_OF_RANGE,
                             "a piece lies outside the peer's %s", region_label(region).text);
        next += slice->groups[i].count;
        expansion->groups[i] = (struct span_group){&region->local, next};
    }
    return PYXFER_OK;
}

/* Fails only for a malformed slice. One that is refused has its reason in the flow's outcome. */
static pyxfer_status begin(struct rail *rail, struct flow *flow, struct bytes body, unsigned flags,
                           uint32_t access)
{
    struct descriptors slice;
    if (descriptors_read(body, &slice, &rail->pipe->error))
        return rail->pipe->error.status;
    flow->outcome.status = PYXFER_OK;
    flow->payload.gate_count = 0;
    engine_lock(rail->engine);
    pyxfer_status status = hold(rail->engine, &slice, flow);
    engine_unlock(rail->engine);
    flow->payload.withdrawn = status || locate(&slice, access, flow);
    flow->payload.expires = slice.expires;
    flow->payload.spans.streaming = flags & FRAME_STREAMING;
    flow->payload.left = flow->bytes = slice.bytes;
    return PYXFER_OK;
}

static pyxfer_status count_reply(struct rail *rail)
{
    struct error *error = &rail->pipe->error;
    if (++rail->reply_count > MAX_RAIL_SLICES ||
        rail->replies.length - rail->replies_done > MAX_QUEUED_REPLY_BYTES)
        return wire_violation(error, "too many slices at once");
    return rail->replies.failed ? error_no_memory(error) : PYXFER_OK;
}

pyxfer_status serve_write(struct rail *rail, struct bytes body)
{
    return begin(rail, &rail->incoming, body, rail->header.flags, PYXFER_REMOTE_WRITE);
}

pyxfer_status serve_queue_read(struct rail *rail, struct bytes body)
{
    put_raw(&rail->replies, &rail->header, sizeof rail->header);
    put_raw(&rail->replies, body.data, body.length);
    return count_reply(rail);
}

void serve_release(struct flow *flow)
{
    while (flow->region_count)
        region_release(flow->regions[--flow->region_count]);
    if (flow->arrival)
        handle_release(flow->arrival);
    flow->arrival = NULL;
}

pyxfer_status serve_finish(struct rail *rail, struct flow *flow)
{
    bool is_write = flow == &rail->incoming;
    if (flow->payload.withdrawn && !flow->outcome.status) {
        if (payload_has_expired(&flow->payload))
            error_set(&flow->outcome, PYXFER_TIMED_OUT, "the slice had expired");
        else
            withdrawn(&flow->outcome);
    }
    serve_release(flow);
    struct traffic traffic = {.slices = !flow->outcome.status, .errors = !!flow->outcome.status};
    *(is_write ? &traffic.bytes_received : &traffic.bytes_sent) = traffic.slices * flow->bytes;
    engine_lock(rail->engine);
    rail_count(rail, &traffic);
    engine_unlock(rail->engine);

    /* A write's answer must wait behind those of earlier reads. */
    struct writer *out = is_write ? &rail->replies : &rail->out;
    size_t start = frame_begin(out, FRAME_ACK, 0);
    put_outcome(out, &flow->outcome);
    frame_end(out, start);
    return is_write ? count_reply(rail) : PYXFER_OK;
}

static pyxfer_status serve_read(struct rail *rail, struct bytes body, unsigned flags)
{
    struct flow *flow = &rail->outgoing;
    if (begin(rail, flow, body, flags, PYXFER_REMOTE_READ))
        return rail->pipe->error.status;
    if (flow->outcome.status) {
        flow->payload.left = 0;
        return serve_finish(rail, flow);
    }
    rail_end_payload_frame(rail, frame_begin(&rail->out, FRAME_DATA, 0));
    return PYXFER_OK;
}

pyxfer_status serve_next_reply(struct rail *rail)
{
    struct writer *replies = &rail->replies;
    const uint8_t *frame = replies->data + rail->replies_done;
    struct frame_header header;
    memcpy(&header, frame, sizeof header);
    size_t size = sizeof header + header.body_length;
    pyxfer_status status = PYXFER_OK;
    if (header.type == FRAME_READ)
        status = serve_read(rail, (struct bytes){frame + sizeof header, header.body_length},
                            header.flags);
    else
        put_raw(&rail->out, frame, size);
    rail->reply_count--;
    rail->replies_done += size;
    if (rail->replies_done > replies->length / 2) {
        replies->length -= rail->replies_done;
        memmove(replies->data, replies->data + rail->replies_done, replies->length);
        rail->replies_done = 0;
    }
    return status;
}
