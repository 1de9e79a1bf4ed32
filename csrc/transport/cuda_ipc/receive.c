#include "transport/cuda_ipc/records.h"

#include <string.h>

static int violation(struct ipc_connection *self, const char *what)
{
    ipc_violation(&self->connection.error, what);
    return -1;
}

/* Returns 1 when the input holds `bytes`, 0, or -1. */
static int pull(struct ipc_connection *self, size_t bytes)
{
    struct bytes *rest = &self->input.rest;
    if (rest->length >= bytes)
        return 1;
    rest->data = memmove(self->input_buffer, rest->data, rest->length);
    struct iovec room = {self->input_buffer + rest->length, INPUT_BYTES - rest->length};
    struct spans spans = spans_of(&room);
    ssize_t received = self->ring->ops->receive(self->ring, &spans);
    if (received < 0)
        return ipc_ring_failed(self);
    rest->length += (size_t)received;
    return rest->length >= bytes;
}

static void count_records(struct ipc_connection *self, uint64_t done)
{
    self->records_done = done;
    if (self->is_admitted)
        self->peer->records_done = done;
}

/* The bytes of the next record, up to its count of things. */
static size_t head_bytes(const struct ipc_connection *self)
{
    uint64_t kind = RECORD_BYTES;
    if (self->input.rest.length >= sizeof kind)
        memcpy(&kind, self->input.rest.data, sizeof kind);
    return sizeof self->record + (kind == RECORD_OFFSETS  ? sizeof self->length
                                  : kind == RECORD_SAMPLE ? sizeof self->sample
                                                          : 0);
}

/* Returns 1 when some of a record is at hand, 0, or -1. */
static int next_record(struct ipc_connection *self)
{
    struct record *record = &self->record;
    while (!record->count) {
        int ready = pull(self, sizeof *record);
        if (ready <= 0 || (ready = pull(self, head_bytes(self))) <= 0)
            return ready;
        get_raw(&self->input, record, sizeof *record);
        self->length = record->kind == RECORD_OFFSETS ? get_u64(&self->input) : 1;
        if (!record->count || record->kind > RECORD_SAMPLE || self->length - 1 >= UINT32_MAX)
            return violation(self, "a malformed record");
        if (record->kind == RECORD_HELLO) {
            self->token = record->region;
            count_records(self, record->count - 1);
        } else if (record->kind == RECORD_SAMPLE) {
            get_raw(&self->input, &self->sample, sizeof self->sample);
        }
        record->count = record->kind < RECORD_HELLO ? record->count : 0;
    }
    return 1;
}

static size_t reference_bytes(const struct ipc_connection *self)
{
    return self->record.kind == RECORD_OFFSETS ? sizeof(uint64_t) : sizeof self->reference;
}

static int next_reference(struct ipc_connection *self)
{
    if (self->reference.bytes)
        return 1;
    int ready = pull(self, reference_bytes(self));
    if (ready <= 0)
        return ready;
    self->reference.bytes = self->length;
    get_raw(&self->input, &self->reference, reference_bytes(self));
    return self->reference.bytes ? 1 : violation(self, "an empty reference");
}

void ipc_drop_source(struct ipc_connection *self)
{
    if (self->source)
        self->source->users--;
    self->source = NULL;
}

static void finish_references(struct ipc_connection *self, uint64_t count)
{
    if ((self->record.count -= count))
        return;
    ipc_drop_source(self);
    self->sample.length = 0;
    count_records(self, self->records_done + 1);
}

static void consume_reference(struct ipc_connection *self, uint64_t bytes)
{
    self->reference.offset += bytes;
    if (!(self->reference.bytes -= bytes))
        finish_references(self, 1);
}

/* ------------------------------------------------------------------------------ host memory */

