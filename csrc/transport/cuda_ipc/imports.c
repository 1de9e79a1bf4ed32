/* The import table: what this process has mapped of a peer's memory. */
#include "transport/cuda_ipc/peer.h"

#include <poll.h>
#include <stdlib.h>
#include <unistd.h>

static struct imported *find(const struct ipc_peer *peer, uint64_t id)
{
    return MAP_FIND(&peer->import_index, id, struct imported, id);
}

static uint64_t bit_of(const struct gpu *gpu)
{
    return UINT64_C(1) << gpu->ordinal;
}

/* Needs the lock. An exporter sends all its notes before the first reference. */
static bool has_read_all(const struct ipc_peer *peer)
{
    return !peer->is_reading && !poll(&(struct pollfd){peer->socket, POLLIN, 0}, 1, 0);
}

static pyxfer_status use(struct ipc_peer *peer, struct imported *imported, const struct gpu *gpu,
                         struct error *error)
{
    /* Once the peer has closed its end, it may free its memory. */
    if (peer->failure.status || (imported && imported->refused_by & bit_of(gpu))) {
        *error = peer->failure.status ? peer->failure : imported->refusal;
        return error->status;
    }
    if (imported && imported->addresses[gpu->ordinal]) {
        imported->users++;
        return PYXFER_OK;
    }
    if (!imported || !imported->is_whole)
        return has_read_all(peer)
                   ? ipc_violation(error, "a reference to memory that it has not exported")
                   : PYXFER_PENDING;
    if (!(imported->wanted_by & bit_of(gpu)) || peer->wanted_import != imported)
        ipc_peer_wake(peer);
    imported->wanted_by |= bit_of(gpu);
    peer->wanted_import = imported;
    return PYXFER_PENDING;
}

pyxfer_status imports_use(struct ipc_peer *peer, uint64_t id, const struct gpu *gpu,
                          struct imported **imported, struct error *error)
{
    pthread_mutex_lock(&peer->lock);
    struct imported *found = find(peer, id);
    pyxfer_status status = use(peer, found, gpu, error);
    pthread_mutex_unlock(&peer->lock);
    *imported = status ? NULL : found;
    return status;
}

/* ---------------------------------------------------------------------- the peer's thread */

/* With one GPU in use it is plain which will read it, and mapping need not wait to be asked. */
static void note_if_whole(struct ipc_peer *peer, struct imported *imported)
{
    if (!import_is_whole(&imported->import))
        return;
    const struct gpu *gpu = device_only_gpu(peer->home->devices);
    pthread_mutex_lock(&peer->lock);
    imported->is_whole = true;
    imported->wanted_by = gpu ? bit_of(gpu) : 0;
    pthread_mutex_unlock(&peer->lock);
    list_move(&peer->imports_to_map, &imported->node);
}

static pyxfer_status add(struct ipc_peer *peer, const struct note *note, struct error *error)
{
    if (peer->import_count == PYXFER_MAX_REGIONS)
        return ipc_violation(error, "too many regions");
    if (note->share.sharing == SHARED_BY_ADDRESS && peer->pid != getpid())
        return ipc_violation(error, "an address in another process");
    struct imported *imported = malloc(sizeof *imported);
    if (!imported)
        return error_no_memory(error);
    *imported = (struct imported){.id = note->id,
                                  .import = {.share = note->share, .sampled_for = note->number},
                                  .due = UINT64_MAX};
    pthread_mutex_lock(&peer->lock);
    bool is_added = map_add(&peer->import_index, &imported->id);
    pthread_mutex_unlock(&peer->lock);
    if (!is_added) {
        free(imported);
        return error_no_memory(error);
    }
    list_append(&peer->imports_idle, &imported->node);
    peer->import_count++;
    note_if_whole(peer, imported);
    return PYXFER_OK;
}

/* It counts only when a transfer needs the import. */
static void refuse(struct ipc_peer *peer, struct imported *imported, uint64_t gpus,
                   const struct error *why)
{
    pthread_mutex_lock(&peer->lock);
    imported->refused_by |= gpus;
    imported->refusal = *why;
    pthread_mutex_unlock(&peer->lock);
}

