/* Sending payloads from GPU memory. A frame goes only once its payload is ready to follow, so that
 * heartbeats never wait behind the GPU, and a payload that fails by then takes no room. */
#include "rail/rail.h"

#include <stdlib.h>
#include <string.h>

/* What has been packed this long and is still unsent moves to ordinary memory, so that a slow or
 * frozen peer keeps no pinned buffer: the first if others wait for one. */
#define WANTED_BUFFER_TIME (2 * MILLISECOND)
#define BUFFER_TIME (100 * MILLISECOND)

static void spill(struct gpu_copy *packed)
{
    if (packed->is_running || !packed->copy)
        return;
    if (!packed->payload->outcome.status) {
        if (!(packed->spilled = malloc(packed->unsent.iov_len)))
            return;
        packed->unsent.iov_base =
            memcpy(packed->spilled, packed->unsent.iov_base, packed->unsent.iov_len);
    }
    copy_release(packed->copy);
    packed->copy = NULL;
}

/* Returns false if it has to wait. */
static bool pack_some(struct rail *rail, struct deferred_payload *payload)
{
    struct rail_gpu *gpu = &rail->gpu;
    if (rail->deferred.out.copy_count == MAX_GPU_COPIES)
        return false;
    if (!deferred_acquire(payload))
        return true;
    struct copy *copy = NULL;
    struct error error;
    pyxfer_status status =
        copy_take(rail->context->devices, &payload->unlisted.run->memory->location, &gpu->packer,
                  &copy, &error);
    if (!status) {
        struct iovec packed = staging_pack(copy, &payload->unlisted);
        gpu_copies_add(&rail->deferred.out, payload, copy)->unsent = packed;
        rail->deferred.is_waiting = true;
        return true;
    }
    deferred_release(payload);
    if (status != PYXFER_PENDING) {
        payload->outcome = error;
        return true;
    }
    rail->deferred.is_waiting |=
        !gpu->packer.held || payload == deferred_first(&rail->deferred.out);
    /* Its frame waits for all of it, so what it has packed would not leave by itself. */
    for (unsigned i = 0;
         i < rail->deferred.out.copy_count && payload == deferred_first(&rail->deferred.out); i++)
        spill(&rail->deferred.out.copies[i]);
    return false;
}

void gpu_pack(struct rail *rail)
{
    struct deferred_queue *queue = &rail->deferred.out;
    if (rail->connection->ops->send_gpu)
        return;
    gpu_copies_poll(rail, queue);
    for (struct gpu_copy *at = queue->copies; at < queue->copies + queue->copy_count; at++)
        if (!at->is_running && at->copy &&
            clock_now() - at->ended > (copy_is_wanted(at->copy) ? WANTED_BUFFER_TIME : BUFFER_TIME))
            spill(at);
    LIST_EACH (payload, &queue->payloads, struct deferred_payload, node) {
        enum buffered_stage stage = payload->buffered.stage;
        if (stage && stage < BUFFERED_GRANTED)
            break; /* it may yet be staged, and copies keep their payloads' order */
        while (!stage && payload->unlisted.bytes && !payload->outcome.status)
            if (!pack_some(rail, payload))
                return;
    }
    copy_leave_line(&rail->gpu.packer);
}

/* A payload's copies are the first in the queue. */
static bool is_packing(const struct deferred_queue *queue, const struct deferred_payload *payload)
{
    for (unsigned i = 0; i < payload->copies; i++)
        if (queue->copies[i].is_running)
            return true;
    return false;
}

static ssize_t send_staged(struct rail *rail, struct deferred_payload *payload)
{
    struct deferred_queue *queue = &rail->deferred.out;
    bool has_failed = deferred_has_failed(payload);
    if (has_failed && is_packing(queue, payload))
        return 0;
    while (has_failed && payload->copies)
        gpu_copies_remove(queue, queue->copies);
    if (!payload->has_begun) {
        if (has_failed)
            return deferred_end(rail, queue, payload) ? -1 : 1;
        if (is_packing(queue, payload) ||
            (payload->unlisted.bytes && payload->copies < MAX_GPU_COPIES))
            return 0;
        deferred_begin(rail, payload);
    }
    ssize_t sent = 0;
    if (payload->frame_sent < payload->frame.length) {
        sent = deferred_send_frame(rail, payload);
    } else if (has_failed || (payload->copies && !queue->copies->is_running)) {
        sent = has_failed ? payload_move_padding(rail->connection, payload->left, true)
                          : deferred_send_span(rail, &queue->copies->unsent);
        payload->left -= (uint64_t)MAX(sent, 0);
        if (!has_failed && !queue->copies->unsent.iov_len)
            gpu_copies_remove(queue, queue->copies);
    } else {
        return 0;
    }
    return deferred_note_sent(rail, payload, sent);
}

bool gpu_stop_preparing(struct rail *rail)
{
    struct rail_gpu *gpu = &rail->gpu;
    if (!gpu->is_preparing)
        return true;
    if (!rail->connection->ops->send_gpu(rail->connection, (struct bytes){0}, NULL, NULL))
        return false;
    gpu->is_preparing = false;
    deferred_release(deferred_first(&rail->deferred.out));
    return true;
}

/* The connection takes the frame and the payload at once, or neither. */
static ssize_t send_by_reference(struct rail *rail, struct deferred_payload *payload)
{
    struct rail_gpu *gpu = &rail->gpu;
    struct connection *connection = rail->connection;
    int sent = 0;
    if (gpu->is_preparing ? !deferred_has_failed(payload)
                          : (gpu->is_preparing = deferred_acquire(payload)))
        sent = connection->ops->send_gpu(connection, writer_bytes(&payload->frame),
                                         &payload->unlisted, &payload->outcome);
    if (sent < 0)
        return -1;
    if ((!sent && !payload->outcome.status) || !gpu_stop_preparing(rail)) {
        rail->deferred.is_waiting = true;
        return 0;
    }
    if (sent)
        deferred_begin(rail, payload);
    size_t bytes = payload->frame.length;
    return deferred_end(rail, &rail->deferred.out, payload) ? -1 : (ssize_t)bytes;
}

ssize_t gpu_send(struct rail *rail, struct deferred_payload *payload)
{
    return payload->buffered.stage           ? buffered_send(rail, payload)
           : rail->connection->ops->send_gpu ? send_by_reference(rail, payload)
                                             : send_staged(rail, payload);
}
