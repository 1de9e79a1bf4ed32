/* The life of a rail. */
#include "core/route.h"
#include "core/timer.h"
#include "core/worker.h"
#include "transport/stream/socket.h"

#include <stdlib.h>

struct rail *rail_new(struct pyxfer_engine *engine, struct session *session, unsigned slot,
                      struct pipe *pipe)
{
    struct rail *rail = calloc(1, sizeof *rail);
    if (!rail)
        return NULL;
    rail->source = SOURCE_RAIL;
    rail->engine = engine;
    rail->session = session;
    rail->slot = slot;
    rail->pipe = pipe;
    rail->dialled = session && session->outgoing;
    rail->handshake.secret = &engine->secret;
    rail->wanted = (struct iovec){&rail->header, WIRE_PREAMBLE_SIZE};
    struct list *lists[] = {&rail->work_node, &rail->queued, &rail->streamed, &rail->posted};
    for (size_t i = 0; i < LENGTH(lists); i++)
        list_init(lists[i]);
    list_append(session ? &session->rails : &engine->strangers, &rail->node);
    engine->stranger_count += !session;
    worker_adopt(rail);
    timer_keep_ticking(engine);
    rail_kick(rail);
    return rail;
}

void rail_kick(struct rail *rail)
{
    rail->kicked = true;
    if (rail->driver != DRIVER_NONE)
        return;
    struct rail **volunteer = rail->engine->volunteer;
    if (volunteer && !*volunteer && worker_lend(rail))
        *volunteer = rail;
    else
        worker_hand(rail);
}

void rail_fail(struct rail *rail, const struct error *why)
{
    if (rail->dead)
        return;
    rail->failure = *why;
    rail->dead = true;
    rail_kick(rail);
    struct session *session = rail->session;
    if (session && session->carrier == rail)
        session->carrier = NULL;
    if (!session || !rail->is_up || session->state != SESSION_OPEN)
        return;
    session_choose_carrier(session);
    if (!session->carrier) {
        struct error lost = *why;
        lost.status = why->status == PYXFER_NO_MEMORY ? why->status : PYXFER_PEER_LOST;
        session_end(session, &lost);
    }
    /* Whatever ended this rail may have ended others, which only traffic would show. */
    LIST_EACH (other, &session->rails, struct rail, node)
        timer_ping(other);
}

int rail_break(struct rail *rail)
{
    struct error why = rail->pipe->error;
    if (rail->dialled && rail->reading == READING_PREAMBLE && why.status == PYXFER_PEER_LOST &&
        rail->slot == CONTROL_SLOT)
        error_set(&why, PYXFER_REFUSED, "%s before any greeting; do both ends run pyxfer?",
                  why.message);
    engine_lock(rail->engine);
    rail_fail(rail, &why);
    engine_unlock(rail->engine);
    return -1;
}

struct rail *rail_find(struct session *session, uint64_t id)
{
    LIST_EACH (rail, &session->rails, struct rail, node)
        if (rail->id == id)
            return rail;
    return NULL;
}

static void add_traffic(struct traffic *total, const struct traffic *more)
{
    total->bytes_sent += more->bytes_sent;
    total->bytes_received += more->bytes_received;
    total->slices += more->slices;
    total->errors += more->errors;
    total->retries += more->retries;
}

void rail_count(struct rail *rail, const struct traffic *more)
{
    add_traffic(rail->dialled ? &rail->session->links[rail->link].traffic : &rail->traffic, more);
    if (rail->nic)
        add_traffic(&rail->nic->traffic, more);
    pyxfer_counters *counters = &rail->engine->counters;
    counters->bytes_sent += more->bytes_sent;
    counters->bytes_received += more->bytes_received;
    counters->retries += more->retries;
}

static struct writer take_introduction(struct rail *rail)
{
    engine_lock(rail->engine);
    struct writer blob = rail->introduction;
    rail->introduction = (struct writer){0};
    engine_unlock(rail->engine);
    return blob;
}

