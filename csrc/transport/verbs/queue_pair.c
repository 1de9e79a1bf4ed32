/* What a connection has of the NIC: a queue pair, its completion queue and its rings. */
#include "transport/verbs/connection.h"

#include "base/process.h"

#include <errno.h>
#include <string.h>
#include <sys/mman.h>

#define RETRIES 6      /* 7 is one more on hardware, but for ever on Soft-RoCE */
#define RNR_FOR_EVER 7 /* the core's heartbeats notice a peer that has stopped receiving */
#define RNR_PAUSE_160_US 8

/* On a ConnectX a request of the small size takes 256 bytes, and one of the large 384. */
static const struct queue_sizes {
    int send_depth, receive_depth, gather;
    uint32_t inlined;
} large_queues = {1024, MAX_RECEIVE_DEPTH, MAX_GATHER, 128}, small_queues = {128, MIN_DEPTH, 4, 60};

static size_t rings_size(const struct verbs_connection *connection)
{
    return 2 * (size_t)connection->local.ring_bytes;
}

/* Returns 0 or an errno. */
static int make_rings(struct verbs_connection *connection)
{
    size_t size = rings_size(connection);
    char *rings = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (rings == MAP_FAILED)
        return errno;
    connection->rings = rings;
    connection->outgoing = rings + connection->local.ring_bytes;
    madvise(rings, size, MADV_DONTFORK);
    /* Without relaxed ordering: the stream is read in the order of its completions. */
    connection->rings_mr = connection->verbs->ibv.reg_mr(
        connection->adapter->pd, rings, size, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);
    if (!connection->rings_mr)
        return errno;
    connection->local.ring_address = (uintptr_t)rings;
    connection->local.ring_key = connection->rings_mr->rkey;
    return 0;
}

static uint32_t within(int limit, int least, int most)
{
    return (uint32_t)MAX(least, MIN(limit, most));
}

/* Returns 0 or an errno. */
static int make_queues(struct verbs_connection *connection)
{
    const struct library *ibv = &connection->verbs->ibv;
    const struct adapter *adapter = connection->adapter;
    const struct queue_sizes *sizes = connection->is_small ? &small_queues : &large_queues;
    connection->send_depth = within(adapter->limits.max_qp_wr, MIN_DEPTH, sizes->send_depth);
    connection->receive_depth = within(adapter->limits.max_qp_wr, MIN_DEPTH, sizes->receive_depth);
    connection->max_gather = within(adapter->limits.max_sge, 1, sizes->gather);
    connection->max_scatter = within(adapter->limits.max_sge_rd, 1, (int)connection->max_gather);

    int interrupt =
        (int)connection->local.psn % MAX(adapter->context->num_comp_vectors, 1); /* any */
    /* After an error every request completes, signalled or not. */
    connection->cq =
        ibv->create_cq(adapter->context, (int)(connection->send_depth + connection->receive_depth),
                       connection, connection->channel, interrupt);
    if (!connection->cq)
        return errno;
    /* No query tells how much a NIC can inline. Never set sq_sig_all: a ConnectX would then deliver
     * small reads in their completions, for the CPU to copy, even to a GPU's addresses. */
    for (uint32_t inlined = sizes->inlined; !connection->qp; inlined -= sizes->inlined / 2) {
        struct ibv_qp_init_attr wanted = {
            .qp_context = connection,
            .send_cq = connection->cq,
            .recv_cq = connection->cq,
            .cap = {connection->send_depth, connection->receive_depth, connection->max_gather, 1,
                    inlined},
            .qp_type = IBV_QPT_RC,
        };
        connection->qp = ibv->create_qp(adapter->pd, &wanted);
        connection->max_inline = inlined;
        if (!connection->qp && !inlined)
            return errno;
    }
    connection->local.qp_number = connection->qp->qp_num;
    return 0;
}

