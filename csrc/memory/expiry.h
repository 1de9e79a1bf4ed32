/* The two reasons for which a slice may no longer touch its memory or its file. */
#pragma once

#include "base/clock.h"
#include "base/error.h"

/* `expires` is 0 for never. */
static inline bool slice_has_expired(uint64_t expires)
{
    return expires && (uint64_t)clock_now() >= expires;
}

static inline pyxfer_status error_expired(struct error *error)
{
    return error_set(error, PYXFER_TIMED_OUT, "the slice had expired");
}

static inline pyxfer_status error_revoked(struct error *error)
{
    return error_set(error, PYXFER_REVOKED,
                     "the peer unregistered the region or revoked the request");
}
