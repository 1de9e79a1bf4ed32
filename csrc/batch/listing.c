#include "batch/listing.h"

/* Larger pieces are few, and are worth merging with their neighbours for a copy engine. */
#define LARGEST_INDEXED (64 * KIB)

static bool are_neighbours(const struct range *range, size_t piece)
{
    for (const struct range_side *side = range->sides; side < range->sides + 2; side++)
        if ((side->indexes[piece + 1] - side->indexes[piece]) * side->stride != range->length)
            return false;
    return true;
}

static bool suits_indexes(const struct range *range)
{
    return !range->lengths && range->length <= LARGEST_INDEXED &&
           (range->count < 2 || !are_neighbours(range, 0) ||
            !are_neighbours(range, range->count - 2));
}

static void add_run(struct listing *listing, struct piece_run local,
                    const struct remote_memory *remote_memory, struct piece_run remote)
{
    put_raw(&listing->runs, &local, sizeof local);
    struct remote_run run = {CONTAINER_OF(remote_memory, struct region, remote)->key, remote};
    put_raw(&listing->remotes, &run, sizeof run);
}

static struct piece_run run_of(const struct range *range, enum side which, struct extent at,
                               size_t count, uint64_t length)
{
    const struct range_side *side = &range->sides[which];
    const struct memory *memory = which == LOCAL ? &side->region->local : NULL;
    return (struct piece_run){.memory = memory,
                              .base = side->base + at.within -
                                      (memory ? (uintptr_t)memory->address : 0),
                              .stride = side->stride,
                              .indexes = side->indexes + at.piece,
                              .count = (uint32_t)count,
                              .length = (uint32_t)length};
}

/* Touches no piece. Returns false if the slice is not of that kind. */
static bool list_by_index(const struct batch *batch, struct extent at, struct listing *listing)
{
    while (at.bytes) {
        const struct range *range = &batch_ranges(batch)[at.range];
        if (!suits_indexes(range) || listing_count(listing) == MAX_SLICE_GROUPS ||
            listing->runs.failed)
            return false;
        uint64_t length = MIN(range->length - at.within, at.bytes);
        size_t count = length < range->length ? 1 : MIN(range->count - at.piece, at.bytes / length);
        add_run(listing, run_of(range, LOCAL, at, count, length),
                &range->sides[REMOTE].region->remote, run_of(range, REMOTE, at, count, length));
        at = (struct extent){at.range, at.piece + count, 0, at.bytes - count * length};
        if (at.piece == range->count)
            at = (struct extent){.range = at.range + 1, .bytes = at.bytes};
    }
    return true;
}

static void list_expanded(const struct pieces *pieces, struct listing *listing)
{
    size_t count = pieces->local.count, at = 0;
    uint64_t *here =
        writer_extend(&listing->numbers, count * (2 * sizeof *here + sizeof(uint32_t)));
    if (!here)
        return;
    uint64_t *there = here + count;
    uint32_t *lengths = (uint32_t *)(there + count);
    for (size_t group = 0; group < pieces->group_count; group++) {
        const struct span_group *spans = &pieces->local.groups[group];
        size_t first = at, differences = 0;
        for (const struct iovec *span = pieces->local.next + at; span < spans->end; span++, at++) {
            here[at] = (uintptr_t)span->iov_base - (uintptr_t)spans->memory->address;
            there[at] = pieces->remote_offsets[at];
            lengths[at] = (uint32_t)span->iov_len;
            differences |= lengths[at] ^ lengths[first];
        }
        struct piece_run local = {spans->memory,
                                  0,
                                  1,
                                  here + first,
                                  differences ? lengths + first : NULL,
                                  (uint32_t)(at - first),
                                  differences ? 0 : lengths[first]};
        struct piece_run remote = local;
        remote.memory = NULL;
        remote.indexes = there + first;
        add_run(listing, local, pieces->remotes[group], remote);
    }
}

static void clear(struct listing *listing)
{
    listing->runs.length = listing->remotes.length = listing->numbers.length = 0;
}

bool batch_list(const struct batch *batch, struct extent extent, size_t pieces,
                struct expansion *scratch, struct listing *listing)
{
    clear(listing);
    if (!list_by_index(batch, extent, listing)) {
        clear(listing);
        if (!batch_expand(batch, extent, pieces, scratch))
            return false;
        list_expanded(&scratch->pieces, listing);
    }
    return !listing->runs.failed && !listing->remotes.failed && !listing->numbers.failed;
}

void listing_free(struct listing *listing)
{
    writer_free(&listing->runs);
    writer_free(&listing->remotes);
    writer_free(&listing->numbers);
}
