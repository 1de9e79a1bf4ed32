/* Opening and closing an engine. */
#include "base/process.h"
#include "base/text.h"
#include "core/arrival.h"
#include "core/listener.h"
#include "core/notification.h"
#include "core/registry.h"
#include "core/timer.h"
#include "core/transfer.h"
#include "core/worker.h"

#include <stdlib.h>
#include <string.h>

#define DEFAULT_MAX_WORKERS 8
#define LINGER_TIME (200 * MILLISECOND)

const char *slot_name(unsigned slot)
{
    return slot < MAX_TRANSPORTS ? transport_table[slot]->name : "control";
}

unsigned get_slot(struct reader *in)
{
    char name[32];
    get_text(in, name, sizeof name);
    unsigned slot = 0;
    while (slot <= CONTROL_SLOT && strcmp(name, slot_name(slot)) != 0)
        slot++;
    return slot;
}

static pyxfer_status check_transport_names(const char *list, struct error *error)
{
    char known[64] = "", name[64];
    for (unsigned slot = 0; slot < MAX_TRANSPORTS; slot++)
        text_append(known, sizeof known, ", ", slot_name(slot));
    while (text_next_item(&list, name, sizeof name))
        if (text_position(known, name) < 0)
            return error_set(error, PYXFER_INVALID,
                             "no transport is called '%s'; choose from %s in PYXFER_TRANSPORTS",
                             name, known);
    return PYXFER_OK;
}

static pyxfer_status open_transports(struct pyxfer_engine *engine, struct error *error)
{
    const char *allowed = engine->settings.transports;
    if (check_transport_names(allowed, error))
        return error->status;
    char first[2], reasons[sizeof error->message] = "";
    bool allows_all = !text_next_item(&(const char *){allowed}, first, sizeof first), any = false;
    for (unsigned slot = 0; slot < MAX_TRANSPORTS; slot++) {
        struct error *absence = &engine->absences[slot];
        struct transport_context context = {&engine->settings, &engine->log, engine->devices, slot,
                                            engine->worker_count};
        if (!allows_all && text_position(allowed, slot_name(slot)) < 0) {
            error_set(absence, PYXFER_DENIED, "left out by the setting `transports`");
        } else if (!transport_table[slot]->open(&context, &engine->transports[slot], absence)) {
            any = true;
        } else if (absence->status != PYXFER_NO_PATH) {
            *error = *absence;
            return error->status;
        } else {
            text_append(reasons, sizeof reasons, "; ", slot_name(slot));
            text_append(reasons, sizeof reasons, ": ", absence->message);
        }
    }
    return any ? PYXFER_OK
               : error_set(error, PYXFER_NO_PATH, "no allowed transport works here (%s)", reasons);
}

static pyxfer_status start(struct pyxfer_engine *engine, const char *const *pairs,
                           struct error *error)
{
    const struct settings *settings = &engine->settings;
    if (settings_load(&engine->settings, pairs, error))
        return error->status;
    log_init(&engine->log, (enum log_level)(LOG_DEBUG * (settings->log_level + 1)), settings->log);
    if (strlen(settings->name) > PYXFER_MAX_NAME)
        return error_set(error, PYXFER_LIMIT, "an engine's name has at most %d bytes",
                         PYXFER_MAX_NAME);
    if (secret_load(&engine->secret, settings, error) ||
        random_fill(&engine->generation, sizeof engine->generation, error))
        return error->status;
    /* Serials count up from a random number, so that none from before a restart means anything. */
    engine->last_serial = engine->generation = engine->generation / 4 + 1;
    engine->worker_count =
        settings->workers ? (unsigned)settings->workers : MIN(process_cores(), DEFAULT_MAX_WORKERS);
    engine->devices = devices_open(settings, &engine->log);
    if (!engine->devices)
        return error_no_memory(error);
    if (open_transports(engine, error) || listeners_open(engine, error))
        return error->status;
    text_copy(engine->name, sizeof engine->name,
              *settings->name ? settings->name : engine->address);
    return workers_start(engine, error);
}

