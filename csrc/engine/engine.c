#include "engine/engine.h"

#include "base/process.h"
#include "base/text.h"
#include "engine/address.h"
#include "engine/registry.h"
#include "memory/file/disk.h"

#include <stdlib.h>
#include <string.h>

#define DEFAULT_MAX_WORKERS 8
#define LINGER_TIME (200 * MILLISECOND)

static pyxfer_status check_transport_names(const char *list, struct error *error)
{
    char known[64] = "", name[64];
    for (unsigned index = 0; index < MAX_TRANSPORTS; index++)
        text_append(known, sizeof known, ", ", transport_name(index));
    while (text_next_item(&list, name, sizeof name))
        if (text_position(known, name) < 0)
            return error_set(error, PYXFER_INVALID,
                             "no transport is called '%s'; choose from %s in PYXFER_TRANSPORTS",
                             name, known);
    return PYXFER_OK;
}

static pyxfer_status open_transports(struct context *context, unsigned workers, struct error *error)
{
    if (check_transport_names(context->settings.transports, error))
        return error->status;
    char reasons[sizeof error->message] = "";
    bool any = false;
    for (unsigned index = 0; index < MAX_TRANSPORTS; index++) {
        struct error *absence = &context->absences[index];
        struct transport_context given = {&context->settings, &context->log, context->devices,
                                          index, workers};
        if (context_check_transport(context, index, absence))
            continue;
        if (!transport_table[index]->open(&given, &context->transports[index], absence)) {
            any = true;
        } else if (absence->status != PYXFER_NO_PATH) {
            *error = *absence;
            return error->status;
        } else {
            text_append(reasons, sizeof reasons, "; ", transport_name(index));
            text_append(reasons, sizeof reasons, ": ", absence->message);
        }
    }
    return any ? PYXFER_OK
               : error_set(error, PYXFER_NO_PATH, "no allowed transport works here (%s)", reasons);
}

static pyxfer_status start(struct pyxfer_engine *engine, const char *const *pairs,
                           struct error *error)
{
    struct context *context = &engine->context;
    const struct settings *settings = &context->settings;
    if (settings_load(&context->settings, pairs, error))
        return error->status;
    log_init(&context->log, (enum log_level)(LOG_DEBUG * (settings->log_level + 1)), settings->log);
    if (strlen(settings->name) > PYXFER_MAX_NAME)
        return error_set(error, PYXFER_LIMIT, "an engine's name has at most %d bytes",
                         PYXFER_MAX_NAME);
    if (context_load_secret(context, error) ||
        random_fill(&context->generation, sizeof context->generation, error))
        return error->status;
    /* Serials count up from a random number, so that none from before a restart means anything. */
    context->last_serial = context->generation = context->generation / 4 + 1;
    if (!(context->devices = devices_open(settings, &context->log)) ||
        !(context->disk = disk_open(settings, &context->log)) ||
        !(engine->initiator = initiator_new(context)) || !(engine->target = target_new(context)))
        return error_no_memory(error);
    registry_start(engine);
    unsigned workers =
        settings->workers ? (unsigned)settings->workers : MIN(process_cores(), DEFAULT_MAX_WORKERS);
    if (open_transports(context, workers, error) ||
        address_listen(context, &engine->listening_fd, error))
        return error->status;
    text_copy(context->name, sizeof context->name,
              *settings->name ? settings->name : context->address);
    return loop_start(&context->loop, workers, error)
               ? error->status
               : target_listen(engine->target, engine->listening_fd, error);
}

pyxfer_status engine_open(const char *const *settings, struct pyxfer_engine **opened,
                          struct error *error)
{
    struct pyxfer_engine *engine = malloc(sizeof *engine);
    if (!engine)
        return error_no_memory(error);
    *engine = (struct pyxfer_engine){
        .context.regions_lock = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP,
        .closing = PTHREAD_MUTEX_INITIALIZER,
        .inodes.lock = PTHREAD_MUTEX_INITIALIZER,
        .references = 1,
        .epoch = process_epoch(),
        .listening_fd = -1,
    };
    struct context *context = &engine->context;
    log_init(&context->log, LOG_WARNING, false);
    loop_init(&context->loop, &context->settings);
    completions_init(&context->completions);
    notifications_init(&context->notifications);
    nics_init(&context->nics);
    if (start(engine, settings, error)) {
        engine_close(engine);
        engine_release(engine);
        return error->status;
    }
    *opened = engine;
    return PYXFER_OK;
}

static void end_all_work(struct pyxfer_engine *engine)
{
    struct error why;
    error_engine_closed(&why);
    target_end_arrivals(engine->target, &why);
    initiator_await_detached(engine->initiator);
    initiator_end_transfers(engine->initiator, &why);
    int64_t deadline = clock_now() + LINGER_TIME;
    target_await_acknowledgement(engine->target, deadline);
    initiator_await_acknowledgement(engine->initiator, deadline);
    target_end_sessions(engine->target, &why);
    initiator_end_sessions(engine->initiator, &why);
}

void engine_close(struct pyxfer_engine *engine)
{
    struct context *context = &engine->context;
    pthread_mutex_lock(&engine->closing);
    if (!use_count_is_closed(&context->calls)) {
        use_count_close(&context->calls);
        if (engine->target)
            end_all_work(engine);
        notifications_close(&context->notifications);
        use_count_wait(&context->calls);
        completions_close(&context->completions);
        loop_stop(&context->loop);
        socket_close(engine->listening_fd);
        disk_close(context->disk);
        registry_clear(engine);
        for (unsigned index = 0; index < MAX_TRANSPORTS; index++)
            if (context->transports[index])
                transport_table[index]->close(context->transports[index]);
        if (context->devices)
            devices_close(context->devices);
        log_close(&context->log);
    }
    pthread_mutex_unlock(&engine->closing);
}

void engine_release(struct pyxfer_engine *engine)
{
    if (--engine->references)
        return;
    struct context *context = &engine->context;
    target_free(engine->target);
    initiator_free(engine->initiator);
    loop_free(&context->loop);
    notifications_free(&context->notifications);
    ready_fd_free(&context->completions.ready);
    nics_free(&context->nics);
    secret_free(&context->secret);
    log_free(&context->log);
    settings_free(&context->settings);
    free(engine);
}

pyxfer_status engine_disconnect(struct pyxfer_engine *engine, const char *name, struct error *error)
{
    static const struct error why = {PYXFER_CANCELLED, "this engine disconnected it"};
    if (context_check_open(&engine->context, error))
        return error->status;
    bool found = initiator_disconnect(engine->initiator, name, &why);
    found |= target_disconnect(engine->target, name, &why);
    return found ? PYXFER_OK
                 : error_set(error, PYXFER_NOT_FOUND, "no engine called '%s' is connected", name);
}
