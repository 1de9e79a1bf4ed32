#include "control/descriptors.h"

#include <string.h>

void descriptors_write_head(struct writer *out, uint64_t grant, uint64_t expires, size_t bytes,
                            size_t group_count)
{
    put_u64(out, grant);
    put_u64(out, expires);
    put_u32(out, (uint32_t)bytes);
    put_u32(out, (uint32_t)group_count);
}

void descriptors_write_group(struct writer *out, uint64_t key, const uint64_t *offsets,
                             const struct iovec *spans, size_t count)
{
    size_t differences = 0;
    for (size_t i = 1; i < count; i++)
        differences |= spans[i].iov_len ^ spans[0].iov_len;
    put_u64(out, key);
    put_u32(out, (uint32_t)count);
    put_u32(out, differences ? 0 : (uint32_t)spans[0].iov_len);
    put_raw(out, offsets, count * sizeof *offsets);
    uint8_t *lengths = differences ? writer_extend(out, count * sizeof(uint32_t)) : NULL;
    for (size_t i = 0; lengths && i < count; i++)
        memcpy(lengths + i * sizeof(uint32_t), &(uint32_t){(uint32_t)spans[i].iov_len},
               sizeof(uint32_t));
}

void descriptors_write_run(struct writer *out, uint64_t key, const struct piece_run *run)
{
    put_u64(out, key);
    put_u32(out, run->count);
    put_u32(out, run->lengths ? 0 : run->length);
    unaligned_u64 *offsets = writer_extend(out, run->count * sizeof *offsets);
    if (offsets)
        pieces_locate(run, 0, offsets);
    put_raw(out, run->lengths, run->lengths ? run->count * sizeof *run->lengths : 0);
}

static inline uint32_t length_at(const struct piece_group *group, size_t i)
{
    uint32_t length = group->length;
    if (!length)
        memcpy(&length, group->lengths + i * sizeof length, sizeof length);
    return length;
}

/* Returns the group's bytes. */
static uint64_t read_group(struct reader *in, struct piece_group *group)
{
    group->key = get_u64(in);
    group->count = get_u32(in);
    group->length = get_u32(in);
    group->offsets = reader_take(in, group->count * sizeof(uint64_t));
    group->lengths = group->length ? NULL : reader_take(in, group->count * sizeof(uint32_t));
    in->failed |= !group->count;
    uint64_t bytes = (uint64_t)group->count * group->length;
    for (size_t i = 0; !in->failed && !group->length && i < group->count; i++) {
        uint32_t length = length_at(group, i);
        in->failed = !length;
        bytes += length;
    }
    return bytes;
}

pyxfer_status descriptors_read(struct bytes body, struct descriptors *descriptors,
                               struct error *error)
{
    struct reader in = reader_of(body);
    descriptors->grant = get_u64(&in);
    descriptors->expires = get_u64(&in);
    descriptors->bytes = get_u32(&in);
    descriptors->group_count = get_u32(&in);
    descriptors->piece_count = 0;
    in.failed |= !descriptors->group_count || descriptors->group_count > MAX_SLICE_GROUPS;
    uint64_t bytes = 0;
    for (size_t i = 0; !in.failed && i < descriptors->group_count; i++) {
        bytes += read_group(&in, &descriptors->groups[i]);
        descriptors->piece_count += descriptors->groups[i].count;
    }
    if (in.failed || bytes != descriptors->bytes || descriptors->piece_count > MAX_SLICE_PIECES)
        return wire_violation(error, "a malformed slice");
    return PYXFER_OK;
}

bool descriptors_locate(const struct piece_group *group, const struct memory *memory,
                        struct iovec *spans)
{
    for (size_t i = 0; i < group->count; i++) {
        uint64_t offset = 0, length = length_at(group, i);
        memcpy(&offset, group->offsets + i * sizeof offset, sizeof offset);
        if (offset > memory->length || length > memory->length - offset)
            return false;
        spans[i] = (struct iovec){memory->address + offset, length};
    }
    return true;
}
