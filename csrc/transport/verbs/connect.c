/* Makes, connects and ends rails. */
#include "transport/verbs/rail.h"

#include "base/clock.h"
#include "base/process.h"
#include "base/text.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define SEND_DEPTH 1024
#define MAX_INLINE 128
#define RETRIES 6      /* 7 is one more on hardware, but for ever on Soft-RoCE */
#define RNR_FOR_EVER 7 /* the core's heartbeats notice a peer that has stopped receiving */
#define RNR_PAUSE_160_US 8
#define PSN_MASK 0xffffff

static void stop_queue_pair(struct rail *rail)
{
    struct ibv_qp_attr attributes = {.qp_state = IBV_QPS_ERR};
    rail->verbs->ibv.modify_qp(rail->qp, &attributes, IBV_QP_STATE);
}

static void destroy(struct rail *rail)
{
    const struct library *ibv = &rail->verbs->ibv;
    if (rail->qp) {
        stop_queue_pair(rail);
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
    verbs_release(rail->verbs);
    free(rail);
}

void rail_close(struct pipe *pipe)
{
    struct rail *rail = rail_of(pipe);
    pthread_mutex_lock(&rail->verbs->rails_lock);
    list_remove(&rail->node);
    /* No peer can reach a rail that is still connecting, so its thread may destroy it later. */
    bool connecting = rail->stage == STAGE_CONNECTING;
    rail->stage = STAGE_ABANDONED;
    pthread_mutex_unlock(&rail->verbs->rails_lock);
    if (!connecting)
        destroy(rail);
}

/* Under rails_lock. Stopping flushes the receives, which wakes whoever sleeps on the rail. */
static void fail(struct rail *rail, const char *reason)
{
    atomic_compare_exchange_strong(&rail->failure, &(const char *){NULL}, reason);
    if (rail->stage != STAGE_CONNECTING)
        stop_queue_pair(rail);
}

void rails_break(struct verbs *verbs, const struct adapter *adapter, const struct rail *only,
                 const char *reason)
{
    pthread_mutex_lock(&verbs->rails_lock);
    LIST_EACH (rail, &verbs->rails, struct rail, node)
        if (rail == only || rail->adapter == adapter)
            fail(rail, reason);
    pthread_mutex_unlock(&verbs->rails_lock);
}

static pyxfer_status make_rings(struct rail *rail, struct error *error)
{
    void *rings =
        mmap(NULL, 2 * RING_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (rings == MAP_FAILED)
        return error_from_errno(error, "allocating a rail's buffers");
    rail->rings = rings;
    madvise(rings, 2 * RING_BYTES, MADV_DONTFORK);
    /* Without relaxed ordering: the stream is read in the order of its completions. */
    rail->rings_mr = rail->verbs->ibv.reg_mr(rail->adapter->pd, rings, 2 * RING_BYTES,
                                             IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);
    if (!rail->rings_mr)
        return region_refusal(error, rail->local.name, errno, 2 * RING_BYTES, 1);
    rail->local.ring_address = (uintptr_t)rings;
    rail->local.ring_key = rail->rings_mr->rkey;
    return PYXFER_OK;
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
    rail->send_depth = within(adapter->limits.max_qp_wr, MIN_SEND_DEPTH, SEND_DEPTH);
    rail->max_gather = within(adapter->limits.max_sge, 1, MAX_GATHER);
    rail->max_scatter = within(adapter->limits.max_sge_rd, 1, (int)rail->max_gather);

    rail->channel = ibv->create_comp_channel(adapter->context);
    if (!rail->channel || fcntl(rail->channel->fd, F_SETFL, O_NONBLOCK))
        return errno;
    int interrupt = (int)rail->local.psn % MAX(adapter->context->num_comp_vectors, 1); /* any */
    /* After an error every request completes, signalled or not. */
    rail->cq = ibv->create_cq(adapter->context, (int)rail->send_depth + RECEIVE_DEPTH, rail,
                              rail->channel, interrupt);
    if (!rail->cq)
        return errno;
    /* No query tells how much a NIC can inline. */
    for (uint32_t inlined = MAX_INLINE; !rail->qp; inlined -= MAX_INLINE / 2) {
        struct ibv_qp_init_attr wanted = {
            .qp_context = rail,
            .send_cq = rail->cq,
            .recv_cq = rail->cq,
            .cap = {rail->send_depth, RECEIVE_DEPTH, rail->max_gather, 1, inlined},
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

static pyxfer_status prepare(struct rail *rail, struct error *error)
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
    if (random_fill(&rail->local.psn, sizeof rail->local.psn, error) || make_rings(rail, error))
        return error->status;
    rail->local.psn &= PSN_MASK;

    int failure = make_queues(rail);
    if (failure) {
        errno = failure;
        return error_from_errno(error, "%s cannot make a queue pair", name);
    }
    struct ibv_qp_attr attributes = {
        .qp_state = IBV_QPS_INIT,
        .port_num = port_number,
        .pkey_index = (uint16_t)settings->rdma_pkey_index,
        .qp_access_flags = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE,
    };
    errno = ibv->modify_qp(rail->qp, &attributes,
                           IBV_QP_STATE | IBV_QP_PORT | IBV_QP_PKEY_INDEX | IBV_QP_ACCESS_FLAGS);
    if (errno)
        return error_set(error, PYXFER_DEVICE,
                         "%s cannot start a queue pair (%m): check the setting `rdma_pkey_index`",
                         name);
    errno = rail_post_receives(rail, RECEIVE_DEPTH);
    return errno ? error_from_errno(error, "%s takes no receive requests", name) : PYXFER_OK;
}

static struct rail *create(struct verbs *verbs, size_t adapter, const struct gid *gid,
                           struct error *error)
{
    struct rail *rail = calloc(1, sizeof *rail);
    if (!rail) {
        error_no_memory(error);
        return NULL;
    }
    rail->verbs = verbs;
    rail->adapter = &verbs->adapters[adapter];
    rail->local = (struct endpoint){.adapter = (uint8_t)adapter, .gid = *gid};
    text_copy(rail->local.name, MAX_END_NAME, rail->adapter->nic->name);
    long most = (long)verbs->transport.context.settings->rdma_max_queue_pairs;
    bool too_many = atomic_fetch_add(&verbs->references, 1) > most;
    if (too_many)
        error_set(error, PYXFER_LIMIT,
                  "the engine has %ld queue pairs: raise the setting `rdma_max_queue_pairs`", most);
    if (too_many || prepare(rail, error)) {
        destroy(rail);
        return NULL;
    }
    rail->pipe.ops = &rail_ops;
    rail->pipe.fd = rail->channel->fd;
    rail->pipe.numa_node = rail->adapter->nic->position.numa_node;
    text_copy(rail->pipe.local_name, MAX_END_NAME, rail->local.name);
    pthread_mutex_lock(&verbs->rails_lock);
    list_append(&verbs->rails, &rail->node);
    pthread_mutex_unlock(&verbs->rails_lock);
    return rail;
}

static void describe(struct rail *rail)
{
    const struct endpoint *local = &rail->local, *remote = &rail->remote;
    char here[GID_TEXT_SIZE], there[GID_TEXT_SIZE], mtu[16], *detail = rail->pipe.detail;
    if (local->gid.kind == GID_INFINIBAND)
        snprintf(detail, sizeof rail->pipe.detail, "LID %u to LID %u", local->lid, remote->lid);
    else
        snprintf(detail, sizeof rail->pipe.detail, "GID %u (%s) to GID %u (%s)", local->gid.index,
                 gid_text(&local->gid, here), remote->gid.index, gid_text(&remote->gid, there));
    snprintf(mtu, sizeof mtu, "MTU %u", mtu_bytes(rail->attributes.path_mtu));
    if (rail->attributes.path_mtu)
        text_append(detail, sizeof rail->pipe.detail, ", ", mtu);
    text_copy(rail->pipe.remote_name, MAX_END_NAME, remote->name);
}

/* Settles everything, so that connect_queue_pair() needs nothing of the engine's. */
static void agree(struct rail *rail, const struct endpoint *remote)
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
    describe(rail);
}

/* Returns 0 or an errno. On RoCE it resolves the peer's address, which can take a second. */
static int connect_queue_pair(struct rail *rail)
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

static const char *explain_refusal(struct rail *rail, int number)
{
    char address[GID_TEXT_SIZE];
    gid_text(&rail->remote.gid, address);
    errno = number;
    if (number == ETIMEDOUT || number == ENETUNREACH || number == EHOSTUNREACH)
        error_set(&rail->refusal, PYXFER_NO_PATH,
                  "it cannot reach %s at %s (%m): they are on separate networks, or a link is down",
                  rail->remote.name, address);
    else
        error_set(&rail->refusal, PYXFER_NO_PATH, "it refuses to connect to %s at %s (%m)",
                  rail->remote.name, address);
    return rail->refusal.message;
}

static void *run_connection(void *argument)
{
    struct rail *rail = argument;
    int failure = connect_queue_pair(rail);
    pthread_mutex_lock(&rail->verbs->rails_lock);
    bool abandoned = rail->stage == STAGE_ABANDONED;
    if (!abandoned) {
        rail->stage = STAGE_SETTLED;
        if (!failure && rail->dials)
            failure = rail_greet(rail);
        if (failure || rail->failure)
            fail(rail, explain_refusal(rail, failure));
    }
    pthread_mutex_unlock(&rail->verbs->rails_lock);
    if (abandoned)
        destroy(rail);
    return NULL;
}

static pyxfer_status start_connecting(struct rail *rail, const struct endpoint *remote,
                                      struct error *error)
{
    agree(rail, remote);
    pthread_t thread;
    pthread_mutex_lock(&rail->verbs->rails_lock);
    pyxfer_status status = thread_start(&thread, "pyxfer-connect", run_connection, rail, error);
    if (!status) {
        rail->stage = STAGE_CONNECTING;
        pthread_detach(thread);
    }
    pthread_mutex_unlock(&rail->verbs->rails_lock);
    return status;
}

/* An introduction is the NIC and the GID that its reader is to use, then its writer's endpoint. */
int rail_introduce(struct pipe *pipe, struct writer *blob)
{
    struct rail *rail = rail_of(pipe);
    pthread_mutex_lock(&rail->verbs->rails_lock);
    bool connecting = rail->stage == STAGE_CONNECTING;
    pthread_mutex_unlock(&rail->verbs->rails_lock);
    if (connecting)
        return 0;
    if (rail_check(rail))
        return -1;
    const struct endpoint *local = &rail->local;
    put_u8(blob, rail->remote.adapter);
    put_gid(blob, &rail->remote.gid);
    put_text(blob, local->name);
    put_u8(blob, local->adapter);
    put_gid(blob, &local->gid);
    put_u16(blob, local->lid);
    put_u8(blob, local->needs_grh);
    put_u8(blob, local->mtu);
    put_u8(blob, local->read_depth);
    put_u32(blob, local->max_message);
    put_u32(blob, local->qp_number);
    put_u32(blob, local->psn);
    put_u32(blob, local->ring_key);
    put_u64(blob, local->ring_address);
    return 1;
}

static pyxfer_status read_introduction(const struct verbs *verbs, struct bytes bytes,
                                       struct endpoint *wanted, struct endpoint *remote,
                                       struct error *error)
{
    struct reader reader = reader_of(bytes), *blob = &reader;
    wanted->adapter = get_u8(blob);
    wanted->gid = get_gid(blob);
    get_text(blob, remote->name, sizeof remote->name);
    remote->adapter = get_u8(blob);
    remote->gid = get_gid(blob);
    remote->lid = get_u16(blob);
    remote->needs_grh = get_u8(blob);
    remote->mtu = get_u8(blob);
    remote->read_depth = get_u8(blob);
    remote->max_message = get_u32(blob);
    remote->qp_number = get_u32(blob);
    remote->psn = get_u32(blob) & PSN_MASK;
    remote->ring_key = get_u32(blob);
    remote->ring_address = get_u64(blob);
    if (blob->failed || wanted->adapter >= verbs->adapter_count || remote->mtu < IBV_MTU_256 ||
        remote->mtu > IBV_MTU_4096 || remote->max_message < mtu_bytes(remote->mtu))
        return error_set(error, PYXFER_INVALID, "the peer's RDMA introduction is malformed");
    return PYXFER_OK;
}

pyxfer_status rail_dial(struct verbs *verbs, const struct path *path, const struct gid *local,
                        const struct gid *remote, int max_mtu, struct pipe **pipe,
                        struct error *error)
{
    struct rail *rail = create(verbs, path->local_end, local, error);
    if (!rail)
        return error->status;
    rail->dials = true;
    rail->local.mtu = (uint8_t)MIN(rail->local.mtu, max_mtu);
    rail->posted = rail->signalled = 1; /* the greeting */
    rail->remote = (struct endpoint){.adapter = (uint8_t)path->remote_end, .gid = *remote};
    text_copy(rail->remote.name, MAX_END_NAME, path->remote_name);
    describe(rail);
    *pipe = &rail->pipe;
    return PYXFER_OK;
}

int rail_meet(struct pipe *pipe, struct bytes blob)
{
    struct rail *rail = rail_of(pipe);
    struct endpoint wanted, remote;
    if (read_introduction(rail->verbs, blob, &wanted, &remote, &pipe->error))
        return -1;
    if (rail->attributes.path_mtu || remote.adapter != rail->remote.adapter) {
        error_set(&pipe->error, PYXFER_INVALID, "the peer answered twice, or from another NIC");
        return -1;
    }
    return start_connecting(rail, &remote, &pipe->error) ? -1 : 0;
}

pyxfer_status rail_answer(struct transport *transport, struct bytes blob, struct pipe **pipe,
                          struct error *error)
{
    struct verbs *verbs = verbs_of(transport);
    struct endpoint wanted, remote;
    if (read_introduction(verbs, blob, &wanted, &remote, error))
        return error->status;
    /* The dialler chose from our offer. If that GID has gone since, take the best that fits. */
    struct gid gids[MAX_CANDIDATES];
    const struct gid *gid = NULL;
    size_t count = adapter_gids(verbs, &verbs->adapters[wanted.adapter], gids);
    for (size_t i = 0; i < count; i++)
        if (gid_compatible(&gids[i], &remote.gid) && (!gid || gid_equal(&gids[i], &wanted.gid)))
            gid = &gids[i];
    if (!gid)
        return error_set(error, PYXFER_NO_PATH, "%s no longer has a GID of the kind %s",
                         verbs->adapters[wanted.adapter].nic->name, gid_kind_name(&remote.gid));
    struct rail *rail = create(verbs, wanted.adapter, gid, error);
    if (!rail)
        return error->status;
    if (start_connecting(rail, &remote, error)) {
        rail_close(&rail->pipe);
        return error->status;
    }
    *pipe = &rail->pipe;
    return PYXFER_OK;
}

enum trial adapter_try(struct verbs *verbs, struct adapter *adapter, const void *address,
                       uint32_t key)
{
    struct gid gids[MAX_CANDIDATES];
    struct error error;
    struct rail *rail = adapter_gids(verbs, adapter, gids)
                            ? create(verbs, (size_t)(adapter - verbs->adapters), gids, &error)
                            : NULL;
    if (!rail)
        return TRIAL_UNCLEAR;
    agree(rail, &rail->local);
    struct ibv_send_wr *refused = NULL,
                       request = {
                           .sg_list = &(struct ibv_sge){(uintptr_t)address, 1, key},
                           .num_sge = 1,
                           .opcode = IBV_WR_RDMA_WRITE,
                           .send_flags = IBV_SEND_SIGNALED,
                           .wr.rdma = {rail->local.ring_address, rail->local.ring_key},
                       };
    const struct ibv_context_ops *ops = &adapter->context->ops;
    struct ibv_wc completion = {.status = IBV_WC_RETRY_EXC_ERR};
    int64_t deadline = clock_now() + SECOND;
    if (!connect_queue_pair(rail) && !ops->post_send(rail->qp, &request, &refused))
        while (!ops->poll_cq(rail->cq, 1, &completion) && clock_now() < deadline)
            nanosleep(&(struct timespec){.tv_nsec = 50 * MICROSECOND}, NULL);
    rail_close(&rail->pipe);
    if (completion.status == IBV_WC_SUCCESS)
        return TRIAL_PASSED;
    return completion.status == IBV_WC_LOC_PROT_ERR ? TRIAL_FAILED : TRIAL_UNCLEAR;
}
