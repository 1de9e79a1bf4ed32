/* What a rail has of the NIC: a queue pair, its completion queue and its rings. */
#include "transport/verbs/rail.h"

#include "base/process.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>

#define MAX_SEND_DEPTH 1024
#define MAX_INLINE 128
#define RETRIES 6      /* 7 is one more on hardware, but for ever on Soft-RoCE */
#define RNR_FOR_EVER 7 /* the core's heartbeats notice a peer that has stopped receiving */
#define RNR_PAUSE_160_US 8

/* Returns 0 or an errno. */
static int make_rings(struct rail *rail)
{
    void *rings =
        mmap(NULL, 2 * RING_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (rings == MAP_FAILED)
        return errno;
    rail->rings = rings;
    madvise(rings, 2 * RING_BYTES, MADV_DONTFORK);
    /* Without relaxed ordering: the stream is read in the order of its completions. */
    rail->rings_mr = rail->verbs->ibv.reg_mr(rail->adapter->pd, rings, 2 * RING_BYTES,
                                             IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);
    if (!rail->rings_mr)
        return errno;
    rail->local.ring_address = (uintptr_t)rings;
    rail->local.ring_key = rail->rings_mr->rkey;
    return 0;
}

static uint32_t within(int limit, int least, int most)
{
    return (uint32_t)MAX(least, MIN(limit, most));
}

/* Returns 0 or an errno. */
static int make_queues(struct rail *rail)
{
    const struct library *ibv = &rail->verbs->ibv;
    const struct adapter *adapter = rail->adapter;
    rail->send_depth = within(adapter->limits.max_qp_wr, MIN_DEPTH, MAX_SEND_DEPTH);
    rail->receive_depth = MIN(rail->send_depth, MAX_RECEIVE_DEPTH);
    rail->max_gather = within(adapter->limits.max_sge, 1, MAX_GATHER);
    rail->max_scatter = within(adapter->limits.max_sge_rd, 1, (int)rail->max_gather);

    rail->channel = ibv->create_comp_channel(adapter->context);
    if (!rail->channel || fcntl(rail->channel->fd, F_SETFL, O_NONBLOCK))
        return errno;
    int interrupt = (int)rail->local.psn % MAX(adapter->context->num_comp_vectors, 1); /* any */
    /* After an error every request completes, signalled or not. */
    rail->cq = ibv->create_cq(adapter->context, (int)(rail->send_depth + rail->receive_depth), rail,
                              rail->channel, interrupt);
    if (!rail->cq)
        return errno;
    /* No query tells how much a NIC can inline. Never set sq_sig_all: a ConnectX would then deliver
     * small reads in their completions, for the CPU to copy, even to a GPU's addresses. */
    for (uint32_t inlined = MAX_INLINE; !rail->qp; inlined -= MAX_INLINE / 2) {
        struct ibv_qp_init_attr wanted = {
            .qp_context = rail,
            .send_cq = rail->cq,
            .recv_cq = rail->cq,
            .cap = {rail->send_depth, rail->receive_depth, rail->max_gather, 1, inlined},
            .qp_type = IBV_QPT_RC,
        };
        rail->qp = ibv->create_qp(adapter->pd, &wanted);
        rail->max_inline = inlined;
        if (!rail->qp && !inlined)
            return errno;
    }
    rail->local.qp_number = rail->qp->qp_num;
    return 0;
}

pyxfer_status queue_pair_open(struct rail *rail, struct error *error)
{
    const struct settings *settings = rail->verbs->transport.context.settings;
    const struct library *ibv = &rail->verbs->ibv;
    const char *name = rail->local.name;
    uint8_t port_number = (uint8_t)rail->adapter->nic->port_number;
    struct ibv_port_attr port = {0};
    if (ibv->query_port(rail->adapter->context, port_number, &port) ||
        port.state != IBV_PORT_ACTIVE)
        return error_set(error, PYXFER_NO_PATH,
                         "the port of %s is not active: check the cable and the switch", name);
    rail->local.lid = port.lid;
    rail->local.needs_grh = port.flags & IBV_QPF_GRH_REQUIRED;
    rail->local.mtu = (uint8_t)MIN(port.active_mtu, IBV_MTU_256 + settings->rdma_mtu);
    rail->local.max_message = port.max_msg_sz;
    rail->local.read_depth = (uint8_t)within(rail->adapter->limits.max_qp_rd_atom, 1, UINT8_MAX);
    /* Queue pair numbers repeat, between NICs and over time. Packets that stray must not fit. */
    if (random_fill(&rail->local.psn, sizeof rail->local.psn, error))
        return error->status;
    rail->local.psn &= PSN_MASK;

    int failure = make_rings(rail);
    failure = failure ? failure : make_queues(rail);
    /* A NIC pins its queues too, which on a ConnectX are larger than the rings. */
    if (memlock_blame(failure, "each rail needs about 1200 KiB", error))
        return error->status;
    errno = failure;
    if (failure)
        return error_from_errno(error, "%s cannot make a queue pair", name);

    bool has_partitions = rail->adapter->nic->link == LINK_INFINIBAND;
    struct ibv_qp_attr attributes = {
        .qp_state = IBV_QPS_INIT,
        .port_num = port_number,
        .pkey_index = has_partitions ? (uint16_t)settings->rdma_pkey_index : 0,
        .qp_access_flags = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE,
    };
    errno = ibv->modify_qp(rail->qp, &attributes,
                           IBV_QP_STATE | IBV_QP_PORT | IBV_QP_PKEY_INDEX | IBV_QP_ACCESS_FLAGS);
    if (errno)
        return error_set(error, PYXFER_DEVICE_ERROR,
                         "%s cannot start a queue pair (%m): check the setting `rdma_pkey_index`",
                         name);
    errno = rail_post_receives(rail, rail->receive_depth);
    return errno ? error_from_errno(error, "%s takes no receive requests", name) : PYXFER_OK;
}

void queue_pair_agree(struct rail *rail, const struct endpoint *remote)
{
    const struct settings *settings = rail->verbs->transport.context.settings;
    const struct endpoint *local = &rail->local;
    rail->remote = *remote;
    rail->attributes = (struct ibv_qp_attr){
        .path_mtu = MIN(local->mtu, remote->mtu),
        .dest_qp_num = remote->qp_number,
        .rq_psn = remote->psn,
        .sq_psn = local->psn,
        .max_dest_rd_atomic = local->read_depth,
        .max_rd_atomic =
            (uint8_t)within(rail->adapter->limits.max_qp_init_rd_atom, 1, remote->read_depth),
        .min_rnr_timer = RNR_PAUSE_160_US,
        .rnr_retry = RNR_FOR_EVER,
        .timeout = (uint8_t)settings->rdma_ack_timeout,
        .retry_cnt = RETRIES,
        .ah_attr.port_num = (uint8_t)rail->adapter->nic->port_number,
        .ah_attr.sl = (uint8_t)settings->rdma_service_level,
        .ah_attr.dlid = remote->lid,
        .ah_attr.is_global = local->gid.kind != GID_INFINIBAND || local->needs_grh ||
                             remote->needs_grh || !gid_same_subnet(&local->gid, &remote->gid),
        .ah_attr.grh.sgid_index = local->gid.index,
        .ah_attr.grh.hop_limit = UINT8_MAX,
        .ah_attr.grh.traffic_class = (uint8_t)settings->rdma_traffic_class,
    };
    memcpy(rail->attributes.ah_attr.grh.dgid.raw, remote->gid.address, sizeof remote->gid.address);
}

int queue_pair_connect(struct rail *rail)
{
    const struct library *ibv = &rail->verbs->ibv;
    struct ibv_qp_attr attributes = rail->attributes;
    attributes.qp_state = IBV_QPS_RTR;
    int failure =
        ibv->modify_qp(rail->qp, &attributes,
                       IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
                           IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
    if (failure)
        return failure;
    attributes.qp_state = IBV_QPS_RTS;
    return ibv->modify_qp(rail->qp, &attributes,
                          IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                              IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC);
}

void queue_pair_stop(struct rail *rail)
{
    struct ibv_qp_attr attributes = {.qp_state = IBV_QPS_ERR};
    rail->verbs->ibv.modify_qp(rail->qp, &attributes, IBV_QP_STATE);
}

void queue_pair_close(struct rail *rail)
{
    const struct library *ibv = &rail->verbs->ibv;
    if (rail->qp) {
        queue_pair_stop(rail);
        ibv->destroy_qp(rail->qp);
    }
    if (rail->cq)
        ibv->destroy_cq(rail->cq);
    if (rail->channel)
        ibv->destroy_comp_channel(rail->channel);
    if (rail->rings_mr)
        ibv->dereg_mr(rail->rings_mr);
    if (rail->rings)
        munmap(rail->rings, 2 * RING_BYTES);
}
