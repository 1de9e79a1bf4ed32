#include "initiator/schedule.h"

#include "initiator/route.h"
#include "initiator/transfer.h"
#include "session/liveness.h"

#include <stdlib.h>

/* A transfer this small does not wait for room in a window. */
#define SMALL_BYTES (64 * KIB)
#define SLICES_PER_WINDOW 4
/* A window holds what its rail can send in about this time. So a slow rail takes little, is not
 * left with the tail of a transfer, and keeps a small transfer waiting no longer than this. */
#define WINDOW_TIME (10 * MILLISECOND)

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

static bool is_small(const struct transfer *transfer)
{
    return transfer->batch.bytes <= SMALL_BYTES;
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
        list_append(is_small(transfer) ? &route->queues.small : &route->queues.bulk,
                    &transfer->in_queue);
    else
        transfer_fail_later(transfer, &no_memory);
}

static uint64_t widest_window(const struct outgoing_rail *rail)
{
    return SLICES_PER_WINDOW * rail_transport(&rail->rail)->slice_bytes;
}

static uint64_t slice_limit(const struct route *route, const struct outgoing_rail *rail)
{
    if (route_is_for_host(route))
        return rail->load.window / SLICES_PER_WINDOW;
    /* A busy GPU makes each launch wait, which smaller slices would only make worse. */
    return MAX(rail_transport(&rail->rail)->slice_bytes, STAGED_SLICE_BYTES);
}

/* Equal rails take turns, so that even single small transfers load equal NICs evenly. Further
 * lanes between the same NICs rest until they are needed, which keeps one worker warm. */
static bool is_better(const struct outgoing_rail *rail, const struct outgoing_rail *best)
{
    if (rail->load.slice_bytes != best->load.slice_bytes)
        return rail->load.slice_bytes < best->load.slice_bytes;
    if (rail->rail.lane != best->rail.lane)
        return rail->rail.lane < best->rail.lane;
    return rail->load.last_turn < best->load.last_turn;
}

static struct outgoing_rail *choose_rail(const struct route *route, bool small)
{
    struct outgoing_rail *best = NULL;
    for (size_t i = 0; i < route->rail_count; i++) {
        struct outgoing_rail *rail = route->rails[i];
        struct rail_load *load = &rail->load;
        if (!load->window)
            load->window = widest_window(rail) / 2;
        /* Each kind leaves some room for the other. */
        bool has_room = small ? load->slice_count < MAX_RAIL_SLICES - 2 * SLICES_PER_WINDOW
                              : load->slice_count < MAX_RAIL_SLICES &&
                                    load->bulk_count < MAX_RAIL_SLICES / 2 &&
                                    load->bulk_bytes < SLICES_PER_WINDOW * slice_limit(route, rail);
        if (has_room && !rail_has_failed(&rail->rail) && (!best || is_better(rail, best)))
            best = rail;
    }
    return best;
}

/* `sign` is 1 or -1. */
static void account(struct outgoing_rail *rail, const struct slice *slice, int sign)
{
    struct rail_load *load = &rail->load;
    int bulk = is_small(slice->transfer) ? 0 : sign;
    load->slice_count += sign;
    load->slice_bytes += sign * slice->extent.bytes;
    load->bulk_count += bulk;
    load->bulk_bytes += bulk * slice->extent.bytes;
    load->device_count += slice->is_on_device ? sign : 0;
    rail->member.has_slices = load->slice_count;
    atomic_store_explicit(&rail->rail.task.expects_nothing, !load->slice_count,
                          memory_order_relaxed);
    atomic_store_explicit(&rail->rail.task.needs_worker, load->device_count, memory_order_relaxed);
}

static void assign(struct outgoing_rail *rail, struct slice *slice)
{
    struct transfer *transfer = slice->transfer;
    slice->assigned = clock_now();
    slice->rail_id = rail->member.id;
    if (!transfer->started)
        transfer->started = slice->assigned;
    transfer->transports_used |= 1U << rail->rail.transport;
    transfer->slices_out++;
    transfer->handle.references++;
    account(rail, slice, 1);
    rail->load.last_turn = ++transfer->session->scheduler.turns;
    /* A small one goes ahead of bulk, but not of other small ones, or bulk could starve. */
    struct slice *first = LIST_FRONT(&rail->load.queued, struct slice, node);
    list_append(is_small(transfer) && first && !is_small(first->transfer) ? &first->node
                                                                          : &rail->load.queued,
                &slice->node);
    task_wake(&rail->rail.task);
}

