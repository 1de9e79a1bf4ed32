#include "core/route.h"

#include "base/text.h"
#include "core/schedule.h"
#include "core/timer.h"

#include <stdlib.h>
#include <string.h>

/* A probe that takes longer than this may be on a dead pair, so others are tried beside it. */
#define PAIR_PATIENCE (150 * MILLISECOND)
/* And after this long, a worse transport is used meanwhile. */
#define TRANSPORT_PATIENCE (1500 * MILLISECOND)

#define NO_TIER (COST_IMPOSSIBLE * MAX_TRANSPORTS)

/* The links of one transport that cost the same make a tier. Lower ones are better. */
static unsigned tier_of(const struct session *session, const struct route *route, size_t link)
{
    return route->costs[link] < COST_IMPOSSIBLE
               ? route->costs[link] * MAX_TRANSPORTS + session->links[link].slot
               : NO_TIER;
}

static unsigned lowest_tier(const struct session *session, const struct route *route, unsigned from)
{
    unsigned lowest = NO_TIER;
    for (size_t link = 1; link < session->link_count; link++) {
        unsigned tier = tier_of(session, route, link);
        lowest = tier >= from ? MIN(lowest, tier) : lowest;
    }
    return lowest;
}

/* Whether a link may well be up in a moment. If so, we look again when that hope runs out. */
static bool is_promising(struct session *session, const struct link *link, int64_t patience,
                         int64_t now)
{
    if (!(link->state == LINK_FENCING ||
          (link->state == LINK_PROBING && link_is_on_first_try(link))))
        return false;
    /* While the peer is silent, nothing would do better. */
    int64_t due = link->since + patience;
    if (due <= now && session->silence > PING_TICKS)
        due = now + patience;
    if (due > now)
        timer_set(session->engine, session->reroute_due = MIN(session->reroute_due, due));
    return due > now;
}

struct prospects {
    bool soon;       /* a pair is about to come up */
    bool in_a_while; /* one is worth waiting for, rather than taking a worse transport */
    bool ever;       /* one has worked before, or has failed at most once, perhaps by chance */
};

/* Wants all lanes of the pair that starts at `first`. Returns whether its NICs are served. */
static bool want_pair(struct session *session, struct route *route, size_t first, int64_t now,
                      struct prospects *prospects)
{
    bool served = false;
    size_t index = first;
    do {
        struct link *link = &session->links[index];
        link_want(session, link, now);
        if (link->state == LINK_UP)
            route->rails[route->rail_count++] = link->rail;
        bool soon = is_promising(session, link, PAIR_PATIENCE, now);
        served |= soon || link->state == LINK_UP;
        prospects->soon |= soon;
        prospects->in_a_while |= is_promising(session, link, TRANSPORT_PATIENCE, now);
        prospects->ever |= link->has_worked || link->failures < 2;
    } while (++index < session->link_count && link_path(session, &session->links[index])->lane);
    return served;
}

/* First takes pairs whose NICs are both unused so far, and then those with one unused. */
static void cover(struct session *session, struct route *route, unsigned tier, int64_t now,
                  struct prospects *prospects)
{
    uint64_t locals = 0, remotes = 0;
    bool taken[MAX_PATHS] = {0};
    for (int unused = 2; unused > 0; unused--)
        for (size_t index = 1; index < session->link_count; index++) {
            const struct link *link = &session->links[index];
            const struct path *path = link_path(session, link);
            uint64_t local = UINT64_C(1) << path->local_end, remote = UINT64_C(1)
                                                                      << path->remote_end;
            if (tier_of(session, route, index) != tier || path->lane || taken[link->path] ||
                !(locals & local) + !(remotes & remote) < unused)
                continue;
            taken[link->path] = true;
            if (want_pair(session, route, index, now, prospects)) {
                locals |= local;
                remotes |= remote;
            }
        }
}

/* Says why a transport is not carrying this route. Returns whether it might have. */
static bool excuse(const struct session *session, const struct route *route, unsigned slot,
                   const char **why)
{
    *why = session->absences[slot];
    if (!session->plans[slot])
        return session->engine->absences[slot].status != PYXFER_DENIED;
    *why = "cannot carry this kind of memory";
    bool is_possible = false;
    for (size_t index = 1; index < session->link_count; index++) {
        const struct link *link = &session->links[index];
        if (link->slot != slot || route->costs[index] >= COST_IMPOSSIBLE)
            continue;
        if (*link->reason || !is_possible)
            *why = *link->reason ? link->reason : link->is_wanted ? "no answer yet" : "is slower";
        is_possible = true;
    }
    return is_possible;
}

