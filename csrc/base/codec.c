#include "base/codec.h"

#include <stdlib.h>
#include <string.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "numbers go on the wire as they are");

void *writer_extend(struct writer *writer, size_t length)
{
    if (writer->failed)
        return NULL;
    if (!writer->data || length > writer->capacity - writer->length) {
        size_t capacity = MAX(2 * writer->capacity, writer->length + length + 128);
        uint8_t *data = realloc(writer->data, capacity);
        if (!data) {
            writer->failed = true;
            return NULL;
        }
        writer->data = data;
        writer->capacity = capacity;
    }
    writer->length += length;
    return writer->data + writer->length - length;
}

void writer_free(struct writer *writer)
{
    free(writer->data);
    *writer = (struct writer){0};
}

void put_raw(struct writer *writer, const void *data, size_t length)
{
    void *room = length ? writer_extend(writer, length) : NULL;
    if (room)
        memcpy(room, data, length);
}

void put_u8(struct writer *writer, uint8_t value)
{
    put_raw(writer, &value, sizeof value);
}

void put_u16(struct writer *writer, uint16_t value)
{
    put_raw(writer, &value, sizeof value);
}

void put_u32(struct writer *writer, uint32_t value)
{
    put_raw(writer, &value, sizeof value);
}

void put_u64(struct writer *writer, uint64_t value)
{
    put_raw(writer, &value, sizeof value);
}

void put_bytes(struct writer *writer, struct bytes bytes)
{
    put_u32(writer, (uint32_t)bytes.length);
    put_raw(writer, bytes.data, bytes.length);
}

void put_text(struct writer *writer, const char *text)
{
    put_bytes(writer, (struct bytes){(const uint8_t *)text, strlen(text)});
}

const uint8_t *reader_take(struct reader *reader, size_t length)
{
    if (reader->failed || length > reader->rest.length) {
        reader->failed = true;
        return NULL;
    }
    const uint8_t *taken = reader->rest.data;
    if (length)
        reader->rest = (struct bytes){taken + length, reader->rest.length - length};
    return taken;
}

void get_raw(struct reader *reader, void *data, size_t length)
{
    const uint8_t *taken = reader_take(reader, length);
    if (taken)
        memcpy(data, taken, length);
    else
        memset(data, 0, length);
}

uint8_t get_u8(struct reader *reader)
{
    uint8_t value;
    get_raw(reader, &value, sizeof value);
    return value;
}

uint16_t get_u16(struct reader *reader)
{
    uint16_t value;
    get_raw(reader, &value, sizeof value);
    return value;
}

uint32_t get_u32(struct reader *reader)
{
    uint32_t value;
    get_raw(reader, &value, sizeof value);
    return value;
}

uint64_t get_u64(struct reader *reader)
{
    uint64_t value;
    get_raw(reader, &value, sizeof value);
    return value;
}

struct bytes get_bytes(struct reader *reader)
{
    size_t length = get_u32(reader);
    const uint8_t *data = reader_take(reader, length);
    return (struct bytes){data, data ? length : 0};
}

void get_text(struct reader *reader, char *text, size_t capacity)
{
    struct bytes bytes = get_bytes(reader);
    text[0] = '\0';
    if (!bytes.length)
        return;
    if (bytes.length >= capacity || memchr(bytes.data, '\0', bytes.length)) {
        reader->failed = true;
        return;
    }
    memcpy(text, bytes.data, bytes.length);
    text[bytes.length] = '\0';
}
