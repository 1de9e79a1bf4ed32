#include "target/arrival.h"

#include "target/revocation.h"

#include <inttypes.h>
#include <stdlib.h>

/* Twice what one initiator may have unfinished, as some outlast their transfers. */
#define MAX_RTS (2 * 65536)

struct arrival {
    struct pyxfer_transfer handle;
    struct target *target;
    struct list node;
    uint64_t request;
    uint64_t grant; /* never reused, unlike the request id, so old slices cannot pass as new */
    uint32_t senders, senders_done;
    size_t uncommitted;
    struct list rts;
};

struct rts {
    uint64_t id, request;
    struct incoming_session *session;
    struct arrival *arrival; /* NULL until the request is expected */
    struct member early;
    struct list in_session, in_arrival;
    bool more;
    /* This sender's latest transfer had `more` set. It is kept after its commit, so that a
     * disconnect fails the arrival. */
    bool awaits_more;
    bool is_committed;
    uint64_t revocation;
};

void arrivals_init(struct arrivals *arrivals)
{
    *arrivals = (struct arrivals){.grants_lock = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP};
    list_init(&arrivals->open);
    list_init(&arrivals->fenced);
    list_init(&arrivals->fencing_sessions);
}

static void rts_free(struct rts *rts)
{
    map_remove(&rts->session->rts_by_id, &rts->id);
    rts->session->rts_count--;
    group_leave(&rts->session->target->arrivals.early, &rts->early);
    list_remove(&rts->in_session);
    list_remove(&rts->in_arrival);
    free(rts);
}

static void rts_revoke(struct rts *rts, const struct error *why)
{
    struct incoming_session *session = rts->session;
    rts->revocation = revocation_send(session, MESSAGE_REVOKE_GRANT, rts->arrival->grant, why);
    list_move(&session->revoked_rts, &rts->in_session);
    list_move(&session->target->arrivals.fencing_sessions, &session->in_fencing);
}

/* `why` is NULL for success. arrivals_complete_fenced() must follow. */
static void end(struct arrival *arrival, const struct error *why)
{
    struct arrivals *arrivals = &arrival->target->arrivals;
    if (!handle_decide(&arrival->handle, why))
        return;
    map_remove(&arrivals->by_request, &arrival->request);
    pthread_rwlock_wrlock(&arrivals->grants_lock);
    map_remove(&arrivals->by_grant, &arrival->grant);
    pthread_rwlock_unlock(&arrivals->grants_lock);
    bool has_cause = why && why->status != PYXFER_REVOKED;
    struct error told;
    error_set(&told, PYXFER_REVOKED, "the receiver has revoked request %" PRIu64 "%s%s",
              arrival->request, has_cause ? ": " : "", has_cause ? why->message : "");
    list_remove(&arrival->node);
    LIST_EACH (rts, &arrival->rts, struct rts, in_arrival)
        if (rts->is_committed)
            rts_free(rts);
        else
            rts_revoke(rts, &told);
    if (list_empty(&arrival->rts))
        list_append(&arrivals->fenced, &arrival->node);
}

static void end_now(struct arrival *arrival, const struct error *why)
{
    struct target *target = arrival->target;
    end(arrival, why);
    arrivals_complete_fenced(target);
}

/* Revocations are fenced in the order that they were sent. */
static void free_fenced_rts(struct incoming_session *session)
{
    LIST_EACH (rts, &session->revoked_rts, struct rts, in_session) {
        if (!revocation_is_fenced(session, rts->revocation))
            return;
        struct arrival *arrival = rts->arrival;
        rts_free(rts);
        if (list_empty(&arrival->rts))
            list_append(&session->target->arrivals.fenced, &arrival->node);
    }
    list_remove(&session->in_fencing);
}

void arrivals_complete_fenced(struct target *target)
{
    LIST_EACH (session, &target->arrivals.fencing_sessions, struct incoming_session, in_fencing)
        free_fenced_rts(session);
    LIST_EACH (arrival, &target->arrivals.fenced, struct arrival, node)
        if (use_count_is_quiesced(&arrival->handle.users)) {
            list_remove(&arrival->node);
            handle_complete(&arrival->handle);
        }
}

