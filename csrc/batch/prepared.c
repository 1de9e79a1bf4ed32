/* Turning descriptors into runs, each of which lies in one region of a snapshot. */
#include "batch/prepared.h"

#include <inttypes.h>

struct builder {
    const pyxfer_snapshot *snapshot;
    uint64_t kind, pieces;
    struct writer out; /* a pyxfer_prepared */
    pyxfer_run *last;
};

static bool has_label(const pyxfer_snapshot_entry *entry, uint64_t kind, uint64_t device)
{
    return entry->kind == kind && entry->device == device;
}

pyxfer_status snapshot_index(pyxfer_snapshot *snapshot, struct error *error)
{
    if (snapshot->count > PYXFER_MAX_REGIONS)
        return error_set(error, PYXFER_LIMIT, "an engine holds at most %d regions",
                         PYXFER_MAX_REGIONS);
    uint32_t *furthest = snapshot->furthest;
    for (uint32_t i = 0; i < snapshot->count; i++) {
        const pyxfer_snapshot_entry *entry = &snapshot->entries[i];
        const pyxfer_snapshot_entry *before = i ? &snapshot->entries[furthest[i - 1]] : NULL;
        bool is_inside = before && has_label(before, entry->kind, entry->device) &&
                         before->address + before->length >= entry->address + entry->length;
        furthest[i] = is_inside ? furthest[i - 1] : i;
        snapshot->newest_key = MAX(snapshot->newest_key, entry->key);
    }
    return PYXFER_OK;
}

static bool holds(const pyxfer_snapshot_entry *entry, uint64_t address, uint64_t length)
{
    uint64_t offset = address - entry->address;
    return offset < entry->length && length <= entry->length - offset;
}

/* The outermost, as short-lived registrations tend to lie inside long-lived ones. */
static const pyxfer_snapshot_entry *find_entry(const struct builder *builder, uint64_t device,
                                               uint64_t address, uint64_t length)
{
    const pyxfer_snapshot_entry *entries = builder->snapshot->entries;
    size_t low = 0, high = builder->snapshot->count;
    while (low < high) {
        const pyxfer_snapshot_entry *middle = &entries[(low + high) / 2];
        bool is_after = middle->kind != builder->kind ? middle->kind > builder->kind
                        : middle->device != device    ? middle->device > device
                                                      : middle->address > address;
        if (is_after)
            high = (low + high) / 2;
        else
            low = (low + high) / 2 + 1;
    }
    const pyxfer_snapshot_entry *found =
        low ? &entries[builder->snapshot->furthest[low - 1]] : NULL;
    return found && has_label(found, builder->kind, device) && holds(found, address, length) ? found
                                                                                             : NULL;
}

/* Lists of single pieces are mostly regular, and so become a run for each layer. */
static bool extend_last(struct builder *builder, uint64_t device, uint64_t address, uint64_t length)
{
    pyxfer_run *last = builder->last;
    if (!last || !length || last->length != length || address <= last->address)
        return false;
    const pyxfer_snapshot_entry *entry = &builder->snapshot->entries[last->entry];
    uint64_t count = builder->pieces - last->first;
    if (entry->device != device || !holds(entry, address, length) ||
        (count > 1 && address != last->address + count * last->stride))
        return false;
    if (count == 1)
        last->stride = address - last->address;
    builder->pieces++;
    return true;
}

static pyxfer_status add_row(struct builder *builder, const uint64_t *row, uint64_t stride,
                             uint64_t count, struct error *error)
{
    uint64_t address = row[0], length = row[1], device = row[2], reach = 0;
    if (count == 1 && extend_last(builder, device, address, length))
        return PYXFER_OK;
    if (count > (uint64_t)INT64_MAX - builder->pieces)
        return error_set(error, PYXFER_INVALID, "the list has more than 2^63 pieces");
    if (count && (__builtin_mul_overflow(count - 1, stride, &reach) || reach > ~address))
        return error_set(error, PYXFER_INVALID, "its pieces go past the address 2^64");
    while (count) {
        pyxfer_run run = {builder->pieces, address, length, stride, 0, 0, 0};
        uint64_t taken = count;
        if (length) {
            const pyxfer_snapshot_entry *entry = find_entry(builder, device, address, length);
            if (!entry)
                return error_set(error, PYXFER_NOT_FOUND,
                                 "the %" PRIu64 " bytes at 0x%" PRIx64 " of device %" PRIu64
                                 " lie in no one registration",
                                 length, address, device);
            run.key = entry->key;
            run.offset = address - entry->address;
            run.entry = (uint64_t)(entry - builder->snapshot->entries);
            if (stride)
                taken = MIN(count, (entry->length - run.offset - length) / stride + 1);
        }
        if (!(builder->last = writer_extend(&builder->out, sizeof run)))
            return error_no_memory(error);
        *builder->last = run;
        builder->pieces += taken;
        address += taken * stride;
        count -= taken;
    }
    return PYXFER_OK;
}

static pyxfer_status add_rows(struct builder *builder, const pyxfer_descriptors *descriptors,
                              struct error *error)
{
    bool is_strided = descriptors->columns == 5;
    for (size_t i = 0; i < descriptors->count; i++) {
        const uint64_t *row = descriptors->rows + i * descriptors->columns;
        if (add_row(builder, row, is_strided ? row[3] : 0, is_strided ? row[4] : 1, error))
            return error_set(error, error->status, "descriptor %zu: %s", i, error->message);
    }
    return PYXFER_OK;
}

pyxfer_status prepared_new(const pyxfer_descriptors *descriptors, const pyxfer_snapshot *snapshot,
                           pyxfer_prepared **prepared, struct error *error)
{
    struct builder builder = {.snapshot = snapshot, .kind = descriptors->kind};
    if (!writer_extend(&builder.out, sizeof **prepared))
        return error_no_memory(error);
    if (add_rows(&builder, descriptors, error)) {
        writer_free(&builder.out);
        return error->status;
    }
    *prepared = (pyxfer_prepared *)builder.out.data;
    **prepared = (pyxfer_prepared){
        .pieces = builder.pieces,
        .newest_key = descriptors->are_offsets ? 0 : snapshot->newest_key,
        .run_count = (builder.out.length - sizeof **prepared) / sizeof(pyxfer_run),
        .runs = (pyxfer_run *)(*prepared + 1),
    };
    return PYXFER_OK;
}
