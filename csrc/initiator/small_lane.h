/* One more rail for a session's small transfers, so that they do not wait behind the bytes that
 * large ones have already put into a connection. It is connected on first need, beside the fastest
 * rail, and again if its link proves slow. */
#pragma once

#include "initiator/route.h"

/* For a small transfer that would queue behind large ones. Gives the small lane if it
 * can serve the route now, or else NULL. */
struct outgoing_rail *small_lane_use(struct path_set *paths, const struct route *route,
                                     const struct outgoing_rail *fastest, int64_t now);