static void last_user_left(struct use_count *users)
{
    struct target *target = CONTAINER_OF(users, struct arrival, handle.users)->target;
    domain_lock(&target->domain);
    arrivals_complete_fenced(target);
    domain_unlock(&target->domain);
}

static void time_out(struct timer *timer)
{
    struct arrival *arrival = CONTAINER_OF(timer, struct arrival, handle.timer);
    struct error why;
    error_set(&why, PYXFER_TIMED_OUT,
              "timed out waiting for request %" PRIu64 ": %u of %u senders are done",
              arrival->request, arrival->senders_done, arrival->senders);
    end_now(arrival, &why);
}

static void clear_to_send(struct rts *rts, struct arrival *arrival)
{
    list_append(&arrival->rts, &rts->in_arrival);
    /* It takes over from the same sender's one before it. */
    for (struct list *node = rts->in_arrival.previous; node != &arrival->rts;
         node = node->previous) {
        struct rts *earlier = CONTAINER_OF(node, struct rts, in_arrival);
        if (earlier->session == rts->session) {
            earlier->awaits_more = false;
            if (earlier->is_committed)
                rts_free(earlier);
            break;
        }
    }
    group_leave(&arrival->target->arrivals.early, &rts->early);
    rts->arrival = arrival;
    rts->awaits_more = rts->more;
    arrival->uncommitted++;
    struct writer *out = session_begin(&rts->session->base, MESSAGE_CLEAR_TO_SEND);
    put_u64(out, rts->id);
    put_u64(out, arrival->grant);
    session_send(&rts->session->base);
}

static pyxfer_status post(struct arrival *arrival, struct error *error)
{
    struct target *target = arrival->target;
    struct arrivals *arrivals = &target->arrivals;
    if (context_check_open(target->context, error))
        return error->status;
    if (MAP_FIND(&arrivals->by_request, arrival->request, struct arrival, request))
        return error_set(error, PYXFER_EXISTS, "request %" PRIu64 " is expected already",
                         arrival->request);
    arrival->grant = ++target->context->last_serial;
    pthread_rwlock_wrlock(&arrivals->grants_lock);
    bool added = map_add(&arrivals->by_request, &arrival->request) &&
                 map_add(&arrivals->by_grant, &arrival->grant);
    pthread_rwlock_unlock(&arrivals->grants_lock);
    if (!added) {
        map_remove(&arrivals->by_request, &arrival->request);
        return error_no_memory(error);
    }
    arrival->handle.references++;
    list_append(&arrivals->open, &arrival->node);
    timer_set(&target->domain, &arrival->handle.timer, arrival->handle.deadline);
    for (struct member *early; (early = group_first(&arrivals->early, arrival->request));)
        clear_to_send(CONTAINER_OF(early, struct rts, early), arrival);
    return PYXFER_OK;
}

pyxfer_status arrival_expect(struct target *target, uint64_t request, uint32_t senders,
                             double timeout, struct pyxfer_transfer **handle, struct error *error)
{
    struct arrival *arrival = calloc(1, sizeof *arrival);
    if (!arrival)
        return error_no_memory(error);
    handle_init(&arrival->handle, &target->domain, &target->context->completions, timeout);
    arrival->handle.is_arrival = true;
    arrival->handle.users.quiesced = last_user_left;
    arrival->handle.timer.fire = time_out;
    arrival->target = target;
    arrival->request = request;
    arrival->senders = senders;
    list_init(&arrival->rts);
    domain_lock(&target->domain);
    pyxfer_status status = post(arrival, error);
    domain_unlock(&target->domain);
    if (status)
        handle_release(&arrival->handle);
    else
        *handle = &arrival->handle;
    return status;
}

