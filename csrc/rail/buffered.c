#include "rail/rail.h"

#include <string.h>

_Static_assert(MAX_OUTGOING_DEFERRED <= MAX_BUFFER_REQUESTS, "each makes one");

static bool fits_buffer(struct piece_cursor pieces)
{
    pieces_skip(&pieces, COPY_MAX_PIECES, GPU_BUFFER_BYTES);
    return !pieces.bytes;
}

static struct iovec bytes_of(const struct deferred_payload *payload)
{
    return (struct iovec){payload->buffered.buffer->address + payload->buffered.skew,
                          payload->bytes};
}

static void release_buffer(struct buffered *buffered)
{
    buffer_release(buffered->buffer);
    buffered->buffer = NULL;
}

/* ---------------------------------------------------------------------------------- sending */

void buffered_choose(struct rail *rail, struct deferred_payload *payload, const uint8_t *far_gpu)
{
    struct connection *connection = rail->connection;
    struct buffered *buffered = &payload->buffered;
    if (connection->ops->find_buffers)
        buffered->buffers =
            connection->ops->find_buffers(connection, payload->unlisted.run->memory->location.uuid);
    if (!buffered->buffers || !fits_buffer(payload->unlisted))
        return;
    buffered->stage = BUFFERED_WAITING;
    buffered->skew = staging_skew(&payload->unlisted);
    memcpy(buffered->far_gpu, far_gpu, sizeof buffered->far_gpu);
}

/* From now on it is a staged payload, which also ends it if it has failed. */
static void give_up(struct buffered *buffered)
{
    release_buffer(buffered);
    buffered->stage = BUFFERED_NOT;
}

static void start_gathering(struct rail *rail, struct deferred_payload *payload)
{
    struct rail_buffers *own = &rail->gpu.buffers;
    struct buffered *buffered = &payload->buffered;
    struct buffer_pool *pool = &buffered->buffers->outgoing;
    if (!deferred_acquire(payload)) {
        give_up(buffered);
        return;
    }
    pyxfer_status status =
        buffered->buffer ? PYXFER_OK : buffer_take(pool, &own->sender, &buffered->buffer);
    if (!status)
        status = copy_take(rail->context->devices, &pool->memory.location, &own->gatherer,
                           &buffered->copy, &(struct error){0});
    if (status) {
        deferred_release(payload);
        if (status != PYXFER_PENDING)
            give_up(buffered); /* if the GPU has failed, staging will find that too */
        return;
    }
    struct piece_cursor pieces = payload->unlisted;
    staging_list(buffered->copy, &pieces, bytes_of(payload), true);
    copy_start(buffered->copy);
    buffered->stage = BUFFERED_GATHERING;
}

static void poll_gathering(struct rail *rail, struct deferred_payload *payload)
{
    struct buffered *buffered = &payload->buffered;
    if (!gpu_copy_poll(rail, payload, buffered->copy))
        return;
    copy_release(buffered->copy);
    buffered->stage = BUFFERED_GATHERED;
}

static void finish(struct buffered *buffered)
{
    release_buffer(buffered);
    buffered->stage = BUFFERED_DONE;
}

/* Both return -1 if the connection has failed. */
static int start_writing(struct connection *connection, struct deferred_payload *payload)
{
    struct buffered *buffered = &payload->buffered;
    if (deferred_has_failed(payload)) {
        finish(buffered);
        return 0;
    }
    int posted = connection->ops->write_buffer(connection, buffered->buffers, bytes_of(payload),
                                               &buffered->far_buffer, &buffered->ticket);
    buffered->stage = posted ? BUFFERED_WRITING : BUFFERED_GRANTED;
    return posted;
}

static int poll_writing(struct connection *connection, struct buffered *buffered)
{
    int has_written = connection->ops->has_written(connection, buffered->ticket);
    if (has_written > 0)
        finish(buffered);
    return has_written;
}

