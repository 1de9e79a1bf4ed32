/* What socket.c shares with tls.c, which takes over its connections. */
#pragma once

#include "transport/transport.h"

#define BOUNCE_BYTES (256 * KIB)

struct bounce {
    size_t start, end;
    _Alignas(CACHE_LINE) char data[BOUNCE_BYTES];
};

struct socket_connection {
    struct connection connection;
    bool just_drained; /* the last read emptied the socket, so one more at once would be wasted */
    uint64_t path;
    struct tls *tls;       /* once it is encrypted */
    struct bounce out, in; /* as on the wire */
};

static inline struct socket_connection *socket_of(struct connection *connection)
{
    return CONTAINER_OF(connection, struct socket_connection, connection);
}

static inline void bounce_consume(struct bounce *bounce, size_t bytes)
{
    bounce->start += bytes;
    if (bounce->start == bounce->end)
        bounce->start = bounce->end = 0;
}

/* Reads up to `bytes` into `in`, which is empty. Returns how many, or -1. */
ssize_t socket_fill(struct socket_connection *self, size_t bytes);

/* As in connection_ops, for the bytes on the wire. */
int socket_flush(struct connection *connection);
int socket_sleep(struct connection *connection, bool sending);
void socket_sample(struct connection *connection, struct connection_sample *sample);
void socket_disconnect(struct connection *connection);
