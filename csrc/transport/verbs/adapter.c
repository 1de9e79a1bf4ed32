/* Opens NICs, and says what each has. */
#include "transport/verbs/connection.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static void close_adapter(const struct library *ibv, struct adapter *adapter)
{
    if (!adapter->context)
        return;
    if (adapter->sink)
        ibv->dereg_mr(atomic_exchange(&adapter->sink, NULL));
    if (adapter->pd)
        ibv->dealloc_pd(adapter->pd);
    fork_untrack(adapter);
    ibv->close_device(adapter->context);
    adapter->context = NULL;
    adapter->pd = NULL;
}

static bool takes_dmabuf(const struct library *ibv, struct ibv_pd *pd)
{
    /* A driver that knows of dma-buf gets as far as objecting to the descriptor. */
    return ibv->reg_dmabuf_mr && !ibv->reg_dmabuf_mr(pd, 0, 0, 0, -1, 0) && errno != EOPNOTSUPP &&
           errno != EPROTONOSUPPORT;
}

static struct ibv_device *find_device(const struct library *ibv, struct ibv_device **devices,
                                      const struct nic *nic)
{
    while (devices && *devices && strcmp(ibv->get_device_name(*devices), nic->device) != 0)
        devices++;
    return devices ? *devices : NULL;
}

void adapters_mark_unlisted(struct verbs *verbs)
{
    struct topology *topology = &verbs->topology;
    if (!topology->nic_count || library_load(&verbs->ibv, &(struct error){0}))
        return;
    struct ibv_device **devices = verbs->ibv.get_device_list(NULL);
    for (size_t i = 0; i < topology->nic_count; i++)
        topology->nics[i].is_unlisted = !find_device(&verbs->ibv, devices, &topology->nics[i]);
    if (devices)
        verbs->ibv.free_device_list(devices);
}

/* On failure errno says why. Close it whatever the result. */
static bool open_adapter(const struct library *ibv, struct adapter *adapter,
                         struct ibv_device **devices, struct ibv_port_attr *port)
{
    struct ibv_device *device = find_device(ibv, devices, adapter->nic);
    errno = ENODEV;
    adapter->context = device ? ibv->open_device(device) : NULL;
    if (!adapter->context)
        return false;
    fork_track(adapter);
    adapter->pd = ibv->alloc_pd(adapter->context);
    return adapter->pd && !ibv->query_device(adapter->context, &adapter->limits) &&
           !ibv->query_port(adapter->context, (uint8_t)adapter->nic->port_number, port) &&
           !fcntl(adapter->context->async_fd, F_SETFL, O_NONBLOCK);
}

/* A pod may see every virtual function in sysfs, and be able to open only its own. So the limit
 * counts those that open. */
static void add_adapter(struct verbs *verbs, struct nic *nic, struct ibv_device **devices)
{
    const struct library *ibv = &verbs->ibv;
    if (verbs->adapter_count == MAX_USED_NICS)
        nic_set_unused(nic, "an engine uses at most %d NICs: choose with the setting `devices`",
                       MAX_USED_NICS);
    if (!nic->used)
        return;
    struct adapter *adapter = &verbs->adapters[verbs->adapter_count];
    *adapter = (struct adapter){.verbs = verbs, .nic = nic};
    struct ibv_port_attr port = {0};
    if (!open_adapter(ibv, adapter, devices, &port)) {
        nic_set_unused(nic, "it does not open (%m): check this user's access to /dev/infiniband");
        close_adapter(ibv, adapter);
        return;
    }
    nic->port.mtu = mtu_bytes(port.active_mtu);
    nic->dmabuf = takes_dmabuf(ibv, adapter->pd) ? DMABUF_YES : DMABUF_NO;
    verbs->adapter_count++;
}

