#include "core/report.h"

#include "core/route.h"

#include <stdio.h>

static const char *memory_name(const struct place *place)
{
    return place->kind == PYXFER_HOST_MEMORY ? "host" : "cuda";
}

static void report_place(const char *key, const struct place *place, struct json *json)
{
    char node[24] = "any node";
    if (place->numa_node >= 0)
        snprintf(node, sizeof node, "node %d", place->numa_node);
    json_text(json, key, place->kind == PYXFER_HOST_MEMORY ? node : place->pci);
}

static void report_traffic(const struct traffic *traffic, struct json *json)
{
    json_uint(json, "bytes_sent", traffic->bytes_sent);
    json_uint(json, "bytes_received", traffic->bytes_received);
    json_uint(json, "slices", traffic->slices);
    json_uint(json, "errors", traffic->errors);
    json_uint(json, "retries", traffic->retries);
}

static void report_counters(const pyxfer_counters *counters, struct json *json)
{
    json_begin_object(json, "counters");
    json_uint(json, "transfers", counters->transfers);
    json_uint(json, "errors", counters->errors);
    json_uint(json, "bytes_written", counters->bytes_written);
    json_uint(json, "bytes_read", counters->bytes_read);
    json_uint(json, "bytes_sent", counters->bytes_sent);
    json_uint(json, "bytes_received", counters->bytes_received);
    json_uint(json, "retries", counters->retries);
    json_uint(json, "notifications", counters->notifications);
    json_end_object(json);
}

static void report_transport(const struct pyxfer_engine *engine, unsigned slot, struct json *json)
{
    struct transport *transport = engine->transports[slot];
    struct histogram latency = {0};
    LIST_EACH (nic, &engine->nics, struct nic, node)
        if (nic->slot == slot)
            histogram_merge(&latency, &nic->latency);
    json_begin_object(json, NULL);
    json_text(json, "name", slot_name(slot));
    json_bool(json, "available", transport);
    json_text(json, "reason", transport ? "" : engine->absences[slot].message);
    histogram_report(&latency, json);
    if (transport && transport->ops->report)
        transport->ops->report(transport, json);
    json_end_object(json);
}

static void report_region(const struct pyxfer_engine *engine, const struct region *region,
                          struct json *json)
{
    json_begin_object(json, NULL);
    json_text(json, "name", region->name);
    json_uint(json, "address", region->address);
    json_uint(json, "length", region->length);
    json_text(json, "memory", memory_name(&region->local.place));
    json_begin_object(json, "routes");
    for (unsigned slot = 0; slot < MAX_TRANSPORTS; slot++) {
        struct transport *transport = engine->transports[slot];
        if (!transport)
            continue;
        const char *route = region->local.place.kind == PYXFER_HOST_MEMORY
                                ? "copied in place"
                                : "staged through pinned host memory";
        if (transport->ops->explain)
            route = transport->ops->explain(transport, &region->local);
        if (route)
            json_text(json, slot_name(slot), route);
    }
    json_end_object(json);
    json_end_object(json);
}

/* There may be a million, so the lock is held only to find each. Its gate keeps it attached. */
static void report_regions(struct pyxfer_engine *engine, struct json *json)
{
    json_begin_array(json, "regions");
    for (uint64_t from = 0;;) {
        engine_lock(engine);
        struct region *region = region_hold(table_next(&engine->regions, from));
        if (region)
            gate_enter(&region->gate);
        engine_unlock(engine);
        if (!region)
            break;
        report_region(engine, region, json);
        from = region->address + region->length;
        engine_leave_gate(engine, &region->gate);
        region_release(region);
    }
    json_end_array(json);
}

/* `rail` is NULL unless one is up. `link` is NULL at the target. */
static void report_rail(const struct session *session, const struct link *link,
                        const struct rail *rail, struct json *json)
{
    static const char *const states[] = {[LINK_UNUSED] = "unused",
                                         [LINK_PROBING] = "probing",
                                         [LINK_UP] = "up",
                                         [LINK_FENCING] = "failed",
                                         [LINK_FAILED] = "failed"};
    const struct path *path = link ? link_path(session, link) : NULL;
    enum link_state state = rail ? LINK_UP : link->state;
    if (state == LINK_PROBING && !link_is_on_first_try(link))
        state = LINK_FAILED; /* until a probe shows otherwise */
    json_begin_object(json, NULL);
    json_text(json, "transport", slot_name(link ? link->slot : rail->slot));
    json_text(json, "local", rail ? rail->local_name : path ? path->local_name : "");
    json_text(json, "remote", rail ? rail->remote_name : path ? path->remote_name : "");
    json_uint(json, "lane", rail ? rail->lane : path ? path->lane : 0);
    json_text(json, "state", states[state]);
    json_text(json, "reason", rail ? "" : link->reason);
    json_text(json, "detail", rail ? rail->detail : "");
    report_traffic(link ? &link->traffic : &rail->traffic, json);
    json_end_object(json);
}

