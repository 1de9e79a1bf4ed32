/* Sending a slice of GPU memory: sample it, export its regions, check that those are still the
 * pages under it, and then refer to them. */
#include "transport/cuda_ipc/records.h"

#include <string.h>

static const struct shared_region *region_of(const struct ipc_connection *self,
                                             const struct piece_run *run)
{
    return run->memory->registrations[self->home->transport_index];
}

static pyxfer_status take_copy(struct ipc_connection *self, const struct piece_run *run,
                               struct error *error)
{
    return copy_take(self->home->devices, &run->memory->location, &self->outgoing.user,
                     &self->outgoing.copy, error);
}

/* Until one that is not all zeros has gone from this GPU, each region gives a sample. */
static bool needs_sample(struct ipc_connection *self, const struct shared_region *region)
{
    struct ipc_peer *peer = self->peer;
    pthread_mutex_lock(&peer->lock);
    const struct exported *exported = exports_find(peer, region->id);
    bool needs = !(peer->proven_gpus >> region->gpu->ordinal & 1) &&
                 (!exported || (peer->token && !exported->is_sampled));
    pthread_mutex_unlock(&peer->lock);
    return needs;
}

static pyxfer_status take_sample(struct ipc_connection *self, const struct piece_run *run,
                                 struct error *error)
{
    struct sample *sample = &self->preparation.sample;
    if (!self->outgoing.copy) {
        pyxfer_status status = take_copy(self, run, error);
        if (status)
            return status;
        *sample = (struct sample){.offset = piece_offset(run, 0),
                                  .length = MIN(piece_length(run, 0), sizeof sample->bytes)};
        struct copy *copy = self->outgoing.copy;
        copy_add(copy, (struct copy_end){.address = (uintptr_t)copy_buffer(copy)}, copy_end_of(run),
                 1, (uint32_t)sample->length);
        copy_start(copy);
    }
    pyxfer_status status = copy_poll(self->outgoing.copy, error);
    if (status)
        return status;
    memcpy(sample->bytes, copy_buffer(self->outgoing.copy), sample->length);
    memcpy(sample->uuid, run->memory->location.uuid, sizeof sample->uuid);
    own_copy_drop(&self->outgoing);
    self->preparation.is_sampling = false;
    self->preparation.has_sample = true;
    return PYXFER_OK;
}

/* Needs the peer's lock, as do the next few. Gives OK once the peer has all that it needs to map.
 */
static pyxfer_status export_all(struct ipc_connection *self, const struct piece_cursor *pieces,
                                struct error *error)
{
    struct ipc_peer *peer = self->peer;
    pyxfer_status status = PYXFER_OK;
    for (const struct piece_run *run = pieces->end; run-- > pieces->run;) {
        if (run > pieces->run && run[-1].memory == run->memory)
            continue;
        struct exported *exported = exports_want(peer, region_of(self, run), true);
        if (!exported)
            return error_no_memory(error);
        if (run == pieces->run && self->preparation.has_sample && !peer->token &&
            exported->state == EXPORT_WANTED) {
            exported->sample = self->preparation.sample;
            exported->sampled_for = peer->records_sent;
        }
        status = exported->state == EXPORT_SENT ? status : PYXFER_PENDING;
    }
    return status;
}

/* Gives OK once the pages that were exported are known to be those under the pieces now. */
static pyxfer_status check_pages(struct ipc_connection *self, const struct piece_cursor *pieces,
                                 struct error *error)
{
    struct piece_cursor *unchecked = &self->preparation.unchecked;
    pyxfer_status status = self->outgoing.copy ? copy_poll(self->outgoing.copy, error) : PYXFER_OK;
    if (status != PYXFER_PENDING && self->outgoing.copy)
        own_copy_drop(&self->outgoing);
    if (status == PYXFER_STALE) {
        *unchecked = *pieces;
        return PYXFER_PENDING; /* and the next call exports the new pages */
    }
    if (status || !unchecked->bytes || (status = take_copy(self, pieces->run, error)))
        return status;
    struct copy *copy = self->outgoing.copy;
    while (unchecked->bytes && copy_pieces_left(copy)) {
        struct piece_run next = pieces_peek(unchecked, copy_pieces_left(copy), UINT64_MAX);
        struct copy_end end = copy_end_of(&next);
        end.pages = exports_find(self->peer, region_of(self, &next)->id)->pages;
        copy_add_check(copy, end, next.count, next.length);
        pieces_advance(unchecked, next.count, next.length);
    }
    copy_start(copy);
    return PYXFER_PENDING;
}

/* The run lies in one part. */
static void add_references(struct ipc_connection *self, const struct piece_run *run,
                           const struct export_part *part)
{
    if (self->peer->token && !run->lengths) {
        unaligned_u64 *out =
            (void *)ipc_add_record(self, (struct record){RECORD_OFFSETS, run->count, part->id},
                                   (1 + run->count) * sizeof *out);
        if (out) {
            *out = run->length;
            pieces_locate(run, -part->offset, out + 1);
        }
        return;
    }
    uint8_t *out = ipc_add_record(self, (struct record){RECORD_REFERENCES, run->count, part->id},
                                  run->count * sizeof(struct reference));
    for (size_t i = 0; out && i < run->count; i++) {
        struct reference reference = {piece_offset(run, i) - part->offset, piece_length(run, i)};
        out = mempcpy(out, &reference, sizeof reference);
    }
}

