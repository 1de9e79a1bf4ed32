#include "batch/coverage.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define MAX_UNITS (UINT64_C(1) << 31)
/* Without the peer's table, a region stands this many bits above the one with the key before. */
#define REGION_SHIFT 44

enum range_flag { NEW_INDEXES = 1, HAS_LENGTHS = 2 };

struct interval {
    uint64_t start, end;
    uint64_t position; /* the bytes of all before it */
};

struct coverage {
    uint64_t size, missing, unit;
    uint64_t *bits; /* NULL until one is set */
    size_t count;
    struct interval intervals[];
};

/* One range of a destination. The arrays may be unaligned. */
struct strided {
    uint64_t base, stride, length;
    size_t count;
    const uint8_t *indexes, *lengths;
};

static pyxfer_status write_ranges(struct writer *out, const struct batch *batch, bool as_given,
                                  struct error *error)
{
    const struct range *last = NULL;
    for (size_t i = 0; i < batch_range_count(batch); i++) {
        const struct range *range = &batch_ranges(batch)[i];
        const struct range_side *side = &range->sides[REMOTE];
        /* The fields of a grid share their indexes. */
        bool is_new =
            !last || last->sides[REMOTE].indexes != side->indexes || last->count != range->count;
        size_t column = range->count * sizeof(uint64_t);
        if (out->length + column * (is_new + !!range->lengths) > MAX_DESTINATION_BYTES - KIB)
            return error_set(
                error, PYXFER_LIMIT,
                "the transfer has too many pieces for the receiver to check; split it");
        uint64_t origin = side->region ? side->region->address : 0;
        put_u64(out, side->base + (as_given && side->key ? side->key << REGION_SHIFT : origin));
        put_u64(out, side->stride);
        put_u64(out, range->length);
        put_u8(out, (is_new ? NEW_INDEXES : 0) | (range->lengths ? HAS_LENGTHS : 0));
        if (is_new) {
            put_u32(out, (uint32_t)range->count);
            put_raw(out, side->indexes, column);
        }
        if (range->lengths)
            put_raw(out, range->lengths, column);
        last = range;
    }
    return out->failed ? error_no_memory(error) : PYXFER_OK;
}

pyxfer_status destination_write(struct writer *out, const struct batch *batch, struct error *error)
{
    return write_ranges(out, batch, false, error);
}

pyxfer_status destination_write_as_given(struct writer *out, const struct batch *batch,
                                         struct error *error)
{
    return write_ranges(out, batch, true, error);
}

/* `range` is zero at first, and then the one before. */
static bool next_range(struct reader *in, struct strided *range)
{
    if (!in->rest.length || in->failed)
        return false;
    range->base = get_u64(in);
    range->stride = get_u64(in);
    range->length = get_u64(in);
    unsigned flags = get_u8(in);
    if (flags & NEW_INDEXES) {
        range->count = get_u32(in);
        range->indexes = reader_take(in, range->count * sizeof(uint64_t));
    }
    range->lengths = flags & HAS_LENGTHS ? reader_take(in, range->count * sizeof(uint64_t)) : NULL;
    return !in->failed;
}

static pyxfer_status count_pieces(struct bytes destination, size_t *count, struct error *error)
{
    struct reader in = reader_of(destination);
    *count = 0;
    for (struct strided range = {0}; next_range(&in, &range);)
        *count += range.count;
    return in.failed || *count > PYXFER_MAX_PIECES
               ? error_set(error, PYXFER_INVALID, "a malformed list of pieces")
               : PYXFER_OK;
}

static inline uint64_t number_at(const uint8_t *array, size_t index)
{
    uint64_t number;
    memcpy(&number, array + index * sizeof number, sizeof number);
    return number;
}

static inline uint64_t start_of(const struct strided *range, size_t piece)
{
    return range->base + number_at(range->indexes, piece) * range->stride;
}

static inline uint64_t length_of(const struct strided *range, size_t piece)
{
    return range->lengths ? number_at(range->lengths, piece) : range->length;
}