pyxfer_status queue_pair_open(struct verbs_connection *connection, struct error *error)
{
    const struct settings *settings = connection->verbs->transport.context.settings;
    const struct library *ibv = &connection->verbs->ibv;
    uint8_t port_number = (uint8_t)connection->adapter->nic->port_number;
    struct ibv_port_attr port = {0};
    if (ibv->query_port(connection->adapter->context, port_number, &port) ||
        port.state != IBV_PORT_ACTIVE)
        return error_set(error, PYXFER_NO_PATH, "its port is not active: check the cable, and %s",
                         connection->local.gid.kind == GID_INFINIBAND ? "that a subnet manager runs"
                                                                      : "the switch");
    connection->local.lid = port.lid;
    connection->local.needs_grh = port.flags & IBV_QPF_GRH_REQUIRED;
    connection->local.mtu =
        (uint8_t)MIN(connection->local.mtu, MIN(port.active_mtu, IBV_MTU_256 + settings->rdma_mtu));
    connection->local.max_message = port.max_msg_sz;
    connection->local.read_depth =
        (uint8_t)within(connection->adapter->limits.max_qp_rd_atom, 1, UINT8_MAX);
    /* Queue pair numbers repeat, between NICs and over time. Packets that stray must not fit. */
    if (random_fill(&connection->local.psn, sizeof connection->local.psn, error))
        return error->status;
    connection->local.psn &= PSN_MASK;

    int failure = adapter_make_sink(connection->adapter);
    failure = failure ? failure : make_rings(connection);
    failure = failure ? failure : make_queues(connection);
    /* A NIC pins its queues too, which on a ConnectX are larger than the rings. */
    if (memlock_explain(failure, "each rail needs about 1200 KiB", error))
        return error->status;
    errno = failure;
    if (failure)
        return error_from_errno(error, "it cannot make a queue pair");

    struct ibv_qp_attr attributes = {
        .qp_state = IBV_QPS_INIT,
        .port_num = port_number,
        .pkey_index = connection->local.pkey.index,
        .qp_access_flags = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE,
    };
    errno = ibv->modify_qp(connection->qp, &attributes,
                           IBV_QP_STATE | IBV_QP_PORT | IBV_QP_PKEY_INDEX | IBV_QP_ACCESS_FLAGS);
    if (errno)
        return error_set(error, PYXFER_DEVICE_ERROR,
                         "it cannot start a queue pair (%m): check the setting `rdma_pkey_index`");
    errno = connection_post_receives(connection, connection->receive_depth);
    return errno ? error_from_errno(error, "it takes no receive requests") : PYXFER_OK;
}

void queue_pair_agree(struct verbs_connection *connection)
{
    const struct settings *settings = connection->verbs->transport.context.settings;
    const struct endpoint *local = &connection->local, *remote = &connection->remote;
    connection->ring_bytes =
        MIN(local->ring_bytes, remote->ring_bytes ? remote->ring_bytes : FULL_RING_BYTES);
    pthread_mutex_lock(&connection->verbs->lock);
    unsigned traffic_class =
        nic_traffic_class(&connection->verbs->topology, connection->adapter->nic);
    pthread_mutex_unlock(&connection->verbs->lock);
    connection->attributes = (struct ibv_qp_attr){
        .path_mtu = MIN(local->mtu, remote->mtu),
        .dest_qp_num = remote->qp_number,
        .rq_psn = remote->psn,
        .sq_psn = local->psn,
        .max_dest_rd_atomic = local->read_depth,
        .max_rd_atomic =
            (uint8_t)within(connection->adapter->limits.max_qp_init_rd_atom, 1, remote->read_depth),
        .min_rnr_timer = RNR_PAUSE_160_US,
        .rnr_retry = RNR_FOR_EVER,
        .timeout = (uint8_t)settings->rdma_ack_timeout,
        .retry_cnt = RETRIES,
        .ah_attr.port_num = (uint8_t)connection->adapter->nic->port_number,
        .ah_attr.sl = (uint8_t)settings->rdma_service_level,
        .ah_attr.dlid = remote->lid,
        .ah_attr.is_global = local->gid.kind != GID_INFINIBAND || local->needs_grh ||
                             remote->needs_grh || !gid_same_subnet(&local->gid, &remote->gid),
        .ah_attr.grh.sgid_index = local->gid.index,
        .ah_attr.grh.hop_limit = UINT8_MAX,
        .ah_attr.grh.traffic_class = (uint8_t)traffic_class,
    };
    memcpy(connection->attributes.ah_attr.grh.dgid.raw, remote->gid.address,
           sizeof remote->gid.address);
}

int queue_pair_connect(struct verbs_connection *connection)
{
    const struct library *ibv = &connection->verbs->ibv;
    struct ibv_qp_attr attributes = connection->attributes;
    attributes.qp_state = IBV_QPS_RTR;
    int failure =
        ibv->modify_qp(connection->qp, &attributes,
                       IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
                           IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
    if (failure)
        return failure;
    attributes.qp_state = IBV_QPS_RTS;
    return ibv->modify_qp(connection->qp, &attributes,
                          IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                              IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC);
}

void queue_pair_stop(struct verbs_connection *connection)
{
    struct ibv_qp_attr attributes = {.qp_state = IBV_QPS_ERR};
    connection->verbs->ibv.modify_qp(connection->qp, &attributes, IBV_QP_STATE);
}

void queue_pair_destroy(struct verbs_connection *connection)
{
    if (connection->qp && !connection->is_stopped)
        queue_pair_stop(connection);
    if (connection->qp)
        connection->verbs->ibv.destroy_qp(connection->qp);
}

void queue_pair_free_queues(struct verbs_connection *connection)
{
    const struct library *ibv = &connection->verbs->ibv;
    if (connection->cq)
        ibv->destroy_cq(connection->cq);
    if (connection->channel)
        ibv->destroy_comp_channel(connection->channel);
    if (connection->rings_mr)
        ibv->dereg_mr(connection->rings_mr);
    if (connection->rings)
        munmap(connection->rings, rings_size(connection));
}
