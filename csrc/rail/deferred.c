#include "rail/rail.h"

#include <stdlib.h>

/* A copy that need not wait ends within this many times `spin`, and is not worth sleeping for. */
#define SPINS 4
#define LEAST_PAUSE (20 * MICROSECOND)

void deferred_init(struct rail *rail)
{
    struct rail_gpu *gpu = &rail->gpu;
    list_init(&rail->deferred.in.payloads);
    list_init(&rail->deferred.out.payloads);
    list_init(&rail->deferred.own.payloads);
    list_init(&rail->deferred.spares);
    list_init(&gpu->buffers.with_nic);
    gpu->intake.devices = rail->context->devices;
}

struct deferred_payload *deferred_new(struct rail *rail)
{
    struct list *spares = &rail->deferred.spares;
    struct deferred_payload *payload =
        list_empty(spares) ? calloc(1, sizeof *payload)
                           : CONTAINER_OF(list_pop(spares), struct deferred_payload, node);
    if (!payload)
        return NULL;
    payload->expires = payload->use_count_count = payload->frame.length = payload->frame_sent = 0;
    payload->outcome.status = PYXFER_OK;
    payload->has_begun = payload->file.is_used = false;
    return payload;
}

/* Their arrays are large enough for malloc() to go to the kernel each time. */
void deferred_discard(struct rail *rail, struct deferred_payload *payload)
{
    list_append(rail->deferred.spares.next, &payload->node);
}

static void enqueue(struct rail *rail, struct deferred_queue *queue,
                    struct deferred_payload *payload)
{
    payload->left = payload->bytes;
    payload->unlisted = listing_cursor(&payload->listing, payload->bytes);
    list_append(&queue->payloads, &payload->node);
    queue->payload_count++;
    rail->deferred.last_progress = clock_now();
    if (payload->file.is_used)
        file_payload_start(rail, payload, queue == &rail->deferred.out);
}

void deferred_queue_outgoing(struct rail *rail, struct deferred_payload *payload)
{
    enqueue(rail, &rail->deferred.out, payload);
}

void deferred_queue_incoming(struct rail *rail, struct deferred_payload *payload)
{
    enqueue(rail, &rail->deferred.in, payload);
    payload->has_begun = true;
    rail->gpu.intake.pieces = payload->unlisted;
    rail->gpu.intake.failure.status = PYXFER_OK;
    rail->in.reading = READING_DEFERRED;
}

void deferred_begin(struct rail *rail, struct deferred_payload *payload)
{
    payload->has_begun = true;
    if (rail->ops->deferred_begins)
        rail->ops->deferred_begins(rail, payload);
}

pyxfer_status deferred_end(struct rail *rail, struct deferred_queue *queue,
                           struct deferred_payload *payload)
{
    list_remove(&payload->node);
    queue->payload_count--;
    buffered_end_payload(rail, payload);
    file_payload_end(rail, payload);
    pyxfer_status status = rail->ops->deferred_done(rail, payload, queue == &rail->deferred.out);
    deferred_discard(rail, payload);
    return status;
}

bool deferred_has_failed(struct deferred_payload *payload)
{
    if (!payload->outcome.status && slice_has_expired(payload->expires))
        error_expired(&payload->outcome);
    for (size_t i = 0; i < payload->use_count_count && !payload->outcome.status; i++)
        if (use_count_is_closed(payload->use_counts[i]))
            error_revoked(&payload->outcome);
    return payload->outcome.status;
}

bool deferred_acquire(struct deferred_payload *payload)
{
    while (!deferred_has_failed(payload))
        if (use_counts_acquire(payload->use_counts, payload->use_count_count))
            return true;
    return false;
}

void deferred_release(const struct deferred_payload *payload)
{
    use_counts_release(payload->use_counts, payload->use_count_count);
}

bool deferred_is_in_mid_frame(const struct rail *rail)
{
    return rail->deferred.out.payload_count && deferred_first(&rail->deferred.out)->has_begun;
}

ssize_t deferred_send_span(struct rail *rail, struct iovec *rest)
{
    struct iovec span = *rest;
    struct spans spans = spans_of(&span);
    ssize_t sent = rail->connection->ops->send(rail->connection, &spans);
    if (sent > 0)
        *rest = (struct iovec){(char *)rest->iov_base + sent, rest->iov_len - (size_t)sent};
    return sent;
}

ssize_t deferred_send_frame(struct rail *rail, struct deferred_payload *payload)
{
    struct iovec rest = {payload->frame.data + payload->frame_sent,
                         payload->frame.length - payload->frame_sent};
    ssize_t sent = deferred_send_span(rail, &rest);
    payload->frame_sent = payload->frame.length - rest.iov_len;
    return sent;
}

ssize_t deferred_note_sent(struct rail *rail, struct deferred_payload *payload, ssize_t sent)
{
    rail->out.is_blocked = !sent;
    rail->out.position += (uint64_t)MAX(sent, 0);
    return !payload->left && deferred_end(rail, &rail->deferred.out, payload) ? -1 : sent;
}

