/* A fuzzer's input, read as a series of choices. Past its end every choice is 0. */
#pragma once

#include "base/codec.h"

static inline unsigned choose(struct reader *in, unsigned limit)
{
    return (limit > 256 ? get_u16(in) : get_u8(in)) % limit;
}

/* Up to `most` bytes. */
static inline struct bytes choose_bytes(struct reader *in, unsigned most)
{
    size_t length = choose(in, most + 1);
    length = MIN(length, in->rest.length);
    const uint8_t *data = reader_take(in, length);
    return (struct bytes){data, data ? length : 0};
}
