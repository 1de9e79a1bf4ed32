/* Moves spans on a GPU through a pipe that takes only host memory, by way of pinned buffers. */
#pragma once

#include "transport/transport.h"

/* The most in a slice of GPU memory: more than for host memory, as each launch may have to wait. */
#define STAGED_SLICE_BYTES (4 * MIB)

/* What was packed for one pipe and not yet sent. It owns nothing: zero it to start, and when a
 * slice is given up part of the way. */
struct staging {
    uint64_t ticket; /* of the copier whose buffer held it */
    struct iovec unsent;
    size_t taken; /* by the pipe, of what was last packed */
};

/* These act like the pipe's own send() and receive(), and get the same spans until the slice ends.
 * They consume the bytes that crossed the pipe, and return how many. On each return the GPU is done
 * with the spans, and all that was received is visible. */
ssize_t staging_send(struct devices *devices, struct staging *staging, struct pipe *pipe,
                     struct spans *spans);
ssize_t staging_receive(struct devices *devices, struct pipe *pipe, struct spans *spans);
