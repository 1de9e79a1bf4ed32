/* The insides of a connection. Its stream is a row of records in a shared-memory ring, in this
 * host's byte order: send.c writes them, and receive.c reads them. */
#pragma once

#include "transport/cuda_ipc/connection.h"
#include "transport/staging.h"

#define INPUT_BYTES (64 * KIB)

/* Those from RECORD_OFFSETS on are only for a peer that keeps mappings. */
enum record_kind {
    RECORD_BYTES,      /* `count` host bytes follow */
    RECORD_PADDING,    /* stands for `count` bytes that were revoked; nothing follows */
    RECORD_REFERENCES, /* `count` references to `region` follow */
    RECORD_OFFSETS,    /* the same, but one length follows, and then `count` offsets */
    RECORD_HELLO,  /* `region` is the token, and `count` - 1 records of references came before */
    RECORD_SAMPLE, /* a sample follows, for the next record; `count` is 1 */
};

struct record {
    uint64_t kind, count, region;
};

struct reference {
    uint64_t offset, bytes;
};

/* A copy that the connection makes for itself. */
struct own_copy {
    struct copy_user user;
    struct copy *copy;
};

struct ipc_connection {
    struct connection connection;
    struct ipc_home *home;
    struct connection *ring;
    struct ipc_peer *peer; /* the acceptor has none until it is admitted */
    bool is_admitted;
    uint64_t token; /* that the connector has named */

    struct writer output;
    size_t output_sent;
    /* What has been done for the slice that is about to be sent. */
    struct own_copy outgoing;
    struct preparation {
        bool has_begun, is_sampling, has_sample, needs_check;
        struct sample sample;
        struct piece_cursor unchecked;
    } preparation;

    struct record record;       /* what is left of the one being received */
    uint64_t length;            /* of its pieces, for RECORD_OFFSETS */
    struct reference reference; /* what is left of the one being received */
    struct imported *source;    /* of the record, which is one of its users */
    struct sample sample;       /* to compare before the record is read, unless its length is 0 */
    struct own_copy incoming;
    uint64_t records_done; /* of references */
    struct reader input;
    uint8_t input_buffer[INPUT_BYTES];
};

static inline struct ipc_connection *ipc_of(struct connection *connection)
{
    return CONTAINER_OF(connection, struct ipc_connection, connection);
}

static inline int ipc_ring_failed(struct ipc_connection *self)
{
    self->connection.error = self->ring->error;
    return -1;
}

void own_copy_drop(struct own_copy *own);
/* Adds a record, and returns the room for what follows it; NULL if there is no memory. */
uint8_t *ipc_add_record(struct ipc_connection *self, struct record record, size_t following);
/* Returns 1 if the output takes more, 0, or -1. */
int ipc_make_room(struct ipc_connection *self);
void ipc_send_hello(struct ipc_connection *self);
void ipc_drop_source(struct ipc_connection *self);

/* As in struct connection_ops. */
int ipc_admit(struct connection *connection);
ssize_t ipc_send(struct connection *connection, struct spans *spans);
int ipc_send_gpu(struct connection *connection, struct bytes frame,
                 const struct piece_cursor *pieces, struct error *refusal);
int ipc_flush(struct connection *connection);
ssize_t ipc_receive(struct connection *connection, struct spans *spans);
ssize_t ipc_receive_gpu(struct connection *connection, struct gpu_intake *intake);

/* Whether receiving could go on without more from the ring. */
bool ipc_has_input(const struct ipc_connection *self);
