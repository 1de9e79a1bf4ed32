/* Receiving payloads into GPU memory. */
#include "rail/rail.h"

/* A copy that is partly filled is started when its sender has stalled and it is this old: the first
 * if others wait for one. */
#define WANTED_COPY_TIME (2 * MILLISECOND)
#define COPY_TIME (100 * MILLISECOND)

void gpu_drop_intake(struct rail *rail)
{
    struct gpu_intake *intake = &rail->gpu.intake;
    copy_release(intake->copy);
    intake->copy = NULL;
    copy_leave_line(&intake->user);
}

static bool is_overdue(const struct rail_gpu *gpu)
{
    return clock_now() - gpu->intake_began >
           (copy_is_wanted(gpu->intake.copy) ? WANTED_COPY_TIME : COPY_TIME);
}

/* The caller is a user of the memory, and this hands that on or ends it. */
static ssize_t take_in(struct rail *rail, struct deferred_payload *payload)
{
    struct rail_gpu *gpu = &rail->gpu;
    struct gpu_intake *intake = &gpu->intake;
    struct connection *connection = rail->connection;
    bool had_copy = intake->copy;
    ssize_t received = (connection->ops->receive_gpu ? connection->ops->receive_gpu
                                                     : staging_receive)(connection, intake);
    if (intake->failure.status)
        payload->outcome = intake->failure;
    if (intake->copy && !had_copy) {
        gpu->intake_began = clock_now();
        if (!received)
            gpu_drop_intake(rail);
    }
    if (intake->copy && received >= 0 &&
        ((uint64_t)received == payload->left || gpu_intake_is_full(intake) ||
         (!received && is_overdue(gpu)))) {
        staging_unpack(intake);
        gpu_copies_add(&rail->deferred.in, payload, intake->copy);
        intake->copy = NULL;
        rail->deferred.is_waiting = true;
    } else {
        deferred_release(payload);
    }
    return received;
}

ssize_t gpu_receive(struct rail *rail, struct deferred_payload *payload)
{
    struct rail_gpu *gpu = &rail->gpu;
    if (payload->buffered.buffer)
        return buffered_receive(rail, payload);
    ssize_t received = 0;
    gpu->intake.awaits_gpu = rail->deferred.in.copy_count == MAX_GPU_COPIES;
    if (!gpu->intake.awaits_gpu && deferred_acquire(payload))
        received = take_in(rail, payload);
    if (!received && payload->outcome.status) {
        gpu_drop_intake(rail);
        gpu->intake.awaits_gpu = false;
        received = payload_move_padding(rail->connection, payload->left, false);
    }
    rail->in.is_held = gpu->intake.awaits_gpu;
    if (received > 0 && !(payload->left -= (uint64_t)received))
        rail->in.reading = READING_HEADER;
    rail->task.has_worked |= received > 0;
    return received;
}
