#include "core/schedule.h"

#include "core/route.h"
#include "core/timer.h"

#include <stdlib.h>

/* A transfer this small does not wait for room in a window. */
#define SMALL_BYTES (64 * KIB)
#define SLICES_PER_WINDOW 4
/* A window holds what its rail can send in about this time. So a slow rail takes little, is not
 * left with the tail of a transfer, and keeps a small transfer waiting no longer than this. */
#define WINDOW_TIME (10 * MILLISECOND)
#define MAX_ATTEMPTS 16

static bool is_small(const struct transfer *transfer)
{
    return transfer->batch.bytes <= SMALL_BYTES;
}

static void doom_for_memory(struct transfer *transfer)
{
    struct error why;
    error_no_memory(&why);
    transfer_doom(transfer, &why);
}

/* Puts the transfer at the back of the queue of the route that its next bytes take. */
static void enqueue(struct transfer *transfer)
{
    list_remove(&transfer->queue_node);
    struct slice *next = LIST_FRONT(&transfer->unsent, struct slice, node);
    if (!next || transfer->handle.error.status)
        return;
    const struct run *run = &batch_runs(&transfer->batch)[next->extent.run];
    struct route *route = route_find(transfer->session, &run->sides[LOCAL].region->local,
                                     &run->sides[REMOTE].region->remote);
    if (route)
        list_append(is_small(transfer) ? &route->small : &route->bulk, &transfer->queue_node);
    else
        doom_for_memory(transfer);
}

static uint64_t widest_window(const struct rail *rail)
{
    return SLICES_PER_WINDOW * rail_transport(rail)->slice_bytes;
}

static uint64_t slice_limit(const struct route *route, const struct rail *rail)
{
    const struct transport_ops *transport = rail_transport(rail);
    if (route_is_for_host(route))
        return rail->window / SLICES_PER_WINDOW;
    /* A busy GPU makes each launch wait, which smaller slices would only make worse. */
    return MAX(transport->slice_bytes, STAGED_SLICE_BYTES);
}

/* Equal rails take turns, so that even single small transfers load equal NICs evenly. Further
 * lanes between the same NICs rest until they are needed, which keeps one worker warm. */
static bool is_better(const struct rail *rail, const struct rail *best)
{
    if (rail->slice_bytes != best->slice_bytes)
        return rail->slice_bytes < best->slice_bytes;
    if (rail->lane != best->lane)
        return rail->lane < best->lane;
    return rail->last_dealt < best->last_dealt;
}

static struct rail *choose_rail(const struct route *route, bool small)
{
    struct rail *best = NULL;
    for (size_t i = 0; i < route->rail_count; i++) {
        struct rail *rail = route->rails[i];
        if (!rail->window)
            rail->window = widest_window(rail) / 2;
        /* Each kind leaves some places for the other. */
        bool has_room = small ? rail->slice_count < MAX_RAIL_SLICES - 2 * SLICES_PER_WINDOW
                              : rail->slice_count < MAX_RAIL_SLICES &&
                                    rail->bulk_count < MAX_RAIL_SLICES / 2 &&
                                    rail->bulk_bytes < SLICES_PER_WINDOW * slice_limit(route, rail);
        if (has_room && !rail->dead && (!best || is_better(rail, best)))
            best = rail;
    }
    return best;
}

static void give(struct rail *rail, struct slice *slice)
{
    struct transfer *transfer = slice->transfer;
    bool small = is_small(transfer);
    slice->dealt = clock_now();
    slice->rail_id = rail->id;
    if (!transfer->started)
        transfer->started = slice->dealt;
    transfer->slots_used |= 1U << rail->slot;
    transfer->slices_out++;
    transfer->handle.references++;
    rail->slice_count++;
    rail->slice_bytes += slice->extent.bytes;
    rail->bulk_count += !small;
    rail->bulk_bytes += small ? 0 : slice->extent.bytes;
    rail->last_dealt = ++rail->session->slices_dealt;
    /* A small one goes ahead of bulk, but not of other small ones, or bulk could starve. */
    struct slice *first = LIST_FRONT(&rail->queued, struct slice, node);
    list_append(small && first && !is_small(first->transfer) ? &first->node : &rail->queued,
                &slice->node);
    rail_kick(rail);
}

