/* Checking each piece of a batch, and finding the region that it lies in. */
#include "batch/batch.h"

#include <inttypes.h>
#include <string.h>

static inline uint64_t length_of(const struct range *range, size_t piece)
{
    return range->lengths ? range->lengths[piece] : range->length;
}

/* UINT64_MAX, which lies in no region, if it overflows. */
static inline uint64_t start_of(const struct range_side *side, size_t piece)
{
    uint64_t start = 0;
    return __builtin_mul_overflow(side->indexes[piece], side->stride, &start) ||
                   __builtin_add_overflow(start, side->base, &start)
               ? UINT64_MAX
               : start;
}

/* Skips whole blocks of equal pieces that lie inside the bounds, in a loop that vectorises. */
static size_t skip_blocks(const struct range *range, const struct range_side *side, size_t piece,
                          uint64_t low, uint64_t size)
{
    enum { BLOCK = 32 };
    if (range->lengths || range->count - piece < BLOCK || range->length > size || !side->stride ||
        side->base > low + size - range->length)
        return piece;
    uint64_t least = side->base < low ? (low - side->base - 1) / side->stride + 1 : 0;
    uint64_t most = (low + size - range->length - side->base) / side->stride;
    for (; range->count - piece >= BLOCK; piece += BLOCK) {
        uint64_t signs = least | most;
        for (const uint64_t *index = side->indexes + piece; index < side->indexes + piece + BLOCK;
             index++)
            signs |= *index | (*index - least) | (most - *index);
        if (signs >> 63)
            break;
    }
    return piece;
}

/* The first piece from `piece` on that is neither empty nor inside the bounds. */
static size_t skip_inside(const struct range *range, enum side which, size_t piece, uint64_t low,
                          uint64_t size)
{
    const struct range_side *side = &range->sides[which];
    for (piece = skip_blocks(range, side, piece, low, size); piece < range->count; piece++) {
        uint64_t offset = start_of(side, piece) - low, length = length_of(range, piece);
        if ((offset >= size || length > size - offset) && length)
            break;
    }
    return piece;
}

/* What we know of unregistered memory, so that few of its pieces need a system call. */
struct unregistered {
    bool measured, all_mapped;
    struct region *last; /* of the range being built */
};

static bool is_all_mapped(const struct range *range)
{
    uint64_t low = UINT64_MAX, high = 0;
    for (size_t i = 0; i < range->count; i++) {
        uint64_t start = start_of(&range->sides[LOCAL], i), length = length_of(range, i);
        if (length > UINT64_MAX - start)
            return false;
        low = length ? MIN(low, start) : low;
        high = length ? MAX(high, start + length) : high;
    }
    return memory_is_readable(low, high - low);
}

/* Gives a held region that only says where an unregistered piece lives. */
static struct region *unregistered_region(const struct range *range, size_t piece,
                                          struct unregistered *unregistered, struct error *error)
{
    if (!unregistered->measured)
        unregistered->all_mapped = !device_in_use() && is_all_mapped(range);
    unregistered->measured = true;
    struct location location = HOST_LOCATION;
    if (!unregistered->all_mapped && memory_locate((void *)start_of(&range->sides[LOCAL], piece),
                                                   length_of(range, piece), &location, error))
        return NULL;
    location.shareable = false;
    if (unregistered->last &&
        !memcmp(&location, &unregistered->last->local.location, sizeof location))
        return region_hold(unregistered->last);
    unregistered->last = region_new(0, 0, 0, "", 0);
    if (unregistered->last)
        unregistered->last->local.location = location;
    else
        error_no_memory(error);
    return unregistered->last;
}

static enum region_use use_of(const struct resolver *resolver)
{
    if (resolver->side == LOCAL)
        return resolver->is_written ? LOCAL_WRITE : LOCAL_READ;
    return resolver->is_written ? REMOTE_WRITE : REMOTE_READ;
}

static struct region *find_region(const struct range_side *side, uint64_t start,
                                  const struct resolver *resolver)
{
    struct region_query query = {side->preferred_key, start, use_of(resolver), side->newest_key};
    struct region *region = query.key ? resolver->find(resolver->context, &query) : NULL;
    query.key = side->key;
    return region ? region : resolver->find(resolver->context, &query);
}

