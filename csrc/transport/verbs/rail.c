/* A rail's requests and completions, and its stream.
 *
 * The stream is written to the same place in the peer's ring as it has in ours. Each write's
 * immediate holds its length, and how much of the opposite ring has been read since the last.
 *
 * Few requests are signalled. The id of one holds the counts of requests and of slices posted up
 * to it, which its completion retires. */
#include "transport/verbs/rail.h"

#include <endian.h>
#include <errno.h>
#include <sys/epoll.h>

#define MAX_CHUNK (32 * KIB) /* of the stream in one write */
#define CREDIT_UNIT 64
#define SIGNAL_EVERY 16 /* of the stream's requests */
#define POLL_BATCH 32

_Static_assert(MAX_CHUNK <= UINT16_MAX && RING_BYTES / CREDIT_UNIT <= UINT16_MAX, "an immediate");
_Static_assert(STREAM_RESERVE + SIGNAL_EVERY < MIN_DEPTH, "a slice always finds room");

static const struct ibv_context_ops *calls(const struct rail *rail)
{
    return &rail->adapter->context->ops;
}

static int give_up(struct rail *rail, const char *reason)
{
    error_set(&rail->pipe.error, PYXFER_DEVICE_ERROR, "%s: %s", rail->local.name, reason);
    return -1;
}

int rail_check(struct rail *rail)
{
    const char *failure = atomic_load_explicit(&rail->failure, memory_order_acquire);
    return failure ? give_up(rail, failure) : 0;
}

static int report_errno(struct rail *rail, int number)
{
    errno = number;
    if (!rail_check(rail))
        error_from_errno(&rail->pipe.error, "%s refused a request", rail->local.name);
    return -1;
}

