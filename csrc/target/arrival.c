#include "target/arrival.h"

#include "target/arrival_report.h"
#include "target/arrival_state.h"
#include "target/revocation.h"

#include <inttypes.h>
#include <stdlib.h>

/* Twice what one initiator may have unfinished, as some outlast their transfers. */
#define MAX_RTS (2 * 65536)

void arrivals_init(struct arrivals *arrivals)
{
    *arrivals = (struct arrivals){.grants_lock = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP};
    list_init(&arrivals->open);
    list_init(&arrivals->fenced);
    list_init(&arrivals->fencing_sessions);
    ended_init(&arrivals->ended_texts);
    ended_init(&arrivals->cut_off);
}

void arrivals_free(struct arrivals *arrivals)
{
    ended_clear(&arrivals->ended_texts);
    ended_clear(&arrivals->cut_off);
}

static struct arrival *arrival_find(const struct arrivals *arrivals, struct request_id request)
{
    struct request_member *found = request_first(&arrivals->by_request, request);
    return found ? CONTAINER_OF(found, struct arrival, request) : NULL;
}

static void rts_free(struct rts *rts)
{
    map_remove(&rts->session->rts_by_id, &rts->id);
    rts->session->rts_count--;
    group_leave(&rts->session->target->arrivals.early, &rts->early.member);
    list_remove(&rts->in_session);
    list_remove(&rts->in_arrival);
    free(rts);
}

/* For a transfer that has no grant, and so has moved nothing. */
static void refuse(struct incoming_session *session, uint64_t id, const struct error *why)
{
    struct writer *out = session_begin(&session->base, MESSAGE_REFUSED);
    put_u64(out, id);
    put_outcome(out, why);
    session_send(&session->base);
}

/* What senders are told of a request that has ended in this way. */
static void explain(struct error *told, struct request_id request, pyxfer_status status,
                    const char *message)
{
    bool has_cause = status && status != PYXFER_REVOKED;
    error_set(told, PYXFER_REVOKED, "the receiver has %s request %s%s%s",
              status ? "revoked" : "already had all of", request_label(request).text,
              has_cause ? ": " : "", has_cause ? message : "");
}

/* Ends a text id for good. `request` must not lie in an early RTS. */
static void remember(struct arrivals *arrivals, struct request_id request,
                     const struct error *outcome, bool was_expected)
{
    struct ended_request *ended = ended_add(&arrivals->ended_texts, request, 0, outcome, NEVER);
    if (ended)
        ended->was_expected = was_expected;
    REQUEST_EACH (early, &arrivals->early, request) {
        struct rts *rts = CONTAINER_OF(early, struct rts, early);
        struct error told;
        explain(&told, request, outcome->status, outcome->message);
        refuse(rts->session, rts->id, &told);
        rts_free(rts);
    }
}

/* The sender is between two transfers. */
static void remember_cut_off(const struct rts *rts, const struct error *why)
{
    const struct session *session = &rts->session->base;
    if (!rts->early.id.text && session_has(session, FEATURE_REQUESTS))
        ended_add(&rts->session->target->arrivals.cut_off, rts->early.id,
                  session->identity.generation, why,
                  clock_now() + session->context->settings.timeout);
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
    group_leave(&arrivals->by_request, &arrival->request.member);
    pthread_rwlock_wrlock(&arrivals->grants_lock);
    map_remove(&arrivals->by_grant, &arrival->grant);
    pthread_rwlock_unlock(&arrivals->grants_lock);
    coverage_free(arrival->coverage);
    arrival->coverage = NULL;
    const struct error *outcome = &arrival->handle.error;
    arrivals_count(arrival->target, outcome);
    if (arrival->request.id.text)
        remember(arrivals, arrival->request.id, outcome, true);
    struct error told;
    explain(&told, arrival->request.id, outcome->status, outcome->message);
    list_remove(&arrival->node);
    LIST_EACH (rts, &arrival->rts, struct rts, in_arrival) {
        if (rts->state == RTS_GRANTED) {
            rts_revoke(rts, &told);
            continue;
        }
        if (rts->state == RTS_OWES_DESTINATION)
            refuse(rts->session, rts->id, &told);
        else if (why && rts->more)
            remember_cut_off(rts, why);
        rts_free(rts);
    }
    if (list_empty(&arrival->rts))
        list_append(&arrivals->fenced, &arrival->node);
}

