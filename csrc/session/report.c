#include "session/report.h"

void peer_summary_report(const struct peer_summary *peer, struct json *json)
{
    json_text(json, "name", peer->name);
    json_text(json, "address", peer->address);
    json_text(json, "direction", peer->direction);
    json_text(json, "state", peer->state);
    json_uint(json, "wire_version", peer->wire_version);
    json_text(json, "transport", peer->transport);
    json_text(json, "reason", peer->reason);
    json_uint(json, "transfers", peer->counters->transfers);
    json_uint(json, "errors", peer->counters->errors);
    outcomes_report(&peer->counters->errors_by_status, "errors_by_status", json);
    json_uint(json, "retries", peer->counters->retries);
    json_uint(json, "bytes_written", peer->counters->bytes_written);
    json_uint(json, "bytes_read", peer->counters->bytes_read);
    histogram_report(&peer->counters->latency, json);
}

struct rail_summary rail_summarize(const struct rail *rail, struct traffic traffic)
{
    return (struct rail_summary){.transport = rail->transport,
                                 .lane = rail->lane,
                                 .local = rail->names.local,
                                 .remote = rail->names.remote,
                                 .state = "up",
                                 .reason = "",
                                 .detail = rail->names.detail,
                                 .traffic = traffic};
}

void rail_summary_report(const struct rail_summary *rail, struct json *json)
{
    json_begin_object(json, NULL);
    json_text(json, "transport", transport_name(rail->transport));
    json_text(json, "local", rail->local);
    json_text(json, "remote", rail->remote);
    json_uint(json, "lane", rail->lane);
    json_text(json, "state", rail->state);
    json_text(json, "reason", rail->reason);
    json_text(json, "detail", rail->detail);
    traffic_report(&rail->traffic, json);
    json_end_object(json);
}

static const char *const wait_names[WAITS] = {
    [WAIT_CONNECTION] = "connection",
    [WAIT_LAYOUT] = "layout",
    [WAIT_REGIONS] = "regions",
    [WAIT_GRANT] = "grant",
    [WAIT_GPU] = "gpu",
    [WAIT_FENCE] = "fence",
    [WAIT_RAIL] = "rail",
    [WAIT_DATA] = "data",
    [WAIT_EARLIER_TRANSFER] = "earlier transfer",
    [WAIT_COMMIT] = "commit",
    [WAIT_FIRST_TRANSFER] = "first transfer",
    [WAIT_NEXT_TRANSFER] = "next transfer",
};

void waits_report(const struct waits *waits, const char *key, struct json *json)
{
    json_begin_object(json, key);
    for (enum wait wait = 0; wait < WAITS; wait++)
        if (waits->counts[wait])
            json_uint(json, wait_names[wait], waits->counts[wait]);
    json_end_object(json);
}

void wait_report(enum wait wait, const struct pyxfer_transfer *handle, struct json *json)
{
    int64_t now = clock_now();
    json_text(json, "waits_for", wait_names[wait]);
    json_seconds(json, "elapsed", MAX(now - handle->submitted, 0));
    json_seconds(json, "time_left", MAX(handle->deadline - now, 0));
}

void request_report(const struct request_id *request, struct json *json)
{
    if (request && !request->text)
        json_uint(json, "request", request->key);
    else
        json_text(json, "request", request ? request->text : NULL);
}
