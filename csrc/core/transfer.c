#include "core/transfer.h"

#include "core/chain.h"
#include "core/schedule.h"

#include <inttypes.h>

/* How long a NIC may take over the slices of an ended transfer before its rails are reset. */
#define DRAIN_TIME (100 * MILLISECOND)

pyxfer_status transfer_check_remote(struct transfer *transfer,
                                    struct region *(*find)(void *, uint64_t, uint64_t),
                                    void *context, struct error *error)
{
    struct resolver remote = {
        .side = REMOTE, .is_written = transfer->writes, .find = find, .context = context};
    pyxfer_status status = batch_resolve(&transfer->batch, &remote, error);
    transfer->is_checked = !status;
    return status;
}

/* Begins a message that the target will answer. */
static struct writer *ask(struct transfer *transfer, enum message_kind kind)
{
    struct session *session = transfer->session;
    struct writer *out = session_begin(session, kind);
    if (!transfer->is_known)
        transfer->is_known = map_add(&session->awaiting, &transfer->id);
    out->failed |= !transfer->is_known;
    put_u64(out, transfer->id);
    return out;
}

static void claim(struct transfer *transfer)
{
    struct writer *out = ask(transfer, MESSAGE_CLAIM);
    put_u64(out, transfer->request);
    put_u8(out, !!(transfer->flags & PYXFER_MORE));
    session_send(transfer->session);
    transfer->is_claimed = transfer->awaits_grant = true;
}

static void commit(struct transfer *transfer)
{
    struct writer *out = ask(transfer, MESSAGE_COMMIT);
    put_u8(out, transfer->commit_flags);
    put_bytes(out, (struct bytes){transfer->notification, transfer->notification_length});
    session_send(transfer->session);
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
        ask(transfer, MESSAGE_SYNC);
        session_send(transfer->session);
        transfer->has_synced = transfer->awaits_sync = true;
    }
    return false;
}

static bool end_if_withdrawn(struct transfer *transfer, enum side side)
{
    const struct region *gone = batch_withdrawn_region(&transfer->batch, side);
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
    if (handle_is_ending(&transfer->handle))
        return;
    struct session *session = transfer->peer->session;
    if (!session || session->state != SESSION_OPEN)
        return;
    bool is_new = !transfer->session;
    transfer->session = session;
    /* Claim first, so that the receiver hears of whatever goes wrong next. */
    if (is_new && transfer->flags & PYXFER_HAS_REQUEST)
        claim(transfer);
    if (transfer->handle.error.status || (is_new && end_if_withdrawn(transfer, REMOTE)))
        return;
    if (transfer->awaits_sync || (!transfer->is_checked && !check(transfer)) ||
        transfer->awaits_grant || transfer->awaits_device || transfer->awaits_commit)
        return;
    if (transfer->bytes_left)
        schedule_add(transfer);
    else if (transfer->needs_commit)
        commit(transfer);
    else
        transfer_end(transfer, NULL);
}

void transfer_answer(struct session *session, enum message_kind kind, struct reader *in)
{
    struct transfer *transfer = MAP_FIND(&session->awaiting, get_u64(in), struct transfer, id);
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
    bool *awaits = kind == MESSAGE_GRANTED ? &transfer->awaits_grant : &transfer->awaits_sync;
    uint64_t grant = kind == MESSAGE_GRANTED ? get_u64(in) : 0;
    in->failed |= !*awaits;
    if (in->failed)
        return;
    *awaits = false;
    if (grant && !group_join(&transfer->peer->grant_holders, &transfer->grant, grant))
        transfer_end(transfer, &(struct error){PYXFER_NO_MEMORY, "out of memory"});
    else
        transfer_advance(transfer);
}

static void count(const struct transfer *transfer)
{
    struct tally *tally = &transfer->peer->tally;
    pyxfer_counters *counters = &transfer->handle.engine->counters;
    tally->retries += transfer->retries;
    if (transfer->handle.error.status) {
        tally->errors++;
        counters->errors++;
        return;
    }
    tally->transfers++;
    counters->transfers++;
    *(transfer->writes ? &tally->bytes_written : &tally->bytes_read) += transfer->batch.bytes;
    *(transfer->writes ? &counters->bytes_written : &counters->bytes_read) += transfer->batch.bytes;
    histogram_add(&tally->latency, clock_now() - transfer->handle.submitted);
}

