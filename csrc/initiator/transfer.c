#include "initiator/transfer.h"

#include "batch/coverage.h"
#include "initiator/notifiers.h"

#include <inttypes.h>

/* How long a NIC may take over the slices of an ended transfer before its rails are reset. */
#define DRAIN_TIME (100 * MILLISECOND)
#define DESTINATION_CHUNK (1 * MIB)

static const struct error aborted = {PYXFER_CANCELLED, "the sender has aborted the request"};

pyxfer_status transfer_check_remote(struct transfer *transfer, region_finder *find, void *context,
                                    struct error *error)
{
    struct resolver remote = {
        .side = REMOTE, .is_written = transfer->writes, .find = find, .context = context};
    pyxfer_status status = batch_resolve(&transfer->batch, &remote, error);
    transfer->is_checked = !status;
    return status;
}

struct writer *transfer_begin_question(struct transfer *transfer, enum message_kind kind)
{
    struct outgoing_session *session = transfer->session;
    struct writer *out = session_begin(&session->base, kind);
    if (!transfer->id) {
        transfer->id = ++session->base.context->last_serial;
        out->failed |= !map_add(&session->awaiting_answers, &transfer->id);
    }
    put_u64(out, transfer->id);
    return out;
}

static void send_abort(const struct transfer *transfer, const struct error *why)
{
    struct writer *out = session_begin(&transfer->session->base, MESSAGE_ABORT);
    put_u64(out, transfer->id);
    put_outcome(out, why);
    session_send(&transfer->session->base);
}

/* An abort is a part that fails at once, which any release understands. */
static void request_to_send(struct transfer *transfer)
{
    struct session *session = &transfer->session->base;
    struct writer *out = transfer_begin_question(transfer, MESSAGE_REQUEST_TO_SEND);
    put_u64(out, transfer->request.text ? 0 : transfer->request.key);
    put_u8(out, !!(transfer->flags & PYXFER_MORE));
    if (session_has(session, FEATURE_REQUESTS))
        put_text(out, transfer->request.text ? transfer->request.text : "");
    session_send(session);
    if (transfer->flags & PYXFER_ABORT)
        send_abort(transfer, &aborted);
    else
        transfer->awaits_grant = true;
}

static void send_destination(struct transfer *transfer)
{
    struct writer destination = {0};
    struct error error;
    transfer->owes_destination = false;
    if (destination_write(&destination, &transfer->batch, &error)) {
        transfer_end(transfer, &error);
    } else {
        struct reader rest = reader_of(writer_bytes(&destination));
        do {
            size_t length = MIN(rest.rest.length, DESTINATION_CHUNK);
            struct bytes chunk = {length ? reader_take(&rest, length) : NULL, length};
            struct writer *out = transfer_begin_question(transfer, MESSAGE_DESTINATION);
            put_u8(out, (rest.rest.length ? DESTINATION_CONTINUES : 0) |
                            (transfer->writes ? 0 : DESTINATION_IS_READ));
            put_bytes(out, chunk);
            session_send(&transfer->session->base);
        } while (rest.rest.length);
    }
    writer_free(&destination);
}

struct part_scope request_scope(const struct pyxfer_peer *peer, struct request_id request)
{
    struct receiver receiver = {
        .generation = peer->identity.generation,
        .address = peer->address,
        .name = *peer->required_name ? peer->required_name : peer->identity.name,
        .requires_name = *peer->required_name,
    };
    return (struct part_scope){request, receiver, peer, peer->context->settings.timeout};
}

/* Fails the transfer if an earlier part of its request has failed. */
static enum part_order check_earlier_parts(struct transfer *transfer)
{
    if (!transfer->part)
        return PART_MAY_COMMIT;
    const struct pyxfer_peer *peer = transfer->peer;
    struct part_scope scope = request_scope(peer, transfer->request);
    enum part_order order = part_check(&peer->initiator->parts, transfer->part, &scope.receiver);
    if (order >= PART_MUST_FAIL && !transfer->handle.error.status) {
        struct error why;
        bool is_revoked = order == PART_IS_REVOKED;
        error_set(&why, is_revoked ? PYXFER_REVOKED : PYXFER_SENDER_FAILED,
                  "an earlier transfer of request %s %s; start again with a new id",
                  request_label(transfer->request).text, is_revoked ? "was revoked" : "failed");
        transfer_fail_later(transfer, &why);
    }
    return order;
}

