/* A session's candidate paths: connecting each, remembering how that went, and trying again. */
#pragma once

#include "initiator/outgoing_rail.h"
#include "initiator/probes.h"

#define EXTRA_CANDIDATES 2

enum path_state {
    PATH_UNUSED,
    PATH_PROBING, /* with no rail while it waits for the engine's budget */
    PATH_UP,
    PATH_FENCING, /* its rail has failed, and the target has yet to close the other end */
    PATH_FAILED,
};

/* One path of a transport's plan, with its history. */
struct candidate {
    unsigned transport;
    size_t index; /* in that plan */
    enum path_state state;
    struct outgoing_rail *rail;
    uint64_t rail_id;
    /* The ways to connect it, such as GIDs or a name's addresses. */
    unsigned choice, choice_count, choices_tried;
    unsigned failures; /* in a row */
    bool has_worked, is_wanted;
    bool is_likely;   /* no pair is likelier to work for one of its NICs */
    bool is_optional; /* it is unlikely, and the route that last wanted it can do without it */
    bool is_outdated; /* a better choice works, so its rail is to finish and be replaced */
    bool uses_budget;
    unsigned rechecks;    /* of the choices before the one that works */
    unsigned idle_ticks;  /* while it is up but not wanted */
    int64_t since;        /* for a probe, when it can first have been sent: that may lie ahead */
    int64_t retry_due;    /* or, while it is up, when to recheck */
    char reason[256];     /* of its last failure */
    pyxfer_status status; /* with which its last working rail ended */
    struct traffic traffic;
};

struct path_set {
    struct session *session;
    const struct rail_ops *rail_ops;
    struct timer timer; /* for when it is worth choosing again */
    struct resolved resolved;
    struct plan *plans[MAX_TRANSPORTS];
    char absences[MAX_TRANSPORTS][160]; /* why there is no plan */
    /* The first is the control connection. The extra ones follow the last: one that tries a better
     * choice for another, and the small lane. */
    struct candidate *candidates;
    size_t count, rechecked;

    struct probe_budget *budget;
    bool waits_for_budget;
    bool has_had_trouble; /* a probe has failed, or was late */
    bool is_in_use;       /* a transfer has asked for a route since the last tick */
    bool awaits_use;      /* some path is probed only after that */
    int64_t last_used;
};

static inline struct candidate *paths_small_lane(const struct path_set *paths)
{
    return &paths->candidates[paths->count + 1];
}

/* Whether it has failed no probe since it last worked, or ever. */
static inline bool path_is_on_first_try(const struct candidate *candidate)
{
    return candidate->failures <= candidate->has_worked;
}

/* NULL for the control connection. */
static inline const struct path *path_of(const struct path_set *paths,
                                         const struct candidate *candidate)
{
    return candidate->transport == CONTROL_TRANSPORT
               ? NULL
               : &paths->plans[candidate->transport]->paths[candidate->index];
}

static inline unsigned path_lane(const struct path_set *paths, const struct candidate *candidate)
{
    const struct path *path = path_of(paths, candidate);
    return candidate == paths_small_lane(paths) ? SMALL_LANE : path ? path->lane : 0;
}

/* Whether its rails need queue pairs, which cost firmware time and pinned memory at both ends. */
static inline bool path_is_costly(const struct candidate *candidate)
{
    return candidate->transport != CONTROL_TRANSPORT &&
           transport_table[candidate->transport]->answer;
}

/* Starts the control connection, once the peer's addresses are resolved. */
pyxfer_status paths_connect_control(struct path_set *paths, struct error *error);
/* Adds the paths of every transport that both ends offer. */
pyxfer_status paths_plan(struct path_set *paths, const struct bytes *offers, uint32_t features,
                         struct error *error);
void paths_free(struct path_set *paths);
/* The session has ended. */
void paths_give_up(struct path_set *paths);
/* Closes the rails that have long been unwanted, and rechecks those that took a worse choice. */
void paths_tick(struct path_set *paths);

/* A round of choosing calls path_want() between these two. */
void paths_begin_choosing(struct path_set *paths);
void paths_end_choosing(struct path_set *paths);
/* Connects it, unless it has a rail or is backing off. */
void path_want(struct path_set *paths, struct candidate *candidate, int64_t now);
/* Its connection has said when the probe can first be sent. */
void path_time_probe(struct path_set *paths, struct candidate *candidate, int64_t from);
/* Unlocked, for the rail's owner. */
pyxfer_status path_open_connection(struct path_set *paths, struct outgoing_rail *rail,
                                   struct error *error);

/* What becomes of its rail: it passes its handshake, or is closed before that; or it is closed
 * after that, and then fenced at the target. */
void path_came_up(struct path_set *paths, struct candidate *candidate);
void path_probe_failed(struct path_set *paths, struct candidate *candidate,
                       const struct error *why);
void path_went_down(struct candidate *candidate, const struct error *why, bool had_slices);
void path_fenced(struct path_set *paths, struct candidate *candidate);

void path_count(struct path_set *paths, const struct outgoing_rail *rail,
                const struct traffic *more, int64_t latency);
