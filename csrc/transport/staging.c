#include "transport/staging.h"

#include "transport/transport.h"

bool gpu_intake_take_copy(struct gpu_intake *intake)
{
    if (!intake->copy) {
        struct error error;
        pyxfer_status status = copy_take(intake->devices, &intake->pieces.run->memory->location,
                                         &intake->user, &intake->copy, &error);
        intake->awaits_gpu = status == PYXFER_PENDING;
        if (status && !intake->awaits_gpu)
            intake->failure = error;
        intake->staged = (struct iovec){0};
        intake->room = SIZE_MAX;
    }
    return intake->copy;
}

bool gpu_intake_is_full(const struct gpu_intake *intake)
{
    return intake->copy && (intake->staged.iov_len == intake->room ||
                            !copy_pieces_left(intake->copy) || !copy_bytes_left(intake->copy));
}

/* A buffer can end at any byte, so pieces start as far out of alignment as the first is left.
 * Otherwise the kernel would move all the aligned pieces after that one byte by byte. */
uint8_t staging_skew(const struct piece_cursor *pieces)
{
    uintptr_t first = (uintptr_t)pieces->run->memory->address +
                      piece_offset(pieces->run, pieces->piece) + pieces->within;
    return first % COPY_ALIGNMENT;
}

/* Where in the buffer the next pieces go, as many as fit. */
static struct iovec room_for(const struct copy *copy, struct piece_cursor pieces)
{
    char *start = copy_buffer(copy) + staging_skew(&pieces);
    return (struct iovec){start, pieces_skip(&pieces, COPY_MAX_PIECES, COPY_BUFFER_BYTES)};
}

void staging_list(struct copy *copy, struct piece_cursor *pieces, struct iovec packed, bool packs)
{
    for (size_t done = 0; done < packed.iov_len;) {
        struct piece_run next = pieces_peek(pieces, COPY_MAX_PIECES, packed.iov_len - done);
        struct copy_end device = copy_end_of(&next),
                        host = {.address = (uintptr_t)packed.iov_base + done};
        copy_add(copy, packs ? host : device, packs ? device : host, next.count, next.length);
        pieces_advance(pieces, next.count, next.length);
        done += (size_t)next.count * next.length;
    }
}

struct iovec staging_pack(struct copy *copy, struct piece_cursor *pieces)
{
    struct iovec packed = room_for(copy, *pieces);
    staging_list(copy, pieces, packed, true);
    return packed;
}

void staging_unpack(struct gpu_intake *intake)
{
    staging_list(intake->copy, &intake->pieces, intake->staged, false);
}

ssize_t staging_receive(struct connection *connection, struct gpu_intake *intake)
{
    if (!gpu_intake_take_copy(intake))
        return 0;
    struct iovec *staged = &intake->staged;
    if (!staged->iov_base) {
        struct iovec room = room_for(intake->copy, intake->pieces);
        staged->iov_base = room.iov_base;
        intake->room = room.iov_len;
    }
    struct iovec rest = {(char *)staged->iov_base + staged->iov_len,
                         intake->room - staged->iov_len};
    struct spans spans = spans_of(&rest);
    ssize_t received = connection->ops->receive(connection, &spans);
    staged->iov_len += (size_t)MAX(received, 0);
    return received;
}
