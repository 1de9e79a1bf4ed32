/* Moving user data, which can be withdrawn at any moment, through a pipe. */
#include "core/rail.h"

static bool enter_gates(struct rail *rail, struct payload *payload)
{
    for (size_t entered = 0; entered < payload->gate_count; entered++)
        if (!gate_enter(payload->gates[entered])) {
            while (entered--)
                engine_leave_gate(rail->engine, payload->gates[entered]);
            return false;
        }
    return true;
}

static ssize_t move_filler(struct pipe *pipe, uint64_t left, bool sending)
{
    char filler[64 * KIB] = {0};
    struct iovec span = {filler, MIN(left, sizeof filler)};
    struct spans spans = spans_of(&span);
    spans.filler = true;
    return (sending ? pipe->ops->send : pipe->ops->receive)(pipe, &spans);
}

static ssize_t move_spans(struct rail *rail, struct payload *payload, bool sending)
{
    struct pipe *pipe = rail->pipe;
    if (payload->spans.on_device && !rail_transport(rail)->carries_device)
        return sending
                   ? staging_send(rail->engine->devices, &payload->staging, pipe, &payload->spans)
                   : staging_receive(rail->engine->devices, pipe, &payload->spans);
    return (sending ? pipe->ops->send : pipe->ops->receive)(pipe, &payload->spans);
}

ssize_t payload_move(struct rail *rail, struct payload *payload, bool sending)
{
    ssize_t moved = 0;
    if (!payload->withdrawn && !payload_has_expired(payload) && enter_gates(rail, payload)) {
        moved = move_spans(rail, payload, sending);
        for (size_t i = 0; i < payload->gate_count; i++)
            engine_leave_gate(rail->engine, payload->gates[i]);
    } else {
        payload->withdrawn = true;
        payload->staging = (struct staging){0};
        moved = move_filler(rail->pipe, payload->left, sending);
    }
    if (moved > 0) {
        payload->left -= (uint64_t)moved;
        rail->worked = true;
    }
    return moved;
}
