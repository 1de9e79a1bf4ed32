#include "context/refusals.h"

#include "base/clock.h"

#include <inttypes.h>

#define MINUTE (60 * SECOND)
#define FOR_GOOD (NEVER / 2)

/* Health probes come all day, but a real peer that is turned away is worth a warning. */
static const struct {
    const char *name;
    enum log_level level;
    int64_t quiet_time; /* after a line in the log */
} reasons[REFUSAL_REASONS] = {
    [REFUSAL_MALFORMED] = {"malformed", LOG_INFO, MINUTE},
    [REFUSAL_WRONG_SECRET] = {"wrong_secret", LOG_WARNING, MINUTE},
    [REFUSAL_CANNOT_ENCRYPT] = {"cannot_encrypt", LOG_WARNING, MINUTE},
    [REFUSAL_WIRE_VERSION] = {"wire_version", LOG_WARNING, MINUTE},
    [REFUSAL_MOONCAKE] = {"mooncake", LOG_WARNING, FOR_GOOD},
    [REFUSAL_NIXL] = {"nixl", LOG_WARNING, FOR_GOOD},
    [REFUSAL_OTHER_PROTOCOL] = {"other_protocol", LOG_INFO, MINUTE},
    [REFUSAL_SESSION_ENDED] = {"session_ended", LOG_INFO, MINUTE},
    [REFUSAL_TIMED_OUT] = {"timed_out", LOG_INFO, MINUTE},
    [REFUSAL_OVERLOADED] = {"overloaded", LOG_WARNING, MINUTE},
};

void refusals_add(struct refusals *refusals, enum refusal reason, struct log *log,
                  const char *caller, const char *message)
{
    uint64_t count = ++refusals->counts[reason];
    int64_t now = clock_now(), quiet_until = refusals->quiet_until[reason];
    if (now < quiet_until ||
        !atomic_compare_exchange_strong(&refusals->quiet_until[reason], &quiet_until,
                                        now + reasons[reason].quiet_time))
        return;
    log_write(log, reasons[reason].level,
              "refused a connection from %s: %s (refused_handshakes has %" PRIu64 " as %s so far)",
              caller, message, count, reasons[reason].name);
}

void refusals_report(const struct refusals *refusals, struct json *json)
{
    json_begin_object(json, "refused_handshakes");
    for (unsigned reason = 0; reason < REFUSAL_REASONS; reason++)
        json_uint(json, reasons[reason].name, refusals->counts[reason]);
    json_end_object(json);
}
