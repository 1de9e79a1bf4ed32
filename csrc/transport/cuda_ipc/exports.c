/* The export table: which of this engine's regions a peer may have mapped. */
#include "transport/cuda_ipc/peer.h"

#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

struct exported *exports_find(const struct ipc_peer *peer, uint64_t region_id)
{
    return MAP_FIND(&peer->export_index, region_id, struct exported, region_id);
}

struct exported *exports_want(struct ipc_peer *peer, const struct shared_region *region,
                              bool is_urgent)
{
    struct exported *exported = exports_find(peer, region->id);
    if (exported && exported->state == EXPORT_SENT && exported->pages->is_stale) {
        exports_revoke(peer, exported);
        exported = NULL;
    }
    if (!exported) {
        if (!(exported = calloc(1, sizeof *exported)))
            return NULL;
        exported->region_id = region->id;
        exported->region = *region;
        if (!map_add(&peer->export_index, &exported->region_id)) {
            free(exported);
            return NULL;
        }
        list_append(&peer->exports_to_send, &exported->node);
        ipc_peer_wake(peer);
    }
    if (is_urgent && exported->state <= EXPORT_SENDING) {
        list_remove(&exported->node);
        list_append(peer->exports_to_send.next, &exported->node);
    }
    return exported;
}

void exports_revoke(struct ipc_peer *peer, struct exported *exported)
{
    map_remove(&peer->export_index, &exported->region_id);
    exported->state = EXPORT_REVOKED;
    list_move(&peer->exports_revoked, &exported->node);
    ipc_peer_wake(peer);
}

/* ---------------------------------------------------------------------- the peer's thread */

static pyxfer_status find_parts(struct ipc_peer *peer, struct exported *exported,
                                struct error *error)
{
    const struct shared_region *region = &exported->region;
    struct page_map *pages =
        pages_pin(region->gpu, region->address, region->length, region->is_remappable, error);
    if (!(exported->pages = pages))
        return error->status;
    struct writer parts = {0};
    struct export_part *last = NULL;
    for (const struct mapping *at = pages->mappings; at < pages->mappings + pages->count; at++) {
        uint64_t offset = MAX(at->start, pages->start) - pages->start;
        if (at->is_hole)
            last = NULL;
        else if (!last && (last = writer_extend(&parts, sizeof *last)))
            *last = (struct export_part){.id = ++peer->home->last_id, .offset = offset};
        if (last)
            last->length = MIN(at->end, pages->end) - pages->start - last->offset;
    }
    exported->parts = (struct export_part *)parts.data;
    exported->part_count = parts.length / sizeof *last;
    return parts.failed ? error_no_memory(error) : PYXFER_OK;
}

static pyxfer_status send_part(struct ipc_peer *peer, struct exported *exported,
                               struct error *error)
{
    struct export_part *part = &exported->parts[exported->next_part];
    struct note note = {.kind = NOTE_EXPORT, .id = part->id};
    if (share_export(exported->region.gpu, exported->region.address + part->offset, part->length,
                     &note.share, error))
        return error->status;
    exported->share = note.share;
    if (peer->pid == getpid())
        note.share.sharing = SHARED_BY_ADDRESS;
    pthread_mutex_lock(&peer->lock);
    if (part->length == exported->region.length)
        note.share.sample = exported->sample;
    note.number = exported->sampled_for;
    pthread_mutex_unlock(&peer->lock);
    exported->unsent = note.share.sharing == SHARED_BY_CHUNKS ? note.share.span : 0;
    exported->next_part++;
    part->is_out = true;
    ipc_peer_post(peer, &note);
    return PYXFER_OK;
}

static pyxfer_status send_chunk(struct ipc_peer *peer, struct exported *exported,
                                struct error *error)
{
    struct note note = {.kind = NOTE_CHUNK, .id = exported->parts[exported->next_part - 1].id};
    const struct share *share = &exported->share;
    int fd = -1;
    if (share_export_chunk(share, share->span - exported->unsent, &fd, &note.number, error))
        return error->status;
    pyxfer_status status = PYXFER_OK;
    if (note.number > exported->unsent)
        status = error_set(error, PYXFER_DEVICE_ERROR, "the memory changed while it was exported");
    else if (note_send(peer->socket, &note, fd))
        exported->unsent -= note.number;
    else if (!(peer->is_blocked = errno == EAGAIN))
        status = error_from_errno(error, "cannot pass GPU memory to the peer");
    close(fd);
    return status;
}

