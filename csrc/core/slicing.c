/* Cutting a checked batch into slices, and expanding one into spans. */
#include "core/batch.h"

#include <string.h>

struct extent batch_whole(const struct batch *batch)
{
    return (struct extent){.bytes = batch->bytes}; /* no run starts with an empty piece */
}

static bool share_places(const struct run *a, const struct run *b)
{
    return !memcmp(&a->sides[LOCAL].region->local.place, &b->sides[LOCAL].region->local.place,
                   sizeof(struct place)) &&
           !memcmp(&a->sides[REMOTE].region->remote.place, &b->sides[REMOTE].region->remote.place,
                   sizeof(struct place));
}

/* Moves `at` forward within its run, and takes from both allowances. */
static void advance(const struct run *run, struct extent *at, uint64_t *bytes, size_t *pieces)
{
    if (!run->lengths) {
        size_t most = MIN(*pieces, run->count - at->piece);
        uint64_t reach = at->within + MIN(*bytes, most * run->length - at->within);
        *bytes -= reach - at->within;
        at->within = reach % run->length;
        at->piece += reach / run->length;
        *pieces -= reach / run->length + (at->within > 0);
        return;
    }
    for (; at->piece < run->count; at->piece++, at->within = 0) {
        uint64_t left = run->lengths[at->piece] - at->within;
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
    const struct run *runs = batch_runs(batch);
    struct extent cut = *rest;
    cut.bytes = MIN(most_bytes, rest->bytes);
    uint64_t bytes_left = cut.bytes;
    size_t pieces_left = most_pieces;
    do {
        advance(&runs[rest->run], rest, &bytes_left, &pieces_left);
        if (rest->piece == runs[rest->run].count) {
            rest->run++;
            rest->piece = 0;
        }
    } while (bytes_left && pieces_left && rest->run - cut.run < MAX_SLICE_GROUPS &&
             share_places(&runs[cut.run], &runs[rest->run]));
    cut.bytes -= bytes_left;
    rest->bytes -= cut.bytes;
    *pieces = most_pieces - pieces_left;
    return cut;
}

/* Expands the part of one run that `extent` starts in, and returns the new number of spans.
 * Pieces that are neighbours on both sides become one. */
static size_t expand_run(const struct run *restrict run, struct extent *extent,
                         struct iovec *restrict spans, uint64_t *restrict offsets, size_t count)
{
    const struct run_side local = run->sides[LOCAL], remote = run->sides[REMOTE];
    uint64_t bytes = extent->bytes, within = extent->within, local_end = 0, remote_end = 0;
    for (size_t piece = extent->piece; bytes && piece < run->count; piece++, within = 0) {
        uint64_t length = (run->lengths ? run->lengths[piece] : run->length) - within;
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
    *extent = (struct extent){.run = extent->run + 1, .bytes = bytes};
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
        const struct run *run = &batch_runs(batch)[extent.run];
        out->local.count = expand_run(run, &extent, spans, offsets, out->local.count);
        expansion->remotes[out->group_count] = &run->sides[REMOTE].region->remote;
        expansion->groups[out->group_count++] =
            (struct span_group){&run->sides[LOCAL].region->local, spans + out->local.count};
    }
    out->local.on_device = expansion->groups[0].memory->place.kind != PYXFER_HOST_MEMORY;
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
    const struct run_side *side = &batch_runs(batch)->sides[LOCAL];
    const char *start = (const char *)(side->base + *side->indexes * side->stride);
    for (size_t at = 0; at < batch->bytes; at += CACHE_LINE)
        __builtin_prefetch(start + at);
}
