/* Turns slices into one-sided reads and writes. */
#include "transport/verbs/connection.h"

#include <endian.h>
#include <string.h>

#define DOORBELL_BATCH 64 /* requests for one doorbell */
#define FEW_PIECES 16     /* these are quicker one by one, however small */
/* Between GPUs, a NIC's message rate and not its link is the bound on smaller pieces. But it takes
 * this many of them as long as two kernels do. */
#define SMALL_GPU_PIECE (4 * KIB)
#define FEW_GPU_PIECES 256

/* What the spans of one group need: the keys of the region at each end. */
struct keys {
    const struct iovec *end;
    uint64_t local_address, remote_address;
    const struct registration *local;
    const struct chunk *chunks;
    struct remote_keys remote;
};

static struct keys keys_of(const struct verbs_connection *connection, const struct pieces *pieces,
                           size_t group)
{
    unsigned transport_index = connection->verbs->transport.context.transport_index;
    const struct memory *local = pieces->local.groups[group].memory;
    const struct remote_memory *remote = pieces->remotes[group];
    struct keys keys = {
        .end = pieces->local.groups[group].end,
        .local_address = (uintptr_t)local->address,
        .remote_address = remote->address,
        .local = local->registrations[transport_index],
        .chunks = region_chunks(connection->verbs, local, connection->local.adapter),
        .remote =
            keys_read(remote->keys[transport_index], remote->length, connection->remote.adapter),
    };
    fresh_keys_apply(&connection->fresh_keys, remote, &keys.remote);
    return keys;
}

static uint32_t rkey_at(const struct remote_keys *keys, uint64_t offset)
{
    uint32_t rkey = 0;
    memcpy(&rkey, keys->rkeys + sizeof rkey * (offset >> keys->shift), sizeof rkey);
    return le32toh(rkey);
}

/* A NIC may acknowledge a write that is still on its way over PCIe. A read cannot pass it, so a
 * slice of writes ends with one, from the same memory. Where a peer gives nothing to read, a read
 * of no bytes needs no key, and at least follows the writes through its NIC. */
static void build_read_back(const struct verbs_connection *connection, const struct pieces *pieces,
                            struct ibv_send_wr *request, struct ibv_sge *entry)
{
    struct keys keys = keys_of(connection, pieces, pieces->group_count - 1);
    uint64_t offset = pieces->remote_offsets[pieces->local.count - 1];
    struct remote_address from = keys.remote.flush_source;
    if (pieces->remotes[pieces->group_count - 1]->access & PYXFER_REMOTE_READ)
        from = (struct remote_address){keys.remote_address + offset, rkey_at(&keys.remote, offset)};
    *entry = (struct ibv_sge){(uintptr_t)&connection->verbs->flush_bytes->sink, 1,
                              connection->adapter->sink->lkey};
    request->sg_list = entry;
    request->num_sge = from.address != 0;
    request->opcode = IBV_WR_RDMA_READ;
    request->send_flags = 0;
    request->wr.rdma.remote_addr = from.address;
    request->wr.rdma.rkey = from.rkey;
}

static bool is_better_packed(const struct verbs_connection *connection, const struct pieces *pieces)
{
    const struct spans *spans = &pieces->local;
    size_t threshold = (size_t)connection->verbs->transport.context.settings->rdma_pack_below;
    if (threshold && pieces->has_buffers && (spans->count > FEW_GPU_PIECES || spans->streaming))
        threshold = MAX(threshold, SMALL_GPU_PIECE);
    return spans->count > FEW_PIECES && spans->bytes < spans->count * threshold;
}

/* Whether the NIC is to move these pieces itself. */
static bool begin_slice(struct verbs_connection *connection, struct pieces *pieces)
{
    if (!pieces->local.count)
        return false;
    pieces->has_buffers =
        pieces->local.on_device && keys_of(connection, pieces, 0).remote.has_buffers &&
        buffers_find(&connection->base, pieces->local.groups->memory->location.uuid);
    if (is_better_packed(connection, pieces))
        return false;
    pieces->needs_flush = pieces->needs_local_flush = pieces->is_pinned = false;
    for (size_t group = 0; group < pieces->group_count; group++) {
        struct keys keys = keys_of(connection, pieces, group);
        const struct memory *local = pieces->local.groups[group].memory;
        if (!keys.chunks || !keys.remote.rkeys || local->is_remapped)
            return false;
        pieces->needs_flush |= pieces->writes ? keys.remote.needs_flush : keys.remote.is_remappable;
        pieces->needs_local_flush |= !pieces->writes && keys.local->needs_flush;
        pieces->is_pinned |= local->pin != NULL;
    }
    memset(&connection->cursor, 0, sizeof connection->cursor);
    connection->cursor.started = true;
    return true;
}

