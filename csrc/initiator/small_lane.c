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

static bool route_takes_its_path(const struct route *route, const struct rail *lane)
{
    for (size_t i = 0; i < route->rail_count; i++) {
        const struct rail *rail = &route->rails[i]->rail;
        if (rail->transport == lane->transport && rail->network_path == lane->network_path &&
            !rail_has_failed(rail))
            return true;
    }
    return false;
}

struct outgoing_rail *small_lane_use(struct path_set *paths, const struct route *route,
                                     const struct outgoing_rail *busy, int64_t now)
{
    struct candidate *lane = paths_small_lane(paths);
    if (lane->state == PATH_UP) {
        if (rail_has_failed(&lane->rail->rail) || !route_takes_its_path(route, &lane->rail->rail))
            return NULL;
        lane->is_wanted = true;
        return lane->rail;
    }
    const struct candidate *twin = &paths->candidates[busy->path];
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
