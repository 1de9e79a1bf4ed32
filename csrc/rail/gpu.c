/* What GPU payloads have in common in both directions. */
#include "rail/rail.h"

#include <stdlib.h>
#include <string.h>

/* A copy that need not wait ends within this many times `spin`, and is not worth sleeping for. */
#define SPINS 4
#define LEAST_PAUSE (20 * MICROSECOND)

void gpu_init(struct rail *rail)
{
    struct rail_gpu *gpu = &rail->gpu;
    list_init(&gpu->in.payloads);
    list_init(&gpu->out.payloads);
    list_init(&gpu->own.payloads);
    list_init(&gpu->spares);
    list_init(&gpu->buffers.with_nic);
    gpu->intake.devices = rail->context->devices;
}

struct gpu_payload *gpu_payload_new(struct rail *rail)
{
    struct list *spares = &rail->gpu.spares;
    struct gpu_payload *payload = list_empty(spares)
                                      ? calloc(1, sizeof *payload)
                                      : CONTAINER_OF(list_pop(spares), struct gpu_payload, node);
    if (!payload)
        return NULL;
    payload->expires = payload->use_count_count = payload->frame.length = payload->frame_sent = 0;
    payload->outcome.status = PYXFER_OK;
    payload->has_begun = payload->file.is_used = false;
    return payload;
}

/* Their arrays are large enough for malloc() to go to the kernel each time. */
void gpu_payload_discard(struct rail *rail, struct gpu_payload *payload)
{
    list_append(rail->gpu.spares.next, &payload->node);
}

static void enqueue(struct rail *rail, struct gpu_queue *queue, struct gpu_payload *payload)
{
    payload->left = payload->bytes;
    payload->unlisted = listing_cursor(&payload->listing, payload->bytes);
    list_append(&queue->payloads, &payload->node);
    queue->payload_count++;
    rail->gpu.last_progress = clock_now();
    if (payload->file.is_used)
        file_payload_start(rail, payload, queue == &rail->gpu.out);
}

void gpu_payload_send(struct rail *rail, struct gpu_payload *payload)
{
    enqueue(rail, &rail->gpu.out, payload);
}

void gpu_payload_receive(struct rail *rail, struct gpu_payload *payload)
{
    enqueue(rail, &rail->gpu.in, payload);
    payload->has_begun = true;
    rail->gpu.intake.pieces = payload->unlisted;
    rail->gpu.intake.failure.status = PYXFER_OK;
    rail->in.reading = READING_GPU_PAYLOAD;
}

void gpu_payload_begin(struct rail *rail, struct gpu_payload *payload)
{
    payload->has_begun = true;
    if (rail->ops->gpu_begins)
        rail->ops->gpu_begins(rail, payload);
}

pyxfer_status gpu_payload_end(struct rail *rail, struct gpu_queue *queue,
                              struct gpu_payload *payload)
{
    list_remove(&payload->node);
    queue->payload_count--;
    buffered_end_payload(rail, payload);
    file_payload_end(rail, payload);
    pyxfer_status status = rail->ops->gpu_done(rail, payload, queue == &rail->gpu.out);
    gpu_payload_discard(rail, payload);
    return status;
}

bool gpu_payload_has_failed(struct gpu_payload *payload)
{
    if (!payload->outcome.status && payload->expires && (uint64_t)clock_now() >= payload->expires)
        error_set(&payload->outcome, PYXFER_TIMED_OUT, "the slice had expired");
    for (size_t i = 0; i < payload->use_count_count && !payload->outcome.status; i++)
        if (use_count_is_closed(payload->use_counts[i]))
            error_set(&payload->outcome, PYXFER_REVOKED,
                      "the peer unregistered the region or revoked the request");
    return payload->outcome.status;
}

bool gpu_payload_acquire(struct gpu_payload *payload)
{
    while (!gpu_payload_has_failed(payload))
        if (use_counts_acquire(payload->use_counts, payload->use_count_count))
            return true;
    return false;
}

void gpu_payload_release(const struct gpu_payload *payload)
{
    use_counts_release(payload->use_counts, payload->use_count_count);
}

struct gpu_copy *gpu_queue_start(struct gpu_queue *queue, struct gpu_payload *payload,
                                 struct copy *copy)
{
    copy_start(copy);
    payload->copies++;
    queue->copies[queue->copy_count] = (struct gpu_copy){payload, copy, .is_running = true};
    return &queue->copies[queue->copy_count++];
}