static void report_rails(const struct session *session, struct json *json)
{
    json_begin_array(json, "rails");
    for (size_t i = 0; session && i < session->link_count; i++) {
        const struct link *link = &session->links[i];
        report_rail(session, link, link->state == LINK_UP ? link->rail : NULL, json);
    }
    if (session && !session->outgoing)
        LIST_EACH (rail, &session->rails, struct rail, node)
            if (rail->is_up && !rail->dead)
                report_rail(session, NULL, rail, json);
    json_end_array(json);
}

static void report_routes(const struct session *session, struct json *json)
{
    json_begin_array(json, "routes");
    if (session)
        LIST_EACH (route, &session->routes, struct route, node) {
            json_begin_object(json, NULL);
            json_text(json, "local", memory_name(&route->local));
            json_text(json, "remote", memory_name(&route->remote));
            report_place("local_place", &route->local, json);
            report_place("remote_place", &route->remote, json);
            json_text(json, "transport", route->slot == CONTROL_SLOT ? "" : slot_name(route->slot));
            json_text(json, "reason", route->reason);
            json_end_object(json);
        }
    json_end_array(json);
}

/* `peer` is NULL for an incoming session, and `session` for a peer that has none. */
static void report_peer(const struct identity *identity, const struct pyxfer_peer *peer,
                        const struct session *session, struct json *json)
{
    static const struct tally nothing;

    const struct tally *tally = peer ? &peer->tally : &nothing;
    json_begin_object(json, NULL);
    json_text(json, "name", peer && !*identity->name ? peer->required_name : identity->name);
    json_text(json, "address", session ? session->address : peer ? peer->address : "");
    json_text(json, "direction", peer ? "outgoing" : "incoming");
    json_text(json, "state",
              !session                         ? "disconnected"
              : session->state == SESSION_OPEN ? "connected"
                                               : "connecting");
    json_uint(json, "wire_version", identity->wire_version);
    json_text(json, "transport", peer && peer->slot != CONTROL_SLOT ? slot_name(peer->slot) : "");
    json_text(json, "reason", peer ? peer->reason : "");
    json_uint(json, "transfers", tally->transfers);
    json_uint(json, "errors", tally->errors);
    json_uint(json, "retries", tally->retries);
    json_uint(json, "bytes_written", tally->bytes_written);
    json_uint(json, "bytes_read", tally->bytes_read);
    histogram_report(&tally->latency, json);
    report_routes(session, json);
    report_rails(session, json);
    json_end_object(json);
}

static void report_state(const struct pyxfer_engine *engine, struct json *json)
{
    json_text(json, "name", engine->name);
    json_text(json, "address", engine->address);
    json_uint(json, "generation", engine->generation);
    json_text(json, "version", PYXFER_VERSION);
    json_uint(json, "workers", engine->worker_count);
    settings_report(&engine->settings, json);
    report_counters(&engine->counters, json);

    json_begin_array(json, "transports");
    for (unsigned slot = 0; slot < MAX_TRANSPORTS; slot++)
        report_transport(engine, slot, json);
    json_end_array(json);

    json_begin_array(json, "nics");
    LIST_EACH (nic, &engine->nics, struct nic, node) {
        json_begin_object(json, NULL);
        json_text(json, "transport", slot_name(nic->slot));
        json_text(json, "name", nic->name);
        report_traffic(&nic->traffic, json);
        histogram_report(&nic->latency, json);
        json_end_object(json);
    }
    json_end_array(json);

    json_begin_array(json, "peers");
    LIST_EACH (peer, &engine->peers, struct pyxfer_peer, node)
        report_peer(&peer->identity, peer, peer->session, json);
    LIST_EACH (session, &engine->sessions, struct session, node)
        if (!session->outgoing && session->state == SESSION_OPEN)
            report_peer(&session->identity, NULL, session, json);
    json_end_array(json);
}

pyxfer_status report_engine(struct pyxfer_engine *engine, struct json *json, struct error *error)
{
    if (engine_begin_slow_call(engine, error))
        return error->status;
    json_begin_object(json, NULL);
    engine_lock(engine);
    report_state(engine, json);
    engine_unlock(engine);
    report_regions(engine, json);
    json_end_object(json);
    engine_end_slow_call(engine);
    return PYXFER_OK;
}

void report_host(const struct settings *settings, struct json *json)
{
    json_begin_object(json, NULL);
    json_text(json, "version", PYXFER_VERSION);
    settings_report(settings, json);
    device_survey(json);
    for (unsigned slot = 0; slot < MAX_TRANSPORTS; slot++)
        if (transport_table[slot]->survey)
            transport_table[slot]->survey(settings, json);
    json_end_object(json);
}