static const char *explain_status(const struct rail *rail, int status)
{
    switch (status) {
    case IBV_WC_RETRY_EXC_ERR:
        if (rail->open)
            return "the peer's NIC stopped answering: a link is down or overloaded, the peer "
                   "closed the rail, or a switch drops packets this large (see `rdma_mtu`)";
        if (rail->local.gid.shared || rail->remote.gid.shared)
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

static int report_completion(struct rail *rail, const struct ibv_wc *completion)
{
    if (!rail_check(rail))
        error_set(&rail->pipe.error, PYXFER_DEVICE_ERROR, "%s: %s (status %d, vendor code %#x)",
                  rail->local.name, explain_status(rail, completion->status), completion->status,
                  completion->vendor_err);
    return -1;
}

int rail_post_receives(struct rail *rail, uint32_t count)
{
    struct ibv_recv_wr requests[MAX_RECEIVE_DEPTH], *refused = NULL;
    for (uint32_t i = 0; i < count; i++)
        requests[i] = (struct ibv_recv_wr){.next = i + 1 < count ? &requests[i + 1] : NULL};
    return calls(rail)->post_recv(rail->qp, requests, &refused);
}

int rail_greet(struct rail *rail)
{
    struct ibv_send_wr *refused = NULL,
                       request = {
                           .wr_id = 1,
                           .sg_list = &(struct ibv_sge){(uintptr_t)rail->rings + RING_BYTES,
                                                        mtu_bytes(rail->attributes.path_mtu),
                                                        rail->rings_mr->lkey},
                           .num_sge = 1,
                           .opcode = IBV_WR_RDMA_WRITE_WITH_IMM,
                           .send_flags = IBV_SEND_SIGNALED,
                           .wr.rdma = {rail->remote.ring_address, rail->remote.ring_key},
                       };
    return calls(rail)->post_send(rail->qp, &request, &refused);
}

int rail_post_chain(struct rail *rail, struct ibv_send_wr *last, uint32_t count, bool signal)
{
    rail->posted += count;
    last->next = NULL;
    if (signal) {
        rail->signalled = rail->posted;
        last->wr_id = (uint64_t)rail->slices_posted << 32 | rail->posted;
        last->send_flags |= IBV_SEND_SIGNALED;
    }
    struct ibv_send_wr *refused = NULL;
    int failure = calls(rail)->post_send(rail->qp, last + 1 - count, &refused);
    return failure ? report_errno(rail, failure) : 0;
}

/* Sends what has been written, if `bytes`, and the credit that is due. */
static int push(struct rail *rail, bool bytes)
{
    while ((bytes && rail->sent < rail->written) ||
           rail->consumed - rail->credited >= RING_BYTES / 4) {
        if (!rail_free_requests(rail)) {
            rail->stalled = true;
            break;
        }
        size_t at = rail->sent % RING_BYTES;
        uint32_t most = (uint32_t)MIN(MAX_CHUNK - at % MAX_CHUNK, rail_max_message(rail));
        uint32_t length = (uint32_t)MIN(rail->written - rail->sent, most);
        uint32_t credit = (uint32_t)(rail->consumed - rail->credited) / CREDIT_UNIT;
        struct ibv_sge entry = {(uintptr_t)rail->rings + RING_BYTES + at, length,
                                rail->rings_mr->lkey};
        struct ibv_send_wr request = {
            .sg_list = &entry,
            .num_sge = length > 0,
            .opcode = IBV_WR_RDMA_WRITE_WITH_IMM,
            .send_flags = length && length <= rail->max_inline ? IBV_SEND_INLINE : 0,
            .imm_data = htobe32(credit << 16 | length),
            .wr.rdma = {rail->remote.ring_address + at, rail->remote.ring_key},
        };
        rail->sent += length;
        rail->credited += (uint64_t)credit * CREDIT_UNIT;
        if (rail_post_chain(rail, &request, 1, rail->posted + 1 - rail->signalled >= SIGNAL_EVERY))
            return -1;
    }
    return 0;
}

static int complete(struct rail *rail, const struct ibv_wc *completion)
{
    if (completion->status != IBV_WC_SUCCESS)
        return report_completion(rail, completion);
    rail->open = true;
    rail->stalled = false;
    if (completion->opcode != IBV_WC_RECV_RDMA_WITH_IMM) {
        rail->retired = (uint32_t)completion->wr_id;
        rail->slices_done = (uint32_t)(completion->wr_id >> 32);
        return 0;
    }
    uint32_t immediate = be32toh(completion->imm_data);
    rail->receives_used++;
    rail->arrived += immediate & UINT16_MAX;
    rail->freed += (uint64_t)(immediate >> 16) * CREDIT_UNIT;
    if (rail->arrived - rail->credited > RING_BYTES || rail->freed > rail->sent)
        return give_up(rail, "the peer overran the stream");
    return 0;
}

int rail_poll(struct rail *rail)
{
    struct ibv_wc completions[POLL_BATCH];
    int count = 0;
    do {
        count = calls(rail)->poll_cq(rail->cq, POLL_BATCH, completions);
        for (int i = 0; i < count; i++)
            if (complete(rail, &completions[i]))
                return -1;
    } while (count == POLL_BATCH);
    if (count < 0)
        return give_up(rail, "its completion queue broke");
    if (rail->receives_used >= rail->receive_depth / 4) {
        int failure = rail_post_receives(rail, rail->receives_used);
        rail->receives_used = 0;
        if (failure)
            return report_errno(rail, failure);
    }
    return rail_check(rail) || push(rail, false) ? -1 : 0;
}

static size_t ring_room(const struct rail *rail)
{
    return rail->open ? RING_BYTES - (rail->written - rail->freed) : 0;
}

static ssize_t rail_send(struct pipe *pipe, struct spans *spans)
{
    struct rail *rail = rail_of(pipe);
    if (ring_room(rail) < spans->bytes && rail_poll(rail))
        return -1;
    size_t total = MIN(spans->bytes, ring_room(rail));
    for (size_t left = total, length = 0; left; left -= length) {
        length = MIN(left, MAX_CHUNK - rail->written % MAX_CHUNK);
        host_gather(spans, rail->rings + RING_BYTES + rail->written % RING_BYTES, length);
        rail->written += length;
        if (rail->written % MAX_CHUNK == 0 && push(rail, true))
            return -1;
    }
    /* Only what is sent can make room. */
    if (spans->bytes && push(rail, true))
        return -1;
    rail->stalled |= spans->bytes > 0;
    return (ssize_t)total;
}

static int rail_flush(struct pipe *pipe)
{
    struct rail *rail = rail_of(pipe);
    if ((!rail_free_requests(rail) && rail_poll(rail)) || push(rail, true))
        return -1;
    return rail->sent == rail->written;
}

static ssize_t rail_receive(struct pipe *pipe, struct spans *spans)
{
    struct rail *rail = rail_of(pipe);
    if (rail->arrived == rail->consumed && rail_poll(rail))
        return -1;
    size_t total = MIN(spans->bytes, rail->arrived - rail->consumed);
    for (size_t left = total, length = 0; left; left -= length) {
        length = MIN(left, MAX_CHUNK - rail->consumed % MAX_CHUNK);
        host_scatter(spans, rail->rings + rail->consumed % RING_BYTES, length);
        rail->consumed += length;
        if (push(rail, false))
            return -1;
    }
    return (ssize_t)total;
}

static int rail_sleep(struct pipe *pipe, bool sending)
{
    struct rail *rail = rail_of(pipe);
    int failure = rail->armed ? 0 : calls(rail)->req_notify_cq(rail->cq, 0);
    if (failure)
        return report_errno(rail, failure);
    rail->armed = true;
    if (rail_poll(rail))
        return -1;
    bool has_work = rail->arrived != rail->consumed || rail->slices_done != rail->slices_reaped ||
                    (sending && !rail->stalled);
    return has_work ? 0 : EPOLLIN;
}

static int rail_wake(struct pipe *pipe, bool signalled)
{
    struct rail *rail = rail_of(pipe);
    const struct library *ibv = &rail->verbs->ibv;
    struct ibv_cq *cq = NULL;
    void *context = NULL;
    if (!signalled)
        return 0;
    if (ibv->get_cq_event(rail->channel, &cq, &context))
        return errno == EAGAIN ? 0 : report_errno(rail, errno);
    ibv->ack_cq_events(cq, 1);
    rail->armed = false;
    return 0;
}

const struct pipe_ops rail_ops = {
    .send = rail_send,
    .receive = rail_receive,
    .flush = rail_flush,
    .sleep = rail_sleep,
    .wake = rail_wake,
    .close = rail_close,
    .introduce = rail_introduce,
    .meet = rail_meet,
    .post = slices_post,
    .reap = slices_reap,
};
