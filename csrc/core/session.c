/* The life of a session. */
#include "core/arrival.h"
#include "core/route.h"
#include "core/schedule.h"
#include "core/timer.h"

#include <stdlib.h>

#define MAX_BACKLOG_BYTES (256 * MIB)
#define BACKLOG_BYTES_PER_REGION (2 * KIB)

struct session *session_new(struct pyxfer_engine *engine, bool outgoing)
{
    struct session *session = calloc(1, sizeof *session);
    if (!session)
        return NULL;
    session->engine = engine;
    session->outgoing = outgoing;
    session->withdrawn = session->confirmed = outgoing ? 0 : engine->last_serial;
    session->reroute_due = session->confirm_due = NEVER;
    struct list *lists[] = {&session->rails,       &session->routes, &session->held,
                            &session->quarantine,  &session->claims, &session->withdrawn_claims,
                            &session->fencing_node};
    for (size_t i = 0; i < LENGTH(lists); i++)
        list_init(lists[i]);
    list_append(&engine->sessions, &session->node);
    timer_keep_ticking(engine);
    return session;
}

void session_poll_lookup(struct session *session)
{
    struct error error;
    pyxfer_status status = lookup_poll(session->lookup, &session->resolved, &error);
    if (status == PYXFER_PENDING) {
        timer_set(session->engine, clock_now() + POLL_INTERVAL);
        return;
    }
    lookup_free(session->lookup);
    session->lookup = NULL;
    if (status || links_start(session, &error))
        session_end(session, &error);
}

static void explain(const struct session *session, const struct error *why, struct error *full)
{
    if (session->state == SESSION_OPENING)
        error_set(full, why->status == PYXFER_PEER_LOST ? PYXFER_REFUSED : why->status,
                  "cannot connect to %s: %s", session->address, why->message);
    else
        error_set(full, why->status, "lost the connection %s '%s': %s",
                  session->outgoing ? "to" : "from", session->identity.name, why->message);
}

void session_end(struct session *session, const struct error *why)
{
    if (session->state == SESSION_ENDED)
        return;
    struct error full;
    explain(session, why, &full);
    log_write(&session->engine->log, LOG_INFO, "%s", full.message);
    session->state = SESSION_ENDED;
    struct pyxfer_peer *peer = session->peer;
    if (peer) {
        peer_end_transfers(peer, &full);
        peer->session = NULL;
        session->peer = NULL;
    }
    for (struct region *region; (region = table_next(&session->regions, 0));) {
        region->is_lost = true;
        table_withdraw(&session->regions, region);
        region_release(region);
    }
    claims_lose_sender(session, &full);
    LIST_EACH (rail, &session->rails, struct rail, node)
        rail_fail(rail, &full);
    engine_announce(session->engine);
    /* Our callers still hold it, so it is freed later: after its last rail, or by the timer. */
    if (list_empty(&session->rails))
        timer_set(session->engine, clock_now());
}

void session_start_over(struct session *session)
{
    struct pyxfer_peer *peer = session->peer;
    peer->session = NULL;
    session->peer = NULL;
    struct error why;
    error_set(&why, PYXFER_TIMED_OUT, "no answer");
    session_end(session, &why);
    if (!list_empty(&peer->transfers))
        peer_connect(peer);
}

void session_reap(struct session *session)
{
    if (session->state != SESSION_ENDED || !list_empty(&session->rails))
        return;
    struct pyxfer_engine *engine = session->engine;
    engine_settle(engine); /* lets go of the transfers and the claims that point here */
    LIST_EACH (slice, &session->quarantine, struct slice, node)
        schedule_return(session, slice);
    links_free(session);
    lookup_free(session->lookup);
    writer_free(&session->channel.log);
    list_remove(&session->node);
    LIST_EACH (other, &engine->sessions, struct session, node)
        if (other->predecessor == session) {
            other->predecessor = NULL;
            if (other->carrier)
                rail_kick(other->carrier);
        }
    free(session);
    engine_announce(engine);
}

void session_send(struct session *session)
{
    struct channel *channel = &session->channel;
    channel_end(channel);
    /* A peer that never acknowledges must not eat our memory. The carrier ends the session. */
    if (channel_backlog(channel) >
        MAX_BACKLOG_BYTES + BACKLOG_BYTES_PER_REGION * session->engine->regions.count)
        channel->log.failed = true;
    if (session->carrier)
        rail_kick(session->carrier);
}

void session_send_number(struct session *session, enum message_kind kind, uint64_t number)
{
    put_u64(session_begin(session, kind), number);
    session_send(session);
}

void session_send_fenced(struct session *session, uint64_t rail_id, const struct error *why)
{
    struct writer *out = session_begin(session, MESSAGE_FENCED);
    put_u64(out, rail_id);
    put_outcome(out, why);
    session_send(session);
}

void session_choose_carrier(struct session *session)
{
    if (session->carrier)
        return;
    LIST_EACH (rail, &session->rails, struct rail, node)
        if (rail->is_up && !rail->dead &&
            (!session->carrier || rail->silence < session->carrier->silence))
            session->carrier = rail;
    channel_rewind(&session->channel);
    if (session->carrier)
        rail_kick(session->carrier);
}

pyxfer_status session_check_room(const struct session *session, struct error *error)
{
    size_t count = 0;
    for (const struct list *node = session->rails.next; node != &session->rails; node = node->next)
        count++;
    return count <= MAX_PATHS
               ? PYXFER_OK
               : error_set(error, PYXFER_LIMIT, "a peer may have at most %d rails", MAX_PATHS);
}
