/* Checking each piece of a batch, and finding the region that it lies in. */
#include "core/batch.h"

#include <inttypes.h>
#include <string.h>

static inline uint64_t length_of(const struct run *run, size_t piece)
{
    return run->lengths ? run->lengths[piece] : run->length;
}

/* UINT64_MAX, which lies in no region, if it overflows. */
static inline uint64_t start_of(const struct run_side *side, size_t piece)
{
    uint64_t start = 0;
    return __builtin_mul_overflow(side->indexes[piece], side->stride, &start) ||
                   __builtin_add_overflow(start, side->base, &start)
               ? UINT64_MAX
               : start;
}

/* Skips whole blocks of equal pieces that lie inside the range, in a loop that vectorises. */
static size_t skip_blocks(const struct run *run, const struct run_side *side, size_t piece,
                          uint64_t low, uint64_t size)
{
    enum { BLOCK = 32 };
    if (run->lengths || run->count - piece < BLOCK || run->length > size || !side->stride ||
        side->base > low + size - run->length)
        return piece;
    uint64_t least = side->base < low ? (low - side->base - 1) / side->stride + 1 : 0;
    uint64_t most = (low + size - run->length - side->base) / side->stride;
    for (; run->count - piece >= BLOCK; piece += BLOCK) {
        uint64_t signs = least | most;
        for (const uint64_t *index = side->indexes + piece; index < side->indexes + piece + BLOCK;
             index++)
            signs |= *index | (*index - least) | (most - *index);
        if (signs >> 63)
            break;
    }
    return piece;
}

/* The first piece from `piece` on that is neither empty nor inside the range. */
static size_t skip_inside(const struct run *run, enum side which, size_t piece, uint64_t low,
                          uint64_t size)
{
    const struct run_side *side = &run->sides[which];
    for (piece = skip_blocks(run, side, piece, low, size); piece < run->count; piece++) {
        uint64_t offset = start_of(side, piece) - low, length = length_of(run, piece);
        if ((offset >= size || length > size - offset) && length)
            break;
    }
    return piece;
}

/* What we know of unregistered memory, so that few of its pieces need a system call. */
struct strays {
    bool measured, all_mapped;
    struct region *last; /* of the run being built */
};

static bool is_all_mapped(const struct run *run)
{
    uint64_t low = UINT64_MAX, high = 0;
    for (size_t i = 0; i < run->count; i++) {
        uint64_t start = start_of(&run->sides[LOCAL], i), length = length_of(run, i);
        if (length > UINT64_MAX - start)
            return false;
        low = length ? MIN(low, start) : low;
        high = length ? MAX(high, start + length) : high;
    }
    return memory_is_readable(low, high - low);
}

/* Gives a held region that only says which place an unregistered piece is in. */
static struct region *stray_region(const struct run *run, size_t piece, struct strays *strays,
                                   struct error *error)
{
    if (!strays->measured)
        strays->all_mapped = !device_in_use() && is_all_mapped(run);
    strays->measured = true;
    struct place place = HOST_PLACE;
    if (!strays->all_mapped && memory_locate((void *)start_of(&run->sides[LOCAL], piece),
                                             length_of(run, piece), &place, error))
        return NULL;
    place.shareable = false;
    if (strays->last && !memcmp(&place, &strays->last->local.place, sizeof place))
        return region_hold(strays->last);
    strays->last = region_new(0, 0, 0, "", 0);
    if (strays->last)
        strays->last->local.place = place;
    else
        error_no_memory(error);
    return strays->last;
}

static bool permits(const struct region *region, const struct resolver *resolver)
{
    if (resolver->side == LOCAL)
        return !(resolver->is_written && region->access & PYXFER_READ_ONLY);
    return region->access & (resolver->is_written ? PYXFER_REMOTE_WRITE : PYXFER_REMOTE_READ);
}