/* Returns whether a faster transport was allowed, and is worth telling the user of. */
static bool explain(const struct session *session, struct route *route)
{
    bool fell_back = false;
    *route->reason = '\0';
    for (unsigned slot = 0; slot < MIN(route->slot, MAX_TRANSPORTS); slot++) {
        if (transport_table[slot]->carries_device && route_is_for_host(route))
            continue;
        const char *why = NULL;
        bool might = excuse(session, route, slot, &why);
        /* That a peer is too far away for a transport is no news, until the last resort. */
        fell_back |= might && (session->plans[slot] || route->slot == MAX_TRANSPORTS - 1);
        text_append(route->reason, sizeof route->reason, "; ", slot_name(slot));
        text_append(route->reason, sizeof route->reason, ": ", why);
    }
    if (!*route->reason)
        text_copy(route->reason, sizeof route->reason, "it is the fastest for this memory");
    return fell_back;
}

static void announce(struct session *session, struct route *route)
{
    struct pyxfer_engine *engine = session->engine;
    struct pyxfer_peer *peer = session->peer;
    bool fell_back = explain(session, route);
    bool is_host = route_is_for_host(route);
    if (is_host) {
        peer->slot = route->slot;
        text_copy(peer->reason, sizeof peer->reason, route->reason);
    }
    unsigned *announced = is_host ? &peer->announced_slot : &route->announced_slot;
    if (!route->rail_count || *announced == route->slot)
        return;
    *announced = route->slot;
    bool is_news = fell_back && strcmp(engine->last_fallback, route->reason) != 0;
    if (is_news)
        text_copy(engine->last_fallback, sizeof engine->last_fallback, route->reason);
    log_write(&engine->log, is_news ? LOG_WARNING : LOG_INFO, "%s %s for '%s' (%s)",
              fell_back ? "falling back to" : "using", slot_name(route->slot),
              session->identity.name, route->reason);
}

static void choose(struct session *session, struct route *route, int64_t now)
{
    struct prospects prospects = {0};
    route->rail_count = 0;
    route->slot = CONTROL_SLOT;
    for (unsigned tier = lowest_tier(session, route, 0); tier != NO_TIER;
         tier = lowest_tier(session, route, tier + 1)) {
        if (route->rail_count || prospects.soon ||
            (prospects.in_a_while && tier % MAX_TRANSPORTS != route->slot))
            break;
        route->slot = tier % MAX_TRANSPORTS;
        cover(session, route, tier, now, &prospects);
    }
    if (!prospects.ever)
        route->slot = CONTROL_SLOT;
    announce(session, route);
    route->failure.status = PYXFER_OK;
    if (!prospects.ever)
        error_set(&route->failure, PYXFER_NO_PATH, "no allowed transport reaches '%s' (%s)",
                  session->identity.name, route->reason);
}

struct route *route_find(struct session *session, const struct memory *local,
                         const struct remote_memory *remote)
{
    LIST_EACH (route, &session->routes, struct route, node)
        if (!memcmp(&route->local, &local->place, sizeof route->local) &&
            !memcmp(&route->remote, &remote->place, sizeof route->remote))
            return route;
    size_t count = session->link_count;
    struct route *route =
        calloc(1, sizeof *route + count * (sizeof *route->rails + sizeof *route->costs));
    if (!route)
        return NULL;
    route->local = local->place;
    route->remote = remote->place;
    route->announced_slot = CONTROL_SLOT;
    route->costs = (uint16_t *)&route->rails[count];
    list_init(&route->small);
    list_init(&route->bulk);
    for (size_t index = 1; index < count; index++) {
        const struct link *link = &session->links[index];
        struct transport *transport = session->engine->transports[link->slot];
        route->costs[index] = (uint16_t)transport->ops->cost(transport, session->plans[link->slot],
                                                             link->path, local, remote);
    }
    list_append(&session->routes, &route->node);
    choose(session, route, clock_now());
    return route;
}

void route_prepare(struct session *session)
{
    route_find(session, &(struct memory){.place = HOST_PLACE},
               &(struct remote_memory){.place = HOST_PLACE});
}

void routes_update(struct session *session)
{
    int64_t now = clock_now();
    session->reroute_due = NEVER;
    for (size_t index = 0; index < session->link_count; index++) {
        session->links[index].is_wanted = false;
        if (!index || session->engine->settings.probe_all)
            link_want(session, &session->links[index], now);
    }
    LIST_EACH (route, &session->routes, struct route, node)
        choose(session, route, now);
    schedule(session);
}
