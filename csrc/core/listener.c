#include "core/listener.h"

#include "base/process.h"
#include "core/timer.h"
#include "core/worker.h"
#include "transport/stream/socket.h"

#include <stdlib.h>

/* Past this many unfinished handshakes the oldest is dropped, so silent ones shut nobody out. */
#define MAX_STRANGERS 512
#define ACCEPTS_AT_ONCE 16

static pyxfer_status bind_first(struct pyxfer_engine *engine, const struct endpoint *endpoint,
                                struct sockaddr_storage *bound, struct error *error)
{
    struct resolved resolved;
    if (endpoint_resolve(endpoint, &resolved, error))
        return error_set(error, error->status == PYXFER_REFUSED ? PYXFER_INVALID : error->status,
                         "cannot listen: %s", error->message);
    for (size_t i = 0; i < resolved.count; i++) {
        *bound = resolved.addresses[i];
        if (!socket_listen(bound, &engine->listening_fd, error))
            return PYXFER_OK;
    }
    return error->status;
}

static pyxfer_status choose_address(struct pyxfer_engine *engine,
                                    const struct sockaddr_storage *bound, struct error *error)
{
    struct endpoint listening = address_endpoint(bound), told = listening;
    struct interface outward;
    if (*engine->settings.advertise) {
        if (endpoint_parse(engine->settings.advertise, false, &told, error))
            return error->status;
    } else if (address_is_wildcard(bound)) {
        if (interface_outward(bound->ss_family, &outward, error))
            return error->status;
        told = address_endpoint(&outward.address);
    }
    told.port = told.port ? told.port : listening.port;
    endpoint_format(&told, engine->address);
    return PYXFER_OK;
}

static pyxfer_status list_listeners(struct pyxfer_engine *engine, struct error *error)
{
    struct writer list = {0};
    put_raw(&list,
            &(struct listener){SOURCE_LISTENER, engine->listening_fd, CONTROL_SLOT, false, false},
            sizeof(struct listener));
    for (unsigned slot = 0; slot < MAX_TRANSPORTS; slot++) {
        const struct transport *transport = engine->transports[slot];
        for (size_t i = 0; transport && i < transport->listener_count; i++)
            put_raw(
                &list,
                &(struct listener){SOURCE_LISTENER, transport->listeners[i], slot, false, false},
                sizeof(struct listener));
    }
    engine->listeners = (struct listener *)list.data;
    engine->listener_count = list.length / sizeof(struct listener);
    return list.failed ? error_no_memory(error) : PYXFER_OK;
}

pyxfer_status listeners_open(struct pyxfer_engine *engine, struct error *error)
{
    struct endpoint endpoint;
    struct sockaddr_storage bound = {0};
    if (endpoint_parse(engine->settings.listen, false, &endpoint, error) ||
        bind_first(engine, &endpoint, &bound, error) || choose_address(engine, &bound, error))
        return error->status;
    if (!engine->secret.key && (!address_is_loopback(&bound) || *engine->settings.interfaces))
        log_write(&engine->log, LOG_WARNING,
                  "listening beyond loopback, at %s, with no secret: anyone who can reach it can "
                  "read and write the registered memory. Set PYXFER_SECRET or PYXFER_SECRET_FILE",
                  engine->address);
    return list_listeners(engine, error);
}

void listeners_close(struct pyxfer_engine *engine)
{
    socket_close(engine->listening_fd);
    free(engine->listeners);
}

static bool let_in(struct pyxfer_engine *engine, unsigned slot, struct pipe *pipe)
{
    if (engine->closed)
        return false;
    struct error why;
    error_set(&why, PYXFER_BUSY, "too many handshakes are unfinished");
    size_t excess = engine->stranger_count + 1;
    LIST_EACH (oldest, &engine->strangers, struct rail, node) {
        if (excess-- <= MAX_STRANGERS)
            break;
        rail_fail(oldest, &why);
    }
    return rail_new(engine, NULL, slot, pipe);
}

void listener_attend(struct pyxfer_engine *engine, struct listener *listener)
{
    struct transport *transport =
        listener->slot == CONTROL_SLOT ? NULL : engine->transports[listener->slot];
    for (int i = 0; i < ACCEPTS_AT_ONCE; i++) {
        struct pipe *pipe = NULL;
        struct error error;
        pyxfer_status status = transport
                                   ? transport->ops->attend(transport, listener->fd, &pipe, &error)
                                   : socket_accept(listener->fd, &pipe, &error);
        if (!status && !pipe)
            return;
        engine_lock(engine);
        bool is_in = !status && let_in(engine, listener->slot, pipe);
        if (status) {
            /* Out of descriptors, most likely: the caller stays queued, and we must not spin. */
            log_write(&engine->log, listener->has_failed ? LOG_DEBUG : LOG_WARNING, "%s",
                      error.message);
            listener->paused = true;
            worker_watch_listener(engine, listener);
            timer_keep_ticking(engine);
        }
        listener->has_failed = status;
        engine_unlock(engine);
        if (status)
            return;
        if (!is_in)
            pipe->ops->close(pipe);
    }
}

void listeners_resume(struct pyxfer_engine *engine)
{
    for (size_t i = 0; i < engine->listener_count; i++)
        if (engine->listeners[i].paused) {
            engine->listeners[i].paused = false;
            worker_watch_listener(engine, &engine->listeners[i]);
        }
}
