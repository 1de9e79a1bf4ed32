/* The peers' part of the engine's report. */
#include "initiator/route.h"
#include "initiator/transfer.h"

#include <stdio.h>

/* So that the transfers to one stuck peer do not hide those to another. */
#define MOST_LISTED_FOR_PEER 32

static const char *name_if_chosen(unsigned transport)
{
    return transport == CONTROL_TRANSPORT ? "" : transport_name(transport);
}

static void report_location(const char *key, const struct location *location, struct json *json)
{
    char node[24] = "any node";
    if (location->numa_node >= 0)
        snprintf(node, sizeof node, "node %d", location->numa_node);
    json_text(json, key, location->kind == PYXFER_HOST_MEMORY ? node : location->pci);
}

static void report_route(const struct route *route, struct json *json)
{
    json_begin_object(json, NULL);
    json_text(json, "local", memory_kind_name(&route->local));
    json_text(json, "remote", memory_kind_name(&route->remote));
    report_location("local_place", &route->local, json);
    report_location("remote_place", &route->remote, json);
    json_text(json, "transport", name_if_chosen(route->transport));
    json_text(json, "reason", route->reason);
    json_end_object(json);
}

static struct rail_summary summarize(const struct path_set *paths,
                                     const struct candidate *candidate)
{
    if (candidate->state == PATH_UP)
        return rail_summarize(&candidate->rail->rail, candidate->traffic);
    const struct path *path = path_of(paths, candidate);
    /* One that has failed is called so until a probe shows otherwise. */
    bool is_probing = candidate->state == PATH_PROBING && path_is_on_first_try(candidate);
    return (struct rail_summary){
        .transport = candidate->transport,
        .lane = path_lane(paths, candidate),
        .local = path ? path->local_name : "",
        .remote = path ? path->remote_name : "",
        .state = candidate->state == PATH_UNUSED ? "unused"
                 : is_probing                    ? "probing"
                                                 : "failed",
        .reason = candidate->reason,
        .detail = "",
        .traffic = candidate->traffic,
    };
}

static void report_rail(const struct path_set *paths, const struct candidate *candidate,
                        struct json *json)
{
    struct rail_summary rail = summarize(paths, candidate);
    rail_summary_report(&rail, json);
}

static void report_rails(const struct path_set *paths, struct json *json)
{
    for (size_t i = 0; i < paths->count; i++)
        report_rail(paths, &paths->candidates[i], json);
    if (paths->candidates && paths_small_lane(paths)->has_worked)
        report_rail(paths, paths_small_lane(paths), json);
}

static const char *name_of(const struct pyxfer_peer *peer)
{
    return *peer->identity.name ? peer->identity.name : peer->required_name;
}

static void report_peer(const struct pyxfer_peer *peer, struct json *json)
{
    const struct outgoing_session *session = peer->session;
    json_begin_object(json, NULL);
    peer_summary_report(
        &(struct peer_summary){
            .name = name_of(peer),
            .address = session ? session->base.address : peer->address,
            .direction = "outgoing",
            .state = !session              ? "disconnected"
                     : session->has_opened ? "connected"
                                           : "connecting",
            .transport = name_if_chosen(peer->transport),
            .reason = peer->reason,
            .wire_version = peer->identity.wire_version,
            .counters = &peer->counters,
        },
        json);
    json_begin_array(json, "routes");
    if (session)
        LIST_EACH (route, &session->routes, struct route, node)
            report_route(route, json);
    json_end_array(json);
    json_begin_array(json, "rails");
    if (session)
        report_rails(&session->paths, json);
    json_end_array(json);
    json_end_object(json);
}

void initiator_report(struct initiator *initiator, struct json *json)
{
    EACH_PEER (peer, initiator)
        if (!peer->is_closed)
            report_peer(peer, json);
}

/* In the order of transfer_advance(). */
static enum wait wait_of(const struct transfer *transfer)
{
    if (transfer->is_draining)
        return WAIT_FENCE;
    if (!transfer->session)
        return WAIT_CONNECTION;
    if (transfer->awaits_pieces)
        return WAIT_LAYOUT;
    if (transfer->awaits_sync)
        return WAIT_REGIONS;
    if (transfer->awaits_grant)
        return WAIT_GRANT;
    if (transfer->awaits_device)
        return WAIT_GPU;
    if (transfer->awaits_commit)
        return WAIT_COMMIT;
    if (!transfer->bytes_left)
        return WAIT_EARLIER_TRANSFER;
    if (transfer->slices_out)
        return WAIT_DATA;
    return transfer->session->scheduler.failed_writes ? WAIT_FENCE : WAIT_RAIL;
}

static void report_transfer(const struct transfer *transfer, struct json *json)
{
    const struct pyxfer_peer *peer = transfer->peer;
    json_begin_object(json, NULL);
    json_text(json, "peer", *name_of(peer) ? name_of(peer) : peer->address);
    request_report(transfer->flags & PYXFER_HAS_REQUEST ? &transfer->request : NULL, json);
    wait_report(wait_of(transfer), &transfer->handle, json);
    json_uint(json, "bytes", transfer->batch.bytes);
    json_uint(json, "bytes_done", transfer->batch.bytes - transfer->bytes_left);
    json_end_object(json);
}

void initiator_report_transfers(struct initiator *initiator, struct json *json)
{
    struct waits waits = {0};
    size_t listed = 0;
    outcomes_report(&initiator->errors_by_status, "errors_by_status", json);
    json_begin_array(json, "waiting_transfers");
    EACH_PEER (peer, initiator) {
        const struct list *lists[] = {&peer->draining, &peer->transfers};
        uint64_t last = waits.total + MOST_LISTED_FOR_PEER;
        for (size_t i = 0; i < LENGTH(lists); i++)
            LIST_EACH (transfer, lists[i], struct transfer, node)
                if (waits_add(&waits, wait_of(transfer)) <= last && listed++ < MOST_LISTED)
                    report_transfer(transfer, json);
    }
    json_end_array(json);
    waits_report(&waits, "transfers_by_wait", json);
}

uint64_t initiator_failures(const struct initiator *initiator)
{
    return outcomes_failures(&initiator->errors_by_status);
}
