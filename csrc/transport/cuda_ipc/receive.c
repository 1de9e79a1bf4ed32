#include "transport/cuda_ipc/records.h"
#include "transport/stream/ring.h"

#include <string.h>

static int violation(struct ipc_pipe *self, const char *what)
{
    ipc_violation(&self->pipe.error, what);
    return -1;
}

/* Returns 1 when the input holds `bytes`, 0, or -1. */
static int pull(struct ipc_pipe *self, size_t bytes)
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
    if (received && !self->ledger.account &&
        ipc_open_ledger(self, ring_take_parcel(self->ring), &self->pipe.error))
        return -1;
    rest->length += (size_t)received;
    return rest->length >= bytes;
}

/* Returns 1 when some of a record is at hand, 0, or -1. */
static int next_record(struct ipc_pipe *self)
{
    if (self->record.count)
        return 1;
    int ready = pull(self, sizeof self->record);
    if (ready <= 0)
        return ready;
    get_raw(&self->input, &self->record, sizeof self->record);
    return self->record.count && self->record.kind <= RECORD_REFERENCES
               ? 1
               : violation(self, "a malformed record");
}

static int next_reference(struct ipc_pipe *self)
{
    if (self->reference.bytes)
        return 1;
    int ready = pull(self, sizeof self->reference);
    if (ready <= 0)
        return ready;
    get_raw(&self->input, &self->reference, sizeof self->reference);
    return self->reference.bytes ? 1 : violation(self, "an empty reference");
}

/* Where a region that was lent appears to the copier's GPU. */
struct source {
    CUdeviceptr address;
    uint64_t length;
};

static int find_source(struct ipc_pipe *self, struct copier *copier, struct source *source)
{
    struct import *import = NULL;
    struct error *error = &self->pipe.error;
    pyxfer_status status = ledger_find(&self->ledger, self->record.region, &import, error);
    if (status)
        return status == PYXFER_PENDING ? 0 : -1;
    source->length = import->share.length;
    bool checks = !import->spans[copier->gpu->ordinal] && import->sampled_for == self->records_done;
    if (import_address(import, copier->gpu, &source->address, error))
        return -1;
    return checks && import_check_sample(import, copier, source->address, error) ? -1 : 1;
}

/* These three take from the current record, and return 1 for progress, 0, or -1. This one copies
 * into the spans, or without a copier discards. */
static int take_references(struct ipc_pipe *self, struct spans *spans, struct copier *copier)
{
    struct source source = {0};
    struct reference *reference = &self->reference;
    int ready = copier ? find_source(self, copier, &source) : 1;
    while (ready > 0 && spans->bytes && self->record.count && (ready = next_reference(self)) > 0) {
        size_t bytes = MIN(reference->bytes, spans->next->iov_len);
        if (copier &&
            (reference->offset > source.length || bytes > source.length - reference->offset))
            return violation(self, "a reference outside the region that it lent");
        if (copier)
            copier_add(copier, (uintptr_t)spans->next->iov_base, source.address + reference->offset,
                       bytes);
        spans_skip(spans, bytes);
        reference->offset += bytes;
        reference->bytes -= bytes;
        self->record.count -= !reference->bytes;
    }
    self->records_done += !self->record.count;
    return ready;
}

static int take_filler(struct ipc_pipe *self, struct spans *spans)
{
    size_t bytes = MIN(self->record.count, spans->bytes);
    spans_skip(spans, bytes);
    self->record.count -= bytes;
    return 1;
}

static int take_bytes(struct ipc_pipe *self, struct spans *spans)
{
    if (spans->on_device)
        return violation(self, "host bytes in place of GPU memory");
    int ready = pull(self, 1);
    if (ready <= 0)
        return ready;
    size_t bytes = MIN(MIN(self->record.count, spans->bytes), self->input.rest.length);
    host_scatter(spans, reader_take(&self->input, bytes), bytes);
    self->record.count -= bytes;
    return 1;
}

static ssize_t take_records(struct ipc_pipe *self, struct spans *spans, struct copier *copier)
{
    size_t before = spans->bytes;
    int progress = 1;
    while (spans->bytes && progress > 0 && (progress = next_record(self)) > 0) {
        if (self->record.kind == RECORD_BYTES)
            progress = take_bytes(self, spans);
        else if (!spans->on_device && !spans->filler)
            progress = violation(self, "GPU memory in place of a frame");
        else if (self->record.kind == RECORD_FILLER)
            progress = take_filler(self, spans);
        else
            progress = take_references(self, spans, copier);
    }
    return progress < 0 ? -1 : (ssize_t)(before - spans->bytes);
}

ssize_t ipc_receive(struct pipe *pipe, struct spans *spans)
{
    struct ipc_pipe *self = ipc_of(pipe);
    int ready = ipc_catch_up(self) < 0 ? -1 : next_record(self);
    if (ready <= 0)
        return ready;
    struct copier *copier = NULL;
    if (spans->on_device &&
        !(copier = device_take_copier(self->home->devices, &spans->groups->memory->place, 0,
                                      &pipe->error)))
        return -1;
    ssize_t received = take_records(self, spans, copier);
    if (copier && copier_return(copier, false, &pipe->error))
        return -1;
    return received < 0 || ledger_settle(&self->ledger, self->records_done, &pipe->error)
               ? -1
               : received;
}

bool ipc_has_input(const struct ipc_pipe *self)
{
    size_t needed = sizeof self->record;
    if (self->record.count && self->record.kind == RECORD_REFERENCES)
        needed = self->reference.bytes ? 0 : sizeof self->reference;
    else if (self->record.count)
        needed = self->record.kind == RECORD_BYTES;
    return self->input.rest.length >= needed;
}
