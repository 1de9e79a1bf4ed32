/* Picking pieces from two prepared lists, and grouping them by their pair of regions. */
#include "batch/prepared.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* A range costs a lookup on each side and a group in a slice. Past this, sorting is cheaper. */
#define FEW_STRETCHES 64
#define SHORT_STRETCH 32

enum { LENGTHS = 2, COLUMNS = 3 }; /* of `numbers`, after one for each side */

/* Consecutive pieces that share their regions. */
struct stretch {
    const pyxfer_run *runs[2]; /* of its first piece */
    size_t first, count;
};

/* The run that the last index fell in. */
struct cursor {
    const pyxfer_run *run;
    uint64_t first, count, address, stride;
};

static bool seek(const pyxfer_prepared *list, uint64_t index, struct cursor *cursor)
{
    if (index >= list->pieces)
        return false;
    const pyxfer_run *run = list->runs, *end = run + list->run_count;
    for (size_t left = list->run_count; left > 1; left -= left / 2)
        run += run[left / 2].first <= index ? left / 2 : 0;
    *cursor =
        (struct cursor){run, run->first, (run + 1 < end ? run[1].first : list->pieces) - run->first,
                        run->address, run->stride};
    return true;
}

struct picker {
    const pyxfer_prepared *const *lists;
    const uint64_t *const *indexes;
    size_t count, kept; /* empty pieces are not kept */
    bool lengths_vary;
    struct writer stretches;
};

static struct stretch *stretches_of(const struct picker *picker, size_t *count)
{
    *count = picker->stretches.length / sizeof(struct stretch);
    return (struct stretch *)picker->stretches.data;
}

static inline uint64_t index_of(const uint64_t *indexes, size_t piece)
{
    return indexes ? indexes[piece] : piece;
}

static bool seek_both(const struct picker *picker, size_t piece, struct cursor at[2],
                      struct error *error)
{
    for (enum side side = LOCAL; side <= REMOTE; side++) {
        uint64_t index = index_of(picker->indexes[side], piece);
        if (index - at[side].first < at[side].count || seek(picker->lists[side], index, &at[side]))
            continue;
        error_set(error, PYXFER_INVALID,
                  "%s index %zu is %" PRIu64 ", but the list has %" PRIu64 " pieces",
                  side == LOCAL ? "local" : "remote", piece, index, picker->lists[side]->pieces);
        return false;
    }
    if (at[LOCAL].run->length == at[REMOTE].run->length)
        return true;
    error_set(error, PYXFER_INVALID,
              "piece %zu has %" PRIu64 " bytes on the local side and %" PRIu64 " on the remote",
              piece, at[LOCAL].run->length, at[REMOTE].run->length);
    return false;
}

/* Takes pieces for as long as they stay in both runs, and returns how many. */
static size_t take(const struct picker *picker, size_t piece, const struct cursor at[2],
                   uint64_t *restrict locals, uint64_t *restrict remotes)
{
    const struct cursor local = at[LOCAL], remote = at[REMOTE];
    const uint64_t *local_indexes = picker->indexes[LOCAL],
                   *remote_indexes = picker->indexes[REMOTE];
    size_t taken = 0;
    for (size_t most = picker->count - piece; taken < most; taken++) {
        uint64_t here = index_of(local_indexes, piece + taken) - local.first;
        uint64_t there = index_of(remote_indexes, piece + taken) - remote.first;
        if (here >= local.count || there >= remote.count)
            break;
        locals[taken] = local.address + here * local.stride;
        remotes[taken] = remote.address + there * remote.stride;
    }
    return taken;
}

static bool share_regions(const struct stretch *a, const struct stretch *b)
{
    return a->runs[LOCAL]->entry == b->runs[LOCAL]->entry &&
           a->runs[REMOTE]->entry == b->runs[REMOTE]->entry;
}

static void add_stretch(struct writer *stretches, struct stretch stretch)
{
    struct stretch *last =
        stretches->length ? (struct stretch *)(stretches->data + stretches->length) - 1 : NULL;
    if (last && share_regions(last, &stretch))
        last->count += stretch.count;
    else
        put_raw(stretches, &stretch, sizeof stretch);
}

/* The column of lengths is written only from the first piece whose length differs. */
static void note_length(struct picker *picker, uint64_t *lengths, uint64_t length, size_t taken)
{
    size_t from = picker->kept;
    if (!from)
        *lengths = length;
    if (!picker->lengths_vary && length != *lengths) {
        picker->lengths_vary = true;
        for (size_t i = 1; i < from; i++)
            lengths[i] = *lengths;
    }
    for (size_t i = 0; picker->lengths_vary && i < taken; i++)
        lengths[from + i] = length;
}

static pyxfer_status pick(struct picker *picker, pyxfer_picked *picked, struct error *error)
{
    struct cursor at[2] = {0};
    for (size_t piece = 0; piece < picker->count;) {
        if (!seek_both(picker, piece, at, error))
            return error->status;
        uint64_t *out = picked->numbers + picker->kept, length = at[LOCAL].run->length, bytes = 0;
        size_t taken = take(picker, piece, at, out, out + picker->count);
        piece += taken;
        if (!length || !taken)
            continue;
        if (__builtin_mul_overflow(length, taken, &bytes) ||
            __builtin_add_overflow(picked->bytes, bytes, &picked->bytes))
            return error_set(error, PYXFER_INVALID, "the lengths add up to more than 2^64 bytes");
        note_length(picker, picked->numbers + LENGTHS * picker->count, length, taken);
        add_stretch(&picker->stretches,
                    (struct stretch){{at[LOCAL].run, at[REMOTE].run}, picker->kept, taken});
        picker->kept += taken;
    }
    return picker->stretches.failed ? error_no_memory(error) : PYXFER_OK;
}

