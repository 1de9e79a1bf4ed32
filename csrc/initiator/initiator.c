/* What spans all peers. */
#include "initiator/route.h"
#include "initiator/transfer.h"

#include <stdlib.h>
#include <string.h>

struct initiator *initiator_new(struct context *context)
{
    struct initiator *initiator = malloc(sizeof *initiator);
    if (initiator) {
        *initiator = (struct initiator){.context = context, .lock = PTHREAD_MUTEX_INITIALIZER};
        list_init(&initiator->peers);
        parts_init(&initiator->parts);
    }
    return initiator;
}

void initiator_free(struct initiator *initiator)
{
    if (initiator)
        parts_free(&initiator->parts);
    free(initiator);
}

struct pyxfer_peer *initiator_next_peer(struct initiator *initiator, struct pyxfer_peer *previous)
{
    if (previous)
        domain_unlock(&previous->domain);
    struct pyxfer_peer *next = NULL;
    pthread_mutex_lock(&initiator->lock);
    for (struct list *node = previous ? previous->node.next : initiator->peers.next;
         !next && node != &initiator->peers; node = node->next) {
        struct pyxfer_peer *peer = CONTAINER_OF(node, struct pyxfer_peer, node);
        next = domain_try_hold(&peer->domain) ? peer : NULL;
    }
    pthread_mutex_unlock(&initiator->lock);
    if (previous)
        domain_release(&previous->domain);
    if (next)
        domain_lock(&next->domain);
    return next;
}

void initiator_await_detached(struct initiator *initiator)
{
    int64_t began = clock_now();
    EACH_PEER (peer, initiator)
        peer_await_detached(peer, began);
}

void initiator_end_transfers(struct initiator *initiator, const struct error *why)
{
    EACH_PEER (peer, initiator) {
        transfers_end_all(peer, why);
        sessions_ask_acknowledgement(&peer->sessions);
    }
}

void initiator_await_acknowledgement(struct initiator *initiator, int64_t deadline)
{
    EACH_PEER (peer, initiator)
        sessions_await_acknowledgement(&peer->domain, &peer->sessions, deadline);
}

void initiator_end_sessions(struct initiator *initiator, const struct error *why)
{
    EACH_PEER (peer, initiator)
        if (peer->session)
            session_end(&peer->session->base, why);
    EACH_PEER (peer, initiator)
        while (!list_empty(&peer->sessions) || peer->unfinished)
            domain_wait(&peer->domain, NEVER);
}

void initiator_note_location(struct initiator *initiator, const struct location *location)
{
    if (!location->shareable)
        return;
    pthread_mutex_lock(&initiator->lock);
    bool is_new = memcmp(&initiator->gpu, location, sizeof *location) != 0;
    initiator->gpu = *location;
    pthread_mutex_unlock(&initiator->lock);
    if (is_new)
        EACH_PEER (peer, initiator)
            if (peer_open_session(peer))
                route_prepare_gpus(peer->session);
}

static bool uses_unregistered_region(const struct pyxfer_peer *peer)
{
    LIST_EACH (transfer, &peer->draining, struct transfer, node)
        if (batch_unregistered_region(&transfer->batch, LOCAL))
            return true;
    return false;
}

/* A submission tests its regions under its peer's lock, so either it sees that one is gone, or we
 * see the submission. */
void initiator_release_regions(struct initiator *initiator)
{
    EACH_PEER (peer, initiator)
        transfers_end_unregistered(peer, LOCAL);
    EACH_PEER (peer, initiator)
        while (uses_unregistered_region(peer))
            domain_wait(&peer->domain, NEVER);
}

/* Before the handshake ends, we know a name only from earlier, or as an engine's default one. */
static bool is_named(const struct pyxfer_peer *peer, const char *name)
{
    if (peer_open_session(peer))
        return !strcmp(peer->identity.name, name);
    return !strcmp(peer->identity.name, name) || !strcmp(peer->required_name, name) ||
           !strcmp(peer->address, name);
}

static bool is_any_ending(const struct pyxfer_peer *peer, const char *name)
{
    LIST_EACH (session, &peer->sessions, struct session, node)
        if (session->state == SESSION_ENDED && !strcmp(session->identity.name, name))
            return true;
    return false;
}

bool initiator_disconnect(struct initiator *initiator, const char *name, const struct error *why)
{
    bool found = false;
    EACH_PEER (peer, initiator) {
        if (peer->session && is_named(peer, name)) {
            found = true;
            session_end(&peer->session->base, why);
        } else if (peer->session && !peer->session->has_opened) {
            disconnects_add(&peer->disconnects, name);
        }
        found |= is_any_ending(peer, name);
    }
    EACH_PEER (peer, initiator)
        while (is_any_ending(peer, name))
            domain_wait(&peer->domain, NEVER);
    return found;
}

void initiator_count(const struct initiator *initiator, pyxfer_counters *counters)
{
    counters->transfers = initiator->transfers;
    counters->errors = initiator->errors;
    counters->bytes_written = initiator->bytes_written;
    counters->bytes_read = initiator->bytes_read;
}
