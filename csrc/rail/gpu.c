/* The copies of GPU payloads, in both directions. */
#include "rail/rail.h"

#include <stdlib.h>
#include <string.h>

struct gpu_copy *gpu_copies_add(struct deferred_queue *queue, struct deferred_payload *payload,
                                struct copy *copy)
{
    copy_start(copy);
    payload->copies++;
    queue->copies[queue->copy_count] = (struct gpu_copy){payload, copy, .is_running = true};
    return &queue->copies[queue->copy_count++];
}

bool gpu_copy_poll(struct rail *rail, struct deferred_payload *payload, struct copy *copy)
{
    struct error error;
    pyxfer_status status = copy_poll(copy, &error);
    if (status == PYXFER_PENDING && !(deferred_has_failed(payload) && copy_cancel(copy))) {
        rail->deferred.is_waiting = true;
        return false;
    }
    if (status && !payload->outcome.status)
        payload->outcome = error;
    rail->deferred.last_progress = clock_now();
    deferred_release(payload);
    return true;
}

void gpu_copies_poll(struct rail *rail, struct deferred_queue *queue)
{
    for (struct gpu_copy *at = queue->copies; at < queue->copies + queue->copy_count; at++)
        if (at->is_running && gpu_copy_poll(rail, at->payload, at->copy)) {
            at->is_running = false;
            at->ended = rail->deferred.last_progress;
        }
}

void gpu_copies_remove(struct deferred_queue *queue, struct gpu_copy *copy)
{
    copy->payload->copies--;
    copy_release(copy->copy);
    free(copy->spilled);
    memmove(copy, copy + 1, (size_t)(queue->copies + --queue->copy_count - copy) * sizeof *copy);
}