/* A receiver that counts last transfers would not notice that a part is missing. */
static bool end_if_incomplete(struct transfer *transfer)
{
    if (!transfer->part || transfer->flags & PYXFER_MORE)
        return false;
    struct part_scope scope = request_scope(transfer->peer, transfer->request);
    if (!gaps_take(&transfer->peer->initiator->parts, &scope) || transfer->is_tracked)
        return false;
    struct error why;
    error_set(&why, PYXFER_SENDER_FAILED,
              "an earlier call for request %s was refused, and its bytes were never sent; start "
              "again with a new id",
              request_label(transfer->request).text);
    transfer_end(transfer, &why);
    return true;
}

static bool end_if_peer_lacks(struct transfer *transfer, const char *what)
{
    const struct session *session = &transfer->peer->session->base;
    if (session_has(session, FEATURE_REQUESTS))
        return false;
    struct error why;
    error_set(&why, PYXFER_REFUSED, "'%s' runs a release without %s: upgrade pyxfer there",
              session->identity.name, what);
    transfer_end(transfer, &why);
    return true;
}

static void commit(struct transfer *transfer)
{
    struct pyxfer_transfer *handle = &transfer->handle;
    struct session *session = &transfer->session->base;
    enum part_order order = check_earlier_parts(transfer);
    /* That part is in another domain, which cannot call us. */
    if (order == PART_MUST_WAIT)
        timer_set_by(handle->domain, &handle->timer,
                     clock_now() + MAX(POLL_INTERVAL, (clock_now() - handle->submitted) / 16));
    if (order != PART_MAY_COMMIT || end_if_incomplete(transfer) ||
        (transfer->commit_flags & COMMIT_IS_LAST && end_if_peer_lacks(transfer, "pipeline stages")))
        return;
    if (!notifier_send_parts(transfer))
        return;
    struct writer *out = transfer_begin_question(transfer, MESSAGE_COMMIT);
    put_u8(out, transfer->commit_flags);
    put_bytes(out, (struct bytes){transfer->notification + transfer->notified,
                                  transfer->notification_length - transfer->notified});
    if (transfer->commit_flags & COMMIT_HAS_REQUEST && session_has(session, FEATURE_REQUESTS))
        put_u64(out, transfer->batch.bytes);
    session_send(session);
    transfer->awaits_commit = true;
}

/* A piece is refused only by a table that is known to be up to date. */
static bool check(struct transfer *transfer)
{
    struct error error;
    if (!transfer_check_remote(transfer, table_hold, &transfer->session->regions, &error))
        return true;
    if (transfer->has_synced) {
        transfer_end(transfer, &error);
    } else {
        transfer_begin_question(transfer, MESSAGE_SYNC);
        session_send(&transfer->session->base);
        transfer->has_synced = transfer->awaits_sync = true;
    }
    return false;
}

static bool end_if_unregistered(struct transfer *transfer, enum side side)
{
    const struct region *gone = batch_unregistered_region(&transfer->batch, side);
    if (gone) {
        struct error why;
        if (gone->is_lost)
            error_set(&why, PYXFER_PEER_LOST, "lost the connection to %s", transfer->peer->address);
        else
            error_set(&why, PYXFER_REVOKED, "the %s %s was unregistered in mid-transfer",
                      side == LOCAL ? "local" : "peer's", region_label(gone).text);
        transfer_end(transfer, &why);
    }
    return gone;
}

