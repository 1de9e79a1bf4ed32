#include "initiator/small_lane.h"

static bool suits_small_lane(const struct path_set *paths, const struct candidate *twin)
{
    if (transport_table[twin->transport]->carries_device)
        return false;
    /* A bond has used up its share of queue pairs. */
    const struct plan *plan = paths->plans[twin->transport];
    bool has_lanes = plan->paths[twin->index].lane ||
                     (twin->index + 1 < plan->count && plan->paths[twin->index + 1].lane);
    return !(path_is_costly(twin) && has_lanes);
}

/* The route's fastest rail on the same link as the lane, or NULL. */
static const struct outgoing_rail *find_twin(const struct route *route, const struct rail *lane)
{
    const struct outgoing_rail *twin = NULL;
    for (size_t i = 0; i < route->rail_count; i++) {
        const struct outgoing_rail *other = route->rails[i];
        if (other->rail.transport == lane->transport &&
            other->rail.network_path == lane->network_path && !rail_has_failed(&other->rail) &&
            (!twin || other->load.window.best_rate > twin->load.window.best_rate))
            twin = other;
    }
    return twin;
}

static struct outgoing_rail *use_if_fit(struct candidate *lane, const struct route *route,
                                        const struct outgoing_rail *fastest)
{
    struct outgoing_rail *rail = lane->rail;
    const struct outgoing_rail *twin = find_twin(route, &rail->rail);
    if (!twin || rail_has_failed(&rail->rail))
        return NULL;
    if (!window_is_slow(&twin->load.window, &fastest->load.window)) {
        lane->is_wanted = true;
        return rail;
    }
    if (!rail->load.slice_count) {
        lane->is_outdated = true;
        rail_fail(&rail->rail, &(struct error){PYXFER_CANCELLED, "its link is slow"});
    }
    return NULL;
}

struct outgoing_rail *small_lane_use(struct path_set *paths, const struct route *route,
                                     const struct outgoing_rail *fastest, int64_t now)
{
    struct candidate *lane = paths_small_lane(paths);
    if (lane->state == PATH_UP)
        return use_if_fit(lane, route, fastest);
    const struct candidate *twin = &paths->candidates[fastest->path];
    if (lane->rail || lane->state == PATH_FENCING || !suits_small_lane(paths, twin))
        return NULL;
    lane->transport = twin->transport;
    lane->index = twin->index;
    lane->choice = twin->choice;
    lane->choice_count = twin->choice_count;
    lane->has_worked = true; /* so that it keeps to that choice */
    path_want(paths, lane, now);
    return NULL;
}