static struct coverage *allocate(size_t count, struct error *error)
{
    struct coverage *coverage = malloc(sizeof *coverage + count * sizeof(struct interval));
    if (coverage)
        *coverage = (struct coverage){0};
    else
        error_no_memory(error);
    return coverage;
}

static void add(struct coverage *coverage, uint64_t start, uint64_t length)
{
    if (length)
        coverage->intervals[coverage->count++] =
            (struct interval){.start = start, .end = start + length};
}

static int compare_starts(const void *left, const void *right)
{
    const struct interval *a = left, *b = right;
    return (a->start > b->start) - (a->start < b->start);
}

/* Sorts and merges the intervals. */
static struct coverage *arrange(struct coverage *coverage, struct error *error)
{
    struct interval *all = coverage->intervals;
    bool is_sorted = true;
    for (size_t i = 0; i < coverage->count; i++) {
        is_sorted &= !i || all[i - 1].start <= all[i].start;
        if (all[i].end < all[i].start) {
            error_set(error, PYXFER_OUT_OF_RANGE, "the bytes from 0x%" PRIx64 " on wrap around",
                      all[i].start);
            free(coverage);
            return NULL;
        }
    }
    if (!is_sorted)
        qsort(all, coverage->count, sizeof *all, compare_starts);
    size_t count = 0;
    for (size_t i = 0; i < coverage->count; i++)
        if (count && all[i].start <= all[count - 1].end)
            all[count - 1].end = MAX(all[count - 1].end, all[i].end);
        else
            all[count++] = all[i];
    for (size_t i = 0; i < count; i++) {
        all[i].position = coverage->size;
        coverage->size += all[i].end - all[i].start;
    }
    coverage->count = count;
    coverage->missing = coverage->size;
    coverage->unit = MAX(coverage->size, 1);
    struct coverage *smaller = realloc(coverage, sizeof *coverage + count * sizeof *all);
    return smaller ? smaller : coverage;
}

struct coverage *coverage_new(const uint64_t *starts, const uint64_t *lengths, size_t count,
                              struct error *error)
{
    struct coverage *coverage = allocate(count, error);
    if (!coverage)
        return NULL;
    for (size_t i = 0; i < count; i++)
        add(coverage, starts[i], lengths[i]);
    return arrange(coverage, error);
}

struct coverage *coverage_of_destination(struct bytes destination, struct error *error)
{
    size_t count = 0;
    struct coverage *coverage =
        count_pieces(destination, &count, error) ? NULL : allocate(count, error);
    if (!coverage)
        return NULL;
    struct reader in = reader_of(destination);
    for (struct strided range = {0}; next_range(&in, &range);)
        for (size_t i = 0; i < range.count; i++)
            add(coverage, start_of(&range, i), length_of(&range, i));
    return arrange(coverage, error);
}

void coverage_free(struct coverage *coverage)
{
    if (coverage)
        free(coverage->bits);
    free(coverage);
}

uint64_t coverage_size(const struct coverage *coverage)
{
    return coverage->size;
}

uint64_t coverage_missing(const struct coverage *coverage)
{
    return coverage->missing;
}

/* The first of `count` intervals that ends above `address`, or their end. It has no branch to
 * mispredict, as pages come in any order. */
static inline const struct interval *search(const struct interval *first, size_t count,
                                            uint64_t address)
{
    for (; count > 1; count -= count / 2)
        first += first[count / 2 - 1].end <= address ? count / 2 : 0;
    return first + (count && first->end <= address);
}

static inline uint64_t in_units(uint64_t bytes, uint64_t unit)
{
    return unit & (unit - 1) ? bytes / unit : bytes >> __builtin_ctzll(unit);
}

/* The largest divisor of `unit` that divides `bytes` too. */
static inline uint64_t fit_unit(uint64_t unit, uint64_t bytes)
{
    for (uint64_t rest; (rest = bytes - in_units(bytes, unit) * unit); unit = rest)
        bytes = unit;
    return unit;
}

