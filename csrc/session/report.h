/* What the two roles' entries in a report have in common. */
#pragma once

#include "session/session.h"

/* What the transfers to one peer have come to. */
struct transfer_counters {
    uint64_t transfers, errors, retries, bytes_written, bytes_read;
    struct histogram latency;
};

struct peer_summary {
    const char *name, *address, *direction, *state, *transport, *reason;
    unsigned wire_version;
    const struct transfer_counters *counters;
};

struct rail_summary {
    unsigned transport, lane;
    const char *local, *remote, *state, *reason, *detail;
    struct traffic traffic;
};

static inline const char *memory_kind_name(const struct location *location)
{
    return location_is_file(location)             ? "file"
           : location->kind == PYXFER_HOST_MEMORY ? "host"
                                                  : "cuda";
}

/* Writes the members of a peer's object, bar its routes and rails. */
void peer_summary_report(const struct peer_summary *peer, struct json *json);

struct rail_summary rail_summarize(const struct rail *rail, struct traffic traffic); /* it is up */
void rail_summary_report(const struct rail_summary *rail, struct json *json);