static void finish(struct transfer *transfer)
{
    count(transfer);
    list_remove(&transfer->node);
    batch_free(&transfer->batch);
    transfer->peer->unfinished--;
    transfer->peer = NULL;
    transfer->session = NULL;
    handle_finish(&transfer->handle);
}

void transfer_end(struct transfer *transfer, const struct error *why)
{
    struct pyxfer_transfer *handle = &transfer->handle;
    struct session *session = transfer->session;
    if (!handle_decide(handle, why))
        return;
    if (transfer->is_known)
        map_remove(&session->awaiting, &transfer->id);
    if (why && transfer->is_claimed) {
        struct writer *out = session_begin(session, MESSAGE_ABORT);
        put_u64(out, transfer->id);
        put_outcome(out, why);
        session_send(session);
    }
    group_leave(&transfer->peer->grant_holders, &transfer->grant);
    chain_leave(transfer);
    if (why && transfer->is_scheduled)
        schedule_remove(transfer);
    if (!session || gate_is_drained(&handle->gate)) {
        finish(transfer);
        return;
    }
    list_move(&handle->engine->draining, &transfer->node);
    session->draining++;
    handle_set_alarm(handle, MIN(handle->alarm.key, clock_now() + DRAIN_TIME));
}

void transfer_doom(struct transfer *transfer, const struct error *why)
{
    list_remove(&transfer->queue_node);
    transfer->handle.error = *why;
    transfer->handle.deadline = clock_now();
    handle_set_alarm(&transfer->handle, transfer->handle.deadline);
}

void transfers_confirm(struct session *session)
{
    if (!session->draining && session->confirmed != session->withdrawn)
        session_send_number(session, MESSAGE_WITHDRAWN, session->confirmed = session->withdrawn);
}

void transfers_settle(struct pyxfer_engine *engine)
{
    LIST_EACH (transfer, &engine->draining, struct transfer, node)
        if (gate_is_drained(&transfer->handle.gate)) {
            transfer->session->draining--;
            transfers_confirm(transfer->session);
            finish(transfer);
        }
}

void peer_advance_transfers(struct pyxfer_peer *peer)
{
    LIST_EACH (transfer, &peer->transfers, struct transfer, node)
        transfer_advance(transfer);
}

void peer_end_transfers(struct pyxfer_peer *peer, const struct error *why)
{
    LIST_EACH (transfer, &peer->transfers, struct transfer, node)
        list_remove(&transfer->queue_node); /* or each would start as the one before it ends */
    LIST_EACH (transfer, &peer->transfers, struct transfer, node)
        transfer_end(transfer, why);
}

void peer_end_withdrawn(struct pyxfer_peer *peer, enum side side)
{
    LIST_EACH (transfer, &peer->transfers, struct transfer, node)
        end_if_withdrawn(transfer, side);
}

void peer_end_granted(struct pyxfer_peer *peer, uint64_t grant, const struct error *why)
{
    for (struct member *holder; (holder = group_first(&peer->grant_holders, grant));)
        transfer_end(CONTAINER_OF(holder, struct transfer, grant), why);
}

static void time_out(struct transfer *transfer)
{
    struct error why;
    if (transfer->handle.error.status)
        why = transfer->handle.error; /* it was doomed */
    else if (!transfer->session)
        error_set(&why, PYXFER_TIMED_OUT, "timed out connecting to %s", transfer->peer->address);
    else if (transfer->awaits_grant)
        error_set(&why, PYXFER_TIMED_OUT, "timed out waiting for '%s' to expect request %" PRIu64,
                  transfer->session->identity.name, transfer->request);
    else if (transfer->awaits_device)
        error_set(&why, PYXFER_TIMED_OUT, "timed out waiting for the GPU's earlier work");
    else
        error_set(&why, PYXFER_TIMED_OUT,
                  "timed out waiting for '%s', with %" PRIu64 " of %" PRIu64 " bytes confirmed",
                  transfer->session->identity.name, transfer->batch.bytes - transfer->bytes_left,
                  transfer->batch.bytes);
    transfer_end(transfer, &why);
}

void transfer_alarm(struct transfer *transfer)
{
    if (!handle_is_ending(&transfer->handle)) {
        time_out(transfer);
        return;
    }
    /* Again later, as a slice may be on its way to the NIC even now. */
    handle_set_alarm(&transfer->handle, clock_now() + DRAIN_TIME);
    schedule_reset_posted(transfer);
}