/* These three take from the current record, and return 1 for progress, 0, or -1. */
static int discard_reference(struct ipc_connection *self, struct spans *spans)
{
    int ready = next_reference(self);
    if (ready <= 0)
        return ready;
    size_t bytes = MIN(self->reference.bytes, spans->bytes);
    spans_skip(spans, bytes);
    consume_reference(self, bytes);
    return 1;
}

static int take_padding(struct ipc_connection *self, struct spans *spans)
{
    size_t bytes = MIN(self->record.count, spans->bytes);
    spans_skip(spans, bytes);
    self->record.count -= bytes;
    return 1;
}

static int take_bytes(struct ipc_connection *self, struct spans *spans)
{
    int ready = pull(self, 1);
    if (ready <= 0)
        return ready;
    size_t bytes = MIN(MIN(self->record.count, spans->bytes), self->input.rest.length);
    host_scatter(spans, reader_take(&self->input, bytes), bytes);
    self->record.count -= bytes;
    return 1;
}

ssize_t ipc_receive(struct connection *connection, struct spans *spans)
{
    struct ipc_connection *self = ipc_of(connection);
    if (spans->is_padding) {
        own_copy_drop(&self->incoming);
        ipc_drop_source(self);
    }
    size_t before = spans->bytes;
    int progress = 1;
    while (spans->bytes && progress > 0 && (progress = next_record(self)) > 0) {
        if (self->record.kind == RECORD_BYTES)
            progress = take_bytes(self, spans);
        else if (!spans->is_padding)
            progress = violation(self, "GPU memory in place of a frame");
        else if (self->record.kind == RECORD_PADDING)
            progress = take_padding(self, spans);
        else
            progress = discard_reference(self, spans);
    }
    return progress < 0 ? -1 : (ssize_t)(before - spans->bytes);
}

bool ipc_has_input(const struct ipc_connection *self)
{
    size_t needed = head_bytes(self);
    if (self->record.count && self->record.kind >= RECORD_REFERENCES)
        needed = self->reference.bytes ? 0 : reference_bytes(self);
    else if (self->record.count)
        needed = self->record.kind == RECORD_BYTES;
    return self->input.rest.length >= needed;
}

/* ------------------------------------------------------------------------------- GPU memory */

/* Checks that `gpu`, if it is not their own, reads the sampled bytes right. */
static pyxfer_status compare_sample(struct ipc_connection *self, const struct gpu *gpu,
                                    struct error *error)
{
    const struct sample *sample = &self->sample;
    uint64_t length = MIN(sample->length, sizeof sample->bytes),
             size = self->source->import.share.length;
    if (!length || !memcmp(sample->uuid, gpu->location.uuid, sizeof sample->uuid))
        return PYXFER_OK;
    if (sample->offset > size || length > size - sample->offset)
        return error_set(error, PYXFER_INVALID, "the peer sampled bytes outside its own region");
    struct own_copy *own = &self->incoming;
    if (!own->copy) {
        pyxfer_status status =
            copy_take(self->home->devices, &gpu->location, &own->user, &own->copy, error);
        if (status)
            return status;
        copy_count_in(own->copy, &self->source->users);
        copy_add(
            own->copy, (struct copy_end){.address = (uintptr_t)copy_buffer(own->copy)},
            (struct copy_end){.address = self->source->addresses[gpu->ordinal] + sample->offset}, 1,
            (uint32_t)length);
        copy_start(own->copy);
    }
    pyxfer_status status = copy_poll(own->copy, error);
    if (status)
        return status;
    bool is_same = !memcmp(copy_buffer(own->copy), sample->bytes, length);
    own_copy_drop(own);
    return is_same ? PYXFER_OK
                   : error_set(error, PYXFER_DEVICE_ERROR,
                               "GPU %s reads wrong bytes from the peer's GPU: check the host's "
                               "IOMMU and PCIe ACS settings",
                               gpu->location.pci);
}