/* The peer must find all notes about a region waiting when it meets the first reference, so this is
 * called only while the outbox is empty. */
static pyxfer_status send_some(struct ipc_peer *peer, struct exported *exported,
                               struct error *error)
{
    if (exported->unsent || !exported->pages || exported->next_part < exported->part_count) {
        pyxfer_status status = !exported->pages   ? find_parts(peer, exported, error)
                               : exported->unsent ? send_chunk(peer, exported, error)
                                                  : send_part(peer, exported, error);
        /* Pages that change meanwhile are no refusal: whoever wants them finds the export stale. */
        if (!status || !exported->pages || pages_sweep(exported->pages, true))
            return status ? status : PYXFER_PENDING;
    }
    pthread_mutex_lock(&peer->lock);
    if (exported->state == EXPORT_SENDING) {
        exported->state = EXPORT_SENT;
        list_move(&peer->exports_sent, &exported->node);
    }
    pthread_mutex_unlock(&peer->lock);
    if (exported->pages->is_remappable)
        peer->sweep_due = MIN(peer->sweep_due, clock_now() + SWEEP_INTERVAL);
    return PYXFER_PENDING;
}

/* Only this thread takes one off that list, but others add to it. */
static struct exported *next_revoked(struct ipc_peer *peer, const struct exported *last)
{
    pthread_mutex_lock(&peer->lock);
    struct list *revoked = &peer->exports_revoked;
    struct exported *next =
        list_item(revoked, last ? last->node.next : revoked->next, offsetof(struct exported, node));
    pthread_mutex_unlock(&peer->lock);
    return next;
}

static bool is_out(const struct exported *exported)
{
    for (size_t i = 0; i < exported->part_count; i++)
        if (exported->parts[i].is_out)
            return true;
    return false;
}

static void send_revocation(struct ipc_peer *peer, struct exported *exported, bool is_ending)
{
    pthread_mutex_lock(&peer->lock);
    struct note note = {.kind = NOTE_REVOKE, .number = peer->records_sent};
    pthread_mutex_unlock(&peer->lock);
    for (size_t i = 0; i < exported->next_part && !is_ending; i++) {
        note.id = exported->parts[i].id;
        ipc_peer_post(peer, &note);
    }
    if (exported->pages)
        pages_unpin(exported->pages);
    exported->is_revocation_sent = true;
}

static void attend_revoked(struct ipc_peer *peer, bool is_ending)
{
    for (struct exported *next = next_revoked(peer, NULL), *exported; (exported = next);) {
        next = next_revoked(peer, exported);
        if (!exported->is_revocation_sent)
            send_revocation(peer, exported, is_ending);
        if (is_out(exported) && !peer->has_hung_up)
            continue;
        pthread_mutex_lock(&peer->lock);
        list_remove(&exported->node);
        pthread_mutex_unlock(&peer->lock);
        pages_release(exported->pages);
        free(exported->parts);
        free(exported);
    }
}

pyxfer_status exports_take_back(struct ipc_peer *peer, uint64_t id, struct error *error)
{
    for (struct exported *exported = NULL; (exported = next_revoked(peer, exported));)
        for (size_t i = 0; i < exported->part_count; i++)
            if (exported->parts[i].id == id && exported->is_revocation_sent) {
                exported->parts[i].is_out = false;
                pthread_mutex_lock(&peer->lock);
                peer->is_overdue = false;
                pthread_mutex_unlock(&peer->lock);
                return PYXFER_OK;
            }
    return ipc_violation(error, "the unmapping of what was not revoked");
}

