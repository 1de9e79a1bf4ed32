/* How many transfers or arrivals have ended with each status. */
#pragma once

#include "base/json.h"

#include <pyxfer.h>
#include <stdatomic.h>

struct outcomes {
    _Atomic uint64_t by_status[PYXFER_CLOSED + 1];
};

void outcomes_add(struct outcomes *outcomes, pyxfer_status status);
/* Writes an object with a member for each status that has occurred. */
void outcomes_report(const struct outcomes *outcomes, const char *key, struct json *json);

/* Whether somebody asked for this end, or it only echoes a failure that is counted elsewhere. */
bool status_is_abort(pyxfer_status status);
/* The ends that are neither successes nor aborts. */
uint64_t outcomes_failures(const struct outcomes *outcomes);
