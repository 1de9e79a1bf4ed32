#include "base/log.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#define MAX_RECORDS 1024

struct queued_record {
    struct list node;
    pyxfer_log_record record;
};

void log_init(struct log *log, enum log_level level, bool queues)
{
    *log = (struct log){.lock = PTHREAD_MUTEX_INITIALIZER, .level = level, .queues = queues};
    list_init(&log->records);
}

void log_close(struct log *log)
{
    pthread_mutex_lock(&log->lock);
    log->closed = true;
    ready_fd_set(&log->ready_fd, true);
    pthread_mutex_unlock(&log->lock);
}

void log_free(struct log *log)
{
    LIST_EACH (queued, &log->records, struct queued_record, node)
        free(queued);
    ready_fd_free(&log->ready_fd);
}

static void enqueue(struct log *log, const pyxfer_log_record *record)
{
    pthread_mutex_lock(&log->lock);
    struct queued_record *queued = log->record_count < MAX_RECORDS ? malloc(sizeof *queued) : NULL;
    if (queued) {
        queued->record = *record;
        list_append(&log->records, &queued->node);
        log->record_count++;
        ready_fd_set(&log->ready_fd, true);
    }
    pthread_mutex_unlock(&log->lock);
}

void log_write(struct log *log, enum log_level level, const char *format, ...)
{
    if (level < log->level)
        return;
    pyxfer_log_record record = {.size = sizeof record, .level = (int)level};
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(record.text, sizeof record.text, format, arguments);
    va_end(arguments);
    /* Names come from peers and devices, and must not forge lines or drive a terminal. */
    for (char *at = record.text; *at; at++)
        if ((unsigned char)*at < ' ' || *at == '\x7f')
            *at = '?';
    static const char *const names[] = {"debug", "info", "warning", "error"};
    if (log->queues)
        enqueue(log, &record);
    else
        fprintf(stderr, "pyxfer %s: %s\n", names[level / LOG_DEBUG - 1], record.text);
}

pyxfer_status log_take(struct log *log, pyxfer_log_record *record)
{
    pthread_mutex_lock(&log->lock);
    struct queued_record *queued = LIST_FRONT(&log->records, struct queued_record, node);
    pyxfer_status status = queued ? PYXFER_OK : log->closed ? PYXFER_CLOSED : PYXFER_PENDING;
    if (queued) {
        *record = queued->record;
        list_remove(&queued->node);
        free(queued);
        ready_fd_set(&log->ready_fd, --log->record_count || log->closed);
    }
    pthread_mutex_unlock(&log->lock);
    return status;
}

pyxfer_status log_fd(struct log *log, int *fd, struct error *error)
{
    pthread_mutex_lock(&log->lock);
    pyxfer_status status = ready_fd_get(&log->ready_fd, fd, error);
    pthread_mutex_unlock(&log->lock);
    return status;
}
