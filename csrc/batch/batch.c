/* Copying a caller's batch. */
#include "batch/batch.h"

#include "batch/prepared.h"

#include <stdlib.h>
#include <string.h>

pyxfer_status batch_too_many_pieces(struct error *error)
{
    return error_set(error, PYXFER_LIMIT, "a batch holds at most %d pieces", PYXFER_MAX_PIECES);
}

static pyxfer_status too_many_bytes(struct error *error)
{
    return error_set(error, PYXFER_OUT_OF_RANGE,
                     "the lengths add up to more than 2^64 bytes; is one negative?");
}

/* The caller may change its arrays as soon as we return, and what was checked must not change. */
static bool copy_columns(struct batch *batch, const uint64_t *const *columns, size_t column_count,
                         size_t rows)
{
    batch->numbers = malloc(column_count * rows * sizeof(uint64_t));
    for (size_t i = 0; batch->numbers && i < column_count; i++)
        memcpy(batch->numbers + i * rows, columns[i], rows * sizeof(uint64_t));
    return batch->numbers;
}

pyxfer_status batch_from_list(struct batch *batch, const pyxfer_list *list, struct error *error)
{
    size_t count = list->count;
    if (count > PYXFER_MAX_PIECES)
        return batch_too_many_pieces(error);
    if (!count)
        return PYXFER_OK;
    bool varies = list->lengths &&
                  memcmp(list->lengths, list->lengths + 1, (count - 1) * sizeof(uint64_t)) != 0;
    const uint64_t *columns[] = {list->local_offsets, list->remote_offsets, list->lengths};
    struct range *range = writer_extend(&batch->ranges, sizeof *range);
    if (!range || !copy_columns(batch, columns, varies ? 3 : 2, count)) {
        writer_free(&batch->ranges);
        return error_no_memory(error);
    }
    *range = (struct range){
        .sides = {{.key = list->local, .stride = 1, .indexes = batch->numbers},
                  {.key = list->remote, .stride = 1, .indexes = batch->numbers + count}},
        .lengths = varies ? batch->numbers + 2 * count : NULL,
        .length = list->lengths ? list->lengths[0] : list->length,
        .count = count,
    };
    batch->pieces = count;
    bool overflows = !varies && __builtin_mul_overflow(range->length, count, &batch->bytes);
    for (size_t i = 0; varies && i < count; i++)
        overflows |= __builtin_add_overflow(batch->bytes, range->lengths[i], &batch->bytes);
    return overflows ? too_many_bytes(error) : PYXFER_OK;
}

pyxfer_status batch_from_grid(struct batch *batch, const pyxfer_grid *grid, struct error *error)
{
    size_t count = grid->index_count;
    if (__builtin_mul_overflow(count, grid->field_count, &batch->pieces) ||
        batch->pieces > PYXFER_MAX_PIECES)
        return batch_too_many_pieces(error);
    if (!batch->pieces)
        return PYXFER_OK;
    const uint64_t *columns[] = {grid->local_indexes, grid->remote_indexes};
    if (!copy_columns(batch, columns, 2, count))
        return error_no_memory(error);
    batch->index_count = count;
    for (size_t i = 0; i < grid->field_count; i++) {
        pyxfer_field field = grid->fields[i];
        struct range range = {
            .sides = {{.key = field.local,
                       .base = field.local_base,
                       .stride = field.local_stride,
                       .indexes = batch->numbers},
                      {.key = field.remote,
                       .base = field.remote_base,
                       .stride = field.remote_stride,
                       .indexes = batch->numbers + count}},
            .length = field.length,
            .count = count,
            .first_piece = i * count,
        };
        put_raw(&batch->ranges, &range, sizeof range);
        uint64_t bytes = 0;
        if (__builtin_mul_overflow(field.length, count, &bytes) ||
            __builtin_add_overflow(batch->bytes, bytes, &batch->bytes))
            return too_many_bytes(error);
    }
    return batch->ranges.failed ? error_no_memory(error) : PYXFER_OK;
}

pyxfer_status batch_from_picked(struct batch *batch, pyxfer_picked *picked, struct error *error)
{
    picked->references++;
    batch->picked = picked;
    batch->bytes = picked->bytes;
    batch->pieces = picked->pieces;
    if (picked->ranges.length)
        put_raw(&batch->ranges, picked->ranges.data, picked->ranges.length);
    return batch->ranges.failed ? error_no_memory(error) : PYXFER_OK;
}

void picked_release(pyxfer_picked *picked)
{
    if (!picked || --picked->references)
        return;
    writer_free(&picked->ranges);
    free(picked->numbers);
    free(picked);
}

void ranges_free(struct writer *ranges)
{
    struct range *range = (struct range *)ranges->data;
    for (size_t i = 0; i < ranges->length / sizeof *range; i++) {
        region_release(range[i].sides[LOCAL].region);
        region_release(range[i].sides[REMOTE].region);
    }
    writer_free(ranges);
}

void batch_free(struct batch *batch)
{
    ranges_free(&batch->ranges);
    free(batch->numbers);
    batch->numbers = NULL;
    picked_release(batch->picked);
    batch->picked = NULL;
}

const struct region *batch_unregistered_region(const struct batch *batch, enum side side)
{
    for (size_t i = 0; i < batch_range_count(batch); i++) {
        const struct region *region = batch_ranges(batch)[i].sides[side].region;
        if (region && use_count_is_closed(&region->users))
            return region;
    }
    return NULL;
}