static void deal_one(const struct route *route, struct transfer *transfer, struct rail *rail)
{
    struct slice *rest = CONTAINER_OF(transfer->unsent.next, struct slice, node);
    uint64_t limit = slice_limit(route, rail);
    /* Pieces are limited in proportion, so that a larger slice does not end early for them. */
    size_t pieces = rail_transport(rail)->slice_pieces;
    if (!rail_transport(rail)->one_sided && limit > rail_transport(rail)->slice_bytes)
        pieces = MIN(pieces * 2 * limit / rail_transport(rail)->slice_bytes, MAX_SLICE_PIECES);
    struct slice cut = {.transfer = transfer, .attempts = rest->attempts};
    cut.extent = batch_cut(&transfer->batch, &rest->extent, limit, pieces, &cut.pieces);
    struct slice *slice = rest->extent.bytes ? malloc(sizeof *slice) : rest;
    if (!slice) {
        doom_for_memory(transfer);
        return;
    }
    if (slice == rest)
        list_remove(&rest->node);
    *slice = cut;
    give(rail, slice);
    enqueue(transfer);
}

/* Transfers take turns, a slice each. Returns whether any was dealt. */
static bool deal(const struct route *route, struct list *queue)
{
    bool dealt = false;
    for (struct transfer *transfer; (transfer = LIST_FRONT(queue, struct transfer, queue_node));) {
        if (route->failure.status) {
            transfer_doom(transfer, &route->failure);
            continue;
        }
        struct rail *rail = choose_rail(route, is_small(transfer));
        if (!rail)
            break;
        deal_one(route, transfer, rail);
        dealt = true;
    }
    return dealt;
}

void schedule(struct session *session)
{
    if (session->state != SESSION_OPEN)
        return;
    if (!session->orphans)
        LIST_EACH (transfer, &session->held, struct transfer, queue_node)
            enqueue(transfer);
    /* Again while any was dealt, as that can move a transfer on to another route. */
    for (bool dealt = true; dealt;) {
        dealt = false;
        LIST_EACH (route, &session->routes, struct route, node) {
            dealt |= deal(route, &route->small);
            dealt |= deal(route, &route->bulk);
        }
    }
}

void schedule_add(struct transfer *transfer)
{
    if (transfer->is_scheduled)
        return;
    transfer->is_scheduled = true;
    struct slice *whole = malloc(sizeof *whole);
    if (!whole) {
        doom_for_memory(transfer);
        return;
    }
    *whole = (struct slice){.transfer = transfer, .extent = batch_whole(&transfer->batch)};
    list_append(&transfer->unsent, &whole->node);
    /* It waits for the orphans, so that a failed write never lands on top of its own retry. */
    list_append(&transfer->session->held, &transfer->queue_node);
    schedule(transfer->session);
}

static void take_from(struct rail *rail, struct slice *slice)
{
    bool small = is_small(slice->transfer);
    list_remove(&slice->node);
    rail->slice_count--;
    rail->slice_bytes -= slice->extent.bytes;
    rail->bulk_count -= !small;
    rail->bulk_bytes -= small ? 0 : slice->extent.bytes;
}

static void let_go(struct session *session, struct transfer *transfer)
{
    if (!--transfer->slices_out && transfer->is_orphan)
        session->orphans--;
    handle_release(&transfer->handle);
}

void schedule_return(struct session *session, struct slice *slice)
{
    struct transfer *transfer = slice->transfer;
    list_remove(&slice->node);
    if (handle_is_ending(&transfer->handle)) {
        free(slice);
    } else {
        list_append(transfer->unsent.next, &slice->node);
        enqueue(transfer);
    }
    let_go(session, transfer);
}

void schedule_drop(struct rail *rail, struct slice *slice)
{
    take_from(rail, slice);
    schedule_return(rail->session, slice);
    schedule(rail->session);
}

void schedule_remove(struct transfer *transfer)
{
    struct session *session = transfer->session;
    list_remove(&transfer->queue_node);
    LIST_EACH (slice, &transfer->unsent, struct slice, node)
        free(slice);
    list_init(&transfer->unsent);
    LIST_EACH (rail, &session->rails, struct rail, node)
        LIST_EACH (slice, &rail->queued, struct slice, node)
            if (slice->transfer == transfer) {
                take_from(rail, slice);
                schedule_return(session, slice);
            }
    transfer->is_orphan = transfer->writes && transfer->slices_out;
    session->orphans += transfer->is_orphan;
    schedule(session);
}

