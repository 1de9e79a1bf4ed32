#include "completion/notification.h"

#include "base/clock.h"

#include <stdlib.h>
#include <string.h>

#define MAX_QUEUED_BYTES (16 * MIB)
/* With `accepts_all`, one is dropped only once newer ones take up this much. */
#define MAX_NEWER_BYTES (256 * MIB)

struct notification {
    pyxfer_notification shown; /* first, so that freeing it frees the whole */
    struct list node;
    size_t size;
    char tail[]; /* the data, then the sender's name */
};

void notifications_init(struct notification_queue *queue)
{
    *queue = (struct notification_queue){.lock = PTHREAD_ADAPTIVE_MUTEX_INITIALIZER_NP,
                                         .has_more = PTHREAD_COND_INITIALIZER};
    list_init(&queue->notifications);
}

void notifications_close(struct notification_queue *queue)
{
    pthread_mutex_lock(&queue->lock);
    queue->is_closed = true;
    ready_fd_set(&queue->ready, true);
    pthread_mutex_unlock(&queue->lock);
    pthread_cond_broadcast(&queue->has_more);
}

void notifications_free(struct notification_queue *queue)
{
    LIST_EACH (notification, &queue->notifications, struct notification, node)
        free(notification);
    ready_fd_free(&queue->ready);
}

void notifications_accept_all(struct notification_queue *queue, struct log *log)
{
    queue->log = log;
    queue->accepts_all = true;
}

static struct notification *take_oldest(struct notification_queue *queue)
{
    struct notification *oldest =
        CONTAINER_OF(list_pop(&queue->notifications), struct notification, node);
    queue->bytes -= oldest->size;
    return oldest;
}

static void drop_unread(struct notification_queue *queue)
{
    while (queue->bytes - CONTAINER_OF(queue->notifications.next, struct notification, node)->size >
           MAX_NEWER_BYTES) {
        free(take_oldest(queue));
        if (queue->log)
            log_write(queue->log, LOG_WARNING,
                      "%zu MiB of notifications lie unread, so the oldest are being dropped",
                      MAX_NEWER_BYTES / MIB);
        queue->log = NULL;
    }
}

pyxfer_status notifications_add(struct notification_queue *queue, const char *sender,
                                struct bytes head, struct bytes tail, struct error *error)
{
    size_t name_size = strlen(sender) + 1, length = head.length + tail.length;
    size_t size = sizeof(struct notification) + length + name_size;
    struct notification *notification = malloc(size);
    if (!notification)
        return error_no_memory(error);
    notification->size = size;
    if (head.length)
        memcpy(notification->tail, head.data, head.length);
    memcpy(notification->tail + head.length, tail.data, tail.length);
    notification->shown = (pyxfer_notification){
        .data = notification->tail,
        .length = length,
        .sender = memcpy(notification->tail + length, sender, name_size),
    };
    pthread_mutex_lock(&queue->lock);
    bool fits = queue->accepts_all || queue->bytes + size <= MAX_QUEUED_BYTES;
    if (fits) {
        list_append(&queue->notifications, &notification->node);
        queue->bytes += size;
        queue->received++;
        drop_unread(queue);
        ready_fd_set(&queue->ready, true);
    }
    pthread_mutex_unlock(&queue->lock);
    if (fits) {
        pthread_cond_signal(&queue->has_more);
        return PYXFER_OK;
    }
    free(notification);
    return error_set(error, PYXFER_BUSY,
                     "the notification was refused: %zu MiB of them lie unread at the peer",
                     MAX_QUEUED_BYTES / MIB);
}

pyxfer_status notifications_take(struct notification_queue *queue, int64_t deadline,
                                 pyxfer_notification **taken, struct error *error)
{
    struct timespec until = clock_timespec(deadline);
    pthread_mutex_lock(&queue->lock);
    while (!queue->bytes && !queue->is_closed && clock_now() < deadline)
        pthread_cond_clockwait(&queue->has_more, &queue->lock, CLOCK_MONOTONIC, &until);
    pyxfer_status status = queue->bytes       ? PYXFER_OK
                           : queue->is_closed ? error_engine_closed(error)
                                              : PYXFER_PENDING;
    if (!status) {
        *taken = &take_oldest(queue)->shown;
        ready_fd_set(&queue->ready, queue->bytes || queue->is_closed);
    }
    pthread_mutex_unlock(&queue->lock);
    return status;
}

pyxfer_status notifications_fd(struct notification_queue *queue, int *fd, struct error *error)
{
    pthread_mutex_lock(&queue->lock);
    pyxfer_status status = ready_fd_get(&queue->ready, fd, error);
    pthread_mutex_unlock(&queue->lock);
    return status;
}