bool gpu_payload_poll(struct rail *rail, struct gpu_payload *payload, struct copy *copy)
{
    struct error error;
    pyxfer_status status = copy_poll(copy, &error);
    if (status == PYXFER_PENDING && !(gpu_payload_has_failed(payload) && copy_cancel(copy))) {
        rail->gpu.is_waiting = true;
        return false;
    }
    if (status && !payload->outcome.status)
        payload->outcome = error;
    rail->gpu.last_progress = clock_now();
    gpu_payload_release(payload);
    return true;
}

void gpu_queue_poll(struct rail *rail, struct gpu_queue *queue)
{
    for (struct gpu_copy *at = queue->copies; at < queue->copies + queue->copy_count; at++)
        if (at->is_running && gpu_payload_poll(rail, at->payload, at->copy)) {
            at->is_running = false;
            at->ended = rail->gpu.last_progress;
        }
}

void gpu_queue_remove(struct gpu_queue *queue, struct gpu_copy *copy)
{
    copy->payload->copies--;
    copy_release(copy->copy);
    free(copy->spilled);
    memmove(copy, copy + 1, (size_t)(queue->copies + --queue->copy_count - copy) * sizeof *copy);
}

void gpu_schedule_poll(struct rail *rail, bool has_progressed)
{
    struct rail_gpu *gpu = &rail->gpu;
    bool holds_copy = gpu->intake.copy || gpu->packer.held;
    if (!gpu->is_waiting && !holds_copy)
        return;
    int64_t now = clock_now();
    if (has_progressed)
        gpu->last_progress = now;
    int64_t age = now - gpu->last_progress;
    if (!gpu->is_waiting) {
        /* It waits for the connection, but must give up its buffers if that takes long. */
        if (now >= rail->task.poll_until)
            task_poll_by(&rail->task, now + MILLISECOND);
    } else if (age >= SPINS * rail->context->settings.spin) {
        task_poll_by(&rail->task, now + MAX(copy_pause(age), LEAST_PAUSE));
    } else {
        rail->task.has_worked = true;
    }
}

bool gpu_may_sleep(const struct rail *rail)
{
    const struct rail_gpu *gpu = &rail->gpu;
    const struct gpu_payload *first = LIST_FRONT(&gpu->out.payloads, struct gpu_payload, node);
    bool awaits_peer = first && (first->buffered.stage == BUFFERED_ASKED ||
                                 first->buffered.stage == BUFFERED_WRITING);
    bool awaits_disk = first && first->file.is_running && !first->file.is_done;
    bool needs_steps = gpu->is_waiting || gpu->intake.copy || gpu->packer.held ||
                       (first && !awaits_peer && !awaits_disk && !rail->out.is_blocked);
    return !needs_steps || rail->task.poll_due;
}

static bool close_queue(struct rail *rail, struct gpu_queue *queue)
{
    LIST_EACH (payload, &queue->payloads, struct gpu_payload, node) {
        error_set(&payload->outcome, PYXFER_PEER_LOST, "the rail has failed");
        file_payload_poll(rail, payload);
    }
    gpu_queue_poll(rail, queue);
    while (queue->copy_count && !queue->copies->is_running)
        gpu_queue_remove(queue, queue->copies);
    return !queue->copy_count;
}

bool gpu_close(struct rail *rail)
{
    struct rail_gpu *gpu = &rail->gpu;
    gpu_drop_intake(rail);
    copy_leave_line(&gpu->packer);
    bool is_idle = close_queue(rail, &gpu->in);
    is_idle &= close_queue(rail, &gpu->out);
    is_idle &= close_queue(rail, &gpu->own);
    is_idle &= buffered_stop(rail) && !gpu->files.pokes;
    if (!gpu_stop_preparing(rail) || !is_idle) {
        task_poll_by(&rail->task, clock_now() + MILLISECOND);
        return false;
    }
    LIST_EACH (payload, &gpu->in.payloads, struct gpu_payload, node)
        gpu_payload_end(rail, &gpu->in, payload);
    LIST_EACH (payload, &gpu->out.payloads, struct gpu_payload, node)
        gpu_payload_end(rail, &gpu->out, payload);
    LIST_EACH (payload, &gpu->own.payloads, struct gpu_payload, node)
        gpu_payload_end(rail, &gpu->own, payload);
    LIST_EACH (payload, &gpu->spares, struct gpu_payload, node) {
        file_payload_free(payload);
        listing_free(&payload->listing);
        writer_free(&payload->frame);
        free(payload);
    }
    list_init(&gpu->spares);
    return true;
}
