/* A route is the choice of paths between two memory locations: the cheapest that work, and enough
 * of them to use every NIC at both ends. */
#pragma once

#include "initiator/peer.h"

/* Queue pairs are made only for a route that is not idle. */
enum route_use { ROUTE_IDLE, ROUTE_EXPECTED, ROUTE_USED };

struct route {
    struct list node;
    enum route_use use;
    struct location local, remote;
    struct route_queues queues;
    struct error failure; /* set while no path can work */
    unsigned transport;   /* the one chosen, or CONTROL_TRANSPORT */
    unsigned logged_transport;
    char reason[512];
    uint16_t *costs;     /* of each candidate path */
    unsigned link_count; /* pairs of NICs that carry it, or are about to */
    size_t rail_count;
    struct outgoing_rail *rails[];
};

static inline bool route_is_for_host(const struct route *route)
{
    return route->local.kind == PYXFER_HOST_MEMORY && route->remote.kind == PYXFER_HOST_MEMORY;
}

/* Makes the route on first use. NULL if there is no memory. */
struct route *route_find(struct outgoing_session *session, const struct memory *local,
                         const struct remote_memory *remote);
/* Chooses a transport for host memory, and starts on its rails if they cost little. */
void route_prepare(struct outgoing_session *session);
/* Starts on the rail between the two ends' GPUs if it maps memory, as that can take seconds. */
void route_prepare_gpus(struct outgoing_session *session);
/* The application has looked this region up, and is likely to use it soon. */
void route_expect(struct outgoing_session *session, const struct remote_memory *remote);
/* Chooses again. Call schedule_reroute() instead, which also uses the new choice. */
void routes_update(struct outgoing_session *session);
void routes_free(struct outgoing_session *session);