/* Gives the held region that a piece lies in, and where the pieces that share it end. */
static struct region *locate_piece(const struct range *range, size_t piece,
                                   const struct resolver *resolver,
                                   struct unregistered *unregistered, size_t *end,
                                   struct error *error)
{
    const struct range_side *side = &range->sides[resolver->side];
    const char *whose = resolver->side == LOCAL ? "local" : "peer's";
    uint64_t start = start_of(side, piece), length = length_of(range, piece);
    enum region_use use = use_of(resolver);
    struct region *region = find_region(side, start, resolver);
    if (region)
        *end = skip_inside(range, resolver->side, piece, side->key ? 0 : region->address,
                           region->length);
    if (region && *end > piece && region_permits(region, use))
        return region;

    bool may_be_unregistered = resolver->allows_unregistered && !side->key;
    if (region && !region_permits(region, use))
        error_set(error, PYXFER_DENIED, "the %s %s is not %s", whose, region_label(region).text,
                  resolver->is_written ? "writable" : "readable");
    else if (may_be_unregistered) {
        region_release(region);
        *end = piece + 1;
        return unregistered_region(range, piece, unregistered, error);
    } else if (region)
        error_set(error, PYXFER_OUT_OF_RANGE,
                  "%" PRIu64 " bytes at offset %" PRId64
                  " do not fit the %s %s, which has %" PRIu64,
                  length, (int64_t)(side->key ? start : start - region->address), whose,
                  region_label(region).text, region->length);
    else if (side->key || side->preferred_key)
        error_set(error, PYXFER_STALE, "the %s region %s", whose,
                  resolver->side == LOCAL
                      ? "is not registered with this engine"
                      : "was unregistered, or the peer has restarted; look it up again");
    else
        error_set(error, PYXFER_OUT_OF_RANGE, "address 0x%" PRIx64 " is in no %s", start,
                  resolver->side == LOCAL ? "local region" : "region that the peer has opened");
    region_release(region);
    return NULL;
}

/* Takes the reference to `region`. */
static void add_part(struct writer *ranges, const struct range *range, size_t first, size_t end,
                     enum side which, struct region *region)
{
    struct range *part = writer_extend(ranges, sizeof *part);
    if (!part) {
        region_release(region);
        return;
    }
    *part = *range;
    part->count = end - first;
    part->first_piece += first;
    part->lengths = range->lengths ? range->lengths + first : NULL;
    part->sides[LOCAL].indexes += first;
    part->sides[REMOTE].indexes += first;
    region_hold(part->sides[!which].region);
    struct range_side *side = &part->sides[which];
    side->region = region;
    if (which == LOCAL && side->key)
        side->base += region->address;
    else if (which == REMOTE && !side->key)
        side->base -= region->address;
}

static pyxfer_status name_piece(const struct batch *batch, size_t number, struct error *error)
{
    if (batch->pieces == 1 || batch->picked) /* whose order is not the caller's */
        return error->status;
    if (batch->index_count)
        return error_set(error, error->status, "field %zu, index pair %zu: %s",
                         number / batch->index_count, number % batch->index_count, error->message);
    return error_set(error, error->status, "piece %zu: %s", number, error->message);
}

static pyxfer_status resolve_range(const struct batch *batch, const struct range *range,
                                   const struct resolver *resolver, struct writer *ranges,
                                   struct error *error)
{
    struct unregistered unregistered = {0};
    struct range *last = NULL;
    for (size_t piece = 0, end = 0;
         !ranges->failed &&
         (piece = skip_inside(range, resolver->side, end, 0, 0)) < range->count;) {
        struct region *region = locate_piece(range, piece, resolver, &unregistered, &end, error);
        if (!region)
            return name_piece(batch, range->first_piece + piece, error);
        if (last && last->sides[resolver->side].region == region) {
            last->count = range->first_piece + end - last->first_piece;
            region_release(region);
        } else {
            add_part(ranges, range, piece, end, resolver->side, region);
            last = ranges->failed ? NULL : (struct range *)(ranges->data + ranges->length) - 1;
        }
    }
    return ranges->failed ? error_no_memory(error) : PYXFER_OK;
}

pyxfer_status batch_resolve(struct batch *batch, const struct resolver *resolver,
                            struct error *error)
{
    struct writer ranges = {0};
    for (size_t i = 0; i < batch_range_count(batch); i++)
        if (resolve_range(batch, &batch_ranges(batch)[i], resolver, &ranges, error)) {
            ranges_free(&ranges);
            return error->status;
        }
    ranges_free(&batch->ranges);
    batch->ranges = ranges;
    return PYXFER_OK;
}
