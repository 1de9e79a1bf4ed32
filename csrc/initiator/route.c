#include "initiator/route.h"

#include "base/text.h"
#include "session/liveness.h"

#include <stdlib.h>
#include <string.h>

/* A probe that takes longer than this may be on a dead pair, so others are tried beside it. */
#define PAIR_PATIENCE (150 * MILLISECOND)
/* And after this long, a worse transport is used meanwhile. */
#define TRANSPORT_PATIENCE (1500 * MILLISECOND)

#define REGIONS_LOOKED_AT 64

#define NO_COST_CLASS (COST_IMPOSSIBLE * MAX_TRANSPORTS)

/* The paths of one transport that cost the same make a class. Lower ones are better. */
static unsigned cost_class(const struct path_set *paths, const struct route *route, size_t index)
{
    return route->costs[index] < COST_IMPOSSIBLE
               ? route->costs[index] * MAX_TRANSPORTS + paths->candidates[index].transport
               : NO_COST_CLASS;
}

static unsigned lowest_class(const struct path_set *paths, const struct route *route, unsigned from)
{
    unsigned lowest = NO_COST_CLASS;
    for (size_t index = 1; index < paths->count; index++) {
        unsigned class = cost_class(paths, route, index);
        lowest = class >= from ? MIN(lowest, class) : lowest;
    }
    return lowest;
}

/* True while a first probe or a fence is younger than `patience`. Sets a timer to choose again
 * then. */
static bool may_be_up_soon(struct path_set *paths, const struct candidate *candidate,
                           int64_t patience, int64_t now)
{
    if (candidate->is_outdated && candidate->state == PATH_UP)
        return true;
    if (!(candidate->state == PATH_FENCING ||
          (candidate->state == PATH_PROBING && path_is_on_first_try(candidate))))
        return false;
    /* While the peer is silent, nothing would do better. */
    int64_t due = candidate->since + patience;
    if (due <= now && paths->session->silent_ticks > PING_TICKS)
        due = now + patience;
    if (due > now)
        timer_set_by(paths->session->domain, &paths->timer, due);
    return due > now;
}

static bool is_usable(const struct candidate *candidate)
{
    return candidate->state == PATH_UP && !candidate->is_outdated;
}

/* On separate rails only the likeliest pairs work. So once an unlikely one has been late, and none
 * has worked, the route does not wait for the others while a likely one may serve it. */
static void mark_optional(struct path_set *paths, const struct route *route, int64_t now)
{
    bool has_hope = false, unlikely_fail = false, unlikely_work = false;
    for (size_t index = 1; index < paths->count; index++) {
        const struct candidate *candidate = &paths->candidates[index];
        if (!path_is_costly(candidate))
            continue;
        bool soon = may_be_up_soon(paths, candidate, PAIR_PATIENCE, now);
        bool is_late = !soon && (candidate->state == PATH_PROBING || candidate->failures);
        paths->has_had_trouble |= is_late;
        unlikely_fail |= !candidate->is_likely && is_late;
        unlikely_work |= !candidate->is_likely && candidate->has_worked;
        has_hope |= route->costs[index] < COST_IMPOSSIBLE &&
                    (candidate->state == PATH_UP ||
                     (candidate->is_likely && (soon || candidate->state == PATH_UNUSED)));
    }
    for (size_t index = 1; index < paths->count; index++) {
        struct candidate *candidate = &paths->candidates[index];
        candidate->is_optional = path_is_costly(candidate) && !candidate->is_likely &&
                                 !candidate->has_worked && has_hope &&
                                 (candidate->failures || (unlikely_fail && !unlikely_work));
    }
}

struct prospects {
    bool soon;       /* a pair is about to come up */
    bool in_a_while; /* one is worth waiting for, rather than taking a worse transport */
    bool ever;       /* one has worked before, or has failed at most once, perhaps by chance */
};

