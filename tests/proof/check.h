/* Assertions, and bytes that can be checked. */
#pragma once

#include "pyxfer.h"

#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition)                                                                           \
    do {                                                                                           \
        if (!(condition)) {                                                                        \
            fprintf(stderr, "%s:%d: not true: %s\nlast error: %s\n", __FILE__, __LINE__,           \
                    #condition, pyxfer_last_error());                                              \
            abort();                                                                               \
        }                                                                                          \
    } while (0)

#define READ_WRITE (PYXFER_REMOTE_READ | PYXFER_REMOTE_WRITE)
#define MOST_PATTERN_BYTES (4 << 20)

/* MOST_PATTERN_BYTES, none of them zero, that differ with the seed. The first call fills them. */
static inline const uint8_t *pattern(unsigned seed)
{
    static uint8_t bytes[MOST_PATTERN_BYTES + 4096];
    if (!bytes[0])
        for (uint64_t i = 0, state = 1; i < sizeof bytes; i++)
            bytes[i] = (state = state * 6364136223846793005U + 1442695040888963407U) >> 56 | 1;
    return bytes + seed % 4096;
}

/* Pieces of one length that turn the order of a buffer's cells around, so that none merge. */
struct reversal {
    size_t count, length;
    uint64_t up[4096], down[4096];
};

static inline pyxfer_status reversal_submit(struct reversal *shape, bool as_grid, pyxfer_peer *peer,
                                            bool writes, pyxfer_region local, pyxfer_region remote,
                                            const pyxfer_transfer_options *options,
                                            pyxfer_transfer **transfer)
{
    size_t count = shape->count, length = shape->length, unit = as_grid ? 1 : length;
    for (size_t i = 0; i < count; i++)
        shape->up[i] = shape->down[count - 1 - i] = i * unit;
    /* Each field takes a part of every cell. */
    size_t part = length / 2;
    pyxfer_field fields[] = {{local, 0, length, remote, 0, length, part},
                             {local, part, length, remote, part, length, length - part}};
    pyxfer_grid grid = {sizeof grid, 2, fields, count, shape->up, shape->down};
    pyxfer_list list = {sizeof list, local, remote, count, shape->up, shape->down, NULL, length};
    pyxfer_direction direction = writes ? PYXFER_WRITE : PYXFER_READ;
    return as_grid ? pyxfer_submit_grid(peer, direction, &grid, options, transfer)
                   : pyxfer_submit_list(peer, direction, &list, options, transfer);
}

static inline bool reversal_has_arrived(const struct reversal *shape, const uint8_t *source,
                                        const uint8_t *destination)
{
    size_t count = shape->count, length = shape->length;
    for (size_t i = 0; i < count; i++)
        if (memcmp(destination + i * length, source + (count - 1 - i) * length, length) != 0)
            return false;
    return true;
}
