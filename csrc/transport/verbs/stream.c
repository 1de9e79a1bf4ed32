/* A connection's requests and completions, and its stream.
 *
 * The stream is written to the same place in the peer's ring as it has in ours. Each write's
 * immediate holds its length, and how much of the opposite ring has been read since the last.
 *
 * Few requests are signalled. The id of one holds the counts of requests and of slices posted up
 * to it, which its completion retires. */
#include "transport/verbs/connection.h"

#include <endian.h>
#include <errno.h>
#include <sys/epoll.h>

#define MAX_CHUNK (32 * KIB) /* of the stream in one write */
#define CREDIT_UNIT 64
#define SIGNAL_EVERY 16 /* of the stream's requests */
#define POLL_BATCH 32

_Static_assert(MAX_CHUNK <= UINT16_MAX && FULL_RING_BYTES / CREDIT_UNIT <= UINT16_MAX,
               "an immediate");
_Static_assert(STREAM_RESERVE + SIGNAL_EVERY < MIN_DEPTH, "a slice always finds room");

static size_t ring_offset(const struct verbs_connection *connection, uint64_t position)
{
    return position & (connection->ring_bytes - 1);
}

/* From a position to the next that no write crosses. */
static size_t to_chunk_end(const struct verbs_connection *connection, uint64_t position)
{
    size_t chunk = MIN(MAX_CHUNK, connection->ring_bytes / 2);
    return chunk - (position & (chunk - 1));
}

static const struct ibv_context_ops *calls(const struct verbs_connection *connection)
{
    return &connection->adapter->context->ops;
}

static int give_up(struct verbs_connection *connection, const char *reason)
{
    error_set(&connection->base.error, PYXFER_DEVICE_ERROR, "%s: %s", connection->local.name,
              reason);
    return -1;
}

int connection_check(struct verbs_connection *connection)
{
    const char *failure = atomic_load_explicit(&connection->failure, memory_order_acquire);
    if (!failure)
        return 0;
    give_up(connection, failure);
    if (failure == connection->refusal.message)
        connection->base.error.status = connection->refusal.status;
    return -1;
}

static int report_errno(struct verbs_connection *connection, int number)
{
    errno = number;
    if (!connection_check(connection))
        error_from_errno(&connection->base.error, "%s refused a request", connection->local.name);
    return -1;
}

static const char *explain_status(const struct verbs_connection *connection, int status)
{
    switch (status) {
    case IBV_WC_RETRY_EXC_ERR:
        if (connection->open && connection->local.gid.kind == GID_INFINIBAND)
            return "the peer's NIC stopped answering: a link is down, the peer closed the rail, or "
                   "the subnet manager changed a route or a partition";
        if (connection->open)
            return "the peer's NIC stopped answering: a link is down or overloaded, the peer "
                   "closed the rail, or a switch drops packets this large (see `rdma_mtu`)";
        if (connection->local.gid.kind == GID_INFINIBAND)
            return "the probe was not answered: the ports are on separate fabrics, or share no "
                   "partition of which one is a full member (see `rdma_pkey_index`)";
        if (connection->local.gid.shared || connection->remote.gid.shared)
            return "the probe was not answered, and one of the GIDs is on several NICs: give "
                   "each NIC an address of its own";
        return "the probe was not answered: the NICs are on separate networks, or another NIC "
               "answers ARP for one of them (set the sysctl arp_ignore to 1)";
    case IBV_WC_REM_ACCESS_ERR:
        return "the peer's NIC refused access: the region has been unregistered";
    case IBV_WC_REM_INV_REQ_ERR:
    case IBV_WC_REM_OP_ERR:
        return "the peer's NIC could not carry out a request: see the kernel's log there";
    case IBV_WC_LOC_PROT_ERR:
        return "it could not reach local memory: for a GPU's, check the IOMMU and PCIe ACS";
    case IBV_WC_WR_FLUSH_ERR:
        return "its queue pair was stopped";
    default:
        return "a request failed: see the kernel's log";
    }
}

static int report_completion(struct verbs_connection *connection, const struct ibv_wc *completion)
{
    if (!connection_check(connection))
        error_set(&connection->base.error, PYXFER_DEVICE_ERROR,
                  "%s: %s (status %d, vendor code %#x)", connection->local.name,
                  explain_status(connection, completion->status), completion->status,
                  completion->vendor_err);
    return -1;
}