static uint64_t to_chunk_end(uint64_t offset, unsigned shift)
{
    return (~offset & ((UINT64_C(1) << shift) - 1)) + 1;
}

/* Turns pieces into at most `most` requests, from the cursor on, and returns how many. Pieces that
 * are neighbours at the far end share a request. */
static uint32_t build_requests(struct verbs_connection *connection, const struct pieces *pieces,
                               struct ibv_send_wr *requests, struct ibv_sge *entry, uint32_t most)
{
    const int opcode = pieces->writes ? IBV_WR_RDMA_WRITE : IBV_WR_RDMA_READ;
    const int max_entries =
        (int)(pieces->writes ? connection->max_gather : connection->max_scatter);
    const uint64_t max_inline =
        pieces->writes && !pieces->local.on_device ? connection->max_inline : 0;
    const uint64_t max_bytes = connection_max_message(connection);
    size_t index = connection->cursor.span, done = connection->cursor.done;
    struct keys keys = keys_of(connection, pieces, connection->cursor.group);
    struct ibv_send_wr *request = NULL;
    uint32_t count = 0;
    uint64_t bytes = 0; /* of the request */

    while (index < pieces->local.count) {
        const struct iovec *span = &pieces->local.next[index];
        while (span >= keys.end)
            keys = keys_of(connection, pieces, ++connection->cursor.group);
        uint64_t local = (uintptr_t)span->iov_base + done, here = local - keys.local_address;
        uint64_t there = pieces->remote_offsets[index] + done, remote = keys.remote_address + there;
        uint64_t length = MIN(span->iov_len - done, max_bytes);
        length = MIN(length, to_chunk_end(here, keys.local->shift));
        length = MIN(length, to_chunk_end(there, keys.remote.shift));
        uint32_t rkey = rkey_at(&keys.remote, there);

        if (!request || request->wr.rdma.remote_addr + bytes != remote ||
            request->wr.rdma.rkey != rkey || request->num_sge == max_entries ||
            bytes + length > max_bytes) {
            if (count == most)
                break;
            /* Member by member: most of the struct is for other opcodes. */
            request = &requests[count++];
            request->wr_id = 0;
            request->next = request + 1;
            request->sg_list = entry;
            request->num_sge = 0;
            request->opcode = opcode;
            request->wr.rdma.remote_addr = remote;
            request->wr.rdma.rkey = rkey;
            bytes = 0;
        }
        *entry++ =
            (struct ibv_sge){local, (uint32_t)length, keys.chunks[here >> keys.local->shift].lkey};
        request->num_sge++;
        bytes += length;
        request->send_flags = bytes <= max_inline ? IBV_SEND_INLINE : 0;
        done += length;
        if (done == span->iov_len) {
            index++;
            done = 0;
        }
    }
    connection->cursor.span = index;
    connection->cursor.done = done;
    return count;
}

enum posting slices_post(struct connection *base, struct pieces *pieces)
{
    struct verbs_connection *connection = connection_of(base);
    if (!connection->cursor.started && !begin_slice(connection, pieces))
        return POST_DECLINED;
    struct ibv_send_wr requests[DOORBELL_BATCH + 1];
    struct ibv_sge entries[DOORBELL_BATCH * MAX_GATHER], read_back;
    while (connection->cursor.started) {
        if (connection_free_requests(connection) < STREAM_RESERVE + DOORBELL_BATCH &&
            connection_poll(connection))
            return POST_FAILED;
        if (connection_free_requests(connection) <= STREAM_RESERVE) {
            connection->stalled = true;
            return POST_PARTLY;
        }
        uint32_t count = build_requests(
            connection, pieces, requests, entries,
            MIN(connection_free_requests(connection) - STREAM_RESERVE, DOORBELL_BATCH));
        if (!count)
            __builtin_unreachable(); /* there is room, and a piece */
        connection->cursor.started = connection->cursor.span < pieces->local.count;
        if (!connection->cursor.started && pieces->writes) /* which may take one of the reserve */
            build_read_back(connection, pieces, &requests[count++], &read_back);
        connection->slices_posted += !connection->cursor.started;
        if (connection_post(connection, &requests[count - 1], count, true))
            return POST_FAILED;
    }
    return POST_DONE;
}

int slices_reap(struct connection *base)
{
    struct verbs_connection *connection = connection_of(base);
    if (connection->slices_done != connection->slices_posted && connection_poll(connection))
        return -1;
    uint32_t count = connection->slices_done - connection->slices_reaped;
    connection->slices_reaped = connection->slices_done;
    return (int)count;
}
