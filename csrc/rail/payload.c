#include "rail/rail.h"

static bool acquire_memory(const struct payload *payload)
{
    for (size_t held = 0; held < payload->use_count_count; held++)
        if (!use_count_acquire(payload->use_counts[held])) {
            while (held--)
                use_count_release(payload->use_counts[held]);
            return false;
        }
    return true;
}

static ssize_t move_padding(struct pipe *pipe, uint64_t left, bool sending)
{
    char padding[64 * KIB] = {0};
    struct iovec span = {padding, MIN(left, sizeof padding)};
    struct spans spans = spans_of(&span);
    spans.filler = true;
    return (sending ? pipe->ops->send : pipe->ops->receive)(pipe, &spans);
}

static ssize_t move_spans(struct rail *rail, struct payload *payload, bool sending)
{
    struct pipe *pipe = rail->pipe;
    struct devices *devices = rail->context->devices;
    if (payload->spans.on_device && !rail_transport(rail)->carries_device)
        return sending ? staging_send(devices, &payload->staging, pipe, &payload->spans)
                       : staging_receive(devices, pipe, &payload->spans);
    return (sending ? pipe->ops->send : pipe->ops->receive)(pipe, &payload->spans);
}

ssize_t payload_move(struct rail *rail, struct payload *payload, bool sending)
{
    ssize_t moved = 0;
    if (!payload->is_revoked && !payload_has_expired(payload) && acquire_memory(payload)) {
        moved = move_spans(rail, payload, sending);
        for (size_t i = 0; i < payload->use_count_count; i++)
            use_count_release(payload->use_counts[i]);
    } else {
        payload->is_revoked = true;
        payload->staging = (struct staging){0};
        moved = move_padding(rail->pipe, payload->left, sending);
    }
    if (moved > 0) {
        payload->left -= (uint64_t)moved;
        rail->task.has_worked = true;
    }
    return moved;
}
