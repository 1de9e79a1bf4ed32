/* Which rails to dial, and which to use.
 *
 * A link is one path of a transport's plan, with its history. A route is the choice of links for
 * one pair of places: the cheapest that work, and enough of them to use every NIC at both ends.
 */
#pragma once

#include "core/rail.h"

enum link_state {
    LINK_UNUSED,
    LINK_PROBING,
    LINK_UP,
    LINK_FENCING, /* its rail has failed, and the target has yet to close the other end */
    LINK_FAILED,
};

struct link {
    unsigned slot;
    size_t path;
    enum link_state state;
    struct rail *rail;
    uint64_t rail_id;
    unsigned variant, variants, variants_tried;
    unsigned failures; /* in a row */
    bool has_worked, is_wanted;
    unsigned idle_ticks; /* while it is up but not wanted */
    int64_t since, retry_due;
    char reason[256];     /* of its last failure */
    pyxfer_status status; /* with which its last working rail ended */
    struct traffic traffic;
};

/* Whether it has failed no probe since it last worked, or ever. */
static inline bool link_is_on_first_try(const struct link *link)
{
    return link->failures <= link->has_worked;
}

struct route {
    struct list node;
    struct place local, remote;
    struct list small, bulk; /* transfers that wait for room */
    struct error failure;    /* set while no link can work */
    unsigned slot;           /* of the transport chosen, or CONTROL_SLOT */
    unsigned announced_slot;
    char reason[512];
    uint16_t *costs; /* of each link */
    size_t rail_count;
    struct rail *rails[];
};

static inline bool route_is_for_host(const struct route *route)
{
    return route->local.kind == PYXFER_HOST_MEMORY && route->remote.kind == PYXFER_HOST_MEMORY;
}

/* link.c */

/* Dials the control connection, once the peer's addresses are known. */
pyxfer_status links_start(struct session *session, struct error *error);
/* Adds the links of every transport that both ends offer. */
pyxfer_status links_plan(struct session *session, const struct bytes *offers, struct error *error);
void links_free(struct session *session);

/* NULL for the control connection. */
const struct path *link_path(const struct session *session, const struct link *link);
/* Dials it, unless it has a rail or is backing off. */
void link_want(struct session *session, struct link *link, int64_t now);
void link_gain_rail(struct rail *rail);
/* Also takes the rail's slices back. */
void link_lose_rail(struct rail *rail);
/* The target has closed its end of that rail, asked or not. */
void link_fenced(struct session *session, uint64_t rail_id, const struct error *why);
void links_tick(struct session *session);

/* route.c */

/* Makes the route on first use. NULL if there is no memory. */
struct route *route_find(struct session *session, const struct memory *local,
                         const struct remote_memory *remote);
/* Starts on the rails for host memory, which nearly every session needs. */
void route_prepare(struct session *session);
/* Chooses again, and deals what that allows. Call it whenever a link changes its state. */
void routes_update(struct session *session);