static void end_now(struct arrival *arrival, const struct error *why)
{
    struct target *target = arrival->target;
    end(arrival, why);
    arrivals_complete_fenced(target);
}

/* A transfer that is under way could yet spoil bytes that another has written. */
static void end_if_complete(struct arrival *arrival)
{
    bool has_all = arrival->coverage ? !coverage_missing(arrival->coverage)
                                     : arrival->senders_done >= arrival->senders;
    if (has_all && !arrival->uncommitted)
        end_now(arrival, NULL);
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
    struct request_label label = request_label(arrival->request.id);
    struct error why;
    if (arrival->coverage)
        error_set(&why, PYXFER_TIMED_OUT,
                  "timed out waiting for request %s: %" PRIu64 " of %" PRIu64 " bytes have come",
                  label.text, (uint64_t)arrival->bytes, coverage_size(arrival->coverage));
    else
        error_set(&why, PYXFER_TIMED_OUT,
                  "timed out waiting for request %s: %u of %u senders are done", label.text,
                  arrival->senders_done, arrival->senders);
    end_now(arrival, &why);
}

static void clear_to_send(struct rts *rts)
{
    rts->state = RTS_GRANTED;
    struct writer *out = session_begin(&rts->session->base, MESSAGE_CLEAR_TO_SEND);
    put_u64(out, rts->id);
    put_u64(out, rts->arrival->grant);
    session_send(&rts->session->base);
}

/* It takes over from the same sender's one before it. */
static void take_over(struct rts *rts)
{
    for (struct list *node = rts->in_arrival.previous; node != &rts->arrival->rts;
         node = node->previous) {
        struct rts *earlier = CONTAINER_OF(node, struct rts, in_arrival);
        if (earlier->session == rts->session) {
            earlier->is_kept = false;
            if (earlier->state == RTS_DONE)
                rts_free(earlier);
            break;
        }
    }
}

/* Returns false if that has ended the arrival. */
static bool admit(struct rts *rts, struct arrival *arrival)
{
    struct session *session = &rts->session->base;
    if (arrival->coverage && !session_has(session, FEATURE_REQUESTS)) {
        struct error why;
        error_set(&why, PYXFER_REFUSED,
                  "'%s' runs a release that cannot send to an arrival with pages: upgrade it, or "
                  "expect request %s without them",
                  session->identity.name, request_label(arrival->request.id).text);
        end_now(arrival, &why);
        return false;
    }
    group_leave(&arrival->target->arrivals.early, &rts->early.member);
    list_append(&arrival->rts, &rts->in_arrival);
    rts->arrival = arrival;
    rts->is_kept = rts->more || arrival->coverage;
    take_over(rts);
    arrival->uncommitted++;
    if (arrival->coverage) {
        rts->state = RTS_OWES_DESTINATION;
        session_send_number(session, MESSAGE_WANT_DESTINATION, rts->id);
    } else {
        clear_to_send(rts);
    }
    return true;
}

static pyxfer_status post(struct arrival *arrival, struct error *error)
{
    struct target *target = arrival->target;
    struct arrivals *arrivals = &target->arrivals;
    struct request_id request = arrival->request.id;
    if (context_check_open(target->context, error))
        return error->status;
    if (arrival_find(arrivals, request))
        return error_set(error, PYXFER_EXISTS, "request %s is expected already",
                         request_label(request).text);
    struct ended_request *ended =
        request.text ? ended_find(&arrivals->ended_texts, request, 0) : NULL;
    if (ended && ended->was_expected)
        return error_set(error, PYXFER_EXISTS,
                         "request %s has ended, and a text id cannot be used again",
                         request_label(request).text);
    arrival->grant = ++target->context->last_serial;
    pthread_rwlock_wrlock(&arrivals->grants_lock);
    bool added = request_join(&arrivals->by_request, &arrival->request) &&
                 map_add(&arrivals->by_grant, &arrival->grant);
    pthread_rwlock_unlock(&arrivals->grants_lock);
    if (!added) {
        group_leave(&arrivals->by_request, &arrival->request.member);
        return error_no_memory(error);
    }
    arrival->handle.references++;
    list_append(&arrivals->open, &arrival->node);
    if (ended) {
        struct error why;
        error_set(&why, ended->status, "%s", ended->message);
        ended_remove(&arrivals->ended_texts, ended);
        end_now(arrival, &why);
        return PYXFER_OK;
    }
    ended_forget(&arrivals->cut_off, request);
    timer_set(&target->domain, &arrival->handle.timer, arrival->handle.deadline);
    REQUEST_EACH (early, &arrivals->early, request)
        if (!admit(CONTAINER_OF(early, struct rts, early), arrival))
            return PYXFER_OK;
    end_if_complete(arrival); /* it may have no bytes */
    return PYXFER_OK;
}