/* Rails behind one bottleneck must come to equal windows. So all are held to the same latency, and
 * grow by a fixed step while they shrink by a share. */
static void adapt_window(struct rail *rail, int64_t latency)
{
    int64_t *quickest = &rail->session->quickest[rail->slot];
    *quickest = *quickest ? MIN(*quickest, latency) : latency;
    uint64_t window = rail->window, step = widest_window(rail) / 64;
    window = latency > WINDOW_TIME + 2 * *quickest ? window - window / 4 : window + step;
    rail->window = MIN(MAX(window, widest_window(rail) / 16), widest_window(rail));
}

void schedule_begin(struct rail *rail, struct slice *slice)
{
    const struct transfer *transfer = slice->transfer;
    list_move(&rail->streamed, &slice->node);
    int64_t given_up = MIN(transfer->handle.deadline, timer_earliest_loss(rail->session));
    int64_t expires = peer_clock_convert(&rail->session->channel.clock, given_up);
    slice->expires = transfer->writes ? (uint64_t)MAX(expires, 1) : 0;
}

void schedule_complete(struct rail *rail, struct slice *slice, const struct error *failure)
{
    if (failure && failure->status == PYXFER_TIMED_OUT) {
        /* It expired, though we have not given up after all. Perhaps we misjudge that clock. */
        timer_ping(rail);
        schedule_drop(rail, slice);
        return;
    }
    struct transfer *transfer = slice->transfer;
    uint64_t bytes = failure ? 0 : slice->extent.bytes;
    int64_t latency = clock_now() - slice->dealt;
    take_from(rail, slice);
    rail_count(rail, &(struct traffic){.bytes_sent = transfer->writes ? bytes : 0,
                                       .bytes_received = transfer->writes ? 0 : bytes,
                                       .slices = !failure,
                                       .errors = !!failure});
    if (rail->nic)
        histogram_add(&rail->nic->latency, latency);
    if (!is_small(transfer))
        adapt_window(rail, latency);
    /* A read from lent memory counts only if no withdrawal has come by the end of a round trip. */
    transfer->needs_commit |=
        slice->needs_flush || (!transfer->writes && rail_transport(rail)->lends);
    transfer->commit_flags |= slice->needs_flush ? COMMIT_FLUSHES : 0;
    transfer->bytes_left -= bytes;
    free(slice);
    if (failure)
        transfer_end(transfer, failure);
    else if (!transfer->bytes_left)
        transfer_advance(transfer);
    let_go(rail->session, transfer);
    schedule(rail->session);
}

static void quarantine(struct rail *rail, struct slice *slice)
{
    struct transfer *transfer = slice->transfer;
    take_from(rail, slice);
    list_append(&rail->session->quarantine, &slice->node);
    if (handle_is_ending(&transfer->handle))
        return;
    transfer->retries++;
    rail_count(rail, &(struct traffic){.retries = 1});
}

void schedule_retry(struct session *session, struct slice *slice, const struct error *failure)
{
    if (++slice->attempts == MAX_ATTEMPTS && !handle_is_ending(&slice->transfer->handle)) {
        struct error why;
        error_set(&why, failure->status, "a slice failed on %d rails, the last with: %s",
                  MAX_ATTEMPTS, failure->message);
        transfer_doom(slice->transfer, &why);
    }
    schedule_return(session, slice);
}

void schedule_recall(struct rail *rail)
{
    LIST_EACH (slice, &rail->queued, struct slice, node) {
        take_from(rail, slice);
        schedule_return(rail->session, slice);
    }
    LIST_EACH (slice, &rail->streamed, struct slice, node)
        quarantine(rail, slice);
    LIST_EACH (slice, &rail->posted, struct slice, node) {
        gate_leave(&slice->transfer->handle.gate); /* our caller settles */
        quarantine(rail, slice);
    }
}

void schedule_reset_posted(const struct transfer *transfer)
{
    struct error why;
    error_set(&why, PYXFER_CANCELLED, "reset, to stop a transfer that had ended");
    LIST_EACH (rail, &transfer->session->rails, struct rail, node)
        LIST_EACH (slice, &rail->posted, struct slice, node)
            if (slice->transfer == transfer)
                rail_fail(rail, &why);
}