/* Gives OK once the record's memory is mapped for the GPU, and can be trusted. */
static pyxfer_status find_source(struct ipc_connection *self, const struct gpu *gpu,
                                 struct error *error)
{
    pyxfer_status status = PYXFER_OK;
    if (self->source && !self->source->addresses[gpu->ordinal])
        return ipc_violation(error, "a record that runs on into another slice");
    if (!self->source) {
        if ((status = imports_use(self->peer, self->record.region, gpu, &self->source, error)))
            return status;
        const struct import *import = &self->source->import;
        if (import->share.sample.length && import->sampled_for == self->records_done)
            self->sample = import->share.sample;
    }
    if (!(status = compare_sample(self, gpu, error)))
        self->sample.length = 0;
    return status;
}

/* Lists as many references as are at hand and as long as their pieces, or else part of one. */
static int list_references(struct ipc_connection *self, struct gpu_intake *intake,
                           CUdeviceptr address)
{
    struct copy *copy = intake->copy;
    bool is_indexed = self->record.kind == RECORD_OFFSETS && !self->reference.bytes;
    int ready = is_indexed ? pull(self, sizeof(uint64_t)) : next_reference(self);
    if (ready <= 0)
        return ready;
    size_t most =
        is_indexed ? MIN(self->record.count, self->input.rest.length / sizeof(uint64_t)) : 1;
    struct piece_run to =
        pieces_peek(&intake->pieces, MIN(most, copy_pieces_left(copy)), copy_bytes_left(copy));
    struct piece_run from = {.stride = 1, .count = to.count, .length = to.length};
    if ((is_indexed &= to.length == self->length)) {
        from.indexes = (const void *)reader_take(&self->input, to.count * sizeof(uint64_t));
    } else {
        next_reference(self);
        from =
            piece_at(NULL, self->reference.offset, (uint32_t)MIN(self->reference.bytes, to.length));
    }
    if (!pieces_fit(&from, self->source->import.share.length))
        return violation(self, "a reference outside the region that it exported");
    copy_add(copy, copy_end_of(&to), (struct copy_end){address, &from, NULL}, from.count,
             from.length);
    pieces_advance(&intake->pieces, from.count, from.length);
    if (is_indexed)
        finish_references(self, from.count);
    else
        consume_reference(self, from.length);
    return 1;
}

static int take_references(struct ipc_connection *self, struct gpu_intake *intake,
                           const struct gpu *gpu)
{
    pyxfer_status status = find_source(self, gpu, &self->connection.error);
    intake->awaits_gpu = status == PYXFER_PENDING;
    if (status)
        return intake->awaits_gpu ? 0 : -1;
    if (!gpu_intake_take_copy(intake))
        return 0;
    copy_count_in(intake->copy, &self->source->users);
    int progress = 1;
    for (CUdeviceptr address = self->source->addresses[gpu->ordinal];
         progress > 0 && self->record.count && intake->pieces.bytes && !gpu_intake_is_full(intake);)
        progress = list_references(self, intake, address);
    return progress;
}

ssize_t ipc_receive_gpu(struct connection *connection, struct gpu_intake *intake)
{
    struct ipc_connection *self = ipc_of(connection);
    const struct gpu *gpu = gpu_in(&intake->pieces.run->memory->location);
    if (!gpu)
        error_set(&connection->error, PYXFER_CLOSED,
                  "the CUDA driver has shut down in this process");
    uint64_t before = intake->pieces.bytes;
    int progress = !gpu || ipc_admit(connection) < 0 ? -1 : 1;
    while (progress > 0 && intake->pieces.bytes && !gpu_intake_is_full(intake) &&
           (progress = next_record(self)) > 0) {
        if (self->record.kind == RECORD_BYTES)
            progress = violation(self, "host bytes in place of GPU memory");
        else if (self->record.kind == RECORD_PADDING)
            self->record.count -= pieces_skip(&intake->pieces, SIZE_MAX, self->record.count);
        else
            progress = take_references(self, intake, gpu);
    }
    return progress < 0 ? -1 : (ssize_t)(before - intake->pieces.bytes);
}
