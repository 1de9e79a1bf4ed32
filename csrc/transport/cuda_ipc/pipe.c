/* The stream is a row of records in a shared-memory ring, in this host's byte order. */
#include "transport/cuda_ipc/pipe.h"

#include "base/clock.h"
#include "base/process.h"
#include "memory/cuda/copier.h"
#include "transport/stream/ring.h"

#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <unistd.h>

#define INPUT_BYTES (64 * KIB)
#define OUTPUT_BYTES (64 * KIB) /* send() takes nothing while the ring refuses this much */

enum record_kind {
    RECORD_BYTES,      /* `count` host bytes follow */
    RECORD_FILLER,     /* stands for `count` bytes that were withdrawn; nothing follows */
    RECORD_REFERENCES, /* `count` references to `region` follow */
};

struct record {
    uint64_t kind, count, region;
};

struct reference {
    uint64_t offset, bytes;
};

struct ipc_pipe {
    struct pipe pipe;
    struct pipe_home *home;
    struct pipe *ring;
    struct ledger *ledger;   /* NULL until the acceptor has its socket */
    struct refusal *refusal; /* NULL for the acceptor */
    bool has_notes;          /* the ledger has more to read */

    struct writer output;
    size_t output_sent;

    struct record record;       /* what is left of the one being received */
    struct reference reference; /* likewise */
    uint64_t records_done;      /* of references */
    struct reader input;
    uint8_t input_buffer[INPUT_BYTES];
};

static struct ipc_pipe *ipc_of(struct pipe *pipe)
{
    return CONTAINER_OF(pipe, struct ipc_pipe, pipe);
}

static int violation(struct ipc_pipe *self, const char *what)
{
    error_set(&self->pipe.error, PYXFER_PEER_LOST, "the peer broke the CUDA IPC protocol: %s",
              what);
    return -1;
}

/* Takes `fd`, even on failure. */
static pyxfer_status open_ledger(struct ipc_pipe *self, int fd, struct error *error)
{
    struct ucred peer;
    socklen_t size = sizeof peer;
    /* Edges suffice, as notes are read until none is left; and room is then told of only once. */
    struct epoll_event event = {.events = EPOLLIN | EPOLLOUT | EPOLLET};
    if (getsockopt(self->ring->fd, SOL_SOCKET, SO_PEERCRED, &peer, &size) ||
        epoll_ctl(self->pipe.fd, EPOLL_CTL_ADD, fd, &event)) {
        error_from_errno(error, "cannot watch the socket for CUDA IPC");
        socket_close(fd);
        return error->status;
    }
    self->ledger = ledger_open(&self->home->lender, fd, peer.pid, error);
    return self->ledger ? PYXFER_OK : error->status;
}

static int exchange_notes(struct ipc_pipe *self)
{
    pyxfer_status status = ledger_exchange(self->ledger, &self->pipe.error);
    self->has_notes = status == PYXFER_PENDING;
    if (status && !self->has_notes)
        return -1;
    return ledger_settle(self->ledger, self->records_done, &self->pipe.error) ? -1 : 0;
}

/* Does what does not depend on the spans. Returns -1 on failure. */
static int catch_up(struct ipc_pipe *self)
{
    return self->has_notes ? exchange_notes(self) : 0;
}

static int ring_failed(struct ipc_pipe *self)
{
    self->pipe.error = self->ring->error;
    return -1;
}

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
            return ring_failed(self);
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

static struct copier *take_copier(struct ipc_pipe *self, const struct memory *memory)
{
    return device_take_copier(self->home->devices, &memory->place, 0, &self->pipe.error);
}

/* Acts as ledger_lend() does. `first` is the first span that the record will refer to. */
static pyxfer_status lend(struct ipc_pipe *self, const struct memory *memory, struct iovec first)
{
    struct error *error = &self->pipe.error;
    const struct lendable *lendable = memory->attachments[self->home->slot];
    if (ledger_has_lent(self->ledger, lendable->id) || ledger_is_blocked(self->ledger))
        return ledger_lend(self->ledger, lendable, error);
    struct lendable sampled = *lendable;
    struct copier *copier = take_copier(self, memory);
    if (!copier)
        return error->status;
    share_take_sample(&sampled.share, copier, first);
    return copier_return(copier, false, error) ? error->status
                                               : ledger_lend(self->ledger, &sampled, error);
}