pyxfer_status engine_open(const char *const *settings, struct pyxfer_engine **opened,
                          struct error *error)
{
    struct pyxfer_engine *engine = malloc(sizeof *engine);
    if (!engine)
        return error_no_memory(error);
    *engine = (struct pyxfer_engine){
        .lock = PTHREAD_ADAPTIVE_MUTEX_INITIALIZER_NP,
        .closing = PTHREAD_MUTEX_INITIALIZER,
        .references = 1,
        .epoch = process_epoch(),
        .listening_fd = -1,
        .timer_fd = -1,
        .timer_due = NEVER,
        .tick_due = NEVER,
    };
    log_init(&engine->log, LOG_WARNING, false);
    struct list *lists[] = {
        &engine->peers,           &engine->sessions,         &engine->nics,
        &engine->strangers,       &engine->draining,         &engine->arrivals,
        &engine->fenced_arrivals, &engine->fencing_sessions, &engine->completions,
        &engine->notifications};
    for (size_t i = 0; i < LENGTH(lists); i++)
        list_init(lists[i]);
    if (start(engine, settings, error)) {
        engine_close(engine);
        engine_release(engine);
        return error->status;
    }
    *opened = engine;
    return PYXFER_OK;
}

static bool is_any_unheard(const struct pyxfer_engine *engine)
{
    LIST_EACH (session, &engine->sessions, struct session, node)
        if (session->carrier && channel_backlog(&session->channel))
            return true;
    return false;
}

/* A receiver may close as soon as its arrival is final, and the sender must still hear of it. */
static void linger(struct pyxfer_engine *engine)
{
    LIST_EACH (session, &engine->sessions, struct session, node)
        if (session->carrier && channel_backlog(&session->channel)) {
            session->carrier->is_pinged = false;
            timer_ping(session->carrier);
        }
    int64_t deadline = clock_now() + LINGER_TIME;
    while (is_any_unheard(engine) && clock_now() < deadline)
        engine_wait(engine, deadline);
}

static void end_all_work(struct pyxfer_engine *engine)
{
    struct error why;
    engine_lock(engine);
    engine->closed = true;
    engine_check_open(engine, &why);
    arrivals_end_all(engine, &why);
    LIST_EACH (peer, &engine->peers, struct pyxfer_peer, node)
        peer_end_transfers(peer, &why);
    linger(engine);
    LIST_EACH (session, &engine->sessions, struct session, node)
        session_end(session, &why);
    LIST_EACH (rail, &engine->strangers, struct rail, node)
        rail_fail(rail, &why);
    beacon_set(&engine->notification_beacon, true);
    engine_announce(engine);
    while (!list_empty(&engine->sessions) || !list_empty(&engine->strangers) || engine->slow_calls)
        engine_wait(engine, NEVER);
    engine->has_stopped = true;
    completions_show(engine);
    engine_unlock(engine);
}

void engine_close(struct pyxfer_engine *engine)
{
    pthread_mutex_lock(&engine->closing);
    if (!engine->closed) {
        end_all_work(engine);
        workers_stop(engine);
        listeners_close(engine);
        registry_clear(engine);
        for (unsigned slot = 0; slot < MAX_TRANSPORTS; slot++)
            if (engine->transports[slot])
                transport_table[slot]->close(engine->transports[slot]);
        if (engine->devices)
            devices_close(engine->devices);
        log_close(&engine->log);
    }
    pthread_mutex_unlock(&engine->closing);
}

void engine_release(struct pyxfer_engine *engine)
{
    if (--engine->references)
        return;
    workers_free(engine);
    notifications_free(engine);
    LIST_EACH (nic, &engine->nics, struct nic, node)
        free(nic);
    beacon_free(&engine->completion_beacon);
    beacon_free(&engine->notification_beacon);
    secret_free(&engine->secret);
    log_free(&engine->log);
    settings_free(&engine->settings);
    free(engine);
}