void arrival_revoke(struct pyxfer_transfer *handle)
{
    struct arrival *arrival = CONTAINER_OF(handle, struct arrival, handle);
    struct domain *domain = handle->domain;
    struct error why;
    error_set(&why, PYXFER_REVOKED, "request %" PRIu64 " was revoked", arrival->request);
    domain_lock(domain);
    end_now(arrival, &why);
    domain_unlock(domain);
}

struct pyxfer_transfer *arrival_hold(struct target *target, uint64_t grant)
{
    struct arrivals *arrivals = &target->arrivals;
    pthread_rwlock_rdlock(&arrivals->grants_lock);
    struct arrival *arrival = MAP_FIND(&arrivals->by_grant, grant, struct arrival, grant);
    if (arrival)
        arrival->handle.references++;
    pthread_rwlock_unlock(&arrivals->grants_lock);
    return arrival ? &arrival->handle : NULL;
}

void arrivals_end_all(struct target *target, const struct error *why)
{
    LIST_EACH (arrival, &target->arrivals.open, struct arrival, node)
        end(arrival, why);
    arrivals_complete_fenced(target);
}

static struct rts *rts_find(struct incoming_session *session, uint64_t id)
{
    return MAP_FIND(&session->rts_by_id, id, struct rts, id);
}

pyxfer_status rts_open(struct incoming_session *session, uint64_t id, uint64_t request, bool more,
                       struct error *error)
{
    if (session->rts_count == MAX_RTS || rts_find(session, id))
        return wire_violation(error, "too many requests to send, or one twice");
    struct rts *rts = malloc(sizeof *rts);
    if (rts)
        *rts = (struct rts){.id = id, .request = request, .session = session, .more = more};
    if (!rts || !map_add(&session->rts_by_id, &rts->id)) {
        free(rts);
        return error_no_memory(error);
    }
    struct arrivals *arrivals = &session->target->arrivals;
    session->rts_count++;
    list_init(&rts->in_arrival);
    list_append(&session->open_rts, &rts->in_session);
    struct arrival *arrival = MAP_FIND(&arrivals->by_request, request, struct arrival, request);
    if (arrival) {
        clear_to_send(rts, arrival);
    } else if (!group_join(&arrivals->early, &rts->early, request)) {
        rts_free(rts);
        return error_no_memory(error);
    }
    return PYXFER_OK;
}

pyxfer_status rts_check(struct incoming_session *session, uint64_t id, struct error *error)
{
    struct rts *rts = rts_find(session, id);
    if (!rts || !rts->arrival || rts->is_committed || handle_is_completing(&rts->arrival->handle))
        return error_set(error, PYXFER_REVOKED, "the receiver has revoked the request");
    return PYXFER_OK;
}

void rts_commit(struct incoming_session *session, uint64_t id)
{
    struct rts *rts = rts_find(session, id);
    struct arrival *arrival = rts->arrival;
    arrival->uncommitted--;
    arrival->senders_done += !rts->more;
    rts->is_committed = true;
    if (!rts->awaits_more)
        rts_free(rts);
    if (arrival->senders_done >= arrival->senders && !arrival->uncommitted)
        end_now(arrival, NULL);
}

static void rts_fail(struct rts *rts, pyxfer_status status, const struct error *why)
{
    if (!rts->arrival) {
        rts_free(rts);
        return;
    }
    struct error failure;
    error_set(&failure, status, "request %" PRIu64 " from '%s' failed: %s", rts->request,
              rts->session->base.identity.name, why->message);
    end(rts->arrival, &failure);
}

void rts_abort(struct incoming_session *session, uint64_t id, const struct error *why)
{
    struct rts *rts = rts_find(session, id);
    if (rts)
        rts_fail(rts, PYXFER_SENDER_FAILED, why);
    arrivals_complete_fenced(session->target);
}

void rts_fail_all(struct incoming_session *session, const struct error *why)
{
    /* Not LIST_EACH, as each may take others of its arrival off the list. */
    while (!list_empty(&session->open_rts))
        rts_fail(CONTAINER_OF(list_pop(&session->open_rts), struct rts, in_session),
                 PYXFER_PEER_LOST, why);
    arrivals_complete_fenced(session->target);
}
