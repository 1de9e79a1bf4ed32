/* Turns slices into one-sided reads and writes. */
#include "transport/verbs/rail.h"

#include <endian.h>
#include <string.h>

#define CHAIN 64      /* requests for one doorbell */
#define FEW_PIECES 16 /* these are quicker one by one, however small */

/* What the spans of one group need: the keys of the region at each end. */
struct keys {
    const struct iovec *end;
    uint64_t local_address, remote_address;
    const struct attachment *local;
    struct ibv_mr *const *mrs;
    struct remote_keys remote;
};

static struct keys keys_of(const struct rail *rail, const struct pieces *pieces, size_t group)
{
    unsigned slot = rail->verbs->transport.context.slot;
    const struct memory *local = pieces->local.groups[group].memory;
    const struct remote_memory *remote = pieces->remotes[group];
    return (struct keys){
        .end = pieces->local.groups[group].end,
        .local_address = (uintptr_t)local->address,
        .remote_address = remote->address,
        .local = local->attachments[slot],
        .mrs = region_mrs(rail->verbs, local, rail->local.adapter),
        .remote = keys_read(remote->keys[slot], remote->length, rail->remote.adapter),
    };
}

/* Whether the NIC is to move these pieces itself. */
static bool begin_slice(struct rail *rail, struct pieces *pieces)
{
    size_t threshold = (size_t)rail->verbs->transport.context.settings->rdma_pack_below;
    if (!pieces->local.count ||
        (pieces->local.count > FEW_PIECES && pieces->local.bytes < pieces->local.count * threshold))
        return false;
    bool needs_flush = false;
    for (size_t group = 0; group < pieces->group_count; group++) {
        struct keys keys = keys_of(rail, pieces, group);
        if (!keys.mrs || !keys.remote.rkeys)
            return false;
        needs_flush |= pieces->writes ? keys.remote.needs_flush : keys.local->needs_flush;
    }
    pieces->needs_flush = needs_flush && pieces->writes;
    if (needs_flush && !pieces->writes)
        rail->unflushed = rail->slices_posted + 1 - rail->slices_reaped;
    memset(&rail->cursor, 0, sizeof rail->cursor);
    rail->cursor.started = true;
    return true;
}

static uint64_t to_chunk_end(uint64_t offset, unsigned shift)
{
    return (~offset & ((UINT64_C(1) << shift) - 1)) + 1;
}

/* Turns pieces into at most `most` requests, from the cursor on, and returns how many. Pieces that
 * are neighbours at the far end share a request. */
static uint32_t build_chain(struct rail *rail, const struct pieces *pieces,
                            struct ibv_send_wr *requests, struct ibv_sge *entry, uint32_t most)
{
    const int opcode = pieces->writes ? IBV_WR_RDMA_WRITE : IBV_WR_RDMA_READ;
    const int max_entries = (int)(pieces->writes ? rail->max_gather : rail->max_scatter);
    const uint64_t max_inline = pieces->writes && !pieces->local.on_device ? rail->max_inline : 0;
    const uint64_t max_bytes = rail_max_message(rail);
    size_t index = rail->cursor.span, done = rail->cursor.done;
    struct keys keys = keys_of(rail, pieces, rail->cursor.group);
    struct ibv_send_wr *request = NULL;
    uint32_t count = 0;
    uint64_t bytes = 0; /* of the request */

    while (index < pieces->local.count) {
        const struct iovec *span = &pieces->local.next[index];
        while (span >= keys.end)
            keys = keys_of(rail, pieces, ++rail->cursor.group);
        uint64_t local = (uintptr_t)span->iov_base + done, here = local - keys.local_address;
        uint64_t there = pieces->remote_offsets[index] + done, remote = keys.remote_address + there;
        uint64_t length = MIN(span->iov_len - done, max_bytes);
        length = MIN(length, to_chunk_end(here, keys.local->shift));
        length = MIN(length, to_chunk_end(there, keys.remote.shift));
        uint32_t rkey = 0;
        memcpy(&rkey, keys.remote.rkeys + sizeof rkey * (there >> keys.remote.shift), sizeof rkey);
        rkey = le32toh(rkey);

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
            (struct ibv_sge){local, (uint32_t)length, keys.mrs[here >> keys.local->shift]->lkey};
        request->num_sge++;
        bytes += length;
        request->send_flags = bytes <= max_inline ? IBV_SEND_INLINE : 0;
        done += length;
        if (done == span->iov_len) {
            index++;
            done = 0;
        }
    }
    rail->cursor.span = index;
    rail->cursor.done = done;
    return count;
}

enum posting slices_post(struct pipe *pipe, struct pieces *pieces)
{
    struct rail *rail = rail_of(pipe);
    if (!rail->cursor.started && !begin_slice(rail, pieces))
        return POST_DECLINED;
    struct ibv_send_wr requests[CHAIN];
    struct ibv_sge entries[CHAIN * MAX_GATHER];
    while (rail->cursor.started) {
        if (rail_free_requests(rail) < STREAM_RESERVE + CHAIN && rail_poll(rail))
            return POST_FAILED;
        if (rail_free_requests(rail) <= STREAM_RESERVE) {
            rail->stalled = true;
            return POST_PARTLY;
        }
        uint32_t count = build_chain(rail, pieces, requests, entries,
                                     MIN(rail_free_requests(rail) - STREAM_RESERVE, CHAIN));
        if (!count)
            __builtin_unreachable(); /* there is room, and a piece */
        rail->cursor.started = rail->cursor.span < pieces->local.count;
        rail->slices_posted += !rail->cursor.started;
        if (rail_post_chain(rail, &requests[count - 1], count, true))
            return POST_FAILED;
    }
    return POST_DONE;
}

int slices_reap(struct pipe *pipe)
{
    struct rail *rail = rail_of(pipe);
    if (rail->slices_done != rail->slices_posted && rail_poll(rail))
        return -1;
    uint32_t count = rail->slices_done - rail->slices_reaped;
    if (count && rail->unflushed) {
        if (device_flush_remote_writes(rail->verbs->transport.context.devices, &pipe->error))
            return -1;
        rail->unflushed -= MIN(count, rail->unflushed);
    }
    rail->slices_reaped = rail->slices_done;
    return (int)count;
}
