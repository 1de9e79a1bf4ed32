/* The initiator's side of a slice: through the stream, or straight to the NIC. */
#include "core/schedule.h"

/* A transfer this large would only push everything else out of the cache. */
#define STREAMING_BYTES (2 * MIB)

static bool is_streaming(const struct transfer *transfer)
{
    return transfer->batch.bytes >= STREAMING_BYTES;
}

/* Call it inside the transfer's gate, which also keeps the batch alive. */
static bool expand(const struct slice *slice, struct flow *flow)
{
    const struct transfer *transfer = slice->transfer;
    if (!batch_expand(&transfer->batch, slice->extent, slice->pieces, &flow->expansion))
        return false;
    flow->expansion.pieces.writes = transfer->writes;
    flow->expansion.pieces.local.streaming = is_streaming(transfer);
    return true;
}

static void begin_payload(struct slice *slice, struct flow *flow)
{
    flow->slice = slice;
    flow->payload.left = slice->extent.bytes;
    flow->payload.spans = flow->expansion.pieces.local;
    flow->payload.withdrawn = false;
    flow->payload.gates[0] = &slice->transfer->handle.gate;
    flow->payload.gate_count = 1;
}

static void stream(struct rail *rail, struct slice *slice)
{
    const struct transfer *transfer = slice->transfer;
    const struct pieces *pieces = &rail->outgoing.expansion.pieces;
    struct writer *out = &rail->out;
    size_t start = frame_begin(out, transfer->writes ? FRAME_WRITE : FRAME_READ,
                               is_streaming(transfer) ? FRAME_STREAMING : 0);
    descriptors_write_head(out, transfer->grant.key, slice->expires, slice->extent.bytes,
                           pieces->group_count);
    const struct iovec *first = pieces->local.next;
    for (size_t i = 0; i < pieces->group_count; i++) {
        const struct iovec *end = pieces->local.groups[i].end;
        descriptors_write_group(out, CONTAINER_OF(pieces->remotes[i], struct region, remote)->key,
                                pieces->remote_offsets + (first - pieces->local.next), first,
                                (size_t)(end - first));
        first = end;
    }
    if (transfer->writes) {
        rail_end_payload_frame(rail, start);
        begin_payload(slice, &rail->outgoing);
    } else {
        frame_end(out, start);
    }
}

static pyxfer_status note_posting(struct rail *rail, struct slice *slice, enum posting result)
{
    rail->posting = result == POST_PARTLY ? slice : NULL;
    slice->needs_flush = rail->outgoing.expansion.pieces.needs_flush;
    rail->worked |= result == POST_DONE;
    return result == POST_FAILED ? rail->pipe->error.status : PYXFER_OK;
}

pyxfer_status request_post(struct rail *rail)
{
    return note_posting(rail, rail->posting,
                        rail->pipe->ops->post(rail->pipe, &rail->outgoing.expansion.pieces));
}

pyxfer_status request_start(struct rail *rail, struct slice *slice)
{
    struct pyxfer_engine *engine = rail->engine;
    struct pipe *pipe = rail->pipe;
    struct gate *gate = &slice->transfer->handle.gate;
    if (!gate_enter(gate)) {
        engine_lock(engine);
        schedule_drop(rail, slice);
        engine_unlock(engine);
        return PYXFER_OK;
    }
    rail->worked = true;
    if (!expand(slice, &rail->outgoing)) {
        engine_leave_gate(engine, gate);
        return error_no_memory(&pipe->error);
    }
    enum posting result =
        pipe->ops->post ? pipe->ops->post(pipe, &rail->outgoing.expansion.pieces) : POST_DECLINED;
    if (result == POST_DECLINED) {
        stream(rail, slice);
        engine_leave_gate(engine, gate);
        return PYXFER_OK;
    }
    /* The NIC stays inside the gate until the slice is reaped or the pipe is closed. */
    engine_lock(engine);
    list_move(&rail->posted, &slice->node);
    engine_unlock(engine);
    return note_posting(rail, slice, result);
}

pyxfer_status request_receive_data(struct rail *rail)
{
    struct slice *slice = LIST_FRONT(&rail->streamed, struct slice, node);
    if (!slice || slice->transfer->writes || rail->incoming.slice)
        return wire_violation(&rail->pipe->error, "data that nobody asked for");
    struct gate *gate = &slice->transfer->handle.gate;
    /* If the gate is closed, the payload finds it so too, and never looks at the spans. */
    if (gate_enter(gate)) {
        bool expanded = expand(slice, &rail->incoming);
        engine_leave_gate(rail->engine, gate);
        if (!expanded)
            return error_no_memory(&rail->pipe->error);
    }
    begin_payload(slice, &rail->incoming);
    return PYXFER_OK;
}

pyxfer_status request_receive_ack(struct rail *rail, struct bytes body)
{
    struct slice *slice = LIST_FRONT(&rail->streamed, struct slice, node);
    struct reader in = reader_of(body);
    struct error outcome;
    get_outcome(&in, &outcome);
    if (in.failed || !slice || slice == rail->outgoing.slice ||
        (!outcome.status && !slice->transfer->writes && slice != rail->incoming.slice))
        return wire_violation(&rail->pipe->error, "an acknowledgement of bytes that never crossed");
    rail->incoming.slice = NULL;
    engine_lock(rail->engine);
    schedule_complete(rail, slice, outcome.status ? &outcome : NULL);
    engine_unlock(rail->engine);
    return PYXFER_OK;
}

int request_reap(struct rail *rail)
{
    int count = rail->pipe->ops->reap(rail->pipe);
    if (count <= 0)
        return count;
    rail->worked = true;
    atomic_store_explicit(&rail->heard, true, memory_order_relaxed);
    engine_lock(rail->engine);
    for (int i = 0; i < count; i++) {
        struct slice *slice = CONTAINER_OF(rail->posted.next, struct slice, node);
        *(slice->transfer->writes ? &rail->unseen.written : &rail->unseen.read) +=
            slice->extent.bytes;
        bool drained = gate_leave(&slice->transfer->handle.gate);
        schedule_complete(rail, slice, NULL);
        if (drained)
            engine_settle(rail->engine);
    }
    engine_unlock(rail->engine);
    return 1;
}
