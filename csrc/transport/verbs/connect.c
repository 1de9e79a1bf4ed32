/* A rail's life: its ends are introduced, connect on threads of their own, fail and close. */
#include "transport/verbs/rail.h"

#include "base/clock.h"
#include "base/process.h"
#include "base/text.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

static void destroy(struct rail *rail)
{
    queue_pair_close(rail);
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
        queue_pair_stop(rail);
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
    if (too_many || queue_pair_open(rail, error)) {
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
    int failure = queue_pair_connect(rail);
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
    queue_pair_agree(rail, remote);
    describe(rail);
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
    queue_pair_agree(rail, &rail->local);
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
    if (!queue_pair_connect(rail) && !ops->post_send(rail->qp, &request, &refused))
        while (!ops->poll_cq(rail->cq, 1, &completion) && clock_now() < deadline)
            nanosleep(&(struct timespec){.tv_nsec = 50 * MICROSECOND}, NULL);
    rail_close(&rail->pipe);
    if (completion.status == IBV_WC_SUCCESS)
        return TRIAL_PASSED;
    return completion.status == IBV_WC_LOC_PROT_ERR ? TRIAL_FAILED : TRIAL_UNCLEAR;
}
