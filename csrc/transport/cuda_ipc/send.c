#include "transport/cuda_ipc/records.h"

#include <string.h>

#define OUTPUT_BYTES (64 * KIB) /* send() takes nothing while the ring refuses this much */

/* Moves output into the ring. Returns 1 when none is left, 0, or -1. */
static int push(struct ipc_connection *self)
{
    struct writer *output = &self->output;
    if (output->failed) {
        error_no_memory(&self->connection.error);
        return -1;
    }
    if (self->output_sent < output->length) {
        struct iovec rest = {output->data + self->output_sent, output->length - self->output_sent};
        struct spans spans = spans_of(&rest);
        ssize_t sent = self->ring->ops->send(self->ring, &spans);
        if (sent < 0)
            return ipc_ring_failed(self);
        self->output_sent += (size_t)sent;
    }
    if (self->output_sent < output->length)
        return 0;
    self->output_sent = output->length = 0;
    return 1;
}

uint8_t *ipc_add_record(struct ipc_connection *self, struct record record, size_t following)
{
    put_raw(&self->output, &record, sizeof record);
    return following ? writer_extend(&self->output, following) : NULL;
}

void ipc_send_hello(struct ipc_connection *self)
{
    struct ipc_peer *peer = self->peer;
    pthread_mutex_lock(&peer->lock);
    if (peer->token)
        ipc_add_record(self, (struct record){RECORD_HELLO, peer->records_sent + 1, peer->token}, 0);
    pthread_mutex_unlock(&peer->lock);
}

int ipc_make_room(struct ipc_connection *self)
{
    return self->output.length < OUTPUT_BYTES && !self->output.failed ? 1 : push(self);
}

ssize_t ipc_send(struct connection *connection, struct spans *spans)
{
    struct ipc_connection *self = ipc_of(connection);
    int room = ipc_make_room(self);
    if (room <= 0 || !spans->bytes)
        return MIN(room, 0);
    size_t bytes = spans->is_padding ? spans->bytes : MIN(spans->bytes, OUTPUT_BYTES);
    uint8_t *out = ipc_add_record(
        self, (struct record){spans->is_padding ? RECORD_PADDING : RECORD_BYTES, bytes, 0},
        spans->is_padding ? 0 : bytes);
    if (out)
        host_gather(spans, out, bytes);
    else
        spans_skip(spans, bytes);
    return self->output.failed ? push(self) : (ssize_t)bytes;
}

int ipc_flush(struct connection *connection)
{
    struct ipc_connection *self = ipc_of(connection);
    int pushed = push(self);
    if (pushed < 0)
        return -1;
    int flushed = self->ring->ops->flush(self->ring);
    return flushed < 0 ? ipc_ring_failed(self) : MIN(pushed, flushed);
}
