/* GPU memory on its way through a connection. One that takes only host memory is staged: a kernel
 * packs the pieces into a pinned buffer, or unpacks them from one. */
#pragma once

#include "memory/cuda/copy.h"

/* The most in a slice of GPU memory: more than for host memory, as each launch may have to wait. */
#define STAGED_SLICE_BYTES COPY_BUFFER_BYTES

struct connection;

/* The copy that a payload is being received into. Its owner starts it. */
struct gpu_intake {
    struct devices *devices;
    struct copy_user user;
    struct piece_cursor pieces; /* that are not in a copy yet */
    struct copy *copy;          /* NULL until one is needed */
    struct iovec staged;        /* what has come into its buffer */
    size_t room;                /* for that */
    bool awaits_gpu;            /* rather than the connection */
    struct error failure;       /* of this payload alone */
};

/* Returns whether it has one. */
bool gpu_intake_take_copy(struct gpu_intake *intake);
bool gpu_intake_is_full(const struct gpu_intake *intake);

/* How far into an aligned buffer these pieces are best packed. */
uint8_t staging_skew(const struct piece_cursor *pieces);
/* Lists the copies between the next pieces and a span of any memory that the GPU reaches. */
void staging_list(struct copy *copy, struct piece_cursor *pieces, struct iovec packed, bool packs);

/* Receives into the copy's buffer, and returns the bytes or -1. */
ssize_t staging_receive(struct connection *connection, struct gpu_intake *intake);
/* Lists the copies of what staging_receive() has brought, if anything. */
void staging_unpack(struct gpu_intake *intake);
/* Lists the copies of as many pieces as fit the buffer, and returns where they will lie. */
struct iovec staging_pack(struct copy *copy, struct piece_cursor *pieces);