/* Wants all lanes of the pair that starts at `first`. Returns whether its NICs are served. */
static bool want_pair(struct path_set *paths, struct route *route, size_t first, int64_t now,
                      struct prospects *prospects)
{
    bool served = false;
    size_t index = first;
    do {
        struct candidate *candidate = &paths->candidates[index];
        path_want(paths, candidate, now);
        if (is_usable(candidate))
            route->rails[route->rail_count++] = candidate->rail;
        bool soon = may_be_up_soon(paths, candidate, PAIR_PATIENCE, now);
        served |= soon || is_usable(candidate);
        prospects->soon |= soon && !candidate->is_optional; /* a worse pair serves meanwhile */
        prospects->in_a_while |= may_be_up_soon(paths, candidate, TRANSPORT_PATIENCE, now);
        prospects->ever |= candidate->has_worked || candidate->failures < 2;
    } while (++index < paths->count && path_of(paths, &paths->candidates[index])->lane);
    return served;
}

/* First takes pairs whose NICs are both unused so far, and then those with one unused. */
static void cover_nics(struct path_set *paths, struct route *route, unsigned class, int64_t now,
                       struct prospects *prospects)
{
    uint64_t locals = 0, remotes = 0;
    bool taken[MAX_PATHS] = {0};
    for (int unused = 2; unused > 0; unused--)
        for (size_t index = 1; index < paths->count; index++) {
            const struct candidate *candidate = &paths->candidates[index];
            const struct path *path = path_of(paths, candidate);
            uint64_t local = UINT64_C(1) << path->local_end;
            uint64_t remote = UINT64_C(1) << path->remote_end;
            if (cost_class(paths, route, index) != class || path->lane || taken[candidate->index] ||
                !(locals & local) + !(remotes & remote) < unused)
                continue;
            taken[candidate->index] = true;
            if (want_pair(paths, route, index, now, prospects)) {
                locals |= local;
                remotes |= remote;
                route->link_count++;
            }
        }
}

/* Says why a transport is not carrying this route. Returns whether it might have. */
static bool explain_absence(const struct path_set *paths, const struct route *route,
                            unsigned transport, const char **why)
{
    *why = paths->absences[transport];
    if (!paths->plans[transport])
        return paths->session->context->absences[transport].status != PYXFER_DENIED;
    *why = "cannot carry this kind of memory";
    bool is_possible = false;
    for (size_t index = 1; index < paths->count; index++) {
        const struct candidate *candidate = &paths->candidates[index];
        if (candidate->transport != transport || route->costs[index] >= COST_IMPOSSIBLE)
            continue;
        if (*candidate->reason)
            *why = candidate->reason;
        else if (!is_possible)
            *why = candidate->is_wanted ? "no answer yet" : "is slower";
        is_possible = true;
    }
    return is_possible;
}

/* Returns whether a faster transport was allowed, and is worth telling the user of. */
static bool explain(const struct path_set *paths, struct route *route)
{
    bool fell_back = false;
    *route->reason = '\0';
    for (unsigned faster = 0; faster < MIN(route->transport, MAX_TRANSPORTS); faster++) {
        if (transport_table[faster]->carries_device && route_is_for_host(route))
            continue;
        const char *why = NULL;
        bool might = explain_absence(paths, route, faster, &why);
        /* Do not warn that a transport cannot reach this peer, unless that leaves only TCP. */
        fell_back |= might && (paths->plans[faster] || route->transport == MAX_TRANSPORTS - 1);
        text_append(route->reason, sizeof route->reason, "; ", transport_name(faster));
        text_append(route->reason, sizeof route->reason, ": ", why);
    }
    if (!*route->reason)
        text_copy(route->reason, sizeof route->reason, "it is the fastest for this memory");
    if (route->transport < MAX_TRANSPORTS && transport_table[route->transport]->one_sided &&
        session_has(paths->session, FEATURE_ENCRYPTION))
        text_append(route->reason, sizeof route->reason, "; ",
                    "it is not encrypted, but `transports` names it");
    return fell_back;
}

