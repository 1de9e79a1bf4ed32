#include "target/arrival_report.h"

#include "session/report.h"
#include "target/arrival_state.h"

#include <inttypes.h>

#define WARNING_INTERVAL (10 * SECOND)
#define MOST_SENDERS_LISTED 16

void arrivals_count(struct target *target, const struct error *outcome)
{
    struct arrivals *arrivals = &target->arrivals;
    outcomes_add(&arrivals->outcomes, outcome->status);
    if (!outcome->status || status_is_abort(outcome->status) ||
        clock_now() < arrivals->next_warning)
        return;
    arrivals->next_warning = clock_now() + WARNING_INTERVAL;
    log_write(&target->context->log, LOG_WARNING, "an arrival has failed (%" PRIu64 " so far): %s",
              outcomes_failures(&arrivals->outcomes), outcome->message);
}

uint64_t target_failures(const struct target *target)
{
    return outcomes_failures(&target->arrivals.outcomes);
}

static enum wait wait_of(const struct arrival *arrival)
{
    if (arrival->uncommitted)
        return WAIT_DATA;
    return arrival->senders_done || !list_empty(&arrival->rts) ? WAIT_NEXT_TRANSFER
                                                               : WAIT_FIRST_TRANSFER;
}

/* Those with a transfer under way, or that may send another. */
static void report_senders(const struct arrival *arrival, struct json *json)
{
    const struct incoming_session *listed[MOST_SENDERS_LISTED];
    size_t count = 0;
    json_begin_array(json, "peers");
    LIST_EACH (rts, &arrival->rts, struct rts, in_arrival) {
        size_t place = 0;
        while (place < count && listed[place] != rts->session)
            place++;
        if (place == count && count < MOST_SENDERS_LISTED) {
            listed[count++] = rts->session;
            json_text(json, NULL, rts->session->base.identity.name);
        }
    }
    json_end_array(json);
}

static void report_grant(const struct arrival *arrival, struct json *json)
{
    json_begin_object(json, NULL);
    request_report(&arrival->request.id, json);
    wait_report(wait_of(arrival), &arrival->handle, json);
    report_senders(arrival, json);
    json_uint(json, "bytes_done", arrival->bytes);
    if (arrival->coverage) {
        json_uint(json, "bytes", coverage_size(arrival->coverage));
    } else {
        json_uint(json, "senders", arrival->senders);
        json_uint(json, "senders_done", arrival->senders_done);
    }
    json_end_object(json);
}

static void report_unexpected(struct target *target, struct json *json)
{
    size_t listed = 0;
    json_begin_array(json, "unexpected_transfers");
    EACH_INCOMING (session, target)
        LIST_EACH (rts, &session->open_rts, struct rts, in_session)
            if (rts->state == RTS_EARLY && listed++ < MOST_LISTED) {
                json_begin_object(json, NULL);
                request_report(&rts->early.id, json);
                json_text(json, "peer", session->base.identity.name);
                json_end_object(json);
            }
    json_end_array(json);
}

void target_report_arrivals(struct target *target, struct json *json)
{
    struct waits waits = {0};
    domain_lock(&target->domain);
    outcomes_report(&target->arrivals.outcomes, "arrivals_by_status", json);
    json_begin_array(json, "grants");
    LIST_EACH (arrival, &target->arrivals.open, struct arrival, node)
        if (waits_add(&waits, wait_of(arrival)) <= MOST_LISTED)
            report_grant(arrival, json);
    json_end_array(json);
    report_unexpected(target, json);
    domain_unlock(&target->domain);
    waits_report(&waits, "grants_by_wait", json);
}
