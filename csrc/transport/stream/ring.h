/* A pipe between two processes of one user on one host: two rings in a sealed memfd, and a unix
 * socket that hands the memfd over, rings the bell for a sleeper, and tells of the peer's death. */
#pragma once

#include "transport/transport.h"

#define RING_ADDRESS_SIZE 48

/* Listens on an abstract unix socket with a fresh name. Close it with socket_close(). */
pyxfer_status ring_listen(char name[RING_ADDRESS_SIZE], int *fd, struct error *error);

/* Says where a listener is. ring_read_offer() gives NO_PATH if that is another host. */
void ring_write_offer(const char *name, struct writer *offer);
pyxfer_status ring_read_offer(struct reader *offer, char name[RING_ADDRESS_SIZE],
                              struct error *error);

/* Unless `parcel` is -1, a copy of that socket goes along to the acceptor. */
pyxfer_status ring_dial(const char *name, int parcel, struct pipe **pipe, struct error *error);
/* OK with no pipe if nobody is waiting, or if the caller was another user. */
pyxfer_status ring_accept(int listener, struct pipe **pipe, struct error *error);
/* The dialler's parcel, for socket_close(), or -1. It is there once a byte has been received. */
int ring_take_parcel(struct pipe *pipe);