/* With many peers, the same fallback is worth one warning. */
static bool is_new_fallback(struct initiator *initiator, const char *reason)
{
    pthread_mutex_lock(&initiator->lock);
    bool is_new = strcmp(initiator->last_fallback, reason) != 0;
    text_copy(initiator->last_fallback, sizeof initiator->last_fallback, reason);
    pthread_mutex_unlock(&initiator->lock);
    return is_new;
}

static void publish_choice(struct outgoing_session *session, struct route *route)
{
    struct pyxfer_peer *peer = session->peer;
    bool fell_back = explain(&session->paths, route);
    bool is_host = route_is_for_host(route);
    /* An idle route has probed no queue pair, so any other for host memory knows better. */
    if (route->use == ROUTE_IDLE)
        LIST_EACH (other, &session->routes, struct route, node)
            if (other->use != ROUTE_IDLE && route_is_for_host(other))
                return;
    if (is_host) {
        peer->transport = route->transport;
        text_copy(peer->reason, sizeof peer->reason, route->reason);
    }
    unsigned *logged = is_host ? &peer->logged_transport : &route->logged_transport;
    if (!route->rail_count || *logged == route->transport)
        return;
    *logged = route->transport;
    bool warns = fell_back && is_new_fallback(peer->initiator, route->reason);
    log_write(&peer->context->log, warns ? LOG_WARNING : LOG_INFO, "%s %s for '%s' (%s)",
              fell_back ? "falling back to" : "using", transport_name(route->transport),
              session->base.identity.name, route->reason);
}

static void choose(struct outgoing_session *session, struct route *route, int64_t now)
{
    struct path_set *paths = &session->paths;
    struct prospects prospects = {0};
    route->rail_count = route->link_count = 0;
    route->transport = CONTROL_TRANSPORT;
    if (route->use != ROUTE_IDLE)
        mark_optional(paths, route, now);
    for (unsigned class = lowest_class(paths, route, 0); class != NO_COST_CLASS;
         class = lowest_class(paths, route, class + 1)) {
        if (route->rail_count || prospects.soon ||
            (prospects.in_a_while && class % MAX_TRANSPORTS != route->transport))
            break;
        route->transport = class % MAX_TRANSPORTS;
        if (route->use == ROUTE_IDLE && transport_table[route->transport]->answer)
            prospects.soon = prospects.ever = true;
        else
            cover_nics(paths, route, class, now, &prospects);
    }
    if (!prospects.ever)
        route->transport = CONTROL_TRANSPORT;
    publish_choice(session, route);
    route->failure.status = PYXFER_OK;
    if (!prospects.ever)
        error_set(&route->failure, PYXFER_NO_PATH, "no allowed transport reaches '%s' (%s)",
                  session->base.identity.name, route->reason);
}

static struct route *find(struct outgoing_session *session, const struct memory *local,
                          const struct remote_memory *remote)
{
    LIST_EACH (route, &session->routes, struct route, node)
        if (!memcmp(&route->local, &local->location, sizeof route->local) &&
            !memcmp(&route->remote, &remote->location, sizeof route->remote))
            return route;
    return NULL;
}

static void compute_costs(struct outgoing_session *session, struct route *route,
                          const struct memory *local, const struct remote_memory *remote)
{
    const struct path_set *paths = &session->paths;
    for (size_t index = 1; index < paths->count; index++) {
        const struct candidate *candidate = &paths->candidates[index];
        struct transport *transport = session->base.context->transports[candidate->transport];
        route->costs[index] = (uint16_t)transport->ops->cost(
            transport, paths->plans[candidate->transport], candidate->index, local, remote);
    }
}

static struct route *route_new(struct outgoing_session *session, const struct memory *local,
                               const struct remote_memory *remote)
{
    const struct path_set *paths = &session->paths;
    struct route *route =
        calloc(1, sizeof *route + paths->count * (sizeof *route->rails + sizeof *route->costs));
    if (!route)
        return NULL;
    route->local = local->location;
    route->remote = remote->location;
    route->logged_transport = CONTROL_TRANSPORT;
    route->costs = (uint16_t *)&route->rails[paths->count];
    route_queues_init(&route->queues);
    list_append(&session->routes, &route->node);
    return route;
}

