/* Peers, and the life of their sessions. */
#include "base/text.h"
#include "initiator/connect.h"
#include "initiator/failover.h"
#include "initiator/messages.h"
#include "initiator/route.h"
#include "initiator/transfer.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define REST_TIME (2 * SECOND)
#define DETACHED_TIME (5 * SECOND)

static void rest_has_passed(struct timer *timer)
{
    struct outgoing_session *session = CONTAINER_OF(timer, struct outgoing_session, rest_timer);
    if (session->peer->unfinished)
        timer_set(session->base.domain, timer, clock_now() + REST_TIME);
    else
        session_end(&session->base, &(struct error){PYXFER_CANCELLED, "the peer was removed"});
}

static void poll_lookup(struct timer *timer)
{
    struct outgoing_session *session = CONTAINER_OF(timer, struct outgoing_session, lookup_timer);
    struct error error;
    pyxfer_status status = lookup_poll(session->lookup, &session->paths.resolved, &error);
    if (status == PYXFER_PENDING)
        timer_set(session->base.domain, timer, clock_now() + POLL_INTERVAL);
    else if (status || paths_connect_control(&session->paths, &error))
        session_end(&session->base, &error);
}

static void choose_routes_again(struct timer *timer)
{
    struct outgoing_session *session = CONTAINER_OF(timer, struct outgoing_session, paths.timer);
    schedule_reroute(session);
}

static void session_ticked(struct session *base)
{
    paths_tick(&outgoing_of(base)->paths);
}

static void session_ended(struct session *base, const struct error *why)
{
    struct outgoing_session *session = outgoing_of(base);
    struct pyxfer_peer *peer = session->peer;
    timer_cancel(base->domain, &session->lookup_timer);
    timer_cancel(base->domain, &session->rest_timer);
    timer_cancel(base->domain, &session->paths.timer);
    paths_give_up(&session->paths);
    peer->session = NULL;
    /* One that only took too long to open is tried again for the transfers that wait. */
    if (!session->has_opened && why->status == PYXFER_TIMED_OUT && !list_empty(&peer->transfers)) {
        peer_connect(peer);
        return;
    }
    transfers_end_all(peer, why);
    disconnects_clear(&peer->disconnects);
    for (struct region *region;
         (region = table_next(&session->regions, (struct region_cursor){0}));) {
        region->is_lost = true;
        table_remove(&session->regions, region);
        region_release(region);
    }
}

static void session_destroy(struct session *base)
{
    struct outgoing_session *session = outgoing_of(base);
    failover_free(session);
    routes_free(session);
    paths_free(&session->paths);
    lookup_free(session->lookup);
    free(session);
}

void peer_connect(struct pyxfer_peer *peer)
{
    static const struct session_ops ops = {.message = initiator_receive_message,
                                           .tick = session_ticked,
                                           .ended = session_ended,
                                           .destroy = session_destroy};
    if (peer->session) {
        timer_cancel(&peer->domain, &peer->session->rest_timer);
        return;
    }
    struct error error;
    struct outgoing_session *session = calloc(1, sizeof *session);
    if (!session) {
        error_no_memory(&error);
        transfers_end_all(peer, &error);
        return;
    }
    peer->session = session;
    session->peer = peer;
    session->base.is_initiator = true;
    text_copy(session->base.address, sizeof session->base.address, peer->address);
    session->lookup_timer.fire = poll_lookup;
    session->paths = (struct path_set){.session = &session->base,
                                       .rail_ops = &outgoing_rail_ops,
                                       .budget = &peer->initiator->probes,
                                       .timer.fire = choose_routes_again};
    session->rest_timer.fire = rest_has_passed;
    list_init(&session->routes);
    list_init(&session->notifiers);
    scheduler_init(&session->scheduler);
    session_start(&session->base, &ops, peer->context, &peer->domain, &peer->sessions);
    if (lookup_start(&peer->endpoint, &session->lookup, &error))
        session_end(&session->base, &error);
    else
        poll_lookup(&session->lookup_timer);
}

pyxfer_status peer_check_open(const struct pyxfer_peer *peer, struct error *error)
{
    return peer->is_closed ? error_set(error, PYXFER_CLOSED, "the peer handle is closed")
                           : context_check_open(peer->context, error);
}

pyxfer_status peer_set_address(struct pyxfer_peer *peer, const char *address, struct error *error)
{
    struct endpoint endpoint;
    if (endpoint_parse(address, true, &endpoint, error))
        return error->status;
    domain_lock(&peer->domain);
    pyxfer_status status = peer_check_open(peer, error);
    if (!status) {
        peer->endpoint = endpoint;
        endpoint_format(&endpoint, peer->address);
        struct session *session = peer->session ? &peer->session->base : NULL;
        if (session && session->state == SESSION_OPENING &&
            strcmp(session->address, peer->address) != 0)
            session_end(session, &(struct error){PYXFER_TIMED_OUT, "no answer, and it has moved"});
    }
    domain_unlock(&peer->domain);
    return status;
}

static void peer_destroy(struct domain *domain)
{
    struct pyxfer_peer *peer = CONTAINER_OF(domain, struct pyxfer_peer, domain);
    pthread_mutex_lock(&peer->initiator->lock);
    list_remove(&peer->node);
    pthread_mutex_unlock(&peer->initiator->lock);
    disconnects_clear(&peer->disconnects);
    secret_free(&peer->secret);
    free(peer);
}