static int advance_payloads(struct rail *rail)
{
    bool is_in_line = false, awaits_nic = false;
    LIST_EACH (payload, &rail->deferred.out.payloads, struct deferred_payload, node) {
        struct buffered *buffered = &payload->buffered;
        enum buffered_stage before = buffered->stage;
        if (before == BUFFERED_WAITING && !is_in_line)
            start_gathering(rail, payload);
        else if (before == BUFFERED_GATHERING)
            poll_gathering(rail, payload);
        else if (before == BUFFERED_GRANTED && start_writing(rail->connection, payload) < 0)
            return -1;
        if (buffered->stage == BUFFERED_WRITING && !awaits_nic &&
            poll_writing(rail->connection, buffered) < 0)
            return -1;
        if (buffered->stage == BUFFERED_GATHERED && deferred_has_failed(payload))
            give_up(buffered);
        else if (buffered->stage == BUFFERED_ASKED && deferred_has_failed(payload))
            release_buffer(buffered);
        enum buffered_stage stage = buffered->stage;
        is_in_line |= stage == BUFFERED_WAITING;
        awaits_nic |= stage == BUFFERED_WRITING;
        rail->task.has_worked |= stage != before;
        /* The connection wakes the rail for an answer, and when the NIC has finished. */
        rail->deferred.is_waiting |= (stage && stage < BUFFERED_ASKED) || stage == BUFFERED_GRANTED;
    }
    if (!is_in_line) {
        buffer_leave_line(&rail->gpu.buffers.sender);
        copy_leave_line(&rail->gpu.buffers.gatherer);
    }
    return 0;
}

static void write_requests(struct rail *rail)
{
    struct writer *out = &rail->out.frames;
    LIST_EACH (payload, &rail->deferred.out.payloads, struct deferred_payload, node) {
        struct buffered *buffered = &payload->buffered;
        if (buffered->stage == BUFFERED_WAITING || buffered->stage == BUFFERED_GATHERING)
            return;
        if (buffered->stage != BUFFERED_GATHERED)
            continue;
        size_t start = frame_begin(out, FRAME_WANT_BUFFER, 0);
        put_raw(out, buffered->far_gpu, sizeof buffered->far_gpu);
        put_u8(out, buffered->skew);
        frame_end(out, start);
        buffered->stage = BUFFERED_ASKED;
    }
}

static pyxfer_status receive_answer(struct rail *rail, struct reader *in)
{
    LIST_EACH (payload, &rail->deferred.out.payloads, struct deferred_payload, node) {
        struct buffered *buffered = &payload->buffered;
        if (buffered->stage != BUFFERED_ASKED)
            continue;
        if (!in->rest.length) {
            give_up(buffered);
            return PYXFER_OK;
        }
        buffered->far_buffer.address = get_u64(in);
        buffered->far_buffer.key = get_u32(in);
        buffered->far_buffer.readable_address = get_u64(in);
        buffered->far_buffer.readable_key = get_u32(in);
        if (in->failed)
            break;
        buffered->stage = BUFFERED_GRANTED;
        return PYXFER_OK;
    }
    return wire_violation(&rail->connection->error,
                          "a buffer that is malformed, or was not asked for");
}

ssize_t buffered_send(struct rail *rail, struct deferred_payload *payload)
{
    if (payload->buffered.stage != BUFFERED_DONE)
        return 0;
    struct writer *out = &rail->out.frames;
    if (deferred_has_failed(payload)) {
        frame_end(out, frame_begin(out, FRAME_RETURN_BUFFER, 0));
    } else {
        frame_add_flags(&payload->frame, 0, FRAME_BUFFERED);
        put_raw(out, payload->frame.data, payload->frame.length);
        deferred_begin(rail, payload);
    }
    return deferred_end(rail, &rail->deferred.out, payload) ? -1 : 1;
}

/* -------------------------------------------------------------------------------- receiving */

static pyxfer_status receive_request(struct rail *rail, struct reader *in)
{
    struct rail_buffers *own = &rail->gpu.buffers;
    const uint8_t *gpu = reader_take(in, UUID_BYTES);
    uint8_t skew = get_u8(in);
    if (in->failed || skew >= COPY_ALIGNMENT || own->request_count == MAX_BUFFER_REQUESTS)
        return wire_violation(&rail->connection->error,
                              "a malformed request for a buffer, or too many");
    own->requests[own->request_count++] = (struct buffer_request){
        rail->connection->ops->find_buffers(rail->connection, gpu), NULL, skew};
    return PYXFER_OK;
}

static void decide_requests(struct rail *rail)
{
    struct rail_buffers *own = &rail->gpu.buffers;
    for (; own->decided < own->request_count; own->decided++) {
        struct buffer_request *request = &own->requests[own->decided];
        if (request->buffers && buffer_take(&request->buffers->incoming, &own->receiver,
                                            &request->buffer) == PYXFER_PENDING)
            break;
    }
    rail->deferred.is_waiting |= own->decided < own->request_count;
}

static struct buffer_request remove_request(struct rail_buffers *own, unsigned index)
{
    struct buffer_request *at = &own->requests[index], request = *at;
    memmove(at, at + 1, (--own->request_count - index) * sizeof *at);
    own->decided--;
    own->answered--;
    return request;
}

