/* A status with its full message. Whoever first diagnoses a failure fills it in, once. */
#pragma once

#include <pyxfer.h>

#define PRINTF_LIKE(format_at) __attribute__((format(printf, format_at, (format_at) + 1)))

struct error {
    pyxfer_status status;
    char message[508];
};

/* Both return the status that they set. The arguments may include error->message. */
pyxfer_status error_set(struct error *error, pyxfer_status status, const char *format, ...)
    PRINTF_LIKE(3);
/* Appends errno's text, and picks NO_MEMORY or SYSTEM. */
pyxfer_status error_from_errno(struct error *error, const char *format, ...) PRINTF_LIKE(2);

static inline pyxfer_status error_no_memory(struct error *error)
{
    error_set(error, PYXFER_NO_MEMORY, "out of memory");
    return PYXFER_NO_MEMORY;
}

static inline pyxfer_status error_engine_closed(struct error *error)
{
    error_set(error, PYXFER_CLOSED, "the engine is closed");
    return PYXFER_CLOSED;
}

const char *status_name(pyxfer_status status);