/* Returns how many were clear. */
static uint64_t set_bits(uint64_t *bits, uint64_t first, uint64_t count)
{
    uint64_t changed = 0;
    for (uint64_t step; count; first += step, count -= step) {
        step = MIN(count, 64 - first % 64);
        uint64_t mask = UINT64_MAX >> (64 - step) << first % 64, *word = &bits[first / 64];
        changed += *word & mask ? (uint64_t)__builtin_popcountll(mask & ~*word) : step;
        *word |= mask;
    }
    return changed;
}

static pyxfer_status change_unit(struct coverage *coverage, uint64_t unit, struct error *error)
{
    if (coverage->bits && unit == coverage->unit)
        return PYXFER_OK;
    if (coverage->size / unit > MAX_UNITS)
        return error_set(error, PYXFER_LIMIT,
                         "pieces aligned to %" PRIu64 " bytes are too fine to track in %" PRIu64,
                         unit, coverage->size);
    uint64_t *bits = calloc(coverage->size / unit / 64 + 1, sizeof *bits);
    if (!bits)
        return error_no_memory(error);
    uint64_t factor = coverage->unit / unit;
    for (uint64_t i = 0; coverage->bits && i < coverage->size / coverage->unit; i++)
        if (coverage->bits[i / 64] >> i % 64 & 1)
            set_bits(bits, i * factor, factor);
    free(coverage->bits);
    coverage->bits = bits;
    coverage->unit = unit;
    return PYXFER_OK;
}

/* What a look at a destination has found. */
struct survey {
    uint64_t unit;
    bool strays;
    uint64_t stray; /* the start of a piece that does */
};

/* Visits what a range has in common with the set: to fill in `survey` or, without one, to mark. */
static inline void visit(struct coverage *coverage, const struct strided *range,
                         struct survey *survey)
{
    uint64_t low = UINT64_MAX, high = 0, unit = survey ? survey->unit : coverage->unit, marked = 0;
    for (size_t i = 0; i < range->count; i++) {
        low = MIN(low, start_of(range, i));
        high = MAX(high, start_of(range, i));
    }
    /* One layer's intervals stay in the cache, where those of all layers would not. */
    const struct interval *last = coverage->intervals + coverage->count;
    const struct interval *first = search(coverage->intervals, coverage->count, low), *at = last;
    size_t near = (size_t)(search(first, (size_t)(last - first), high) - first);
    for (size_t i = 0; i < range->count; i++) {
        uint64_t start = start_of(range, i), length = length_of(range, i), inside = 0;
        uint64_t end = start + MIN(length, UINT64_MAX - start);
        if (at == last || start < at->start || start >= at->end)
            at = search(first, near, start);
        for (const struct interval *in = at; length && in < last && in->start < end; in++) {
            uint64_t from = MAX(start, in->start), bytes = MIN(end, in->end) - from;
            uint64_t position = in->position + (from - in->start);
            inside += bytes;
            if (survey)
                unit = fit_unit(fit_unit(unit, position), bytes);
            else
                marked += set_bits(coverage->bits, in_units(position, unit), in_units(bytes, unit));
        }
        if (survey && inside != length && !survey->strays)
            *survey = (struct survey){.strays = true, .stray = start};
    }
    if (survey)
        survey->unit = unit;
    coverage->missing -= marked * unit;
}

pyxfer_status coverage_mark(struct coverage *coverage, struct bytes destination, bool may_stray,
                            struct error *error)
{
    if (count_pieces(destination, &(size_t){0}, error))
        return error->status;
    struct survey survey = {.unit = coverage->unit};
    struct reader in = reader_of(destination);
    for (struct strided range = {0}; next_range(&in, &range);)
        visit(coverage, &range, &survey);
    if (survey.strays && !may_stray)
        return error_set(error, PYXFER_DENIED,
                         "the piece at 0x%" PRIx64 " lies outside the pages that are expected",
                         survey.stray);
    if (change_unit(coverage, survey.unit, error))
        return error->status;
    in = reader_of(destination);
    for (struct strided range = {0}; next_range(&in, &range);)
        visit(coverage, &range, NULL);
    return PYXFER_OK;
}