static int add_references(struct ipc_pipe *self, struct spans *spans)
{
    if (!self->ledger)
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

static ssize_t ipc_send(struct pipe *pipe, struct spans *spans)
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

static int ipc_flush(struct pipe *pipe)
{
    struct ipc_pipe *self = ipc_of(pipe);
    int pushed = push(self);
    if (pushed < 0)
        return -1;
    int flushed = self->ring->ops->flush(self->ring);
    return flushed < 0 ? ring_failed(self) : MIN(pushed, flushed);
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
        return ring_failed(self);
    if (received && !self->ledger &&
        open_ledger(self, ring_take_parcel(self->ring), &self->pipe.error))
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
    pyxfer_status status = ledger_find(self->ledger, self->record.region, &import, error);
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

static ssize_t ipc_receive(struct pipe *pipe, struct spans *spans)
{
    struct ipc_pipe *self = ipc_of(pipe);
    int ready = catch_up(self) < 0 ? -1 : next_record(self);
    if (ready <= 0)
        return ready;
    struct copier *copier = NULL;
    if (spans->on_device && !(copier = take_copier(self, spans->groups->memory)))
        return -1;
    ssize_t received = take_records(self, spans, copier);
    if (copier && copier_return(copier, false, &pipe->error))
        return -1;
    return received < 0 || ledger_settle(self->ledger, self->records_done, &pipe->error) ? -1
                                                                                         : received;
}

/* Whether receive() could go on without more from the ring. */
static bool has_input(const struct ipc_pipe *self)
{
    size_t needed = sizeof self->record;
    if (self->record.count && self->record.kind == RECORD_REFERENCES)
        needed = self->reference.bytes ? 0 : sizeof self->reference;
    else if (self->record.count)
        needed = self->record.kind == RECORD_BYTES;
    return self->input.rest.length >= needed;
}

static int ipc_sleep(struct pipe *pipe, bool sending)
{
    struct ipc_pipe *self = ipc_of(pipe);
    if (self->has_notes || has_input(self))
        return 0;
    /* While a loan waits for its socket, room in the ring is no news. */
    bool waits_for_ledger = !self->ledger || ledger_is_blocked(self->ledger);
    int events =
        self->ring->ops->sleep(self->ring, self->output.length || (sending && !waits_for_ledger));
    return events < 0 ? ring_failed(self) : events;
}

static int ipc_wake(struct pipe *pipe, bool signalled)
{
    struct ipc_pipe *self = ipc_of(pipe);
    struct epoll_event events[2];
    bool ring_signalled = false;
    for (int count = signalled ? epoll_wait(pipe->fd, events, LENGTH(events), 0) : 0; count > 0;)
        *(events[--count].data.ptr ? &ring_signalled : &self->has_notes) = true;
    if (self->ring->ops->wake(self->ring, ring_signalled) < 0)
        return ring_failed(self);
    return catch_up(self);
}

static void ipc_close(struct pipe *pipe)
{
    struct ipc_pipe *self = ipc_of(pipe);
    if (self->refusal && pipe->error.status == PYXFER_DEVICE) {
        pthread_mutex_lock(&self->home->lender.lock);
        *self->refusal = (struct refusal){clock_now(), pipe->error};
        pthread_mutex_unlock(&self->home->lender.lock);
    }
    /* In this order, so that the peer learns the reason before it sees the ring close. */
    if (self->ledger)
        ledger_close(self->ledger, &pipe->error);
    self->ring->ops->close(self->ring);
    socket_close(pipe->fd);
    writer_free(&self->output);
    free(self);
}

static const struct pipe_ops ipc_ops = {
    .send = ipc_send,
    .receive = ipc_receive,
    .flush = ipc_flush,
    .sleep = ipc_sleep,
    .wake = ipc_wake,
    .close = ipc_close,
};

/* Takes the ring, even on failure. */
static struct ipc_pipe *wrap(struct pipe_home *home, struct pipe *ring, struct error *error)
{
    struct ipc_pipe *self = calloc(1, sizeof *self);
    if (!self) {
        ring->ops->close(ring);
        error_no_memory(error);
        return NULL;
    }
    self->pipe = (struct pipe){.ops = &ipc_ops,
                               .fd = socket_own(epoll_create1(EPOLL_CLOEXEC)),
                               .numa_node = -1,
                               .local_name = "gpu",
                               .remote_name = "gpu"};
    self->home = home;
    self->ring = ring;
    self->input.rest.data = self->input_buffer;
    struct epoll_event event = {.events = EPOLLIN, .data.ptr = ring};
    if (self->pipe.fd >= 0 && !epoll_ctl(self->pipe.fd, EPOLL_CTL_ADD, ring->fd, &event))
        return self;
    error_from_errno(error, "cannot watch the ring for CUDA IPC");
    ipc_close(&self->pipe);
    return NULL;
}

pyxfer_status ipc_dial(struct pipe_home *home, const char *name, struct refusal *refusal,
                       struct pipe **pipe, struct error *error)
{
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends))
        return error_from_errno(error, "cannot make a socket for CUDA IPC");
    socket_own(ends[0]);
    struct pipe *ring = NULL;
    pyxfer_status status = ring_dial(name, socket_own(ends[1]), &ring, error);
    socket_close(ends[1]);
    struct ipc_pipe *self = status ? NULL : wrap(home, ring, error);
    if (!self) {
        socket_close(ends[0]);
        return error->status;
    }
    if (open_ledger(self, ends[0], error)) {
        ipc_close(&self->pipe);
        return error->status;
    }
    self->refusal = refusal;
    *pipe = &self->pipe;
    return PYXFER_OK;
}

pyxfer_status ipc_accept(struct pipe_home *home, int listener, struct pipe **pipe,
                         struct error *error)
{
    pyxfer_status status = ring_accept(listener, pipe, error);
    if (status || !*pipe)
        return status;
    struct ipc_pipe *self = wrap(home, *pipe, error);
    *pipe = self ? &self->pipe : NULL;
    return self ? PYXFER_OK : error->status;
}
