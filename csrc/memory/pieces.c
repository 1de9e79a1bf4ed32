#include "memory/pieces.h"

struct piece_run piece_at(const struct memory *memory, uint64_t offset, uint32_t length)
{
    static const uint64_t zero;
    return (struct piece_run){memory, offset, 1, &zero, NULL, 1, length};
}

struct piece_run pieces_peek(const struct piece_cursor *cursor, size_t most_pieces,
                             uint64_t most_bytes)
{
    const struct piece_run *run = cursor->run;
    uint32_t first = cursor->piece, length = piece_length(run, first);
    most_bytes = MIN(most_bytes, cursor->bytes);
    if (cursor->within || length > most_bytes)
        return piece_at(run->memory, piece_offset(run, first) + cursor->within,
                        (uint32_t)MIN(length - cursor->within, most_bytes));
    size_t most = MIN(most_pieces, run->count - first), count = run->lengths ? 1 : most;
    while (count < most && run->lengths[first + count] == length && count * length < most_bytes)
        count++;
    if (count * length > most_bytes)
        count = most_bytes / length;
    return (struct piece_run){run->memory, run->base,       run->stride, run->indexes + first,
                              NULL,        (uint32_t)count, length};
}

void pieces_advance(struct piece_cursor *cursor, uint32_t count, uint32_t length)
{
    cursor->bytes -= (uint64_t)count * length;
    cursor->within += length;
    if (cursor->within < piece_length(cursor->run, cursor->piece))
        return;
    cursor->within = 0;
    cursor->piece += count;
    if (cursor->piece == cursor->run->count) {
        cursor->run++;
        cursor->piece = 0;
    }
}

uint64_t pieces_skip(struct piece_cursor *cursor, size_t most_pieces, uint64_t most_bytes)
{
    uint64_t skipped = 0;
    while (cursor->bytes && most_pieces && skipped < most_bytes) {
        struct piece_run next = pieces_peek(cursor, most_pieces, most_bytes - skipped);
        pieces_advance(cursor, next.count, next.length);
        most_pieces -= next.count;
        skipped += (uint64_t)next.count * next.length;
    }
    return skipped;
}

bool pieces_fit(const struct piece_run *run, uint64_t size)
{
    if (run->base > size || size > INT64_MAX || !run->stride)
        return false;
    uint64_t room = size - run->base, signs = 0;
    /* By sign bits, so that the loops vectorise. */
    if (!run->lengths) {
        uint64_t last = run->length > room ? UINT64_MAX : (room - run->length) / run->stride;
        for (size_t i = 0; i < run->count; i++)
            signs |= run->indexes[i] | (last - run->indexes[i]);
        return !((signs | last) >> 63);
    }
    uint64_t last = room / run->stride;
    for (size_t i = 0; i < run->count; i++)
        signs |= run->indexes[i] | (last - run->indexes[i]) |
                 (room - run->indexes[i] * run->stride - run->lengths[i]);
    return !(signs >> 63);
}

uint64_t pieces_locate(const struct piece_run *run, uint64_t origin, unaligned_u64 *starts)
{
    const unaligned_u64 *indexes = run->indexes;
    uint64_t base = origin + run->base, stride = run->stride, bits = 0;
    size_t count = run->count;
    if (stride == 1) /* which vectorises */
        for (size_t i = 0; i < count; i++)
            bits |= starts[i] = base + indexes[i];
    else
        for (size_t i = 0; i < count; i++)
            bits |= starts[i] = base + indexes[i] * stride;
    return bits;
}
