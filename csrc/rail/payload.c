#include "rail/rail.h"

ssize_t payload_move_padding(struct connection *connection, uint64_t left, bool sending)
{
    char padding[64 * KIB] = {0};
    struct iovec span = {padding, MIN(left, sizeof padding)};
    struct spans spans = spans_of(&span);
    spans.is_padding = true;
    return (sending ? connection->ops->send : connection->ops->receive)(connection, &spans);
}

ssize_t payload_move(struct rail *rail, struct payload *payload, bool sending)
{
    struct connection *connection = rail->connection;
    ssize_t moved = 0;
    if (!payload->is_revoked && !slice_has_expired(payload->expires) &&
        use_counts_acquire(payload->use_counts, payload->use_count_count)) {
        moved = (sending ? connection->ops->send : connection->ops->receive)(connection,
                                                                             &payload->spans);
        use_counts_release(payload->use_counts, payload->use_count_count);
    } else {
        payload->is_revoked = true;
        moved = payload_move_padding(connection, payload->left, sending);
    }
    if (moved > 0) {
        payload->left -= (uint64_t)moved;
        rail->task.has_worked = true;
    }
    return moved;
}
