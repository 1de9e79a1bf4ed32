#include "core/arrival.h"

#include "core/withdrawal.h"

#include <inttypes.h>
#include <stdlib.h>

/* Twice what one initiator may have unfinished, as some claims outlast their transfers. */
#define MAX_CLAIMS (2 * 65536)

struct arrival {
    struct pyxfer_transfer handle;
    struct list node;
    uint64_t request;
    uint64_t grant; /* never reused, unlike the request id, so old slices cannot pass as new */
    uint32_t senders, senders_done;
    size_t open_claims;
    struct list claims;
};

struct claim {
    uint64_t id, request; /* the id is the sender's transfer's */
    struct session *session;
    struct arrival *arrival; /* NULL while it is parked, until the request is expected */
    struct member parked;
    struct list session_node, node; /* the second is on its arrival's list */
    bool more;
    bool promises_more; /* the sender's newest claim, and not its last: losing it is a failure */
    bool committed;
    uint64_t withdrawal;
};

static void claim_free(struct claim *claim)
{
    map_remove(&claim->session->claims_by_id, &claim->id);
    claim->session->claim_count--;
    group_leave(&claim->session->engine->parked_claims, &claim->parked);
    list_remove(&claim->session_node);
    list_remove(&claim->node);
    free(claim);
}

static void withdraw(struct claim *claim, const struct error *why)
{
    struct session *session = claim->session;
    claim->withdrawal =
        withdrawal_send(session, MESSAGE_WITHDRAW_GRANT, claim->arrival->grant, why);
    list_move(&session->withdrawn_claims, &claim->session_node);
    list_move(&session->engine->fencing_sessions, &session->fencing_node);
}

/* Our caller settles. `why` is NULL for success. */
static void end(struct arrival *arrival, const struct error *why)
{
    struct pyxfer_engine *engine = arrival->handle.engine;
    if (!handle_decide(&arrival->handle, why))
        return;
    map_remove(&engine->arrivals_by_request, &arrival->request);
    map_remove(&engine->arrivals_by_grant, &arrival->grant);
    struct error told;
    error_set(&told, PYXFER_REVOKED, "the receiver has withdrawn request %" PRIu64 "%s%s",
              arrival->request, why && why->status != PYXFER_REVOKED ? ": " : "",
              why && why->status != PYXFER_REVOKED ? why->message : "");
    list_remove(&arrival->node);
    LIST_EACH (claim, &arrival->claims, struct claim, node)
        if (claim->committed)
            claim_free(claim);
        else
            withdraw(claim, &told);
    if (list_empty(&arrival->claims))
        list_append(&engine->fenced_arrivals, &arrival->node);
}

static void end_now(struct arrival *arrival, const struct error *why)
{
    struct pyxfer_engine *engine = arrival->handle.engine;
    end(arrival, why);
    arrivals_settle(engine);
}

/* Withdrawals are fenced in the order that they were sent. */
static void free_fenced_claims(struct session *session)
{
    LIST_EACH (claim, &session->withdrawn_claims, struct claim, session_node) {
        if (!withdrawal_is_fenced(session, claim->withdrawal))
            return;
        struct arrival *arrival = claim->arrival;
        claim_free(claim);
        if (list_empty(&arrival->claims))
            list_append(&session->engine->fenced_arrivals, &arrival->node);
    }
    list_remove(&session->fencing_node);
}

void arrivals_settle(struct pyxfer_engine *engine)
{
    LIST_EACH (session, &engine->fencing_sessions, struct session, fencing_node)
        free_fenced_claims(session);
    LIST_EACH (arrival, &engine->fenced_arrivals, struct arrival, node)
        if (gate_is_drained(&arrival->handle.gate)) {
            list_remove(&arrival->node);
            handle_finish(&arrival->handle);
        }
}

static void bind_claim(struct claim *claim, struct arrival *arrival)
{
    list_append(&arrival->claims, &claim->node);
    /* It takes over the promise of the sender's claim before it. */
    for (struct list *node = claim->node.previous; node != &arrival->claims;
         node = node->previous) {
        struct claim *earlier = CONTAINER_OF(node, struct claim, node);
        if (earlier->session == claim->session) {
            earlier->promises_more = false;
            if (earlier->committed)
                claim_free(earlier);
            break;
        }
    }
    group_leave(&claim->session->engine->parked_claims, &claim->parked);
    claim->arrival = arrival;
    claim->promises_more = claim->more;
    arrival->open_claims++;
    struct writer *out = session_begin(claim->session, MESSAGE_GRANTED);
    put_u64(out, claim->id);
    put_u64(out, arrival->grant);
    session_send(claim->session);
}

static pyxfer_status grant(struct arrival *arrival, struct error *error)
{
    struct pyxfer_engine *engine = arrival->handle.engine;
    if (engine_check_open(engine, error))
        return error->status;
    if (MAP_FIND(&engine->arrivals_by_request, arrival->request, struct arrival, request))
        return error_set(error, PYXFER_EXISTS, "request %" PRIu64 " is expected already",
                         arrival->request);
    arrival->grant = ++engine->last_serial;
    if (!map_add(&engine->arrivals_by_request, &arrival->request) ||
        !map_add(&engine->arrivals_by_grant, &arrival->grant)) {
        map_remove(&engine->arrivals_by_request, &arrival->request);
        return error_no_memory(error);
    }
    arrival->handle.references++;
    list_append(&engine->arrivals, &arrival->node);
    handle_set_alarm(&arrival->handle, arrival->handle.deadline);
    for (struct member *parked; (parked = group_first(&engine->parked_claims, arrival->request));)
        bind_claim(CONTAINER_OF(parked, struct claim, parked), arrival);
    return PYXFER_OK;
}

