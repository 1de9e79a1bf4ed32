/* A descriptor that is readable exactly while a condition holds. It is made on first request, so
 * it costs nothing until then. The owner's lock guards it. */
#pragma once

#include "base/error.h"

#include <stdbool.h>

struct beacon {
    bool has_fd, lit;
    int fd;
};

void beacon_set(struct beacon *beacon, bool lit);
pyxfer_status beacon_fd(struct beacon *beacon, int *fd, struct error *error);
void beacon_free(struct beacon *beacon);