/* A peer's mapping would keep a sleeper's memory allocated. What has woken is exported anew. */
static void sweep(struct ipc_peer *peer)
{
    struct writer swept = {0};
    pthread_mutex_lock(&peer->lock);
    LIST_EACH (exported, &peer->exports_sent, struct exported, node)
        if (exported->pages->is_remappable)
            put_raw(&swept, &exported, sizeof exported);
    pthread_mutex_unlock(&peer->lock);
    peer->sweep_due = swept.length || swept.failed ? clock_now() + SWEEP_INTERVAL : NEVER;
    for (size_t i = 0; i < swept.length / sizeof(struct exported *); i++) {
        struct exported *exported = ((struct exported **)swept.data)[i];
        if (pages_sweep(exported->pages, false))
            continue;
        pthread_mutex_lock(&peer->lock);
        if (exported->state == EXPORT_SENT && exported->region.is_readable && peer->token)
            exports_want(peer, &exported->region, false);
        else if (exported->state == EXPORT_SENT)
            exports_revoke(peer, exported);
        pthread_mutex_unlock(&peer->lock);
    }
    writer_free(&swept);
}

pyxfer_status exports_step(struct ipc_peer *peer, struct error *error)
{
    if (clock_now() >= peer->sweep_due)
        sweep(peer);
    attend_revoked(peer, false);
    pthread_mutex_lock(&peer->lock);
    struct exported *next = LIST_FRONT(&peer->exports_to_send, struct exported, node);
    if (next)
        next->state = EXPORT_SENDING;
    pthread_mutex_unlock(&peer->lock);
    return next && !peer->is_blocked ? send_some(peer, next, error) : PYXFER_OK;
}

void exports_end(struct ipc_peer *peer)
{
    pthread_mutex_lock(&peer->lock);
    LIST_EACH (exported, &peer->exports_to_send, struct exported, node)
        exports_revoke(peer, exported);
    LIST_EACH (exported, &peer->exports_sent, struct exported, node)
        exports_revoke(peer, exported);
    pthread_mutex_unlock(&peer->lock);
    attend_revoked(peer, true);
}

/* ------------------------------------------------------------------------- registration */

void exports_add_region(struct ipc_home *home, struct shared_region *region)
{
    pthread_mutex_lock(&home->lock);
    list_append(&home->regions, &region->in_home);
    LIST_EACH (peer, &home->peers, struct ipc_peer, in_home) {
        pthread_mutex_lock(&peer->lock);
        if (region->is_readable && peer->token && peer->is_started && !peer->failure.status)
            exports_want(peer, region, false);
        pthread_mutex_unlock(&peer->lock);
    }
    pthread_mutex_unlock(&home->lock);
}

/* Needs the peer's lock. Returns whether the peer may still have the region mapped. */
static bool revoke_region(struct ipc_peer *peer, uint64_t id)
{
    struct exported *current = exports_find(peer, id);
    if (current)
        exports_revoke(peer, current);
    LIST_EACH (exported, &peer->exports_revoked, struct exported, node)
        if (exported->region_id == id)
            return true;
    return false;
}

pyxfer_status exports_remove_region(struct ipc_home *home, struct shared_region *region,
                                    int64_t patience, struct error *error)
{
    for (int64_t start = clock_now();;) {
        int64_t waited = clock_now() - start;
        bool is_mapped = false, is_worth_waiting = false;
        pid_t pid = 0;
        pthread_mutex_lock(&home->lock);
        list_remove(&region->in_home);
        LIST_EACH (peer, &home->peers, struct ipc_peer, in_home) {
            pthread_mutex_lock(&peer->lock);
            if (revoke_region(peer, region->id)) {
                peer->is_overdue |= waited >= patience;
                is_worth_waiting |= !peer->is_overdue;
                is_mapped = true;
                pid = peer->pid;
            }
            pthread_mutex_unlock(&peer->lock);
        }
        pthread_mutex_unlock(&home->lock);
        if (!is_mapped)
            return PYXFER_OK;
        if (!is_worth_waiting)
            return error_set(error, PYXFER_STILL_MAPPED,
                             "the region is unregistered, but process %d has not confirmed "
                             "unmapping it: do not free the allocation until that process has "
                             "resumed or ended",
                             pid);
        struct timespec pause = clock_timespec(waited / 8 + 20 * MICROSECOND);
        nanosleep(&pause, NULL);
    }
}
