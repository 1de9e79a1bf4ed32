#include "core/notification.h"

#include "base/clock.h"

#include <stdlib.h>
#include <string.h>

#define MAX_QUEUED_BYTES (16 * MIB)

struct notification {
    pyxfer_notification shown; /* first, so that freeing it frees the whole */
    struct list node;
    size_t size;
    char tail[]; /* the data, then the sender's name */
};

pyxfer_status notification_deliver(struct pyxfer_engine *engine, const char *sender,
                                   struct bytes data, struct error *error)
{
    size_t name_size = strlen(sender) + 1;
    size_t size = sizeof(struct notification) + data.length + name_size;
    if (engine->notification_bytes + size > MAX_QUEUED_BYTES)
        return error_set(error, PYXFER_BUSY,
                         "the notification was refused: %zu MiB of them lie unread at the peer",
                         MAX_QUEUED_BYTES / MIB);
    struct notification *notification = malloc(size);
    if (!notification)
        return error_no_memory(error);
    notification->size = size;
    notification->shown = (pyxfer_notification){
        .data = memcpy(notification->tail, data.data, data.length),
        .length = data.length,
        .sender = memcpy(notification->tail + data.length, sender, name_size),
    };
    list_append(&engine->notifications, &notification->node);
    engine->notification_bytes += size;
    engine->counters.notifications++;
    beacon_set(&engine->notification_beacon, true);
    engine_announce(engine);
    return PYXFER_OK;
}

pyxfer_status notification_take(struct pyxfer_engine *engine, int64_t deadline,
                                pyxfer_notification **taken, struct error *error)
{
    while (list_empty(&engine->notifications)) {
        if (engine_check_open(engine, error))
            return error->status;
        if (clock_now() >= deadline)
            return PYXFER_PENDING;
        engine_wait(engine, deadline);
    }
    struct notification *first =
        CONTAINER_OF(engine->notifications.next, struct notification, node);
    list_remove(&first->node);
    engine->notification_bytes -= first->size;
    beacon_set(&engine->notification_beacon, engine->notification_bytes || engine->closed);
    *taken = &first->shown;
    return PYXFER_OK;
}

void notifications_free(struct pyxfer_engine *engine)
{
    LIST_EACH (notification, &engine->notifications, struct notification, node)
        free(notification);
}
