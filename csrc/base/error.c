#include "base/error.h"

#include "base/util.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

pyxfer_status error_set(struct error *error, pyxfer_status status, const char *format, ...)
{
    struct error fresh = {.status = status};
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(fresh.message, sizeof fresh.message, format, arguments);
    va_end(arguments);
    *error = fresh;
    return status;
}

pyxfer_status error_from_errno(struct error *error, const char *format, ...)
{
    int number = errno;
    char action[sizeof error->message];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(action, sizeof action, format, arguments);
    va_end(arguments);
    errno = number;
    return error_set(error, number == ENOMEM ? PYXFER_NO_MEMORY : PYXFER_SYSTEM_ERROR, "%s: %m",
                     action);
}

const char *status_name(pyxfer_status status)
{
    static const char *const names[] = {
        [PYXFER_OK] = "ok",
        [PYXFER_PENDING] = "pending",
        [PYXFER_INVALID] = "invalid",
        [PYXFER_OUT_OF_RANGE] = "out of range",
        [PYXFER_DENIED] = "denied",
        [PYXFER_NOT_FOUND] = "not found",
        [PYXFER_EXISTS] = "exists",
        [PYXFER_OVERLAP] = "overlap",
        [PYXFER_STALE] = "stale",
        [PYXFER_LIMIT] = "limit",
        [PYXFER_BUSY] = "busy",
        [PYXFER_TIMED_OUT] = "timed out",
        [PYXFER_CANCELLED] = "cancelled",
        [PYXFER_REVOKED] = "revoked",
        [PYXFER_REFUSED] = "refused",
        [PYXFER_UNAUTHENTICATED] = "unauthenticated",
        [PYXFER_PEER_LOST] = "peer lost",
        [PYXFER_SENDER_FAILED] = "sender failed",
        [PYXFER_NO_PATH] = "no path",
        [PYXFER_NO_MEMORY] = "no memory",
        [PYXFER_SYSTEM_ERROR] = "system error",
        [PYXFER_DEVICE_ERROR] = "device error",
        [PYXFER_STILL_MAPPED] = "still mapped",
        [PYXFER_CLOSED] = "closed",
    };
    return (size_t)status < LENGTH(names) ? names[status] : "unknown";
}
