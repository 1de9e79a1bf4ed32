/* Cutting a checked batch into slices, and expanding one into spans. */
#include "batch/batch.h"

#include <string.h>

struct extent batch_whole(const struct batch *batch)
{
    return (struct extent){.bytes = batch->bytes}; /* no range starts with an empty piece */
}

static bool share_locations(const struct range *a, const struct range *b)
{
    return !memcmp(&a->sides[LOCAL].region->local.location, &b->sides[LOCAL].region->local.location,
                   sizeof(struct location)) &&
           !memcmp(&a->sides[REMOTE].region->remote.location,
                   &b->sides[REMOTE].region->remote.location, sizeof(struct location));
}

/* Moves `at` forward within its range, and takes from both allowances. */
static void advance(const struct range *range, struct extent *at, uint64_t *bytes, size_t *pieces)
{
    if (!range->lengths) {
        size_t most = MIN(*pieces, range->count - at->piece);
        uint64_t reach = at->within + MIN(*bytes, most * range->length - at->within);
        *bytes -= reach - at->within;
        at->within = reach % range->length;
        at->piece += reach / range->length;
        *pieces -= reach / range->length + (at->within > 0);
        return;
    }
    for (; at->piece < range->count; at->piece++, at->within = 0) {
        uint64_t left = range->lengths[at->piece] - at->within;
        if (!left)
            continue;
        if (!*bytes || !*pieces)
            return;
        --*pieces;
        if (left > *bytes) {
            at->within += *bytes;
            *bytes = 0;
            return;
        }
        *bytes -= left;
    }
}

struct extent batch_cut(const struct batch *batch, struct extent *rest, uint64_t most_bytes,
                        size_t most_pieces, size_t *pieces)
{
    const struct range *ranges = batch_ranges(batch);
    struct extent cut = *rest;
    cut.bytes = MIN(most_bytes, rest->bytes);
    uint64_t bytes_left = cut.bytes;
    size_t pieces_left = most_pieces;
    do {
        advance(&ranges[rest->range], rest, &bytes_left, &pieces_left);
        if (rest->piece == ranges[rest->range].count) {
            rest->range++;
            rest->piece = 0;
        }
    } while (bytes_left && pieces_left && rest->range - cut.range < MAX_SLICE_GROUPS &&
             share_locations(&ranges[cut.range], &ranges[rest->range]));
    cut.bytes -= bytes_left;
    rest->bytes -= cut.bytes;
    *pieces = most_pieces - pieces_left;
    return cut;
}

/* Expands the part of one range that `extent` starts in, and returns the new number of spans.
 * Pieces that are neighbours on both sides become one. */
static size_t expand_range(const struct range *restrict range, struct extent *extent,
                           struct iovec *restrict spans, uint64_t *restrict offsets, size_t count)
{
    const struct range_side local = range->sides[LOCAL], remote = range->sides[REMOTE];
    uint64_t bytes = extent->bytes, within = extent->within, local_end = 0, remote_end = 0;
    for (size_t piece = extent->piece; bytes && piece < range->count; piece++, within = 0) {
        uint64_t length = (range->lengths ? range->lengths[piece] : range->length) - within;
        /* As a branch, so that one piece need not wait for the sums of the one before. */
        if (__builtin_expect(length - 1 >= bytes, false)) {
            if (!length)
                continue;
            length = bytes;
        }
        uint64_t address = local.base + local.indexes[piece] * local.stride + within;
        uint64_t offset = remote.base + remote.indexes[piece] * remote.stride + within;
        if (address == local_end && offset == remote_end) {
            spans[count - 1].iov_len += length;
        } else {
            spans[count] = (struct iovec){(void *)address, length};
            offsets[count++] = offset;
        }
        local_end = address + length;
        remote_end = offset + length;
        bytes -= length;
    }
    *extent = (struct extent){.range = extent->range + 1, .bytes = bytes};
    return count;
}

bool batch_expand(const struct batch *batch, struct extent extent, size_t pieces,
                  struct expansion *expansion)
{
    expansion->spans.length = expansion->offsets.length = 0;
    struct iovec *spans = writer_extend(&expansion->spans, pieces * sizeof *spans);
    uint64_t *offsets = writer_extend(&expansion->offsets, pieces * sizeof *offsets);
    if (!spans || !offsets)
        return false;
    struct pieces *out = &expansion->pieces;
    *out = (struct pieces){
        .local = {.next = spans, .bytes = extent.bytes, .groups = expansion->groups},
        .remote_offsets = offsets,
        .remotes = expansion->remotes,
    };
    while (extent.bytes) {
        const struct range *range = &batch_ranges(batch)[extent.range];
        out->local.count = expand_range(range, &extent, spans, offsets, out->local.count);
        expansion->remotes[out->group_count] = &range->sides[REMOTE].region->remote;
        expansion->groups[out->group_count++] =
            (struct span_group){&range->sides[LOCAL].region->local, spans + out->local.count};
    }
    out->local.on_device = expansion->groups[0].memory->location.kind != PYXFER_HOST_MEMORY;
    return true;
}

void expansion_free(struct expansion *expansion)
{
    writer_free(&expansion->spans);
    writer_free(&expansion->offsets);
}

void batch_prefetch(const struct batch *batch)
{
    if (batch->pieces != 1 || !batch->bytes || batch->bytes > 8 * KIB)
        return;
    const struct range_side *side = &batch_ranges(batch)->sides[LOCAL];
    const char *start = (const char *)(side->base + *side->indexes * side->stride);
    for (size_t at = 0; at < batch->bytes; at += CACHE_LINE)
        __builtin_prefetch(start + at);
}