static pyxfer_status make_pipe(struct rail *rail, struct error *error)
{
    struct session *session = rail->session;
    struct transport *transport =
        rail_transport(rail) ? rail->engine->transports[rail->slot] : NULL;
    if (!rail->dialled) {
        struct writer blob = take_introduction(rail);
        pyxfer_status status =
            rail_transport(rail)->answer(transport, writer_bytes(&blob), &rail->pipe, error);
        writer_free(&blob);
        return status;
    }
    engine_lock(rail->engine);
    size_t path = session->links[rail->link].path;
    unsigned variant = session->links[rail->link].variant;
    struct sockaddr_storage address = session->resolved.addresses[transport ? 0 : variant];
    engine_unlock(rail->engine);
    return transport ? transport->ops->dial(transport, session->plans[rail->slot], path, variant,
                                            &rail->pipe, error)
                     : socket_dial(&address, NULL, &rail->pipe, error);
}

static bool start_pipe(struct rail *rail)
{
    struct error error;
    pyxfer_status status = rail->pipe ? PYXFER_OK : make_pipe(rail, &error);
    if (status)
        rail->pipe = NULL;
    engine_lock(rail->engine);
    if (status) {
        rail_fail(rail, &error);
    } else {
        rail->is_introducing = rail->pipe->ops->introduce;
    }
    engine_unlock(rail->engine);
    return !status && (!greeting_start(rail) || !rail_break(rail));
}

/* Passes blobs between a pipe and its other end, over the session's messages. */
static int introduce(struct rail *rail)
{
    struct pipe *pipe = rail->pipe;
    struct writer blob = {0};
    int result = 0;
    if (rail->is_introducing && (result = pipe->ops->introduce(pipe, &blob)) >= 0) {
        engine_lock(rail->engine);
        if (result) {
            struct writer *out = session_begin(rail->session, MESSAGE_INTRODUCE);
            put_u64(out, rail->id);
            put_text(out, slot_name(rail->slot));
            put_bytes(out, writer_bytes(&blob));
            out->failed |= blob.failed;
            session_send(rail->session);
            rail->is_introducing = false;
        } else {
            timer_set(rail->engine, clock_now() + POLL_INTERVAL);
        }
        engine_unlock(rail->engine);
    } else if (!rail->is_introducing && rail->dialled) {
        blob = take_introduction(rail);
        result = blob.data ? pipe->ops->meet(pipe, writer_bytes(&blob)) : 0;
    }
    writer_free(&blob);
    return result;
}

bool rail_step(struct rail *rail)
{
    if (rail->dead || (!rail->expected && !start_pipe(rail)))
        return false;
    struct pipe *pipe = rail->pipe;
    bool signalled = rail->signalled && atomic_exchange(&rail->signalled, false);
    if (pipe->ops->wake && (rail->asleep || signalled) && pipe->ops->wake(pipe, signalled) < 0)
        return !rail_break(rail);
    rail->asleep = false;
    if (!rail->is_up)
        rail->kicked = false;
    if (!rail->is_up && rail->session && pipe->ops->introduce && introduce(rail) < 0)
        return !rail_break(rail);

    int sent = rail_send(rail), received = sent < 0 ? 0 : rail_receive(rail);
    if (received > 0 && !rail->blocked)
        sent = rail_send(rail); /* what we have just received usually needs an answer */
    int reaped = sent < 0 || received < 0 || list_empty(&rail->posted) ? 0 : request_reap(rail);
    if (sent < 0 || received < 0 || reaped < 0)
        return !rail_break(rail);
    return sent || received || reaped;
}

static void free_flow(struct flow *flow)
{
    serve_release(flow);
    expansion_free(&flow->expansion);
}

void rail_tear_down(struct rail *rail)
{
    struct pyxfer_engine *engine = rail->engine;
    if (rail->pipe) {
        worker_unwatch(rail);
        rail->pipe->ops->close(rail->pipe);
    }
    free_flow(&rail->incoming);
    free_flow(&rail->outgoing);

    engine_lock(engine);
    struct session *session = rail->session;
    list_remove(&rail->node);
    rail->worker->rail_count--;
    if (!session) {
        engine->stranger_count--;
    } else if (rail->dialled) {
        link_lose_rail(rail);
    } else if (session->state == SESSION_OPEN) {
        session_send_fenced(session, rail->id, &rail->failure);
    }
    engine_settle(engine);
    if (session)
        session_reap(session);
    engine_unlock(engine);

    handshake_free(&rail->handshake);
    struct writer *buffers[] = {&rail->introduction, &rail->body, &rail->out, &rail->replies};
    for (size_t i = 0; i < LENGTH(buffers); i++)
        writer_free(buffers[i]);
    free(rail);
}
