/* What spans all incoming sessions. */
#include "session/report.h"
#include "target/arrival.h"
#include "target/listener.h"

#include <stdlib.h>
#include <string.h>

struct target *target_new(struct context *context)
{
    struct target *target = calloc(1, sizeof *target);
    if (!target)
        return NULL;
    domain_init(&target->domain, &context->loop, NULL);
    target->context = context;
    list_init(&target->sessions);
    list_init(&target->unauthenticated);
    disconnects_init(&target->disconnects);
    arrivals_init(&target->arrivals);
    return target;
}

void target_free(struct target *target)
{
    if (!target)
        return;
    disconnects_clear(&target->disconnects);
    arrivals_free(&target->arrivals);
    free(target->listeners);
    free(target);
}

void target_end_arrivals(struct target *target, const struct error *why)
{
    domain_lock(&target->domain);
    arrivals_end_all(target, why);
    sessions_ask_acknowledgement(&target->sessions);
    domain_unlock(&target->domain);
}

void target_await_acknowledgement(struct target *target, int64_t deadline)
{
    domain_lock(&target->domain);
    sessions_await_acknowledgement(&target->domain, &target->sessions, deadline);
    domain_unlock(&target->domain);
}

void target_end_sessions(struct target *target, const struct error *why)
{
    domain_lock(&target->domain);
    EACH_INCOMING (session, target)
        session_end(&session->base, why);
    handshakes_fail_all(target, why);
    while (!list_empty(&target->sessions) || !list_empty(&target->unauthenticated))
        domain_wait(&target->domain, NEVER);
    domain_unlock(&target->domain);
}

static bool is_any_ending(const struct target *target, const char *name)
{
    EACH_INCOMING (session, target)
        if (session->base.state == SESSION_ENDED && !strcmp(session->base.identity.name, name))
            return true;
    return false;
}

bool target_disconnect(struct target *target, const char *name, const struct error *why)
{
    domain_lock(&target->domain);
    disconnects_add(&target->disconnects, name);
    EACH_INCOMING (session, target)
        if (!strcmp(session->base.identity.name, name))
            session_end(&session->base, why);
    bool found = is_any_ending(target, name);
    while (is_any_ending(target, name))
        domain_wait(&target->domain, NEVER);
    domain_unlock(&target->domain);
    return found;
}

static void report_session(const struct session *session, struct json *json)
{
    static const struct transfer_counters none;
    json_begin_object(json, NULL);
    peer_summary_report(&(struct peer_summary){.name = session->identity.name,
                                               .address = session->address,
                                               .direction = "incoming",
                                               .state = "connected",
                                               .transport = "",
                                               .reason = "",
                                               .wire_version = session->identity.wire_version,
                                               .counters = &none},
                        json);
    json_begin_array(json, "routes");
    json_end_array(json);
    json_begin_array(json, "rails");
    SESSION_EACH_RAIL (member, session) {
        struct rail *rail = member->rail;
        if (!rail->is_up || rail_has_failed(rail))
            continue;
        struct rail_summary summary =
            rail_summarize(rail, nic_read(rail->nic, &incoming_rail_of(rail)->traffic));
        rail_summary_report(&summary, json);
    }
    json_end_array(json);
    json_end_object(json);
}

void target_report(struct target *target, struct json *json)
{
    domain_lock(&target->domain);
    EACH_INCOMING (session, target)
        if (session->base.state == SESSION_OPEN)
            report_session(&session->base, json);
    domain_unlock(&target->domain);
}