void transfer_advance(struct transfer *transfer)
{
    if (handle_is_completing(&transfer->handle))
        return;
    bool is_new = !transfer->session;
    if (is_new)
        check_earlier_parts(transfer); /* the handshake may have shown who the receiver is */
    struct outgoing_session *session = peer_open_session(transfer->peer);
    if (!session ||
        (is_new && transfer->request.text && end_if_peer_lacks(transfer, "text request ids")))
        return;
    transfer->session = session;
    /* This goes first, so that the receiver hears of whatever goes wrong next. */
    if (is_new && transfer->flags & PYXFER_HAS_REQUEST)
        request_to_send(transfer);
    if (transfer->handle.error.status || (is_new && end_if_unregistered(transfer, REMOTE)))
        return;
    if (transfer->awaits_pieces || transfer->awaits_sync ||
        (!transfer->is_checked && !check(transfer)))
        return;
    if (transfer->owes_destination) {
        send_destination(transfer);
        return;
    }
    if (transfer->awaits_grant || transfer->awaits_device || transfer->awaits_commit)
        return;
    if (transfer->bytes_left)
        schedule_add(transfer);
    else if (transfer->needs_commit)
        commit(transfer);
    else
        transfer_end(transfer, NULL);
}

/* Any answer to an abort's request to send shows that the receiver had the request, which is now
 * over at both ends. So its number is free for another. */
static void forgive_parts(const struct transfer *abort)
{
    struct part_scope scope = request_scope(abort->peer, abort->request);
    parts_forgive(&abort->peer->initiator->parts, &scope);
}

/* The answers to a request to send, other than a grant. */
static void receive_verdict(struct transfer *transfer, enum message_kind kind, struct reader *in)
{
    struct error why;
    bool refuses = kind == MESSAGE_REFUSED;
    in->failed |=
        !transfer->awaits_grant || (refuses ? !get_outcome(in, &why) : transfer->is_tracked);
    if (in->failed)
        return;
    if (refuses) {
        transfer->is_refused = true;
        transfer_end(transfer, &why);
    } else {
        transfer->is_tracked = transfer->owes_destination = true;
        transfer_advance(transfer);
    }
}

void transfer_receive_answer(struct outgoing_session *session, enum message_kind kind,
                             struct reader *in)
{
    struct transfer *transfer =
        MAP_FIND(&session->awaiting_answers, get_u64(in), struct transfer, id);
    if (!transfer)
        return; /* it has ended meanwhile */
    if (kind == MESSAGE_COMMITTED) {
        struct error outcome;
        get_outcome(in, &outcome);
        in->failed |= !transfer->awaits_commit;
        if (!in->failed)
            transfer_end(transfer, outcome.status ? &outcome : NULL);
        return;
    }
    if (transfer->flags & PYXFER_ABORT) {
        forgive_parts(transfer);
        return;
    }
    if (kind == MESSAGE_REFUSED || kind == MESSAGE_WANT_DESTINATION) {
        receive_verdict(transfer, kind, in);
        return;
    }
    bool is_grant = kind == MESSAGE_CLEAR_TO_SEND;
    bool *awaits = is_grant ? &transfer->awaits_grant : &transfer->awaits_sync;
    uint64_t grant = is_grant ? get_u64(in) : 0;
    in->failed |= !*awaits;
    if (in->failed)
        return;
    *awaits = false;
    if (grant && !group_join(&session->grant_holders, &transfer->grant, grant))
        transfer_end(transfer, &(struct error){PYXFER_NO_MEMORY, "out of memory"});
    else
        transfer_advance(transfer);
}

static void count(const struct transfer *transfer)
{
    struct transfer_counters *peer = &transfer->peer->counters;
    struct initiator *engine = transfer->peer->initiator;
    peer->retries += transfer->retries;
    if (transfer->handle.error.status) {
        if (transfer->flags & (PYXFER_UNCOUNTED | PYXFER_PROBE)) /* it is none of the user's */
            return;
        peer->errors++;
        engine->errors++;
        outcomes_add(&peer->errors_by_status, transfer->handle.error.status);
        outcomes_add(&engine->errors_by_status, transfer->handle.error.status);
        return;
    }
    peer->transfers++;
    engine->transfers++;
    *(transfer->writes ? &peer->bytes_written : &peer->bytes_read) += transfer->batch.bytes;
    *(transfer->writes ? &engine->bytes_written : &engine->bytes_read) += transfer->batch.bytes;
    histogram_add(&peer->latency, clock_now() - transfer->handle.submitted);
}