static void cut_and_assign(const struct route *route, struct transfer *transfer,
                           struct outgoing_rail *rail)
{
    const struct transport_ops *transport = rail_transport(&rail->rail);
    struct slice *rest = CONTAINER_OF(transfer->unsent.next, struct slice, node);
    uint64_t limit = slice_limit(route, rail);
    /* Pieces are limited in proportion, so that a larger slice does not end early for them. */
    size_t pieces = transport->slice_pieces;
    if (!transport->one_sided && limit > transport->slice_bytes)
        pieces = MIN(pieces * 2 * limit / transport->slice_bytes, MAX_SLICE_PIECES);
    struct slice cut = {.transfer = transfer,
                        .attempts = rest->attempts,
                        .is_on_device = route->local.kind != PYXFER_HOST_MEMORY};
    cut.extent = batch_cut(&transfer->batch, &rest->extent, limit, pieces, &cut.pieces);
    struct slice *slice = rest->extent.bytes ? malloc(sizeof *slice) : rest;
    if (!slice) {
        transfer_fail_later(transfer, &no_memory);
        return;
    }
    if (slice == rest)
        list_remove(&rest->node);
    *slice = cut;
    assign(rail, slice);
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
        struct outgoing_rail *rail = choose_rail(route, is_small(transfer));
        if (!rail)
            break;
        cut_and_assign(route, transfer, rail);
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
        LIST_EACH (route, &session->routes, struct route, node) {
            any |= serve_queue(route, &route->queues.small);
            any |= serve_queue(route, &route->queues.bulk);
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

/* Rails behind one bottleneck must come to equal windows. So all are held to the same latency, and
 * grow by a fixed step while they shrink by a share. */
static void adapt_window(struct outgoing_rail *rail, int64_t latency)
{
    int64_t *quickest = &session_of(rail)->scheduler.quickest[rail->rail.transport];
    *quickest = *quickest ? MIN(*quickest, latency) : latency;
    uint64_t window = rail->load.window, step = widest_window(rail) / 64;
    window = latency > WINDOW_TIME + 2 * *quickest ? window - window / 4 : window + step;
    rail->load.window = MIN(MAX(window, widest_window(rail) / 16), widest_window(rail));
}

struct slice *schedule_next(struct outgoing_rail *rail)
{
    struct slice *slice = LIST_FRONT(&rail->load.queued, struct slice, node);
    if (!slice || (slice->is_on_device && rail->rail.task.is_on_caller))
        return NULL;
    const struct session *session = rail->member.session;
    list_move(&rail->load.streamed, &slice->node);
    int64_t given_up = MIN(slice->transfer->handle.deadline, liveness_earliest_loss(session));
    int64_t expires = peer_clock_convert(&session->channel.clock, given_up);
    slice->expires = slice->transfer->writes ? (uint64_t)MAX(expires, 1) : 0;
    return slice;
}

void schedule_complete(struct outgoing_rail *rail, struct slice *slice, const struct error *failure)
{
    if (failure && failure->status == PYXFER_TIMED_OUT) {
        /* It expired, though we have not given up after all. Perhaps we misjudge that clock. */
        liveness_ping(&rail->member);
        schedule_drop(rail, slice);
        return;
    }
    struct outgoing_session *session = session_of(rail);
    struct transfer *transfer = slice->transfer;
    uint64_t bytes = failure ? 0 : slice->extent.bytes;
    int64_t latency = MAX(clock_now() - slice->assigned, 1);
    schedule_unassign(rail, slice);
    path_count(&session->paths, rail,
               &(struct traffic){.bytes_sent = transfer->writes ? bytes : 0,
                                 .bytes_received = transfer->writes ? 0 : bytes,
                                 .slices = !failure,
                                 .errors = !!failure},
               latency);
    if (!is_small(transfer))
        adapt_window(rail, latency);
    /* A read that we copied from the peer's mapped memory counts only if no revocation has come by
     * the end of a round trip. */
    transfer->needs_commit |=
        slice->needs_flush || (!transfer->writes && rail_transport(&rail->rail)->lends);
    transfer->commit_flags |= slice->needs_flush ? COMMIT_FLUSHES : 0;
    transfer->bytes_left -= bytes;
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