/* Gives the held region that a piece lies in, and where the pieces that share it end. */
static struct region *place_piece(const struct run *run, size_t piece,
                                  const struct resolver *resolver, struct strays *strays,
                                  size_t *end, struct error *error)
{
    const struct run_side *side = &run->sides[resolver->side];
    const char *whose = resolver->side == LOCAL ? "local" : "peer's";
    uint64_t start = start_of(side, piece), length = length_of(run, piece);
    struct region *region = resolver->find(resolver->context, side->key, start);
    if (region)
        *end = skip_inside(run, resolver->side, piece, side->key ? 0 : region->address,
                           region->length);
    if (region && *end > piece && permits(region, resolver))
        return region;

    bool may_stray = resolver->allows_unregistered && !side->key;
    if (region && !permits(region, resolver))
        error_set(error, PYXFER_DENIED, "the %s %s is not %s", whose, region_label(region).text,
                  resolver->is_written ? "writable" : "readable");
    else if (may_stray) {
        region_release(region);
        *end = piece + 1;
        return stray_region(run, piece, strays, error);
    } else if (region)
        error_set(error, PYXFER_OUT_OF_RANGE,
                  "%" PRIu64 " bytes at offset %" PRId64
                  " do not fit the %s %s, which has %" PRIu64,
                  length, (int64_t)(side->key ? start : start - region->address), whose,
                  region_label(region).text, region->length);
    else if (side->key)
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
static void add_part(struct writer *runs, const struct run *run, size_t first, size_t end,
                     enum side which, struct region *region)
{
    struct run *part = writer_extend(runs, sizeof *part);
    if (!part) {
        region_release(region);
        return;
    }
    *part = *run;
    part->count = end - first;
    part->first_piece += first;
    part->lengths = run->lengths ? run->lengths + first : NULL;
    part->sides[LOCAL].indexes += first;
    part->sides[REMOTE].indexes += first;
    region_hold(part->sides[!which].region);
    struct run_side *side = &part->sides[which];
    side->region = region;
    if (which == LOCAL && side->key)
        side->base += region->address;
    else if (which == REMOTE && !side->key)
        side->base -= region->address;
}

static pyxfer_status name_piece(const struct batch *batch, size_t number, struct error *error)
{
    if (batch->pieces == 1)
        return error->status;
    if (batch->index_count)
        return error_set(error, error->status, "field %zu, index pair %zu: %s",
                         number / batch->index_count, number % batch->index_count, error->message);
    return error_set(error, error->status, "piece %zu: %s", number, error->message);
}

static pyxfer_status resolve_run(const struct batch *batch, const struct run *run,
                                 const struct resolver *resolver, struct writer *runs,
                                 struct error *error)
{
    struct strays strays = {0};
    struct run *last = NULL;
    for (size_t piece = 0, end = 0;
         !runs->failed && (piece = skip_inside(run, resolver->side, end, 0, 0)) < run->count;) {
        struct region *region = place_piece(run, piece, resolver, &strays, &end, error);
        if (!region)
            return name_piece(batch, run->first_piece + piece, error);
        if (last && last->sides[resolver->side].region == region) {
            last->count = run->first_piece + end - last->first_piece;
            region_release(region);
        } else {
            add_part(runs, run, piece, end, resolver->side, region);
            last = runs->failed ? NULL : (struct run *)(runs->data + runs->length) - 1;
        }
    }
    return runs->failed ? error_no_memory(error) : PYXFER_OK;
}

pyxfer_status batch_resolve(struct batch *batch, const struct resolver *resolver,
                            struct error *error)
{
    struct writer runs = {0};
    for (size_t i = 0; i < batch_run_count(batch); i++)
        if (resolve_run(batch, &batch_runs(batch)[i], resolver, &runs, error)) {
            runs_free(&runs);
            return error->status;
        }
    runs_free(&batch->runs);
    batch->runs = runs;
    return PYXFER_OK;
}
