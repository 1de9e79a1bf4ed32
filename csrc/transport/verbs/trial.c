/* A NIC may accept a GPU's memory, and yet be unable to reach it. So it is made to fetch a byte. */
#include "transport/verbs/connection.h"

#include "base/clock.h"

#include <string.h>

/* Over a queue pair that is connected to itself, on the caller's thread. */
static enum trial_result fetch_byte(struct verbs_connection *connection, const void *address,
                                    uint32_t key)
{
    if (queue_pair_open(connection, &connection->refusal))
        return TRIAL_UNCLEAR;
    connection->remote = connection->local;
    queue_pair_agree(connection);
    struct ibv_send_wr *refused = NULL,
                       request = {
                           .sg_list = &(struct ibv_sge){(uintptr_t)address, 1, key},
                           .num_sge = 1,
                           .opcode = IBV_WR_RDMA_WRITE,
                           .send_flags = IBV_SEND_SIGNALED,
                           .wr.rdma = {connection->local.ring_address, connection->local.ring_key},
                       };
    const struct ibv_context_ops *ops = &connection->adapter->context->ops;
    struct ibv_wc completion = {.status = IBV_WC_RETRY_EXC_ERR};
    if (queue_pair_connect(connection) || ops->post_send(connection->qp, &request, &refused))
        return TRIAL_UNCLEAR;
    for (int64_t deadline = clock_now() + SECOND;
         !ops->poll_cq(connection->cq, 1, &completion) && clock_now() < deadline;)
        nanosleep(&(struct timespec){.tv_nsec = 50 * MICROSECOND}, NULL);
    if (completion.status == IBV_WC_SUCCESS)
        return TRIAL_PASSED;
    return completion.status == IBV_WC_LOC_PROT_ERR ? TRIAL_FAILED : TRIAL_UNCLEAR;
}

/* Under the lock. The table has room for every GPU of a host; past that, its last row is reused. */
static enum trial_result *result_of(struct adapter *adapter, const struct location *gpu,
                                    bool by_dmabuf)
{
    struct gpu_trial *trial = adapter->trials, *last = trial + LENGTH(adapter->trials) - 1;
    while (trial < last && trial->is_used && memcmp(trial->uuid, gpu->uuid, sizeof gpu->uuid) != 0)
        trial++;
    if (memcmp(trial->uuid, gpu->uuid, sizeof gpu->uuid) != 0)
        *trial = (struct gpu_trial){0};
    trial->is_used = true;
    memcpy(trial->uuid, gpu->uuid, sizeof gpu->uuid);
    return &trial->results[by_dmabuf];
}

enum trial_result trial_look_up(struct verbs *verbs, struct adapter *adapter,
                                const struct location *gpu, bool by_dmabuf)
{
    pthread_mutex_lock(&verbs->lock);
    enum trial_result result = *result_of(adapter, gpu, by_dmabuf);
    pthread_mutex_unlock(&verbs->lock);
    return result;
}

enum trial_result trial_run(struct verbs *verbs, struct adapter *adapter,
                            const struct memory *memory, uint32_t key, bool by_dmabuf)
{
    struct gid gids[MAX_CANDIDATES];
    struct pkey pkeys[MAX_PKEYS];
    adapter_pkeys(verbs, adapter, pkeys);
    struct verbs_connection *connection = NULL;
    if (adapter_gids(verbs, adapter, gids)) {
        struct endpoint local = {.adapter = (uint8_t)(adapter - verbs->adapters),
                                 .gid = gids[0],
                                 .pkey = pkeys[0],
                                 .mtu = IBV_MTU_4096,
                                 .ring_bytes = SMALL_RING_BYTES};
        connection = connection_new(verbs, &local, true, &(struct error){0});
    }
    enum trial_result result = TRIAL_UNCLEAR;
    if (connection) {
        result = fetch_byte(connection, memory->address, key);
        connection_close(&connection->base);
    }
    pthread_mutex_lock(&verbs->lock);
    *result_of(adapter, &memory->location, by_dmabuf) = result;
    pthread_mutex_unlock(&verbs->lock);
    return result;
}

void trials_reset_unclear(struct adapter *adapter)
{
    for (size_t i = 0; i < LENGTH(adapter->trials); i++)
        for (size_t k = 0; k < LENGTH(adapter->trials->results); k++)
            if (adapter->trials[i].results[k] == TRIAL_UNCLEAR)
                adapter->trials[i].results[k] = TRIAL_NOT_RUN;
}
