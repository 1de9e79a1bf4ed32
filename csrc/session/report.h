/* What the two roles' entries in a report have in common. */
#pragma once

#include "completion/outcomes.h"
#include "control/request_id.h"
#include "session/session.h"

/* What the transfers to one peer have come to. */
struct transfer_counters {
    uint64_t transfers, errors, retries, bytes_written, bytes_read;
    struct outcomes errors_by_status;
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

/* A report lists no more grants than this, nor transfers, but counts them all. */
#define MOST_LISTED 256

/* What an unfinished transfer or an open grant waits for. docs/metrics.md explains each. */
enum wait {
    WAIT_CONNECTION,
    WAIT_LAYOUT,
    WAIT_REGIONS,
    WAIT_GRANT,
    WAIT_GPU,
    WAIT_FENCE,
    WAIT_RAIL,
    WAIT_DATA,
    WAIT_EARLIER_TRANSFER,
    WAIT_COMMIT,
    WAIT_FIRST_TRANSFER,
    WAIT_NEXT_TRANSFER,
    WAITS
};

struct waits {
    uint64_t counts[WAITS], total;
};

static inline uint64_t waits_add(struct waits *waits, enum wait wait)
{
    waits->counts[wait]++;
    return ++waits->total;
}

void waits_report(const struct waits *waits, const char *key, struct json *json);
/* These two write members of a grant's or a transfer's object. `request` is NULL for none. */
void wait_report(enum wait wait, const struct pyxfer_transfer *handle, struct json *json);
void request_report(const struct request_id *request, struct json *json);
