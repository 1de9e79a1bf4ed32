/* The insides of a pipe. Its stream is a row of records in a shared-memory ring, in this host's
 * byte order: send.c writes them, and receive.c reads them. */
#pragma once

#include "transport/cuda_ipc/ledger.h"
#include "transport/cuda_ipc/pipe.h"

#define INPUT_BYTES (64 * KIB)

enum record_kind {
    RECORD_BYTES,      /* `count` host bytes follow */
    RECORD_FILLER,     /* stands for `count` bytes that were withdrawn; nothing follows */
    RECORD_REFERENCES, /* `count` references to `region` follow */
};

struct record {
    uint64_t kind, count, region;
};

struct reference {
    uint64_t offset, bytes;
};

struct ipc_pipe {
    struct pipe pipe;
    struct pipe_home *home;
    struct pipe *ring;
    struct ledger ledger;    /* not open until the acceptor has its socket */
    struct refusal *refusal; /* NULL for the acceptor */
    bool has_notes;          /* the ledger has more to read */

    struct writer output;
    size_t output_sent;

    struct record record;       /* what is left of the one being received */
    struct reference reference; /* likewise */
    uint64_t records_done;      /* of references */
    struct reader input;
    uint8_t input_buffer[INPUT_BYTES];
};

static inline struct ipc_pipe *ipc_of(struct pipe *pipe)
{
    return CONTAINER_OF(pipe, struct ipc_pipe, pipe);
}

static inline int ipc_ring_failed(struct ipc_pipe *self)
{
    self->pipe.error = self->ring->error;
    return -1;
}

/* Takes `socket`, even on failure. */
pyxfer_status ipc_open_ledger(struct ipc_pipe *self, int socket, struct error *error);

/* Acts on some of the notes that are waiting, if any. Returns -1 on failure. */
int ipc_catch_up(struct ipc_pipe *self);

/* As in struct pipe_ops. */
ssize_t ipc_send(struct pipe *pipe, struct spans *spans);
int ipc_flush(struct pipe *pipe);
ssize_t ipc_receive(struct pipe *pipe, struct spans *spans);

/* Whether ipc_receive() could go on without more from the ring. */
bool ipc_has_input(const struct ipc_pipe *self);
