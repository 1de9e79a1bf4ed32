#include "initiator/schedule.h"

#include "initiator/stripe.h"
#include "session/liveness.h"
#include "session/stall.h"

#include <stdlib.h>

/* By more urgent slices, so that none starves in a rail's queue. */
#define MOST_OVERTAKEN 8

static const struct error no_memory = {PYXFER_NO_MEMORY, "out of memory"};

void scheduler_init(struct scheduler *scheduler)
{
    list_init(&scheduler->held);
    list_init(&scheduler->unfenced);
}

static struct outgoing_session *session_of(const struct outgoing_rail *rail)
{
    return outgoing_of(rail->member.session);
}

/* Puts the transfer at the back of the queue of the route that its next bytes take. */
static void enqueue(struct transfer *transfer)
{
    list_remove(&transfer->in_queue);
    struct slice *next = LIST_FRONT(&transfer->unsent, struct slice, node);
    if (!next || transfer->handle.error.status)
        return;
    const struct range *range = &batch_ranges(&transfer->batch)[next->extent.range];
    struct route *route = route_find(transfer->session, &range->sides[LOCAL].region->local,
                                     &range->sides[REMOTE].region->remote);
    if (route)
        list_append((transfer_is_small(transfer) ? route->queues.small : route->queues.bulk) +
                        transfer->priority,
                    &transfer->in_queue);
    else
        transfer_fail_later(transfer, &no_memory);
}

/* `sign` is 1 or -1. */
static void account(struct outgoing_rail *rail, const struct slice *slice, int sign)
{
    struct rail_load *load = &rail->load;
    const struct transfer *transfer = slice->transfer;
    uint64_t bytes = sign * slice->extent.bytes;
    load->slice_count += sign;
    load->file_count += slice->has_file && !slice->is_own ? sign : 0;
    load->bytes += slice->is_own ? 0 : bytes;
    if (slice->is_own) {
        load->own_bytes[transfer->priority] += bytes;
        load->own_count += sign;
    } else if (transfer_is_small(transfer)) {
        load->small_bytes[transfer->priority] += bytes;
    } else {
        uint64_t *bulk = &load->bulk_bytes[transfer->priority];
        if (!*bulk || !(*bulk + bytes))
            transfer->peer->initiator->priorities.busy_rails[transfer->priority] += sign;
        *bulk += bytes;
        load->bulk_count += sign;
    }
    rail->member.has_slices = load->slice_count;
    atomic_store_explicit(&rail->rail.task.expects_nothing, !load->slice_count,
                          memory_order_relaxed);
}

/* Lower is more urgent. */
static unsigned urgency(const struct slice *slice)
{
    return 2 * slice->transfer->priority + !transfer_is_small(slice->transfer);
}

static void queue_on_rail(struct outgoing_rail *rail, struct slice *slice)
{
    struct list *queued = &rail->load.queued, *place = queued;
    for (; place->previous != queued; place = place->previous) {
        struct slice *ahead = CONTAINER_OF(place->previous, struct slice, node);
        if (urgency(ahead) <= urgency(slice) || ahead->times_overtaken == MOST_OVERTAKEN)
            break;
        ahead->times_overtaken++;
    }
    list_append(place, &slice->node);
    task_wake(&rail->rail.task);
}

/* A few small transfers take no share of a link that is worth holding others back for. */
static void note_progress(const struct outgoing_rail *rail, const struct transfer *transfer,
                          int64_t now)
{
    if (!transfer_is_small(transfer) || rail->load.small_bytes[transfer->priority] > SMALL_BYTES)
        priority_note_progress(&transfer->peer->initiator->priorities, transfer->priority,
                               rail->load.window.latencies[0], now);
}

static void assign(struct outgoing_rail *rail, struct slice *slice, int64_t now)
{
    struct transfer *transfer = slice->transfer;
    if (!transfer->started)
        transfer->started = now;
    transfer->transports_used |= 1U << rail->rail.transport;
    transfer->slices_out++;
    transfer->handle.references++;
    account(rail, slice, 1);
    if (!slice->is_own)
        note_progress(rail, transfer, now);
    slice->assigned = now;
    slice->ticks = rail->member.session->ticks;
    slice->in_flight = rail->load.bytes;
    slice->rail_id = rail->member.id;
    rail->load.last_turn = ++transfer->session->scheduler.turns;
    queue_on_rail(rail, slice);
    stall_watch(rail->member.session);
}

static void cut_and_assign(const struct route *route, struct transfer *transfer,
                           const struct stripe *stripe, int64_t now)
{
    struct slice *rest = CONTAINER_OF(transfer->unsent.next, struct slice, node);
    struct slice cut = {.transfer = transfer,
                        .attempts = rest->attempts,
                        .is_held_back = stripe->is_held_back,
                        .has_file = route_has_file(route),
                        .is_in_file = location_is_file(&route->local),
                        .is_own = stripe->is_own,
                        .is_on_device = route->local.kind != PYXFER_HOST_MEMORY};
    cut.extent = batch_cut(&transfer->batch, &rest->extent, stripe->most_bytes, stripe->most_pieces,
                           &cut.pieces);
    struct slice *slice = rest->extent.bytes ? malloc(sizeof *slice) : rest;
    if (!slice) {
        transfer_fail_later(transfer, &no_memory);
        return;
    }
    if (slice == rest)
        list_remove(&rest->node);
    *slice = cut;
    assign(stripe->rail, slice, now);
    enqueue(transfer);
}