static pyxfer_status add_chunk(struct ipc_peer *peer, struct imported *imported, int fd,
                               uint64_t bytes, struct error *error)
{
    if (imported->refused_by == UINT64_MAX)
        return PYXFER_OK;
    pyxfer_status status = fd < 0
                               ? error_set(error, PYXFER_DEVICE_ERROR,
                                           "cannot take the peer's GPU memory: raise `ulimit -n`")
                               : import_chunk(&imported->import, fd, bytes, error);
    if (status == PYXFER_DEVICE_ERROR)
        refuse(peer, imported, UINT64_MAX, error);
    else if (!status)
        note_if_whole(peer, imported);
    return status == PYXFER_DEVICE_ERROR ? PYXFER_OK : status;
}

pyxfer_status imports_hear(struct ipc_peer *peer, const struct note *note, int fd,
                           struct error *error)
{
    struct imported *imported = find(peer, note->id);
    bool is_live = imported && imported->due == UINT64_MAX;
    if (note->kind == NOTE_EXPORT && !imported)
        return add(peer, note, error);
    if (note->kind == NOTE_CHUNK && is_live)
        return add_chunk(peer, imported, fd, note->number, error);
    if (note->kind != NOTE_REVOKE || !is_live)
        return ipc_violation(error, "an unexpected note");
    imported->due = MIN(note->number, UINT64_MAX - 1);
    list_move(&peer->imports_revoked, &imported->node);
    return PYXFER_OK;
}

/* Maps it for one of the GPUs that want it. Returns false if there is none. */
static bool map_once(struct ipc_peer *peer, struct imported *imported)
{
    pthread_mutex_lock(&peer->lock);
    uint64_t wanting = peer->failure.status ? 0 : imported->wanted_by & ~imported->tried_by;
    pthread_mutex_unlock(&peer->lock);
    if (!wanting)
        return false;
    struct gpu *gpu = gpu_at((unsigned)__builtin_ctzll(wanting));
    struct error error;
    CUdeviceptr address = 0;
    imported->tried_by |= bit_of(gpu);
    if (import_address(&imported->import, gpu, &address, &error))
        refuse(peer, imported, bit_of(gpu), &error);
    pthread_mutex_lock(&peer->lock);
    imported->addresses[gpu->ordinal] = address;
    pthread_mutex_unlock(&peer->lock);
    return true;
}

/* Unmaps one that no copy uses and no record still to come refers to. */
static bool unmap_one(struct ipc_peer *peer)
{
    struct imported *unused = NULL;
    pthread_mutex_lock(&peer->lock);
    bool is_ending = peer->failure.status;
    LIST_EACH (imported, &peer->imports_revoked, struct imported, node)
        if (!unused && !imported->users &&
            (is_ending || !peer->connections || imported->due <= peer->records_done))
            unused = imported;
    if (unused)
        map_remove(&peer->import_index, &unused->id);
    if (peer->wanted_import == unused)
        peer->wanted_import = NULL;
    pthread_mutex_unlock(&peer->lock);
    if (!unused)
        return false;
    import_close(&unused->import);
    /* In the end the socket's closing says it, for those too that were never revoked. */
    if (!is_ending)
        ipc_peer_post(peer, &(struct note){.kind = NOTE_UNMAPPED, .id = unused->id});
    list_remove(&unused->node);
    peer->import_count--;
    free(unused);
    return true;
}

bool imports_step(struct ipc_peer *peer)
{
    pthread_mutex_lock(&peer->lock);
    struct imported *wanted = peer->wanted_import;
    pthread_mutex_unlock(&peer->lock);
    if ((wanted && map_once(peer, wanted)) || unmap_one(peer))
        return true;
    struct imported *next = LIST_FRONT(&peer->imports_to_map, struct imported, node);
    if (next && !map_once(peer, next))
        list_move(&peer->imports_idle, &next->node);
    return next;
}

void imports_end(struct ipc_peer *peer)
{
    LIST_EACH (imported, &peer->imports_to_map, struct imported, node)
        list_move(&peer->imports_revoked, &imported->node);
    LIST_EACH (imported, &peer->imports_idle, struct imported, node)
        list_move(&peer->imports_revoked, &imported->node);
}
