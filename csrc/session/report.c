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