/* Transfers take turns, a slice each. Returns whether any was assigned. */
static bool serve_queue(const struct route *route, struct list *queue)
{
    bool any = false;
    for (struct transfer *transfer; (transfer = LIST_FRONT(queue, struct transfer, in_queue));) {
        if (route->failure.status) {
            transfer_fail_later(transfer, &route->failure);
            continue;
        }
        int64_t now = clock_now();
        struct stripe stripe = stripe_choose(route, transfer, now);
        if (!stripe.rail)
            break;
        cut_and_assign(route, transfer, &stripe, now);
        any = true;
    }
    return any;
}

/* Assigns whatever there is room for. */
static void schedule(struct outgoing_session *session)
{
    if (session->base.state != SESSION_OPEN)
        return;
    /* Hold new transfers until no slice of a failed write is in flight: one could overwrite the
     * retry's data. */
    if (!session->scheduler.failed_writes)
        LIST_EACH (transfer, &session->scheduler.held, struct transfer, in_queue)
            enqueue(transfer);
    /* Again while any was assigned, as that can move a transfer on to another route. */
    for (bool any = true; any;) {
        any = false;
        for (enum priority priority = PRIORITY_HIGH; priority < PRIORITIES; priority++)
            LIST_EACH (route, &session->routes, struct route, node) {
                any |= serve_queue(route, &route->queues.small[priority]);
                any |= serve_queue(route, &route->queues.bulk[priority]);
            }
    }
}

void schedule_reroute(struct outgoing_session *session)
{
    if (session->base.state == SESSION_OPEN)
        routes_update(session);
    schedule(session);
}

void schedule_add(struct transfer *transfer)
{
    if (transfer->is_scheduled)
        return;
    transfer->is_scheduled = true;
    struct slice *whole = malloc(sizeof *whole);
    if (!whole) {
        transfer_fail_later(transfer, &no_memory);
        return;
    }
    *whole = (struct slice){.transfer = transfer, .extent = batch_whole(&transfer->batch)};
    list_append(&transfer->unsent, &whole->node);
    list_append(&transfer->session->scheduler.held, &transfer->in_queue);
    schedule(transfer->session);
}

void schedule_unassign(struct outgoing_rail *rail, struct slice *slice)
{
    list_remove(&slice->node);
    account(rail, slice, -1);
}

static void release_transfer(struct outgoing_session *session, struct transfer *transfer)
{
    if (!--transfer->slices_out && transfer->is_failed_write)
        session->scheduler.failed_writes--;
    handle_release(&transfer->handle);
}

void schedule_return(struct outgoing_session *session, struct slice *slice)
{
    struct transfer *transfer = slice->transfer;
    list_remove(&slice->node);
    if (handle_is_completing(&transfer->handle)) {
        free(slice);
    } else {
        list_append(transfer->unsent.next, &slice->node);
        enqueue(transfer);
    }
    release_transfer(session, transfer);
}

void schedule_drop(struct outgoing_rail *rail, struct slice *slice)
{
    schedule_unassign(rail, slice);
    schedule_return(session_of(rail), slice);
    schedule(session_of(rail));
}

void schedule_remove(struct transfer *transfer)
{
    struct outgoing_session *session = transfer->session;
    list_remove(&transfer->in_queue);
    LIST_EACH (slice, &transfer->unsent, struct slice, node)
        free(slice);
    list_init(&transfer->unsent);
    SESSION_EACH_RAIL (member, &session->base) {
        struct outgoing_rail *rail = outgoing_rail_of(member->rail);
        LIST_EACH (slice, &rail->load.queued, struct slice, node)
            if (slice->transfer == transfer) {
                schedule_unassign(rail, slice);
                schedule_return(session, slice);
            }
    }
    transfer->is_failed_write = transfer->writes && transfer->slices_out;
    session->scheduler.failed_writes += transfer->is_failed_write;
    schedule(session);
}

static void adapt_window(struct outgoing_rail *rail, const struct transfer *transfer,
                         const struct delivery *delivery, int64_t quickest)
{
    struct window *window = &rail->load.window;
    int64_t queueing = priority_queue_time(&transfer->peer->initiator->priorities,
                                           transfer->priority, delivery->time);
    window_adapt(window, delivery, queueing + 2 * MAX(quickest, window->base_latency));
    if (!window_is_stuck(window))
        return;
    /* On every lane of the link, or each would push the other down in turn. */
    SESSION_EACH_RAIL (member, rail->member.session)
        if (member->rail->network_path == rail->rail.network_path)
            window_rebase(&outgoing_rail_of(member->rail)->load.window, window->best_latency);
}