static const struct export_part *part_holding(const struct exported *exported, uint64_t offset,
                                              uint64_t length)
{
    for (size_t i = 0; i < exported->part_count; i++) {
        const struct export_part *part = &exported->parts[i];
        if (offset - part->offset < part->length &&
            length <= part->length - (offset - part->offset))
            return part;
    }
    return NULL;
}

/* Returns how many records it has added, or 0 if a piece lies in a hole. */
static size_t add_run(struct ipc_connection *self, const struct piece_run *run)
{
    const struct exported *exported = exports_find(self->peer, region_of(self, run)->id);
    const struct export_part *part = part_holding(exported, 0, exported->region.length);
    if (part) {
        add_references(self, run, part);
        return 1;
    }
    for (size_t i = 0; i < run->count; i++) {
        struct piece_run piece = piece_at(run->memory, piece_offset(run, i), piece_length(run, i));
        if (!(part = part_holding(exported, piece.base, piece.length)))
            return 0;
        add_references(self, &piece, part);
    }
    return run->count;
}

static void add_sample(struct ipc_connection *self, const struct shared_region *region)
{
    static const uint8_t zeros[sizeof self->sample.bytes];
    struct ipc_peer *peer = self->peer;
    struct exported *exported = exports_find(peer, region->id);
    const struct sample *sample = &self->preparation.sample;
    exported->is_sampled = true;
    if (!part_holding(exported, 0, region->length))
        return;
    if (peer->token) {
        ipc_add_record(self, (struct record){RECORD_SAMPLE, 1, 0}, 0);
        put_raw(&self->output, sample, sizeof *sample);
    }
    if (memcmp(sample->bytes, zeros, sizeof zeros) != 0)
        peer->proven_gpus |= UINT64_C(1) << region->gpu->ordinal;
}

/* All or nothing: a revocation counts these records, and must not wait for some that never come. */
static pyxfer_status add_slice(struct ipc_connection *self, struct bytes frame,
                               const struct piece_cursor *pieces, struct error *error)
{
    size_t before = self->output.length, records = 0;
    ipc_add_record(self, (struct record){RECORD_BYTES, frame.length, 0}, 0);
    put_raw(&self->output, frame.data, frame.length);
    if (self->preparation.has_sample)
        add_sample(self, region_of(self, pieces->run));
    for (const struct piece_run *run = pieces->run; run < pieces->end; run++) {
        size_t added = add_run(self, run);
        if (!added) {
            self->output.length = before;
            return error_set(error, PYXFER_DEVICE_ERROR, "the registered memory is not all mapped");
        }
        records += added;
    }
    self->peer->records_sent += records;
    return PYXFER_OK;
}

static pyxfer_status begin(struct ipc_connection *self, const struct piece_cursor *pieces,
                           struct error *error)
{
    self->preparation = (struct preparation){.has_begun = true};
    for (const struct piece_run *run = pieces->run; run < pieces->end; run++) {
        if (!region_of(self, run) || !run->memory->location.shareable)
            return error_set(error, PYXFER_NO_PATH, "this GPU memory cannot be shared");
        self->preparation.needs_check |= device_is_remappable(run->memory);
    }
    self->preparation.unchecked = *pieces;
    self->preparation.is_sampling = needs_sample(self, region_of(self, pieces->run));
    return PYXFER_OK;
}

static pyxfer_status send_slice(struct ipc_connection *self, struct bytes frame,
                                const struct piece_cursor *pieces, struct error *error)
{
    struct ipc_peer *peer = self->peer;
    pyxfer_status status = self->preparation.has_begun ? PYXFER_OK : begin(self, pieces, error);
    if (status ||
        (self->preparation.is_sampling && (status = take_sample(self, pieces->run, error))))
        return status;
    pthread_mutex_lock(&peer->lock);
    if (peer->failure.status) {
        self->connection.error = peer->failure;
        status = PYXFER_PENDING;
    } else if ((status = export_all(self, pieces, error))) {
        own_copy_drop(&self->outgoing); /* a check of other pages is of no use */
        self->preparation.unchecked = *pieces;
    } else if (!self->preparation.needs_check || !(status = check_pages(self, pieces, error))) {
        status = add_slice(self, frame, pieces, error);
    }
    pthread_mutex_unlock(&peer->lock);
    return status;
}

int ipc_send_gpu(struct connection *connection, struct bytes frame,
                 const struct piece_cursor *pieces, struct error *refusal)
{
    struct ipc_connection *self = ipc_of(connection);
    if (!pieces) {
        if (self->outgoing.copy && !copy_cancel(self->outgoing.copy))
            return 0;
        own_copy_drop(&self->outgoing);
        self->preparation.has_begun = false;
        return 1;
    }
    int room = ipc_admit(connection) < 0 ? -1 : ipc_make_room(self);
    if (room <= 0)
        return room;
    struct error error;
    pyxfer_status status = send_slice(self, frame, pieces, &error);
    if (status && status != PYXFER_PENDING)
        *refusal = error;
    return connection->error.status || (self->output.failed && ipc_make_room(self) < 0) ? -1
                                                                                        : !status;
}