void adapters_open(struct verbs *verbs)
{
    struct ibv_device **devices = NULL;
    struct error error = {.status = PYXFER_PENDING}; /* the library is loaded for the first NIC */
    for (size_t i = 0; i < verbs->topology.nic_count; i++) {
        struct nic *nic = &verbs->topology.nics[i];
        if (!nic->used)
            continue;
        if (error.status == PYXFER_PENDING) {
            error.status = library_load(&verbs->ibv, &error);
            devices = error.status ? NULL : verbs->ibv.get_device_list(NULL);
        }
        if (error.status)
            nic_set_unused(nic, "%s", error.message);
        else
            add_adapter(verbs, nic, devices);
    }
    if (devices)
        verbs->ibv.free_device_list(devices);
}

bool adapter_reopen(struct verbs *verbs, struct adapter *adapter)
{
    const struct library *ibv = &verbs->ibv;
    close_adapter(ibv, adapter);
    struct ibv_device **devices = ibv->get_device_list(NULL);
    bool is_open = open_adapter(ibv, adapter, devices, &(struct ibv_port_attr){0});
    if (!is_open)
        close_adapter(ibv, adapter);
    if (devices)
        ibv->free_device_list(devices);
    return is_open;
}

static void adapters_close(struct verbs *verbs)
{
    for (size_t i = 0; i < verbs->adapter_count; i++)
        close_adapter(&verbs->ibv, &verbs->adapters[i]);
}

int adapter_make_sink(struct adapter *adapter)
{
    const struct verbs *verbs = adapter->verbs;
    if (adapter->sink)
        return 0;
    struct ibv_mr *mr =
        verbs->ibv.reg_mr(adapter->pd, &verbs->flush_bytes->sink, 1, IBV_ACCESS_LOCAL_WRITE);
    if (!mr)
        return errno;
    if (!atomic_compare_exchange_strong(&adapter->sink, &(struct ibv_mr *){NULL}, mr))
        verbs->ibv.dereg_mr(mr);
    return 0;
}

size_t adapter_gids(struct verbs *verbs, const struct adapter *adapter,
                    struct gid gids[MAX_CANDIDATES])
{
    const struct port *port = &adapter->nic->port;
    size_t count = 0;
    pthread_mutex_lock(&verbs->lock);
    for (size_t i = 0; i < port->gid_count && count < MAX_CANDIDATES; i++)
        if (nic_allows_gid(adapter->nic, &port->gids[i]))
            gids[count++] = port->gids[i];
    pthread_mutex_unlock(&verbs->lock);
    return count;
}

size_t adapter_pkeys(struct verbs *verbs, const struct adapter *adapter,
                     struct pkey pkeys[MAX_PKEYS])
{
    pthread_mutex_lock(&verbs->lock);
    size_t count = nic_pkeys(&verbs->topology, adapter->nic, pkeys);
    pthread_mutex_unlock(&verbs->lock);
    return count;
}

enum distance adapter_distance(const struct verbs *verbs, const struct adapter *adapter,
                               const struct location *location)
{
    const struct topology *topology = &verbs->topology;
    struct site site = {.number = location->numa_node, .position.numa_node = location->numa_node};
    if (location->kind == PYXFER_CUDA_MEMORY) {
        for (size_t i = 0; i < topology->location_count; i++) {
            const char *pci = position_pci(&topology->locations[i].position);
            if (pci && !strncmp(pci, location->pci, sizeof location->pci))
                site = topology->locations[i];
        }
        site.is_gpu = true;
        site.number = topology->preference_count ? device_ordinal(location) : -1;
    }
    return topology_distance(topology, &site, (size_t)(adapter->nic - topology->nics));
}

void verbs_release(struct verbs *verbs)
{
    pthread_mutex_lock(&verbs->setup.lock);
    verbs_unlock_and_release(verbs);
}

void verbs_unlock_and_release(struct verbs *verbs)
{
    bool is_last = !--verbs->setup.references;
    pthread_mutex_unlock(&verbs->setup.lock);
    if (!is_last)
        return;
    adapters_close(verbs);
    free(verbs->flush_bytes);
    topology_free(&verbs->topology);
    pthread_mutex_destroy(&verbs->lock);
    if (verbs->events_fd >= 0)
        close(verbs->events_fd);
    free(verbs);
}
