/* The one binary codec: little-endian numbers and length-prefixed bytes.
 * A failure sticks, so code a whole message and then check `failed` once. */
#pragma once

#include "base/util.h"

struct bytes {
    const uint8_t *data;
    size_t length;
};

/* A buffer that grows. Zero it to start. */
struct writer {
    uint8_t *data;
    size_t length, capacity;
    bool failed;
};

/* Adds `length` bytes for the caller to fill; NULL if there is no memory. */
void *writer_extend(struct writer *writer, size_t length);
void writer_free(struct writer *writer);

static inline struct bytes writer_bytes(const struct writer *writer)
{
    return (struct bytes){writer->data, writer->length};
}

void put_raw(struct writer *writer, const void *data, size_t length);
void put_u8(struct writer *writer, uint8_t value);
void put_u16(struct writer *writer, uint16_t value);
void put_u32(struct writer *writer, uint32_t value);
void put_u64(struct writer *writer, uint64_t value);
void put_bytes(struct writer *writer, struct bytes bytes);
void put_text(struct writer *writer, const char *text);

/* Reads untrusted bytes. After a failure everything reads as zero or empty. */
struct reader {
    struct bytes rest;
    bool failed;
};

static inline struct reader reader_of(struct bytes bytes)
{
    return (struct reader){.rest = bytes};
}

/* Consumes `length` bytes, which may be unaligned; NULL if there are fewer. */
const uint8_t *reader_take(struct reader *reader, size_t length);

void get_raw(struct reader *reader, void *data, size_t length);
uint8_t get_u8(struct reader *reader);
uint16_t get_u16(struct reader *reader);
uint32_t get_u32(struct reader *reader);
uint64_t get_u64(struct reader *reader);
struct bytes get_bytes(struct reader *reader);
/* Fails on text that holds a NUL or does not fit. */
void get_text(struct reader *reader, char *text, size_t capacity);