pyxfer_status arrival_expect(struct target *target, const pyxfer_request *request,
                             struct pyxfer_transfer **handle, struct error *error)
{
    struct coverage *coverage = NULL;
    if (request->addresses &&
        !(coverage = coverage_new(request->addresses, request->lengths, request->count, error)))
        return error->status;
    struct request_id id = request_id(request->number, request->text);
    struct arrival *arrival = calloc(1, sizeof *arrival + request_id_room(id));
    if (!arrival) {
        coverage_free(coverage);
        return error_no_memory(error);
    }
    handle_init(&arrival->handle, &target->domain, &target->context->completions, request->timeout);
    arrival->handle.is_arrival = true;
    arrival->handle.users.quiesced = last_user_left;
    arrival->handle.timer.fire = time_out;
    arrival->target = target;
    arrival->request.id = request_id_keep(id, arrival->text);
    arrival->senders = MAX(request->senders, 1);
    arrival->coverage = coverage;
    list_init(&arrival->rts);
    domain_lock(&target->domain);
    pyxfer_status status = post(arrival, error);
    domain_unlock(&target->domain);
    if (status) {
        coverage_free(coverage);
        handle_release(&arrival->handle);
    } else {
        *handle = &arrival->handle;
    }
    return status;
}

static void set_revoked(struct error *why, struct request_id request)
{
    error_set(why, PYXFER_REVOKED, "request %s was revoked", request_label(request).text);
}

void arrival_fail(struct pyxfer_transfer *handle, const struct error *why)
{
    struct domain *domain = handle->domain;
    domain_lock(domain);
    end_now(CONTAINER_OF(handle, struct arrival, handle), why);
    domain_unlock(domain);
}

void arrival_revoke(struct pyxfer_transfer *handle)
{
    struct error why;
    set_revoked(&why, CONTAINER_OF(handle, struct arrival, handle)->request.id);
    arrival_fail(handle, &why);
}

pyxfer_status arrival_decline(struct target *target, const char *text, struct error *error)
{
    struct arrivals *arrivals = &target->arrivals;
    struct request_id request = request_id(0, text);
    struct error why;
    set_revoked(&why, request);
    domain_lock(&target->domain);
    pyxfer_status status = context_check_open(target->context, error);
    if (!status && arrival_find(arrivals, request))
        status = error_set(error, PYXFER_EXISTS, "request %s is expected: revoke its arrival",
                           request_label(request).text);
    if (!status && !ended_find(&arrivals->ended_texts, request, 0))
        remember(arrivals, request, &why, false);
    domain_unlock(&target->domain);
    return status;
}