pyxfer_status peer_open(struct initiator *initiator, const char *address, struct peer_terms terms,
                        struct pyxfer_peer **opened, struct error *error)
{
    struct pyxfer_peer *peer = calloc(1, sizeof *peer);
    if (!peer)
        return error_no_memory(error);
    domain_init(&peer->domain, &initiator->context->loop, peer_destroy);
    peer->initiator = initiator;
    peer->context = initiator->context;
    peer->transport = peer->logged_transport = CONTROL_TRANSPORT;
    struct list *lists[] = {&peer->node, &peer->sessions, &peer->transfers, &peer->draining};
    for (size_t i = 0; i < LENGTH(lists); i++)
        list_init(lists[i]);
    disconnects_init(&peer->disconnects);
    text_copy(peer->required_name, sizeof peer->required_name, terms.name);
    peer->required_generation = terms.generation;
    pyxfer_status status = peer_set_address(peer, address, error);
    if (!status && terms.secret)
        status = secret_load(&peer->secret,
                             &(struct settings){.secret = (char *)terms.secret, .secret_file = ""},
                             error);
    if (!status) {
        /* Listed first, so that either closing the engine sees it, or it sees that. */
        pthread_mutex_lock(&initiator->lock);
        list_append(&initiator->peers, &peer->node);
        pthread_mutex_unlock(&initiator->lock);
        domain_lock(&peer->domain);
        if (!(status = peer_check_open(peer, error)))
            peer_connect(peer);
        domain_unlock(&peer->domain);
    }
    if (status)
        peer_release(peer);
    else
        *opened = peer;
    return status;
}

void peer_await_detached(struct pyxfer_peer *peer, int64_t began)
{
    while (peer->detached && clock_now() < began + DETACHED_TIME)
        domain_wait(&peer->domain, began + DETACHED_TIME);
}

void peer_close(struct pyxfer_peer *peer)
{
    static const struct error why = {PYXFER_CANCELLED, "the peer handle was closed"};
    domain_lock(&peer->domain);
    peer_await_detached(peer, clock_now());
    peer->is_closed = true;
    transfers_end_all(peer, &why);
    if (peer->session)
        session_end(&peer->session->base, &why);
    while (peer->unfinished)
        domain_wait(&peer->domain, NEVER);
    domain_unlock(&peer->domain);
}

void peer_rest(struct pyxfer_peer *peer)
{
    static const struct error why = {PYXFER_CANCELLED, "the peer was removed"};
    domain_lock(&peer->domain);
    LIST_EACH (transfer, &peer->transfers, struct transfer, node)
        if (!(transfer->flags & PYXFER_DETACHED))
            transfer_end(transfer, &why);
    if (peer->session)
        timer_set(&peer->domain, &peer->session->rest_timer, clock_now() + REST_TIME);
    while (!list_empty(&peer->draining))
        domain_wait(&peer->domain, NEVER);
    domain_unlock(&peer->domain);
}

void peer_release(struct pyxfer_peer *peer)
{
    domain_release(&peer->domain);
}

struct context *peer_context(const struct pyxfer_peer *peer)
{
    return peer->context;
}

void peer_describe(struct pyxfer_peer *peer, pyxfer_peer_info *info)
{
    domain_lock(&peer->domain);
    *info = (pyxfer_peer_info){.generation = peer->identity.generation,
                               .connected = peer_open_session(peer) != NULL,
                               .wire_version = peer->identity.wire_version};
    text_copy(info->name, sizeof info->name, peer->identity.name);
    text_copy(info->transport, sizeof info->transport,
              peer->transport == CONTROL_TRANSPORT ? "" : transport_name(peer->transport));
    text_copy(info->reason, sizeof info->reason, peer->reason);
    domain_unlock(&peer->domain);
}

static pyxfer_status find_region(const struct pyxfer_peer *peer, const char *name,
                                 struct region_cursor after, struct region **region,
                                 struct error *error)
{
    if (peer_check_open(peer, error))
        return error->status;
    if (!peer_open_session(peer))
        return error_set(error, PYXFER_NOT_FOUND, "%s is not connected, so its regions are unknown",
                         peer->address);
    const struct region_table *table = &peer->session->regions;
    *region = region_hold(name ? table_find_name(table, name) : table_next(table, after));
    if (*region)
        return PYXFER_OK;
    if (name)
        return error_set(error, PYXFER_NOT_FOUND,
                         "%s has opened no region called '%.200s' to peers", peer->address, name);
    return error_set(error, PYXFER_NOT_FOUND, "%s has opened no region from 0x%" PRIx64 " on",
                     peer->address, after.address + !!after.key);
}

pyxfer_status peer_find_region(struct pyxfer_peer *peer, const char *name,
                               struct region_cursor after, struct region **region,
                               struct error *error)
{
    domain_lock(&peer->domain);
    pyxfer_status status = find_region(peer, name, after, region, error);
    if (!status && name && peer_open_session(peer))
        route_expect(peer->session, &(*region)->remote);
    domain_unlock(&peer->domain);
    return status;
}
