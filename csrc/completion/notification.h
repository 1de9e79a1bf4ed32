/* The bounded queue of notifications that peers have sent. It locks for itself. */
#pragma once

#include "base/codec.h"
#include "base/list.h"
#include "base/log.h"
#include "base/ready_fd.h"

#include <pthread.h>
#include <stdatomic.h>

struct notification_queue {
    pthread_mutex_t lock; /* a leaf */
    pthread_cond_t has_more;
    struct list notifications;
    size_t bytes;
    struct ready_fd ready;
    bool is_closed;
    atomic_bool accepts_all; /* it makes room by dropping the oldest */
    struct log *log;         /* hears of the first that is dropped */
    _Atomic uint64_t received;
};

void notifications_init(struct notification_queue *queue);
void notifications_close(struct notification_queue *queue); /* what is queued can still be taken */
void notifications_free(struct notification_queue *queue);

void notifications_accept_all(struct notification_queue *queue, struct log *log);

/* Adds `head` and `tail` as one. BUSY if the queue is full. */
pyxfer_status notifications_add(struct notification_queue *queue, const char *sender,
                                struct bytes head, struct bytes tail, struct error *error);
/* PENDING if none has come by the deadline. The result is one block, for free(). */
pyxfer_status notifications_take(struct notification_queue *queue, int64_t deadline,
                                 pyxfer_notification **taken, struct error *error);
pyxfer_status notifications_fd(struct notification_queue *queue, int *fd, struct error *error);