/* A counting sort, which is stable. */
static bool sort_by_region(const struct stretch *from, struct stretch *to, size_t count,
                           enum side side)
{
    uint64_t least = UINT64_MAX, most = 0;
    for (size_t i = 0; i < count; i++) {
        least = MIN(least, from[i].runs[side]->entry);
        most = MAX(most, from[i].runs[side]->entry);
    }
    size_t *starts = calloc(most - least + 2, sizeof *starts);
    if (!starts)
        return false;
    for (size_t i = 0; i < count; i++)
        starts[from[i].runs[side]->entry - least + 1]++;
    for (size_t entry = 1; entry <= most - least; entry++)
        starts[entry] += starts[entry - 1];
    for (size_t i = 0; i < count; i++)
        to[starts[from[i].runs[side]->entry - least]++] = from[i];
    free(starts);
    return true;
}

/* For indexes that hop between layers. Without the memory for it, the order stays. */
static void gather(struct picker *picker, pyxfer_picked *picked)
{
    size_t count = 0, rows = picker->count;
    struct stretch *stretches = stretches_of(picker, &count);
    if (count <= FEW_STRETCHES || count * SHORT_STRETCH <= picker->kept)
        return;
    struct stretch *spare = calloc(count, sizeof *spare);
    uint64_t *numbers = malloc(COLUMNS * rows * sizeof *numbers);
    if (spare && numbers && sort_by_region(stretches, spare, count, REMOTE) &&
        sort_by_region(spare, stretches, count, LOCAL)) {
        numbers[LENGTHS * rows] = picked->numbers[LENGTHS * rows];
        picker->stretches.length = 0;
        for (size_t i = 0, next = 0; i < count; i++) {
            struct stretch stretch = stretches[i];
            for (size_t column = 0; column < (picker->lengths_vary ? COLUMNS : LENGTHS); column++)
                for (size_t k = 0; k < stretch.count; k++)
                    numbers[column * rows + next + k] =
                        picked->numbers[column * rows + stretch.first + k];
            stretch.first = next;
            next += stretch.count;
            add_stretch(&picker->stretches, stretch);
        }
        uint64_t *unsorted = picked->numbers;
        picked->numbers = numbers;
        numbers = unsorted;
    }
    free(spare);
    free(numbers);
}

static pyxfer_status make_ranges(const struct picker *picker, pyxfer_picked *picked,
                                 struct error *error)
{
    size_t count = 0;
    const struct stretch *stretch = stretches_of(picker, &count);
    const uint64_t *lengths = picked->numbers + LENGTHS * picker->count;
    for (; count--; stretch++) {
        const uint64_t *own = picker->lengths_vary ? lengths + stretch->first : lengths;
        bool varies =
            picker->lengths_vary && memcmp(own, own + 1, (stretch->count - 1) * sizeof *own) != 0;
        struct range range = {.lengths = varies ? own : NULL,
                              .length = *own,
                              .count = stretch->count,
                              .first_piece = stretch->first};
        for (enum side side = LOCAL; side <= REMOTE; side++) {
            uint64_t key = stretch->runs[side]->key, newest = picker->lists[side]->newest_key;
            range.sides[side] = (struct range_side){
                .key = newest ? 0 : key,
                .stride = 1,
                .indexes = picked->numbers + side * picker->count + stretch->first,
                .preferred_key = newest ? key : 0,
                .newest_key = newest,
            };
        }
        put_raw(&picked->ranges, &range, sizeof range);
    }
    return picked->ranges.failed ? error_no_memory(error) : PYXFER_OK;
}

pyxfer_status picked_new(const pyxfer_prepared *const lists[2], const uint64_t *const indexes[2],
                         size_t count, pyxfer_picked **result, struct error *error)
{
    if (count > PYXFER_MAX_PIECES)
        return batch_too_many_pieces(error);
    pyxfer_picked *picked = calloc(1, sizeof *picked);
    if (!picked || !(picked->numbers = malloc((COLUMNS * count + 1) * sizeof(uint64_t)))) {
        free(picked);
        return error_no_memory(error);
    }
    picked->references = 1;
    picked->pieces = count;
    struct picker picker = {.lists = lists, .indexes = indexes, .count = count};
    pyxfer_status status = pick(&picker, picked, error);
    if (!status) {
        gather(&picker, picked);
        status = make_ranges(&picker, picked, error);
    }
    writer_free(&picker.stretches);
    if (status)
        picked_release(picked);
    else
        *result = picked;
    return status;
}

uint64_t picked_count_merged(const pyxfer_picked *picked)
{
    const struct range *range = (const struct range *)picked->ranges.data;
    uint64_t merged = 0;
    for (size_t left = picked->ranges.length / sizeof *range; left--; range++) {
        const uint64_t *locals = range->sides[LOCAL].indexes,
                       *remotes = range->sides[REMOTE].indexes;
        merged++;
        for (size_t i = 1; i < range->count; i++) {
            uint64_t length = range->lengths ? range->lengths[i - 1] : range->length;
            merged += locals[i] != locals[i - 1] + length || remotes[i] != remotes[i - 1] + length;
        }
    }
    return merged;
}