/* Makes the route, or raises its use. NULL if there is no memory. */
static struct route *use_route(struct outgoing_session *session, const struct memory *local,
                               const struct remote_memory *remote, enum route_use use)
{
    struct route *route = find(session, local, remote);
    if (route && route->use >= use)
        return route;
    if (!route && !(route = route_new(session, local, remote)))
        return NULL;
    /* A guess gives way to what is really used, and its rails are then spare. */
    LIST_EACH (other, &session->routes, struct route, node)
        if (other != route && other->use == ROUTE_EXPECTED) {
            other->use = ROUTE_IDLE;
            timer_set_by(session->base.domain, &session->paths.timer, clock_now());
        }
    route->use = use;
    compute_costs(session, route, local, remote);
    choose(session, route, clock_now());
    return route;
}

struct route *route_find(struct outgoing_session *session, const struct memory *local,
                         const struct remote_memory *remote)
{
    session->paths.is_in_use = true;
    return use_route(session, local, remote, ROUTE_USED);
}

void route_prepare(struct outgoing_session *session)
{
    use_route(session, &(struct memory){.location = HOST_LOCATION},
              &(struct remote_memory){.location = HOST_LOCATION}, ROUTE_IDLE);
}

/* The engine's first region, held, unless one of its first few is on a GPU: then there is no
 * telling which memory will move. */
static struct region *guess_local_region(struct context *context)
{
    struct region_cursor from = {0};
    struct region *first = context_next_region(context, from);
    for (int i = 0; first && i < REGIONS_LOOKED_AT; i++) {
        struct region *region = context_next_region(context, from);
        if (!region)
            break;
        from = region_cursor(region);
        if (region->local.location.kind != PYXFER_HOST_MEMORY) {
            region_release(first);
            first = NULL;
        }
        region_release(region);
    }
    return first;
}

void route_expect(struct outgoing_session *session, const struct remote_memory *remote)
{
    if (remote->location.kind != PYXFER_HOST_MEMORY)
        return;
    LIST_EACH (route, &session->routes, struct route, node)
        if (route->use != ROUTE_IDLE)
            return;
    struct region *local = guess_local_region(session->base.context);
    /* Being one of its users keeps it registered with the transports. */
    if (local && use_count_acquire(&local->users)) {
        use_route(session, &local->local, remote, ROUTE_EXPECTED);
        use_count_release(&local->users);
    }
    region_release(local);
}

void route_prepare_gpus(struct outgoing_session *session)
{
    struct initiator *initiator = session->peer->initiator;
    pthread_mutex_lock(&initiator->lock);
    struct memory local = {.location = initiator->gpu};
    pthread_mutex_unlock(&initiator->lock);
    struct remote_memory remote = {.location = session->gpu};
    for (unsigned which = 0; which < MAX_TRANSPORTS; which++) {
        struct transport *transport = session->base.context->transports[which];
        const struct plan *plan = session->paths.plans[which];
        if (plan && transport->ops->sends_references &&
            transport->ops->cost(transport, plan, 0, &local, &remote) < COST_IMPOSSIBLE)
            use_route(session, &local, &remote, ROUTE_IDLE);
    }
}

void routes_update(struct outgoing_session *session)
{
    struct path_set *paths = &session->paths;
    int64_t now = clock_now();
    paths_begin_choosing(paths);
    size_t always = session->base.context->settings.probe_all ? paths->count : 1;
    for (size_t index = 0; index < always; index++)
        path_want(paths, &paths->candidates[index], now);
    LIST_EACH (route, &session->routes, struct route, node)
        choose(session, route, now);
    paths_end_choosing(paths);
}

void routes_free(struct outgoing_session *session)
{
    LIST_EACH (route, &session->routes, struct route, node)
        free(route);
}