int connection_post_receives(struct verbs_connection *connection, uint32_t count)
{
    struct ibv_recv_wr requests[MAX_RECEIVE_DEPTH], *refused = NULL;
    for (uint32_t i = 0; i < count; i++)
        requests[i] = (struct ibv_recv_wr){.next = i + 1 < count ? &requests[i + 1] : NULL};
    return calls(connection)->post_recv(connection->qp, requests, &refused);
}

int connection_probe(struct verbs_connection *connection)
{
    struct ibv_send_wr *refused = NULL,
                       request = {
                           .wr_id = 1,
                           .sg_list = &(struct ibv_sge){(uintptr_t)connection->outgoing,
                                                        mtu_bytes(connection->attributes.path_mtu),
                                                        connection->rings_mr->lkey},
                           .num_sge = 1,
                           .opcode = IBV_WR_RDMA_WRITE_WITH_IMM,
                           .send_flags = IBV_SEND_SIGNALED,
                           .wr.rdma = {connection->remote.ring_address,
                                       connection->remote.ring_key},
                       };
    return calls(connection)->post_send(connection->qp, &request, &refused);
}

int connection_post(struct verbs_connection *connection, struct ibv_send_wr *last, uint32_t count,
                    bool signal)
{
    connection->posted += count;
    last->next = NULL;
    if (signal) {
        connection->signalled = connection->posted;
        last->wr_id = (uint64_t)connection->slices_posted << 32 | connection->posted;
        last->send_flags |= IBV_SEND_SIGNALED;
    }
    struct ibv_send_wr *refused = NULL;
    int failure = calls(connection)->post_send(connection->qp, last + 1 - count, &refused);
    return failure ? report_errno(connection, failure) : 0;
}

/* Sends what has been written, if `bytes`, and the credit that is due. */
static int push(struct verbs_connection *connection, bool bytes)
{
    while (connection->open &&
           ((bytes && connection->sent < connection->written) ||
            connection->consumed - connection->credited >= connection->ring_bytes / 4)) {
        if (!connection_free_requests(connection)) {
            connection->stalled = true;
            break;
        }
        size_t at = ring_offset(connection, connection->sent);
        uint32_t most =
            (uint32_t)MIN(to_chunk_end(connection, at), connection_max_message(connection));
        uint32_t length = (uint32_t)MIN(connection->written - connection->sent, most);
        uint32_t credit = (uint32_t)(connection->consumed - connection->credited) / CREDIT_UNIT;
        struct ibv_sge entry = {(uintptr_t)connection->outgoing + at, length,
                                connection->rings_mr->lkey};
        struct ibv_send_wr request = {
            .sg_list = &entry,
            .num_sge = length > 0,
            .opcode = IBV_WR_RDMA_WRITE_WITH_IMM,
            .send_flags = length && length <= connection->max_inline ? IBV_SEND_INLINE : 0,
            .imm_data = htobe32(credit << 16 | length),
            .wr.rdma = {connection->remote.ring_address + at, connection->remote.ring_key},
        };
        connection->sent += length;
        connection->credited += (uint64_t)credit * CREDIT_UNIT;
        if (connection_post(connection, &request, 1,
                            connection->posted + 1 - connection->signalled >= SIGNAL_EVERY))
            return -1;
    }
    return 0;
}

static int complete(struct verbs_connection *connection, const struct ibv_wc *completion)
{
    if (completion->status != IBV_WC_SUCCESS)
        return report_completion(connection, completion);
    connection->open = true;
    connection->stalled = false;
    if (completion->opcode != IBV_WC_RECV_RDMA_WITH_IMM) {
        connection->retired = (uint32_t)completion->wr_id;
        connection->slices_done = (uint32_t)(completion->wr_id >> 32);
        return 0;
    }
    uint32_t immediate = be32toh(completion->imm_data);
    connection->receives_used++;
    connection->arrived += immediate & UINT16_MAX;
    connection->freed += (uint64_t)(immediate >> 16) * CREDIT_UNIT;
    if (connection->arrived - connection->credited > connection->ring_bytes ||
        connection->freed > connection->sent)
        return give_up(connection, "the peer overran the stream");
    return 0;
}

