/* A descriptor that is readable exactly while a condition holds. It is made on first request, so
 * it costs nothing until then. The owner's lock guards it. */
#pragma once

#include "base/error.h"

#include <stdbool.h>

struct ready_fd {
    bool has_fd, is_ready;
    int fd;
};

void ready_fd_set(struct ready_fd *ready_fd, bool is_ready);
pyxfer_status ready_fd_get(struct ready_fd *ready_fd, int *fd, struct error *error);
void ready_fd_free(struct ready_fd *ready_fd);
