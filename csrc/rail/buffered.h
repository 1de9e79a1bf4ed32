/* GPU payloads that go round the stream, and so are copied by no CPU. A kernel gathers one into a
 * buffer on the sender's GPU. The sender asks the receiver for a buffer, has the NIC write to it,
 * and then sends the payload's frame. At that a kernel scatters it, under the same checks as any
 * payload: the NIC never touches the destination.
 *
 * Requests are answered, and the buffers used or returned, in order. A sender asks only once it has
 * its own buffer, so no two engines wait for each other. Where either end has none to give, the
 * payload is staged after all. */
#pragma once

#include "control/wire.h"
#include "memory/cuda/buffers.h"
#include "transport/transport.h"

#define UUID_BYTES 16
#define MAX_BUFFER_REQUESTS 8 /* from one rail, until their buffers are used or returned */

struct deferred_payload;
struct rail;

/* Of an outgoing payload. From BUFFERED_GRANTED on it cannot come to be staged. */
enum buffered_stage {
    BUFFERED_NOT,
    BUFFERED_WAITING, /* for a buffer or a copy */
    BUFFERED_GATHERING,
    BUFFERED_GATHERED,
    BUFFERED_ASKED,
    BUFFERED_GRANTED,
    BUFFERED_WRITING,
    BUFFERED_DONE, /* the NIC has finished with it, or it has failed */
};

/* A payload's part in this. An incoming one has only the first two. */
struct buffered {
    struct gpu_buffer *buffer;
    uint8_t skew; /* where its bytes start in that */
    enum buffered_stage stage;
    struct gpu_buffers *buffers;
    uint8_t far_gpu[UUID_BYTES];
    struct copy *copy;
    struct buffer_keys far_buffer;
    uint32_t ticket;
};

struct rail_buffers {
    struct buffer_user sender, receiver;
    struct copy_user gatherer;
    struct buffer_request {
        struct gpu_buffers *buffers;
        struct gpu_buffer *buffer; /* NULL for a refusal */
        uint8_t skew;
    } requests[MAX_BUFFER_REQUESTS]; /* the peer's, the oldest first */
    unsigned request_count, decided, answered;
    struct list with_nic; /* buffers of a failed rail, until its connection has closed */
};

/* All unlocked, and for the rail's owner. */

/* For the role, which may read the pieces, just after deferred_queue_outgoing(). `far_gpu` is the
 * UUID of the receiver's GPU. It does nothing if this end cannot send the payload so. */
void buffered_choose(struct rail *rail, struct deferred_payload *payload, const uint8_t *far_gpu);
/* For the role, at a frame with FRAME_BUFFERED. `payload` is NULL if it refuses the slice. */
pyxfer_status buffered_accept(struct rail *rail, struct deferred_payload *payload);

/* At each step: moves the outgoing payloads on, and finds buffers for the peer. 0 or -1. */
int buffered_advance(struct rail *rail);
/* Adds the requests and the answers that are due to the rail's frames. */
void buffered_write_frames(struct rail *rail);
pyxfer_status buffered_receive_frame(struct rail *rail, enum frame_type type, struct bytes body);
/* As deferred_send() and deferred_receive(), for the payload whose turn it is. */
ssize_t buffered_send(struct rail *rail, struct deferred_payload *payload);
ssize_t buffered_receive(struct rail *rail, struct deferred_payload *payload);

/* Takes the kernels of a failed rail's payloads back. False while it has to wait for the GPU. */
bool buffered_stop(struct rail *rail);
void buffered_end_payload(struct rail *rail, struct deferred_payload *payload);
/* Once the connection has closed. */
void buffered_free(struct rail *rail);
