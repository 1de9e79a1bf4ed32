/* Pieces of GPU memory as index arrays, which is how batches and the wire have them and how the
 * kernel takes them. Host memory goes as spans instead. */
#pragma once

#include "memory/memory.h"

/* Arrays may point into a frame. */
typedef uint64_t __attribute__((aligned(1), may_alias)) unaligned_u64;
typedef uint32_t __attribute__((aligned(1), may_alias)) unaligned_u32;

/* Piece i starts `base + indexes[i] * stride` bytes into the memory. None is empty. */
struct piece_run {
    const struct memory *memory;
    uint64_t base, stride;
    const unaligned_u64 *indexes;
    const unaligned_u32 *lengths; /* NULL if each is `length` */
    uint32_t count, length;
};

/* A position in an array of runs, which it leaves as they are. */
struct piece_cursor {
    const struct piece_run *run, *end;
    uint32_t piece, within;
    uint64_t bytes; /* that are left */
};

/* The next pieces that have one length, within limits that are not 0. A piece that does not fit, or
 * that was begun, comes in part and by itself. */
struct piece_run pieces_peek(const struct piece_cursor *cursor, size_t most_pieces,
                             uint64_t most_bytes);
/* Moves past what pieces_peek() gave, or past some of it. */
void pieces_advance(struct piece_cursor *cursor, uint32_t count, uint32_t length);
/* Moves past as much as fits the limits, and returns the bytes. */
uint64_t pieces_skip(struct piece_cursor *cursor, size_t most_pieces, uint64_t most_bytes);

/* Whether each piece lies in the first `size` bytes. */
bool pieces_fit(const struct piece_run *run, uint64_t size);

/* Writes where each piece starts, counted from `origin`. Returns the bits that any of them has. */
uint64_t pieces_locate(const struct piece_run *run, uint64_t origin, unaligned_u64 *starts);

static inline uint64_t piece_offset(const struct piece_run *run, size_t piece)
{
    return run->base + run->indexes[piece] * run->stride;
}

static inline uint32_t piece_length(const struct piece_run *run, size_t piece)
{
    return run->lengths ? run->lengths[piece] : run->length;
}

/* One piece. */
struct piece_run piece_at(const struct memory *memory, uint64_t offset, uint32_t length);
