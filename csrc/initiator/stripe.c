#include "initiator/stripe.h"

#include "initiator/small_lane.h"

/* For an engine's own files: enough to keep an array of disks busy. */
#define OWN_WINDOW (32 * MIB)
#define OWN_SLICE (4 * MIB)
#define OWN_SLICE_PIECES 4096
#define DISK_BLOCK (4 * KIB)

static struct window *window_of(struct outgoing_rail *rail)
{
    struct window *window = &rail->load.window;
    const struct transport_ops *transport = rail_transport(&rail->rail);
    if (!window->bytes)
        window_init(window, transport->slice_bytes, rail->rail.network_path, transport->one_sided);
    return window;
}

/* What the choice among a route's rails depends on. */
struct survey {
    struct outgoing_rail *fastest;
    uint64_t largest_window;
    bool has_several_links;
};

static struct survey survey_route(const struct route *route)
{
    struct survey survey = {.largest_window = 1};
    for (size_t i = 0; i < route->rail_count; i++) {
        struct outgoing_rail *rail = route->rails[i];
        const struct window *window = window_of(rail);
        if (rail_has_failed(&rail->rail))
            continue;
        survey.has_several_links |=
            survey.fastest && survey.fastest->rail.network_path != rail->rail.network_path;
        if (!survey.fastest || window->best_rate > survey.fastest->load.window.best_rate)
            survey.fastest = rail;
        survey.largest_window = MAX(survey.largest_window, window->bytes);
    }
    return survey;
}

/* How much the rail may have in flight for this route. */
static uint64_t allowance(const struct route *route, const struct outgoing_rail *rail,
                          const struct survey *survey)
{
    const struct window *window = &rail->load.window;
    /* A NIC sends a full window within milliseconds, so a smaller one only serves to share work. */
    bool is_only_nic = rail_transport(&rail->rail)->one_sided && route->link_count < 2;
    if (route_is_for_host(route))
        return is_only_nic ? window->widest : window->bytes;
    /* A busy GPU makes each launch wait, which smaller slices would only make worse. So they are
     * smaller only on a link that is slower than another, or may yet prove so. */
    uint64_t full = MAX(window->widest, SLICES_PER_WINDOW * STAGED_SLICE_BYTES);
    if (!survey->has_several_links && route->link_count < 2)
        return full;
    return full * window->bytes /
           (window->has_found_limit ? survey->largest_window : window->widest);
}

static uint64_t bytes_at_or_above(const uint64_t *bytes, enum priority priority)
{
    uint64_t sum = 0;
    for (enum priority each = PRIORITY_HIGH; each <= priority; each++)
        sum += bytes[each];
    return sum;
}

/* Each kind leaves some of a rail's slots to the others. */
static bool has_room(const struct rail_load *load, const struct transfer *transfer,
                     uint64_t allowed, bool is_held_back)
{
    enum priority priority = transfer->priority;
    unsigned reserved = 2 * SLICES_PER_WINDOW * priority;
    if (transfer_is_small(transfer))
        return load->slice_count + reserved < MAX_RAIL_SLICES - 2 * SLICES_PER_WINDOW &&
               load->small_bytes[priority] < allowed;
    if (load->slice_count >= MAX_RAIL_SLICES ||
        (load->bulk_bytes[priority] && load->bulk_count + reserved >= MAX_RAIL_SLICES / 2))
        return false;
    return is_held_back ? load->bulk_bytes[priority] < allowed
                        : bytes_at_or_above(load->bulk_bytes, priority) < allowed;
}

/* Equal rails take turns, so that even single small transfers load equal NICs evenly. Further
 * lanes between the same NICs rest until they are needed, which keeps one worker warm. */
static bool is_better(const struct outgoing_rail *rail, const struct outgoing_rail *best)
{
    if (rail->load.bytes != best->load.bytes)
        return rail->load.bytes < best->load.bytes;
    if (rail->rail.lane != best->rail.lane)
        return rail->rail.lane < best->rail.lane;
    return rail->load.last_turn < best->load.last_turn;
}

/* Pieces are limited in proportion, so that a larger slice does not end early for them. */
static size_t most_pieces(const struct transport_ops *transport, uint64_t bytes)
{
    if (transport->one_sided || bytes <= transport->slice_bytes)
        return transport->slice_pieces;
    return MIN(transport->slice_pieces * 2 * bytes / transport->slice_bytes, MAX_SLICE_PIECES);
}

/* A grant is the target's to check, so a transfer with one takes the way round. */
static bool is_own(const struct route *route, const struct transfer *transfer)
{
    const struct session *session = &transfer->session->base;
    return session->identity.generation == session->context->generation && !transfer->grant.key &&
           route_is_for_host(route) &&
           location_is_file(&route->local) != location_is_file(&route->remote);
}

