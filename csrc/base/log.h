/* An engine's log: to standard error, or to a bounded queue that the application drains. */
#pragma once

#include "base/list.h"
#include "base/ready_fd.h"

#include <pthread.h>

enum log_level { LOG_DEBUG = 10, LOG_INFO = 20, LOG_WARNING = 30, LOG_ERROR = 40 };

struct log {
    pthread_mutex_t lock;
    enum log_level level;
    bool queues, closed;
    struct list records;
    size_t record_count;
    struct ready_fd ready_fd;
};

void log_init(struct log *log, enum log_level level, bool queues);
void log_close(struct log *log); /* leaves the descriptor readable */
void log_free(struct log *log);

/* Safe on any thread, under any lock. Control characters are replaced. */
void log_write(struct log *log, enum log_level level, const char *format, ...) PRINTF_LIKE(3);

/* With nothing queued, PENDING or CLOSED. */
pyxfer_status log_take(struct log *log, pyxfer_log_record *record);
pyxfer_status log_fd(struct log *log, int *fd, struct error *error);
