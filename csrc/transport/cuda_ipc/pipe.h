/* A pipe on which GPU memory travels as references, from which the receiver's kernel pulls. */
#pragma once

#include "transport/cuda_ipc/lender.h"
#include "transport/transport.h"

/* What pipes share with their transport. */
struct pipe_home {
    struct devices *devices;
    unsigned slot; /* of a region's `struct lendable` in its attachments */
    struct lender lender;
};

/* When a driver last refused to share memory with one peer. The lender's lock guards it. */
struct refusal {
    int64_t time;
    struct error error;
};

/* `refusal` outlives the pipe. The rest is as for ring_dial() and ring_accept(). */
pyxfer_status ipc_dial(struct pipe_home *home, const char *name, struct refusal *refusal,
                       struct pipe **pipe, struct error *error);
pyxfer_status ipc_accept(struct pipe_home *home, int listener, struct pipe **pipe,
                         struct error *error);
