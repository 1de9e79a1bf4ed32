/* A session's candidate paths: connecting each, remembering how that went, and trying again. */
#pragma once

#include "initiator/outgoing_rail.h"

enum path_state {
    PATH_UNUSED,
    PATH_PROBING,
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
    unsigned idle_ticks; /* while it is up but not wanted */
    int64_t since, retry_due;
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
    struct candidate *candidates;       /* the first is the control connection */
    size_t count;
};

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

/* Starts the control connection, once the peer's addresses are resolved. */
pyxfer_status paths_connect_control(struct path_set *paths, struct error *error);
/* Adds the paths of every transport that both ends offer. */
pyxfer_status paths_plan(struct path_set *paths, const struct bytes *offers, struct error *error);
void paths_free(struct path_set *paths);
/* Closes the rails that have long been unwanted. */
void paths_tick(struct path_set *paths);

/* Connects it, unless it has a rail or is backing off. */
void path_want(struct path_set *paths, struct candidate *candidate, int64_t now);
/* Unlocked, for the rail's owner. */
pyxfer_status path_open_pipe(struct path_set *paths, struct outgoing_rail *rail,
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