/* The rail only starts the slices and hears of their end, so any will do. */
static struct stripe choose_own(const struct route *route, const struct transfer *transfer)
{
    struct stripe stripe = {
        .most_bytes = OWN_SLICE, .most_pieces = OWN_SLICE_PIECES, .is_own = true};
    size_t first = 0;
    while (first < route->rail_count && rail_has_failed(&route->rails[first]->rail))
        first++;
    if (first == route->rail_count)
        return stripe;
    const struct rail_load *load = &route->rails[first]->load;
    uint64_t bytes = load->own_bytes[transfer->priority];
    bool is_held_back = bytes_at_or_above(load->own_bytes, transfer->priority) > bytes;
    bool is_small = transfer_is_small(transfer);
    unsigned slots = is_small || !bytes ? MAX_RAIL_SLICES / 2 : MAX_RAIL_SLICES / 4;
    if (load->slice_count < MAX_RAIL_SLICES - SLICES_PER_WINDOW && load->own_count < slots &&
        (is_small || bytes < (is_held_back ? OWN_SLICE : OWN_WINDOW)))
        stripe.rail = route->rails[first];
    return stripe;
}

/* Slices on a rail are answered in order, so memory would wait for a disk. Hence files leave a
 * link's first lane free, and if the only link has no other, memory takes the small lane. Gives the
 * rail to consider in place of the route's `i`th, or NULL. NICs have too few lanes to spare one. */
static struct outgoing_rail *keep_apart(const struct route *route, size_t i, struct path_set *paths,
                                        int64_t now)
{
    struct outgoing_rail *rail = route->rails[i];
    bool has_file = route_has_file(route);
    if ((!has_file && !rail->load.file_count) || rail_transport(&rail->rail)->one_sided)
        return rail;
    unsigned lane = rail->rail.lane;
    if (has_file) {
        const struct rail *next = i + 1 < route->rail_count ? &route->rails[i + 1]->rail : NULL;
        return !lane && next && next->lane && !rail_has_failed(next) ? NULL : rail;
    }
    if (lane)
        return i >= lane && !route->rails[i - lane]->rail.lane ? NULL : rail;
    if (route->link_count > 1)
        return rail;
    struct outgoing_rail *small = small_lane_use(paths, route, rail, now);
    if (small)
        window_of(small);
    const struct candidate *coming = paths_small_lane(paths);
    return small || (coming->state == PATH_PROBING && path_is_on_first_try(coming)) ? small : rail;
}

struct stripe stripe_choose(const struct route *route, const struct transfer *transfer, int64_t now)
{
    if (is_own(route, transfer))
        return choose_own(route, transfer);
    struct survey survey = survey_route(route);
    unsigned divisor =
        priority_divisor(&transfer->peer->initiator->priorities, transfer->priority, now);
    struct stripe stripe = {.is_held_back = divisor > 1};
    for (size_t i = 0; survey.fastest && i < route->rail_count; i++) {
        if (rail_has_failed(&route->rails[i]->rail))
            continue;
        struct outgoing_rail *rail = keep_apart(route, i, &transfer->session->paths, now);
        if (!rail || (stripe.rail && !is_better(rail, stripe.rail)))
            continue;
        uint64_t whole = allowance(route, rail, &survey);
        uint64_t allowed = MAX(whole / divisor, SMALLEST_SLICE);
        if (!has_room(&rail->load, transfer, allowed, stripe.is_held_back))
            continue;
        /* Adding a link must never slow a transfer. */
        if (rail->rail.network_path != survey.fastest->rail.network_path &&
            window_would_delay(&rail->load.window, &survey.fastest->load.window,
                               transfer->bytes_left, now))
            continue;
        stripe.rail = rail;
        stripe.most_bytes = transfer_is_small(transfer)
                                ? SMALL_BYTES
                                : MAX(MIN(whole / SLICES_PER_WINDOW, allowed), SMALLEST_SLICE);
    }
    if (stripe.rail && stripe.rail->load.bulk_count && transfer_is_small(transfer) &&
        !route_has_file(route)) {
        struct outgoing_rail *lane =
            small_lane_use(&transfer->session->paths, route, survey.fastest, now);
        if (lane && has_room(&lane->load, transfer, window_of(lane)->bytes, false))
            stripe.rail = lane;
    }
    /* A cut at any other byte would leave the next slice unfit for direct I/O. */
    if (route_has_file(route))
        stripe.most_bytes -= stripe.most_bytes % DISK_BLOCK;
    if (stripe.rail)
        stripe.most_pieces = most_pieces(rail_transport(&stripe.rail->rail), stripe.most_bytes);
    return stripe;
}