/* Only the log can tell of its failure. It tells of the first in a row. */
static void complete_detached(const struct transfer *transfer)
{
    struct pyxfer_peer *peer = transfer->peer;
    const struct error *error = &transfer->handle.error;
    if (error->status && !peer->is_losing_notifications)
        log_write(&peer->context->log, LOG_WARNING, "notifications to %s may be lost: %s",
                  peer->address, error->message);
    peer->is_losing_notifications = error->status;
    peer->detached--;
}

static void complete(struct transfer *transfer)
{
    if (transfer->flags & PYXFER_DETACHED)
        complete_detached(transfer);
    count(transfer);
    list_remove(&transfer->node);
    batch_free(&transfer->batch);
    transfer->peer->unfinished--;
    transfer->peer->uncounted -= transfer_is_uncounted(transfer);
    transfer->session = NULL;
    domain_broadcast(transfer->handle.domain);
    handle_complete(&transfer->handle);
}

void transfers_confirm_revocations(struct outgoing_session *session)
{
    if (!session->draining && session->confirmed != session->revoked)
        session_send_number(&session->base, MESSAGE_REVOKE_CONFIRMED,
                            session->confirmed = session->revoked);
}

static void stop_draining(struct transfer *transfer)
{
    if (!transfer->is_draining)
        return; /* transfer_end() saw the last user go, and has completed it */
    transfer->is_draining = false;
    transfer->session->draining--;
    transfers_confirm_revocations(transfer->session);
    complete(transfer);
}

static void last_user_left(struct use_count *users)
{
    struct transfer *transfer = CONTAINER_OF(users, struct transfer, handle.users);
    struct domain *domain = transfer->handle.domain;
    domain_lock(domain);
    stop_draining(transfer);
    domain_unlock(domain);
}

void transfer_release_memory(struct transfer *transfer)
{
    if (use_count_release_locked(&transfer->handle.users))
        stop_draining(transfer);
}

static void leave_request(struct transfer *transfer, const struct error *why)
{
    struct pyxfer_peer *peer = transfer->peer;
    struct part_table *parts = &peer->initiator->parts;
    struct part_scope scope = request_scope(peer, transfer->request);
    if (why && transfer->session && !transfer->is_refused)
        send_abort(transfer, why);
    if (why)
        check_earlier_parts(transfer); /* this failure stands for theirs from now on */
    bool is_revoked = why && why->status == PYXFER_REVOKED;
    if (is_revoked)
        gaps_take(parts, &scope);
    /* An arrival that has turned a destination down goes on. */
    bool fails_rest = why && transfer->flags & PYXFER_MORE && (is_revoked || !transfer->is_refused);
    struct transfer *next = part_remove(parts, transfer->part, fails_rest ? why->status : PYXFER_OK,
                                        scope.remember_for);
    transfer->part = NULL;
    if (next)
        check_earlier_parts(next);
}

void transfer_end(struct transfer *transfer, const struct error *why)
{
    struct pyxfer_transfer *handle = &transfer->handle;
    struct outgoing_session *session = transfer->session;
    if (!handle_decide(handle, why))
        return;
    if (transfer->id) {
        map_remove(&session->awaiting_answers, &transfer->id);
        group_leave(&session->grant_holders, &transfer->grant);
    }
    notifier_leave(transfer);
    if (transfer->part)
        leave_request(transfer, why);
    if (why && transfer->is_scheduled)
        schedule_remove(transfer);
    if (!session || use_count_is_quiesced(&handle->users)) {
        complete(transfer);
        return;
    }
    transfer->is_draining = true;
    list_move(&transfer->peer->draining, &transfer->node);
    session->draining++;
    timer_set(handle->domain, &handle->timer, MIN(handle->deadline, clock_now() + DRAIN_TIME));
}

void transfer_fail_later(struct transfer *transfer, const struct error *why)
{
    struct pyxfer_transfer *handle = &transfer->handle;
    list_remove(&transfer->in_queue);
    handle->error = *why;
    handle->deadline = clock_now();
    timer_set(handle->domain, &handle->timer, handle->deadline);
}