/* Learns from a slice that has been answered, and gives its latency. */
static int64_t measure(struct outgoing_rail *rail, const struct slice *slice)
{
    struct scheduler *scheduler = &session_of(rail)->scheduler;
    const struct transfer *transfer = slice->transfer;
    int64_t now = clock_now(), latency = MAX(now - slice->assigned, 1);
    if (slice->is_own)
        return latency;
    struct delivery delivery = {slice->extent.bytes, slice->in_flight, latency, now};
    window_measure(&rail->load.window, &delivery);
    note_progress(rail, transfer, now);
    if (!rail->rail.network_path)
        return latency;
    scheduler->slowest = MAX(liveness_time_run(rail->member.session, slice->ticks, latency),
                             scheduler->slowest - scheduler->slowest / 4);
    if (rail_transport(&rail->rail)->one_sided)
        rail->member.slice_time = MIN(latency, rail->load.window.latencies[1]);
    /* All rails of a transport are held to the same latency, or they could not come out equal. */
    int64_t *quickest = &scheduler->quickest[rail->rail.transport];
    *quickest = *quickest ? MIN(*quickest, latency) : latency;
    if (!slice->is_held_back)
        adapt_window(rail, transfer, &delivery, *quickest);
    return latency;
}

/* By the target's clock. */
static uint64_t write_expiry(struct outgoing_rail *rail, const struct slice *slice)
{
    struct session *session = rail->member.session;
    const struct slice *oldest = LIST_FRONT(&rail->load.streamed, struct slice, node);
    int64_t now = clock_now(), delay = session_of(rail)->scheduler.slowest;
    /* A link that has just slowed down shows it here first. So would a silent peer. */
    if (rail->rail.network_path && session->silent_ticks <= PING_TICKS)
        delay = MAX(delay, liveness_time_run(session, oldest->ticks, now - oldest->assigned));
    int64_t expiry = liveness_write_expiry(session, slice->transfer->handle.deadline, delay, now);
    return (uint64_t)MAX(peer_clock_convert(&session->channel.clock, expiry), 1);
}

struct slice *schedule_next(struct outgoing_rail *rail)
{
    struct slice *slice = LIST_FRONT(&rail->load.queued, struct slice, node);
    if (!slice)
        return NULL;
    list_move(&rail->load.streamed, &slice->node);
    slice->expires = slice->transfer->writes && !slice->is_own ? write_expiry(rail, slice) : 0;
    return slice;
}

void schedule_count_retry(struct outgoing_rail *rail, const struct slice *slice)
{
    if (handle_is_completing(&slice->transfer->handle))
        return;
    slice->transfer->retries++;
    path_count(&session_of(rail)->paths, rail, &(struct traffic){.retries = 1}, 0);
}

void schedule_complete(struct outgoing_rail *rail, struct slice *slice, const struct error *failure)
{
    struct outgoing_session *session = session_of(rail);
    struct transfer *transfer = slice->transfer;
    int64_t latency = measure(rail, slice);
    if (failure && failure->status == PYXFER_TIMED_OUT) {
        /* It expired, though we have not given up after all. Perhaps we misjudge that clock. */
        liveness_ping(&rail->member);
        schedule_count_retry(rail, slice);
        schedule_drop(rail, slice);
        return;
    }
    uint64_t bytes = failure ? 0 : slice->extent.bytes;
    schedule_unassign(rail, slice);
    path_count(&session->paths, rail,
               &(struct traffic){.bytes_sent = transfer->writes ? bytes : 0,
                                 .bytes_received = transfer->writes ? 0 : bytes,
                                 .slices = !failure,
                                 .errors = !!failure},
               latency);
    /* A read that we copied from the peer's mapped memory counts only if no revocation has come by
     * the end of a round trip. */
    transfer->needs_commit |=
        slice->needs_flush || (!transfer->writes && rail_transport(&rail->rail)->sends_references);
    transfer->commit_flags |= slice->needs_flush ? COMMIT_FLUSHES : 0;
    transfer->bytes_left -= bytes;
    if (bytes && transfer->flags & PYXFER_LENIENT)
        session->scheduler.last_progress = clock_now();
    free(slice);
    if (failure)
        transfer_end(transfer, failure);
    else if (!transfer->bytes_left)
        transfer_advance(transfer);
    release_transfer(session, transfer);
    schedule(session);
}

void schedule_reset_posted(const struct transfer *transfer)
{
    static const struct error why = {PYXFER_CANCELLED, "reset, to stop a transfer that had ended"};
    SESSION_EACH_RAIL (member, &transfer->session->base)
        LIST_EACH (slice, &outgoing_rail_of(member->rail)->load.posted, struct slice, node)
            if (slice->transfer == transfer)
                rail_fail(member->rail, &why);
}
