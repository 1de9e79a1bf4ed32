/* How two processes of one user on one host find each other: by an abstract unix socket. */
#pragma once

#include "base/codec.h"
#include "base/error.h"

#define RENDEZVOUS_NAME_SIZE 48

/* Listens under a fresh name. Close each of these sockets with socket_close(). */
pyxfer_status rendezvous_listen(char name[RENDEZVOUS_NAME_SIZE], int *fd, struct error *error);

/* Says where a listener is. rendezvous_read_offer() gives NO_PATH if that is another host. */
void rendezvous_write_offer(const char *name, struct writer *offer);
pyxfer_status rendezvous_read_offer(struct reader *offer, char name[RENDEZVOUS_NAME_SIZE],
                                    struct error *error);

pyxfer_status rendezvous_connect(const char *name, int *fd, struct error *error);
/* OK with -1 if nobody is waiting, or if the caller was another user. */
pyxfer_status rendezvous_accept(int listener, int *fd, struct error *error);