pyxfer_status arrival_expect(struct pyxfer_engine *engine, uint64_t request, uint32_t senders,
                             double timeout, struct pyxfer_transfer **handle, struct error *error)
{
    struct arrival *arrival = calloc(1, sizeof *arrival);
    if (!arrival)
        return error_no_memory(error);
    handle_init(&arrival->handle, engine, timeout);
    arrival->handle.is_arrival = true;
    arrival->request = request;
    arrival->senders = senders;
    list_init(&arrival->claims);
    engine_lock(engine);
    pyxfer_status status = grant(arrival, error);
    engine_unlock(engine);
    if (status)
        free(arrival);
    else
        *handle = &arrival->handle;
    return status;
}

void arrival_revoke(struct pyxfer_transfer *handle)
{
    struct arrival *arrival = CONTAINER_OF(handle, struct arrival, handle);
    struct error why;
    error_set(&why, PYXFER_REVOKED, "request %" PRIu64 " was revoked", arrival->request);
    end_now(arrival, &why);
}

struct pyxfer_transfer *arrival_hold(struct pyxfer_engine *engine, uint64_t grant)
{
    struct arrival *arrival = MAP_FIND(&engine->arrivals_by_grant, grant, struct arrival, grant);
    if (!arrival)
        return NULL;
    arrival->handle.references++;
    return &arrival->handle;
}

void arrival_alarm(struct pyxfer_transfer *handle)
{
    struct arrival *arrival = CONTAINER_OF(handle, struct arrival, handle);
    struct error why;
    error_set(&why, PYXFER_TIMED_OUT,
              "timed out waiting for request %" PRIu64 ": %u of %u senders are done",
              arrival->request, arrival->senders_done, arrival->senders);
    end(arrival, &why);
}

void arrivals_end_all(struct pyxfer_engine *engine, const struct error *why)
{
    LIST_EACH (arrival, &engine->arrivals, struct arrival, node)
        end(arrival, why);
    arrivals_settle(engine);
}

static struct claim *find_claim(struct session *session, uint64_t id)
{
    return MAP_FIND(&session->claims_by_id, id, struct claim, id);
}

pyxfer_status claim_open(struct session *session, uint64_t id, uint64_t request, bool more,
                         struct error *error)
{
    if (session->claim_count == MAX_CLAIMS || find_claim(session, id))
        return wire_violation(error, "too many claims, or one twice");
    struct claim *claim = malloc(sizeof *claim);
    if (claim)
        *claim = (struct claim){.id = id, .request = request, .session = session, .more = more};
    if (!claim || !map_add(&session->claims_by_id, &claim->id)) {
        free(claim);
        return error_no_memory(error);
    }
    struct pyxfer_engine *engine = session->engine;
    session->claim_count++;
    list_init(&claim->node);
    list_append(&session->claims, &claim->session_node);
    struct arrival *arrival =
        MAP_FIND(&engine->arrivals_by_request, request, struct arrival, request);
    if (arrival) {
        bind_claim(claim, arrival);
    } else if (!group_join(&engine->parked_claims, &claim->parked, request)) {
        claim_free(claim);
        return error_no_memory(error);
    }
    return PYXFER_OK;
}

pyxfer_status claim_check(struct session *session, uint64_t id, struct error *error)
{
    struct claim *claim = find_claim(session, id);
    if (!claim || !claim->arrival || claim->committed || handle_is_ending(&claim->arrival->handle))
        return error_set(error, PYXFER_REVOKED, "the receiver has withdrawn the request");
    return PYXFER_OK;
}

void claim_commit(struct session *session, uint64_t id)
{
    struct claim *claim = find_claim(session, id);
    struct arrival *arrival = claim->arrival;
    arrival->open_claims--;
    arrival->senders_done += !claim->more;
    claim->committed = true;
    if (!claim->promises_more)
        claim_free(claim);
    if (arrival->senders_done >= arrival->senders && !arrival->open_claims)
        end_now(arrival, NULL);
}

static void fail_claim(struct claim *claim, pyxfer_status status, const struct error *why)
{
    if (!claim->arrival) {
        claim_free(claim);
        return;
    }
    struct error failure;
    error_set(&failure, status, "request %" PRIu64 " from '%s' failed: %s", claim->request,
              claim->session->identity.name, why->message);
    end(claim->arrival, &failure);
}

void claim_abort(struct session *session, uint64_t id, const struct error *why)
{
    struct claim *claim = find_claim(session, id);
    if (claim)
        fail_claim(claim, PYXFER_SENDER_FAILED, why);
    arrivals_settle(session->engine);
}

void claims_lose_sender(struct session *session, const struct error *why)
{
    /* Not LIST_EACH, as each may take others of its arrival off the list. */
    while (!list_empty(&session->claims))
        fail_claim(CONTAINER_OF(list_pop(&session->claims), struct claim, session_node),
                   PYXFER_PEER_LOST, why);
    arrivals_settle(session->engine);
}
