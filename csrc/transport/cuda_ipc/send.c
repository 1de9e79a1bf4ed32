#include "transport/cuda_ipc/records.h"

#include <string.h>

#define OUTPUT_BYTES (64 * KIB) /* send() takes nothing while the ring refuses this much */

/* Moves output into the ring. Returns 1 when none is left, 0, or -1. */
static int push(struct ipc_pipe *self)
{
    struct writer *output = &self->output;
    if (output->failed) {
        error_no_memory(&self->pipe.error);
        return -1;
    }
    if (self->output_sent < output->length) {
        struct iovec rest = {output->data + self->output_sent, output->length - self->output_sent};
        struct spans spans = spans_of(&rest);
        ssize_t sent = self->ring->ops->send(self->ring, &spans);
        if (sent < 0)
            return ipc_ring_failed(self);
        self->output_sent += (size_t)sent;
    }
    if (self->output_sent < output->length)
        return 0;
    self->output_sent = output->length = 0;
    return 1;
}

/* Adds a record, and returns the room for what follows it; NULL if there is no memory. */
static uint8_t *add_record(struct ipc_pipe *self, struct record record, size_t following)
{
    put_raw(&self->output, &record, sizeof record);
    return following ? writer_extend(&self->output, following) : NULL;
}

/* Acts as account_lend() does. `first` is the first span that the record will refer to. */
static pyxfer_status lend(struct ipc_pipe *self, const struct memory *memory, struct iovec first)
{
    struct error *error = &self->pipe.error;
    struct account *account = self->ledger.account;
    const struct lendable *lendable = memory->attachments[self->home->slot];
    if (ledger_check_open(&self->ledger, error))
        return error->status;
    if (account->blocked || account_has_lent(account, lendable->id))
        return account_lend(account, lendable, error);
    struct lendable sampled = *lendable;
    struct copier *copier = device_take_copier(self->home->devices, &memory->place, 0, error);
    if (!copier)
        return error->status;
    share_take_sample(&sampled.share, copier, first);
    return copier_return(copier, false, error) ? error->status
                                               : account_lend(account, &sampled, error);
}

static int add_references(struct ipc_pipe *self, struct spans *spans)
{
    if (!self->ledger.account)
        return 0;
    for (const struct span_group *group = spans->groups; spans->count; group++) {
        if (group->end <= spans->next)
            continue;
        const struct lendable *lendable = group->memory->attachments[self->home->slot];
        if (!lendable || !group->memory->place.shareable) {
            error_set(&self->pipe.error, PYXFER_NO_PATH, "this GPU memory cannot be shared");
            return -1;
        }
        pyxfer_status status = lend(self, group->memory, *spans->next);
        if (status)
            return status == PYXFER_PENDING ? 0 : -1;
        size_t count = MIN((size_t)(group->end - spans->next), spans->count);
        uint8_t *out = add_record(self, (struct record){RECORD_REFERENCES, count, lendable->id},
                                  count * sizeof(struct reference));
        for (; out && count; count--, spans->count--, spans->next++) {
            struct reference reference = {
                (uint64_t)((char *)spans->next->iov_base - group->memory->address),
                spans->next->iov_len};
            out = mempcpy(out, &reference, sizeof reference);
            spans->bytes -= reference.bytes;
        }
    }
    return 0;
}

ssize_t ipc_send(struct pipe *pipe, struct spans *spans)
{
    struct ipc_pipe *self = ipc_of(pipe);
    int room = self->output.length < OUTPUT_BYTES ? 1 : push(self);
    if (room <= 0 || !spans->bytes)
        return MIN(room, 0);
    size_t before = spans->bytes;
    if (spans->on_device) {
        if (add_references(self, spans) < 0)
            return -1;
    } else if (spans->filler) {
        add_record(self, (struct record){RECORD_FILLER, before, 0}, 0);
        spans_skip(spans, before);
    } else {
        size_t bytes = MIN(before, OUTPUT_BYTES);
        uint8_t *out = add_record(self, (struct record){RECORD_BYTES, bytes, 0}, bytes);
        if (out)
            host_gather(spans, out, bytes);
    }
    return self->output.failed ? push(self) : (ssize_t)(before - spans->bytes);
}

int ipc_flush(struct pipe *pipe)
{
    struct ipc_pipe *self = ipc_of(pipe);
    int pushed = push(self);
    if (pushed < 0)
        return -1;
    int flushed = self->ring->ops->flush(self->ring);
    return flushed < 0 ? ipc_ring_failed(self) : MIN(pushed, flushed);
}