ssize_t deferred_send(struct rail *rail)
{
    struct deferred_payload *payload = deferred_first(&rail->deferred.out);
    gpu_pack(rail);
    ssize_t sent = (payload->file.is_used ? file_send : gpu_send)(rail, payload);
    rail->task.has_worked |= sent > 0;
    /* The peer cannot answer a ping that waits behind a long read, but it does make room. */
    if (sent > 0 && !rail->is_initiator)
        atomic_store_explicit(&rail->has_received, true, memory_order_relaxed);
    return sent;
}

ssize_t deferred_receive(struct rail *rail)
{
    struct deferred_payload *payload =
        CONTAINER_OF(rail->deferred.in.payloads.previous, struct deferred_payload, node);
    return (payload->file.is_used ? file_receive : gpu_receive)(rail, payload);
}

int deferred_collect(struct rail *rail)
{
    struct deferred_queue *queue = &rail->deferred.in;
    gpu_copies_poll(rail, queue);
    for (unsigned i = queue->copy_count; i--;)
        if (!queue->copies[i].is_running)
            gpu_copies_remove(queue, &queue->copies[i]);
    int progress = 0;
    for (struct deferred_payload *first; (first = deferred_first(queue)) && !first->left &&
                                         !first->copies && file_payload_poll(rail, first);
         progress = 1)
        if (deferred_end(rail, queue, first))
            return -1;
    return progress;
}

int deferred_collect_own(struct rail *rail)
{
    int progress = 0;
    LIST_EACH (payload, &rail->deferred.own.payloads, struct deferred_payload, node)
        if (file_payload_poll(rail, payload)) {
            if (deferred_end(rail, &rail->deferred.own, payload))
                return -1;
            progress = 1;
        }
    return progress;
}

void deferred_schedule_poll(struct rail *rail, bool has_progressed)
{
    struct rail_gpu *gpu = &rail->gpu;
    bool holds_copy = gpu->intake.copy || gpu->packer.held;
    if (!rail->deferred.is_waiting && !holds_copy)
        return;
    int64_t now = clock_now();
    if (has_progressed)
        rail->deferred.last_progress = now;
    int64_t age = now - rail->deferred.last_progress;
    if (!rail->deferred.is_waiting) {
        /* It waits for the connection, but must give up its buffers if that takes long. */
        if (now >= rail->task.poll_until)
            task_poll_by(&rail->task, now + MILLISECOND);
    } else if (age >= SPINS * rail->context->settings.spin) {
        task_poll_by(&rail->task, now + MAX(copy_pause(age), LEAST_PAUSE));
    } else {
        rail->task.has_worked = true;
    }
}

bool deferred_may_sleep(const struct rail *rail)
{
    const struct rail_gpu *gpu = &rail->gpu;
    const struct deferred_payload *first = deferred_first(&rail->deferred.out);
    bool awaits_peer = first && (first->buffered.stage == BUFFERED_ASKED ||
                                 first->buffered.stage == BUFFERED_WRITING);
    bool awaits_disk = first && first->file.is_running && !first->file.is_done;
    bool needs_steps = rail->deferred.is_waiting || gpu->intake.copy || gpu->packer.held ||
                       (first && !awaits_peer && !awaits_disk && !rail->out.is_blocked);
    return !needs_steps || rail->task.poll_due;
}

static bool close_queue(struct rail *rail, struct deferred_queue *queue)
{
    LIST_EACH (payload, &queue->payloads, struct deferred_payload, node) {
        error_set(&payload->outcome, PYXFER_PEER_LOST, "the rail has failed");
        file_payload_poll(rail, payload);
    }
    gpu_copies_poll(rail, queue);
    while (queue->copy_count && !queue->copies->is_running)
        gpu_copies_remove(queue, queue->copies);
    return !queue->copy_count;
}

bool deferred_close(struct rail *rail)
{
    struct rail_gpu *gpu = &rail->gpu;
    gpu_drop_intake(rail);
    copy_leave_line(&gpu->packer);
    bool is_idle = close_queue(rail, &rail->deferred.in);
    is_idle &= close_queue(rail, &rail->deferred.out);
    is_idle &= close_queue(rail, &rail->deferred.own);
    is_idle &= buffered_stop(rail) && !rail->files.pokes;
    if (!gpu_stop_preparing(rail) || !is_idle) {
        task_poll_by(&rail->task, clock_now() + MILLISECOND);
        return false;
    }
    LIST_EACH (payload, &rail->deferred.in.payloads, struct deferred_payload, node)
        deferred_end(rail, &rail->deferred.in, payload);
    LIST_EACH (payload, &rail->deferred.out.payloads, struct deferred_payload, node)
        deferred_end(rail, &rail->deferred.out, payload);
    LIST_EACH (payload, &rail->deferred.own.payloads, struct deferred_payload, node)
        deferred_end(rail, &rail->deferred.own, payload);
    LIST_EACH (payload, &rail->deferred.spares, struct deferred_payload, node) {
        file_payload_free(payload);
        listing_free(&payload->listing);
        writer_free(&payload->frame);
        free(payload);
    }
    list_init(&rail->deferred.spares);
    return true;
}
