/* A pipe on which GPU memory travels as references, from which the receiver's kernel pulls. */
#pragma once

#include "transport/cuda_ipc/peer.h"
#include "transport/stream/rendezvous.h"
#include "transport/transport.h"

/* What the dialler keeps from one pipe to the next. */
struct ipc_destination {
    char name[RENDEZVOUS_NAME_SIZE];
    bool keeps_mappings;
    struct ipc_peer *peer;
    struct refusal refusal;
};

/* `destination` outlives the pipe. The rest is as for ring_dial() and ring_accept(). */
pyxfer_status ipc_dial(struct ipc_home *home, struct ipc_destination *destination,
                       struct pipe **pipe, struct error *error);
pyxfer_status ipc_accept(struct ipc_home *home, int listener, struct pipe **pipe,
                         struct error *error);

/* Lets go of the mappings. */
void ipc_forget_destination(struct ipc_home *home, struct ipc_destination *destination);
