/* The application's handles on other engines. */
#include "base/text.h"
#include "core/chain.h"

#include <stdlib.h>
#include <string.h>

pyxfer_status peer_check_open(const struct pyxfer_peer *peer, struct error *error)
{
    return peer->closed ? error_set(error, PYXFER_CLOSED, "the peer handle is closed")
                        : engine_check_open(peer->engine, error);
}

pyxfer_status peer_move(struct pyxfer_peer *peer, const char *address, struct error *error)
{
    struct endpoint endpoint;
    if (endpoint_parse(address, true, &endpoint, error))
        return error->status;
    engine_lock(peer->engine);
    pyxfer_status status = peer_check_open(peer, error);
    peer->endpoint = endpoint;
    endpoint_format(&endpoint, peer->address);
    struct session *session = peer->session;
    if (!status && session && session->state == SESSION_OPENING &&
        strcmp(session->address, peer->address) != 0)
        session_start_over(session);
    engine_unlock(peer->engine);
    return status;
}

pyxfer_status peer_open(struct pyxfer_engine *engine, const char *address, const char *name,
                        struct pyxfer_peer **opened, struct error *error)
{
    struct pyxfer_peer *peer = calloc(1, sizeof *peer);
    if (!peer)
        return error_no_memory(error);
    peer->engine = engine;
    peer->slot = peer->announced_slot = CONTROL_SLOT;
    list_init(&peer->transfers);
    list_init(&peer->broken_chains);
    text_copy(peer->required_name, sizeof peer->required_name, name);
    pyxfer_status status = peer_move(peer, address, error);
    engine_lock(engine);
    if (!status && !(status = engine_check_open(engine, error))) {
        engine->references++;
        list_append(&engine->peers, &peer->node);
        peer_connect(peer);
        *opened = peer;
    }
    engine_unlock(engine);
    if (status)
        free(peer);
    return status;
}

void peer_connect(struct pyxfer_peer *peer)
{
    if (peer->session)
        return;
    struct error error;
    struct session *session = session_new(peer->engine, true);
    if (!session) {
        error_no_memory(&error);
        peer_end_transfers(peer, &error);
        return;
    }
    peer->session = session;
    session->peer = peer;
    text_copy(session->address, sizeof session->address, peer->address);
    if (lookup_start(&peer->endpoint, &session->lookup, &error))
        session_end(session, &error);
    else
        session_poll_lookup(session);
}

void peer_close(struct pyxfer_peer *peer)
{
    struct pyxfer_engine *engine = peer->engine;
    struct error why;
    error_set(&why, PYXFER_CANCELLED, "the peer handle was closed");
    engine_lock(engine);
    peer->closed = true;
    list_remove(&peer->node);
    peer_end_transfers(peer, &why);
    if (peer->session)
        session_end(peer->session, &why);
    chains_forget(peer, NEVER);
    while (peer->unfinished)
        engine_wait(engine, NEVER);
    engine_unlock(engine);
}

void peer_free(struct pyxfer_peer *peer)
{
    peer_close(peer);
    engine_release(peer->engine);
    free(peer);
}

static bool is_any_ending(const struct pyxfer_engine *engine, const char *name)
{
    LIST_EACH (session, &engine->sessions, struct session, node)
        if (session->state == SESSION_ENDED && !strcmp(session->identity.name, name))
            return true;
    return false;
}

pyxfer_status peers_disconnect(struct pyxfer_engine *engine, const char *name, struct error *error)
{
    struct error why;
    error_set(&why, PYXFER_CANCELLED, "this engine disconnected it");
    LIST_EACH (session, &engine->sessions, struct session, node)
        if (!strcmp(session->identity.name, name))
            session_end(session, &why);
    if (!is_any_ending(engine, name))
        return error_set(error, PYXFER_NOT_FOUND, "no engine called '%s' is connected", name);
    while (is_any_ending(engine, name))
        engine_wait(engine, NEVER);
    return PYXFER_OK;
}
