/* A pinned buffer is held only during a call, so a peer that stalls holds none. What was packed
 * for it stays in the buffer until someone else needs that, and is then packed again. */
#include "transport/staging.h"

#include "memory/cuda/copier.h"

/* The wire works on one part of a buffer while the GPU works on another. */
#define FIRST_SENT_PART (512 * KIB)
#define RECEIVED_PART MIB
#define LEAST_REPACKED (64 * KIB)

/* Where in the buffer the next `most` bytes of the spans go, or as many as fit. A pipe stops at any
 * byte, so they start as far out of alignment as the first span is left. Otherwise the kernel would
 * move all the aligned pieces after that span byte by byte. */
static struct iovec room_for(const struct copier *copier, const struct spans *spans, size_t most)
{
    return (struct iovec){copier->buffer + (uintptr_t)spans->next->iov_base % COPIER_ALIGNMENT,
                          MIN(MIN(spans->bytes, most), COPIER_BUFFER_BYTES - COPIER_ALIGNMENT)};
}

static struct iovec after(struct iovec span, size_t bytes)
{
    return (struct iovec){(char *)span.iov_base + bytes, span.iov_len - bytes};
}

/* A position in spans, which leaves them as they are. */
struct cursor {
    const struct iovec *span;
    size_t offset;
};

/* Lists the copies between the next bytes of the spans and `packed`. */
static void list_copies(struct copier *copier, struct cursor *cursor, struct iovec packed,
                        bool packs)
{
    for (size_t done = 0; done < packed.iov_len;) {
        size_t bytes = MIN(cursor->span->iov_len - cursor->offset, packed.iov_len - done);
        CUdeviceptr device = (uintptr_t)cursor->span->iov_base + cursor->offset;
        CUdeviceptr host = (uintptr_t)packed.iov_base + done;
        copier_add(copier, packs ? host : device, packs ? device : host, bytes);
        done += bytes;
        cursor->offset += bytes;
        if (cursor->offset == cursor->span->iov_len)
            *cursor = (struct cursor){cursor->span + 1, 0};
    }
}

/* Sends or receives until `part` is done or the pipe has to wait. Returns the bytes, or -1. */
static ssize_t pump(ssize_t (*operation)(struct pipe *, struct spans *), struct pipe *pipe,
                    struct iovec part)
{
    size_t length = part.iov_len;
    struct spans spans = spans_of(&part);
    ssize_t moved = 1;
    while (spans.bytes && moved > 0)
        moved = operation(pipe, &spans);
    return moved < 0 ? -1 : (ssize_t)(length - spans.bytes);
}

/* Packs all, and sends the first part while the GPU is busy with the rest. */
static ssize_t pack(struct copier *copier, struct pipe *pipe, const struct spans *spans,
                    struct iovec room)
{
    struct cursor cursor = {spans->next, 0};
    struct iovec first = {room.iov_base, room.iov_len >= 2 * FIRST_SENT_PART ? FIRST_SENT_PART : 0};
    if (first.iov_len) {
        list_copies(copier, &cursor, first, true);
        copier_mark(copier);
    }
    list_copies(copier, &cursor, after(room, first.iov_len), true);
    copier_launch(copier);
    return first.iov_len && copier_reach_mark(copier) ? pump(pipe->ops->send, pipe, first) : 0;
}

ssize_t staging_send(struct devices *devices, struct staging *staging, struct pipe *pipe,
                     struct spans *spans)
{
    struct copier *copier =
        device_take_copier(devices, &spans->groups->memory->place, staging->ticket, &pipe->error);
    if (!copier)
        return -1;
    ssize_t sent = 0;
    if (copier->ticket != staging->ticket) {
        /* Once a buffer has been lost, pack little more than the pipe takes, or pipes that
         * outnumber the buffers would keep the GPU packing bytes that are thrown away. */
        size_t most = staging->unsent.iov_base ? MAX(2 * staging->taken, LEAST_REPACKED) : SIZE_MAX;
        *staging = (struct staging){copier->ticket, room_for(copier, spans, most), 0};
        sent = pack(copier, pipe, spans, staging->unsent);
    }
    if (sent >= 0 && copier_finish(copier)) {
        ssize_t more = pump(pipe->ops->send, pipe, after(staging->unsent, (size_t)sent));
        sent = more < 0 ? -1 : sent + more;
    }
    bool keep = sent >= 0 && (size_t)sent < staging->unsent.iov_len;
    if (copier_return(copier, keep, &pipe->error) || sent < 0)
        return -1;

    spans_skip(spans, (size_t)sent);
    if (spans->bytes)
        *staging =
            (struct staging){keep ? staging->ticket : 0, after(staging->unsent, (size_t)sent),
                             staging->taken + (size_t)sent};
    else
        *staging = (struct staging){0};
    return sent;
}

/* Receives some of `room`, lists its copies, and moves `room` past it. Returns as pump() does. */
static ssize_t receive_part(struct copier *copier, struct pipe *pipe, struct cursor *cursor,
                            struct iovec *room)
{
    struct iovec part = {room->iov_base, MIN(room->iov_len, RECEIVED_PART)};
    ssize_t received = pump(pipe->ops->receive, pipe, part);
    part.iov_len = (size_t)MAX(received, 0);
    list_copies(copier, cursor, part, false);
    *room = after(*room, part.iov_len);
    return received;
}

ssize_t staging_receive(struct devices *devices, struct pipe *pipe, struct spans *spans)
{
    struct copier *copier =
        device_take_copier(devices, &spans->groups->memory->place, 0, &pipe->error);
    if (!copier)
        return -1;
    struct cursor cursor = {spans->next, 0};
    struct iovec room = room_for(copier, spans, SIZE_MAX);
    size_t wanted = room.iov_len;
    ssize_t more = 1;
    while (room.iov_len && more > 0) {
        more = receive_part(copier, pipe, &cursor, &room);
        copier_launch(copier);
    }
    /* A busy GPU makes a launch wait. The wire goes on meanwhile, and fills the last launch. */
    while (room.iov_len && more >= 0 && copier_is_busy(copier))
        more = receive_part(copier, pipe, &cursor, &room);
    size_t received = wanted - room.iov_len;
    if (copier_return(copier, false, &pipe->error) || more < 0)
        return -1;
    spans_skip(spans, received);
    return (ssize_t)received;
}
