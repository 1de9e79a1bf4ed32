/* The bounded queue of notifications that peers have sent. */
#pragma once

#include "core/engine.h"

/* BUSY if the queue is full. */
pyxfer_status notification_deliver(struct pyxfer_engine *engine, const char *sender,
                                   struct bytes data, struct error *error);
/* PENDING if none has come by the deadline. The result is one block, for free(). */
pyxfer_status notification_take(struct pyxfer_engine *engine, int64_t deadline,
                                pyxfer_notification **notification, struct error *error);
void notifications_free(struct pyxfer_engine *engine);
