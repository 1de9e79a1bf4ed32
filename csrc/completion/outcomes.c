#include "completion/outcomes.h"

#include "base/error.h"

void outcomes_add(struct outcomes *outcomes, pyxfer_status status)
{
    if ((size_t)status < LENGTH(outcomes->by_status))
        atomic_fetch_add_explicit(&outcomes->by_status[status], 1, memory_order_relaxed);
}

void outcomes_report(const struct outcomes *outcomes, const char *key, struct json *json)
{
    json_begin_object(json, key);
    for (pyxfer_status status = PYXFER_OK; status < LENGTH(outcomes->by_status); status++)
        if (outcomes->by_status[status])
            json_uint(json, status_name(status), outcomes->by_status[status]);
    json_end_object(json);
}

bool status_is_abort(pyxfer_status status)
{
    return status == PYXFER_CANCELLED || status == PYXFER_REVOKED ||
           status == PYXFER_SENDER_FAILED || status == PYXFER_CLOSED;
}

uint64_t outcomes_failures(const struct outcomes *outcomes)
{
    uint64_t failures = 0;
    for (pyxfer_status status = PYXFER_INVALID; status < LENGTH(outcomes->by_status); status++)
        failures += status_is_abort(status) ? 0 : outcomes->by_status[status];
    return failures;
}