static void write_answers(struct rail *rail)
{
    struct rail_buffers *own = &rail->gpu.buffers;
    struct writer *out = &rail->out.frames;
    while (own->answered < own->decided) {
        const struct buffer_request *request = &own->requests[own->answered++];
        size_t start = frame_begin(out, FRAME_BUFFER, 0);
        if (request->buffer) {
            struct buffer_keys keys = rail->connection->ops->describe_buffer(
                rail->connection, request->buffers, request->buffer->address + request->skew);
            put_u64(out, keys.address);
            put_u32(out, keys.key);
            put_u64(out, keys.readable_address);
            put_u32(out, keys.readable_key);
        } else {
            remove_request(own, own->answered - 1);
        }
        frame_end(out, start);
    }
}

pyxfer_status buffered_accept(struct rail *rail, struct deferred_payload *payload)
{
    struct rail_buffers *own = &rail->gpu.buffers;
    if (!own->answered)
        return wire_violation(&rail->connection->error,
                              "the use of a buffer that it was not given");
    struct buffer_request request = remove_request(own, 0);
    if (payload)
        payload->buffered = (struct buffered){.buffer = request.buffer, .skew = request.skew};
    else
        buffer_release(request.buffer);
    return PYXFER_OK;
}

/* The caller is a user of the memory, and this hands that on or ends it. */
static pyxfer_status start_scattering(struct rail *rail, struct deferred_payload *payload)
{
    struct rail_gpu *gpu = &rail->gpu;
    const struct location *location = &payload->buffered.buffer->pool->memory.location;
    if (!fits_buffer(payload->unlisted) ||
        memcmp(location->uuid, payload->unlisted.run->memory->location.uuid,
               sizeof location->uuid) != 0) {
        deferred_release(payload);
        return wire_violation(&rail->connection->error, "a slice that does not fit its buffer");
    }
    if (rail->deferred.in.copy_count == MAX_GPU_COPIES || !gpu_intake_take_copy(&gpu->intake)) {
        deferred_release(payload);
        payload->outcome = gpu->intake.failure;
        return payload->outcome.status ? PYXFER_OK : PYXFER_PENDING;
    }
    staging_list(gpu->intake.copy, &payload->unlisted, bytes_of(payload), false);
    copy_flush_first(gpu->intake.copy);
    gpu_copies_add(&rail->deferred.in, payload, gpu->intake.copy);
    gpu->intake.copy = NULL;
    rail->deferred.is_waiting = true;
    return PYXFER_OK;
}

ssize_t buffered_receive(struct rail *rail, struct deferred_payload *payload)
{
    pyxfer_status status = deferred_acquire(payload) ? start_scattering(rail, payload) : 0;
    rail->in.is_held = status == PYXFER_PENDING;
    if (status)
        return rail->in.is_held ? 0 : -1;
    gpu_drop_intake(rail);
    payload->left = 0;
    rail->in.reading = READING_HEADER;
    return 1;
}

/* ------------------------------------------------------------------------------- both ways */

int buffered_advance(struct rail *rail)
{
    decide_requests(rail);
    return advance_payloads(rail);
}

void buffered_write_frames(struct rail *rail)
{
    write_answers(rail);
    write_requests(rail);
}

pyxfer_status buffered_receive_frame(struct rail *rail, enum frame_type type, struct bytes body)
{
    struct reader in = reader_of(body);
    if (type == FRAME_WANT_BUFFER)
        return receive_request(rail, &in);
    return type == FRAME_BUFFER ? receive_answer(rail, &in) : buffered_accept(rail, NULL);
}

bool buffered_stop(struct rail *rail)
{
    struct rail_buffers *own = &rail->gpu.buffers;
    buffer_leave_line(&own->sender);
    buffer_leave_line(&own->receiver);
    copy_leave_line(&own->gatherer);
    bool is_idle = true;
    LIST_EACH (payload, &rail->deferred.out.payloads, struct deferred_payload, node) {
        if (payload->buffered.stage == BUFFERED_GATHERING)
            poll_gathering(rail, payload);
        is_idle &= payload->buffered.stage != BUFFERED_GATHERING;
    }
    return is_idle;
}

void buffered_end_payload(struct rail *rail, struct deferred_payload *payload)
{
    if (payload->buffered.stage == BUFFERED_WRITING)
        list_append(&rail->gpu.buffers.with_nic, &payload->buffered.buffer->node);
    else
        buffer_release(payload->buffered.buffer);
    payload->buffered = (struct buffered){0};
}

void buffered_free(struct rail *rail)
{
    struct rail_buffers *own = &rail->gpu.buffers;
    while (!list_empty(&own->with_nic))
        buffer_release(CONTAINER_OF(list_pop(&own->with_nic), struct gpu_buffer, node));
    while (own->request_count)
        buffer_release(own->requests[--own->request_count].buffer);
}