uint64_t arrival_bytes(const struct pyxfer_transfer *handle)
{
    return CONTAINER_OF(handle, struct arrival, handle)->bytes;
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

static bool refuse_if_ended(struct incoming_session *session, uint64_t id,
                            struct request_id request)
{
    struct arrivals *arrivals = &session->target->arrivals;
    struct ended_request *ended =
        request.text ? ended_find(&arrivals->ended_texts, request, 0)
                     : ended_find(&arrivals->cut_off, request, session->base.identity.generation);
    if (!ended)
        return false;
    struct error told;
    explain(&told, request, ended->status, ended->message);
    refuse(session, id, &told);
    if (!request.text)
        ended_remove(&arrivals->cut_off, ended); /* the sender fails its further parts itself */
    return true;
}

pyxfer_status rts_open(struct incoming_session *session, uint64_t id, struct request_id request,
                       bool more, struct error *error)
{
    if (session->rts_count == MAX_RTS || rts_find(session, id))
        return wire_violation(error, "too many requests to send, or one twice");
    struct arrivals *arrivals = &session->target->arrivals;
    struct arrival *arrival = arrival_find(arrivals, request);
    if (!arrival && refuse_if_ended(session, id, request))
        return PYXFER_OK;
    struct rts *rts = malloc(sizeof *rts + request_id_room(request));
    if (rts)
        *rts = (struct rts){.id = id, .session = session, .more = more};
    if (!rts || !map_add(&session->rts_by_id, &rts->id)) {
        free(rts);
        return error_no_memory(error);
    }
    rts->early.id = request_id_keep(request, rts->text);
    session->rts_count++;
    list_init(&rts->in_arrival);
    list_append(&session->open_rts, &rts->in_session);
    if ((arrival && admit(rts, arrival)) || request_join(&arrivals->early, &rts->early))
        return PYXFER_OK;
    rts_free(rts);
    return error_no_memory(error);
}

/* The transfer has committed, or was refused and so did nothing. */
static void rts_finish(struct rts *rts)
{
    struct arrival *arrival = rts->arrival;
    arrival->uncommitted--;
    rts->state = RTS_DONE;
    if (!rts->is_kept)
        rts_free(rts);
    end_if_complete(arrival);
}

/* A one-sided write cannot be checked as it arrives, so it gets no grant before this. */
static void judge(struct rts *rts, struct bytes destination, bool is_read)
{
    struct coverage *coverage = rts->arrival->coverage;
    uint64_t missing = coverage_missing(coverage);
    struct error why;
    if (is_read ? error_set(&why, PYXFER_DENIED, "its pages are to be written, not read")
                : coverage_mark(coverage, destination, false, &why)) {
        error_set(&why, why.status, "the receiver refuses this for request %s: %s",
                  request_label(rts->early.id).text, why.message);
        refuse(rts->session, rts->id, &why);
        rts_finish(rts);
    } else {
        rts->new_bytes = missing - coverage_missing(coverage);
        clear_to_send(rts);
    }
}

pyxfer_status rts_describe(struct incoming_session *session, uint64_t id, unsigned flags,
                           struct bytes chunk, struct error *error)
{
    struct writer *whole = &session->destination;
    if (whole->length + chunk.length > MAX_DESTINATION_BYTES)
        return wire_violation(error, "a destination that is too long");
    if (whole->length || flags & DESTINATION_CONTINUES)
        put_raw(whole, chunk.data, chunk.length);
    if (whole->failed)
        return error_no_memory(error);
    if (flags & DESTINATION_CONTINUES)
        return PYXFER_OK;
    struct rts *rts = rts_find(session, id);
    if (rts && rts->state == RTS_OWES_DESTINATION) /* or else the arrival has ended meanwhile */
        judge(rts, whole->length ? writer_bytes(whole) : chunk, flags & DESTINATION_IS_READ);
    writer_free(whole);
    return PYXFER_OK;
}

pyxfer_status rts_check(struct incoming_session *session, uint64_t id, struct error *error)
{
    struct rts *rts = rts_find(session, id);
    if (!rts || rts->state != RTS_GRANTED || handle_is_completing(&rts->arrival->handle))
        return error_set(error, PYXFER_REVOKED, "the receiver has revoked the request");
    return PYXFER_OK;
}

void rts_commit(struct incoming_session *session, uint64_t id, uint64_t bytes, bool is_last)
{
    struct rts *rts = rts_find(session, id);
    struct arrival *arrival = rts->arrival;
    rts->more &= !is_last;
    rts->is_kept &= rts->more || arrival->coverage;
    arrival->senders_done += !rts->more;
    arrival->bytes += arrival->coverage ? rts->new_bytes : bytes;
    rts_finish(rts);
}

static void rts_fail(struct rts *rts, pyxfer_status status, const struct error *why)
{
    struct error failure;
    error_set(&failure, status, "request %s from '%s' failed: %s",
              request_label(rts->early.id).text, rts->session->base.identity.name, why->message);
    if (rts->arrival) {
        end(rts->arrival, &failure);
        return;
    }
    struct arrivals *arrivals = &rts->session->target->arrivals;
    char text[REQUEST_TEXT_SIZE];
    struct request_id request = request_id_keep(rts->early.id, text);
    rts_free(rts);
    if (request.text)
        remember(arrivals, request, &failure, false);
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
    while (!list_empty(&session->open_rts)) {
        struct rts *rts = CONTAINER_OF(list_pop(&session->open_rts), struct rts, in_session);
        if (rts->state == RTS_DONE && !rts->more)
            rts_free(rts);
        else
            rts_fail(rts, PYXFER_PEER_LOST, why);
    }
    arrivals_complete_fenced(session->target);
}