void transfers_end_all(struct pyxfer_peer *peer, const struct error *why)
{
    LIST_EACH (transfer, &peer->transfers, struct transfer, node)
        list_remove(&transfer->in_queue); /* or each would start as the one before it ends */
    LIST_EACH (transfer, &peer->transfers, struct transfer, node)
        transfer_end(transfer, why);
}

void transfers_end_aborted(struct transfer *abort)
{
    LIST_EACH (transfer, &abort->peer->transfers, struct transfer, node)
        if (transfer->part && request_id_equal(transfer->request, abort->request))
            transfer_end(transfer, &aborted);
}

void transfers_end_unregistered(struct pyxfer_peer *peer, enum side side)
{
    LIST_EACH (transfer, &peer->transfers, struct transfer, node)
        end_if_unregistered(transfer, side);
}

void transfers_end_granted(struct outgoing_session *session, uint64_t grant,
                           const struct error *why)
{
    for (struct member *holder; (holder = group_first(&session->grant_holders, grant));)
        transfer_end(CONTAINER_OF(holder, struct transfer, grant), why);
}

static void time_out(struct transfer *transfer)
{
    const char *name = transfer->peer->identity.name;
    struct error why;
    if (transfer->handle.error.status)
        why = transfer->handle.error; /* from transfer_fail_later() */
    else if (!transfer->session)
        error_set(&why, PYXFER_TIMED_OUT, "timed out connecting to %s", transfer->peer->address);
    else if (transfer->awaits_pieces)
        error_set(&why, PYXFER_TIMED_OUT,
                  "timed out waiting for '%s', before the pieces were known", name);
    else if (transfer->awaits_grant && !transfer->is_tracked)
        error_set(&why, PYXFER_TIMED_OUT, "timed out waiting for '%s' to expect request %s", name,
                  request_label(transfer->request).text);
    else if (transfer->awaits_device)
        error_set(&why, PYXFER_TIMED_OUT, "timed out waiting for the GPU's earlier work");
    else
        error_set(&why, PYXFER_TIMED_OUT,
                  "timed out waiting for '%s', with %" PRIu64 " of %" PRIu64 " bytes confirmed",
                  name, transfer->batch.bytes - transfer->bytes_left, transfer->batch.bytes);
    transfer_end(transfer, &why);
}

/* NIXL's callers know of no deadline, and queue as much as they like for a slow link. */
static void extend_while_moving(struct transfer *transfer)
{
    struct pyxfer_transfer *handle = &transfer->handle;
    if (transfer->flags & PYXFER_LENIENT && transfer->session && !handle->error.status)
        handle->deadline = MAX(handle->deadline, transfer->session->scheduler.last_progress +
                                                     transfer->peer->context->settings.timeout);
}

static void timer_fired(struct timer *timer)
{
    struct transfer *transfer = CONTAINER_OF(timer, struct transfer, handle.timer);
    struct pyxfer_transfer *handle = &transfer->handle;
    extend_while_moving(transfer);
    if (handle_is_completing(handle)) {
        /* Again later, as a slice may be on its way to the NIC even now. */
        timer_set(handle->domain, timer, clock_now() + DRAIN_TIME);
        schedule_reset_posted(transfer);
    } else if (clock_now() < handle->deadline) {
        timer_set(handle->domain, timer, handle->deadline);
        transfer_advance(transfer);
    } else {
        time_out(transfer);
    }
}

bool transfer_start(struct transfer *transfer)
{
    struct pyxfer_peer *peer = transfer->peer;
    struct pyxfer_transfer *handle = &transfer->handle;
    if (transfer->commit_flags & COMMIT_HAS_REQUEST &&
        !(transfer->part = part_add(&peer->initiator->parts, transfer->request,
                                    transfer->flags & PYXFER_MORE, transfer, peer)))
        return false;
    handle->references++;
    handle->users.quiesced = last_user_left;
    handle->timer.fire = timer_fired;
    timer_set(handle->domain, &handle->timer, handle->deadline);
    list_append(&peer->transfers, &transfer->node);
    peer->unfinished++;
    peer->detached += !!(transfer->flags & PYXFER_DETACHED);
    peer->uncounted += transfer_is_uncounted(transfer);
    return true;
}
