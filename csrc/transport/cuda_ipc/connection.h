/* A connection on which GPU memory travels as references, from which the receiver's kernel pulls.
 */
#pragma once

#include "transport/cuda_ipc/peer.h"
#include "transport/stream/rendezvous.h"
#include "transport/transport.h"

/* What the connector keeps from one connection to the next. */
struct ipc_destination {
    char name[RENDEZVOUS_NAME_SIZE];
    bool keeps_mappings, same_process;
    struct ipc_peer *peer;
    struct refusal refusal;
};

/* Tells processes apart. A pid alone could be that of a process in another container. */
uint64_t ipc_process_id(void);

/* `destination` outlives the connection. The rest is as for ring_connect() and ring_accept(). */
pyxfer_status ipc_connect(struct ipc_home *home, struct ipc_destination *destination,
                          struct connection **connection, struct error *error);
pyxfer_status ipc_accept(struct ipc_home *home, int listener, struct connection **connection,
                         struct error *error);

/* Lets go of the mappings. */
void ipc_forget_destination(struct ipc_home *home, struct ipc_destination *destination);
