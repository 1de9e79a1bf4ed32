#include "initiator/failover.h"

#include "base/text.h"
#include "initiator/transfer.h"

#define MAX_ATTEMPTS 16

static void await_fence(struct outgoing_session *session, struct outgoing_rail *rail,
                        struct slice *slice)
{
    schedule_unassign(rail, slice);
    list_append(&session->scheduler.unfenced, &slice->node);
    schedule_count_retry(rail, slice);
}

static void take_back_slices(struct outgoing_session *session, struct outgoing_rail *rail)
{
    struct rail_load *load = &rail->load;
    LIST_EACH (slice, &load->queued, struct slice, node) {
        schedule_unassign(rail, slice);
        schedule_return(session, slice);
    }
    LIST_EACH (slice, &load->streamed, struct slice, node)
        await_fence(session, rail, slice);
    LIST_EACH (slice, &load->posted, struct slice, node) {
        await_fence(session, rail, slice);
        transfer_release_memory(slice->transfer);
    }
}

static void retry(struct outgoing_session *session, const struct candidate *candidate,
                  struct slice *slice)
{
    if (++slice->attempts == MAX_ATTEMPTS && !handle_is_completing(&slice->transfer->handle)) {
        struct error why;
        error_set(&why, candidate->status, "a slice failed on %d rails, the last with: %s",
                  MAX_ATTEMPTS, candidate->reason);
        transfer_fail_later(slice->transfer, &why);
    }
    schedule_return(session, slice);
}

static void retry_fenced(struct outgoing_session *session, struct candidate *candidate)
{
    LIST_EACH (slice, &session->scheduler.unfenced, struct slice, node)
        if (slice->rail_id == candidate->rail_id)
            retry(session, candidate, slice);
    path_fenced(&session->paths, candidate);
}

void failover_rail_closed(struct outgoing_session *session, struct outgoing_rail *rail)
{
    struct path_set *paths = &session->paths;
    struct candidate *candidate = &paths->candidates[rail->path];
    bool had_slices = rail->load.slice_count;
    /* This goes first: taking slices back may confirm a revocation, and the target must know by
     * then that packets of this rail may still be on their way. */
    if (!rail->is_fenced && session->base.state == SESSION_OPEN)
        session_send_number(&session->base, MESSAGE_FENCE, rail->member.id);
    take_back_slices(session, rail);
    candidate->rail = NULL;
    if (session->base.state == SESSION_ENDED)
        return;
    if ((candidate->is_wanted && !candidate->is_outdated) || had_slices)
        path_count(paths, rail, &(struct traffic){.errors = 1}, 0);
    if (!rail->rail.is_up) {
        path_probe_failed(paths, candidate, &rail->rail.failure);
    } else {
        path_went_down(candidate, &rail->rail.failure, had_slices);
        if (rail->is_fenced)
            retry_fenced(session, candidate);
    }
    schedule_reroute(session);
}

void failover_rail_fenced(struct outgoing_session *session, uint64_t rail_id,
                          const struct error *why)
{
    struct error told;
    error_set(&told, PYXFER_PEER_LOST, "the peer closed its end: %s", why->message);
    /* We may have seen the connection close before hearing why. */
    bool says_more = why->status != PYXFER_PEER_LOST;
    for (size_t i = 0; i < session->paths.count + EXTRA_CANDIDATES; i++) {
        struct candidate *candidate = &session->paths.candidates[i];
        if (candidate->rail_id != rail_id)
            continue;
        if (candidate->rail) {
            struct rail *rail = &candidate->rail->rail;
            candidate->rail->is_fenced = true;
            rail_fail(rail, &told);
            if (says_more && rail->failure.status == PYXFER_PEER_LOST)
                rail->failure = told;
        } else if (candidate->state == PATH_FENCING) {
            if (says_more && candidate->status == PYXFER_PEER_LOST)
                text_copy(candidate->reason, sizeof candidate->reason, told.message);
            retry_fenced(session, candidate);
            schedule_reroute(session);
        }
    }
}

void failover_free(struct outgoing_session *session)
{
    LIST_EACH (slice, &session->scheduler.unfenced, struct slice, node)
        schedule_return(session, slice);
}
