/* What arrival.c keeps, and arrival_report.c shows. */
#pragma once

#include "batch/coverage.h"
#include "target/incoming.h"

struct arrival {
    struct pyxfer_transfer handle;
    struct target *target;
    struct list node;
    struct request_member request;
    uint64_t grant; /* never reused, unlike the request id, so old slices cannot pass as new */
    uint32_t senders, senders_done;
    /* NULL if it counts senders. A transfer is marked when it is granted: from then on it either
     * commits or fails the arrival. */
    struct coverage *coverage;
    size_t uncommitted;
    _Atomic uint64_t bytes;
    struct list rts;
    char text[];
};

enum rts_state { RTS_EARLY, RTS_OWES_DESTINATION, RTS_GRANTED, RTS_DONE };

struct rts {
    uint64_t id;
    struct incoming_session *session;
    struct arrival *arrival;     /* NULL until the request is expected */
    struct request_member early; /* has the request's id in any state */
    struct list in_session, in_arrival;
    enum rts_state state;
    bool more;
    /* This sender's latest transfer, which may not be its last. It is kept once it is done, so that
     * the sender hears of a failure, and with `more` a disconnect fails the arrival. */
    bool is_kept;
    uint64_t new_bytes; /* of the coverage */
    uint64_t revocation;
    char text[];
};