int connection_poll(struct verbs_connection *connection)
{
    if (!connection->is_usable)
        return connection_check(connection);
    struct ibv_wc completions[POLL_BATCH];
    int count = 0;
    do {
        count = calls(connection)->poll_cq(connection->cq, POLL_BATCH, completions);
        for (int i = 0; i < count; i++)
            if (complete(connection, &completions[i]))
                return -1;
    } while (count == POLL_BATCH);
    if (count < 0)
        return give_up(connection, "its completion queue broke");
    if (connection->receives_used >= connection->receive_depth / 4) {
        int failure = connection_post_receives(connection, connection->receives_used);
        connection->receives_used = 0;
        if (failure)
            return report_errno(connection, failure);
    }
    return connection_check(connection) || push(connection, false) ? -1 : 0;
}

static size_t ring_room(const struct verbs_connection *connection)
{
    return connection->open ? connection->ring_bytes - (connection->written - connection->freed)
                            : 0;
}

ssize_t stream_send(struct connection *base, struct spans *spans)
{
    struct verbs_connection *connection = connection_of(base);
    if (ring_room(connection) < spans->bytes && connection_poll(connection))
        return -1;
    size_t total = MIN(spans->bytes, ring_room(connection));
    for (size_t left = total, length = 0; left; left -= length) {
        size_t most = to_chunk_end(connection, connection->written);
        length = MIN(left, most);
        host_gather(spans, connection->outgoing + ring_offset(connection, connection->written),
                    length);
        connection->written += length;
        if (length == most && push(connection, true))
            return -1;
    }
    /* Only what is sent can make room. */
    if (spans->bytes && push(connection, true))
        return -1;
    connection->stalled |= spans->bytes > 0;
    return (ssize_t)total;
}

int stream_flush(struct connection *base)
{
    struct verbs_connection *connection = connection_of(base);
    if (!connection->is_usable)
        return 1;
    if ((!connection_free_requests(connection) && connection_poll(connection)) ||
        push(connection, true))
        return -1;
    return connection->sent == connection->written;
}

ssize_t stream_receive(struct connection *base, struct spans *spans)
{
    struct verbs_connection *connection = connection_of(base);
    if (connection->arrived == connection->consumed && connection_poll(connection))
        return -1;
    size_t total = MIN(spans->bytes, connection->arrived - connection->consumed);
    for (size_t left = total, length = 0; left; left -= length) {
        length = MIN(left, to_chunk_end(connection, connection->consumed));
        host_scatter(spans, connection->rings + ring_offset(connection, connection->consumed),
                     length);
        connection->consumed += length;
        if (push(connection, false))
            return -1;
    }
    return (ssize_t)total;
}

int stream_sleep(struct connection *base, bool sending)
{
    struct verbs_connection *connection = connection_of(base);
    if (!connection->is_usable)
        return EPOLLIN;
    int failure = connection->armed ? 0 : calls(connection)->req_notify_cq(connection->cq, 0);
    if (failure)
        return report_errno(connection, failure);
    connection->armed = true;
    if (connection_poll(connection))
        return -1;
    bool has_work =
        connection->arrived != connection->consumed ||
        connection->slices_done != connection->slices_reaped ||
        (connection->awaits_buffer && connection_has_retired(connection, connection->awaited)) ||
        (sending && !connection->stalled);
    return has_work ? 0 : EPOLLIN;
}

int stream_wake(struct connection *base, bool signalled)
{
    struct verbs_connection *connection = connection_of(base);
    const struct library *ibv = &connection->verbs->ibv;
    struct ibv_cq *cq = NULL;
    void *context = NULL;
    if (!signalled || !connection->is_usable)
        return 0;
    if (ibv->get_cq_event(connection->channel, &cq, &context))
        return errno == EAGAIN ? 0 : report_errno(connection, errno);
    ibv->ack_cq_events(cq, 1);
    connection->armed = false;
    return 0;
}

/* Only a signalled request shows that the far NIC answers, so see that one is outstanding. A write
 * of no bytes costs the peer nothing. */
void stream_sample(struct connection *base, struct connection_sample *sample)
{
    struct verbs_connection *connection = connection_of(base);
    bool is_first = !sample->path;
    sample->path = connection_path(connection->local.name, connection->remote.name);
    sample->acknowledgements = connection->retired + connection->arrived;
    sample->is_waiting = connection->signalled != connection->retired;
    if (is_first || sample->is_waiting || !connection->open ||
        !connection_free_requests(connection))
        return;
    struct ibv_send_wr request = {
        .opcode = IBV_WR_RDMA_WRITE,
        .wr.rdma = {connection->remote.ring_address, connection->remote.ring_key},
    };
    if (connection_post(connection, &request, 1, true))
        connections_break(connection->verbs, NULL, connection, "it refused a request");
}
