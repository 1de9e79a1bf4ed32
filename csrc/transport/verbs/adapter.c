/* Opens NICs, and follows what happens to them. */
#include "transport/verbs/rail.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>

static void close_adapter(const struct library *ibv, struct adapter *adapter)
{
    if (!adapter->context)
        return;
    if (adapter->pd)
        ibv->dealloc_pd(adapter->pd);
    fork_forget(adapter);
    ibv->close_device(adapter->context);
}

static bool takes_dmabuf(const struct library *ibv, struct ibv_pd *pd)
{
    /* A driver that knows of dma-buf gets as far as objecting to the descriptor. */
    return ibv->reg_dmabuf_mr && !ibv->reg_dmabuf_mr(pd, 0, 0, 0, -1, 0) && errno != EOPNOTSUPP &&
           errno != EPROTONOSUPPORT;
}

static void open_adapter(struct verbs *verbs, struct nic *nic, struct ibv_device **devices)
{
    const struct library *ibv = &verbs->ibv;
    while (devices && *devices && strcmp(ibv->get_device_name(*devices), nic->device) != 0)
        devices++;
    if (!devices || !*devices) {
        nic_set_unused(nic, "libibverbs does not list it: install its provider (Debian: "
                            "ibverbs-providers), and give a container /dev/infiniband");
        return;
    }
    struct adapter *adapter = &verbs->adapters[verbs->adapter_count];
    *adapter = (struct adapter){.nic = nic, .context = ibv->open_device(*devices)};
    if (adapter->context)
        fork_withhold(adapter);
    struct ibv_port_attr port = {0};
    adapter->pd = adapter->context ? ibv->alloc_pd(adapter->context) : NULL;
    if (!adapter->pd || ibv->query_device(adapter->context, &adapter->limits) ||
        ibv->query_port(adapter->context, (uint8_t)nic->port_number, &port) ||
        fcntl(adapter->context->async_fd, F_SETFL, O_NONBLOCK)) {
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
        if (!nic->used || verbs->adapter_count == MAX_USED_NICS)
            continue;
        if (error.status == PYXFER_PENDING) {
            error.status = library_load(&verbs->ibv, &error);
            devices = error.status ? NULL : verbs->ibv.get_device_list(NULL);
        }
        if (error.status)
            nic_set_unused(nic, "%s", error.message);
        else
            open_adapter(verbs, nic, devices);
    }
    if (devices)
        verbs->ibv.free_device_list(devices);
}

void adapters_close(struct verbs *verbs)
{
    for (size_t i = 0; i < verbs->adapter_count; i++) {
        close_adapter(&verbs->ibv, &verbs->adapters[i]);
    }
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

enum distance adapter_distance(const struct verbs *verbs, const struct adapter *adapter,
                               const struct place *place)
{
    const struct topology *topology = &verbs->topology;
    struct location location = {.number = place->numa_node, .position.numa_node = place->numa_node};
    if (place->kind == PYXFER_CUDA_MEMORY) {
        for (size_t i = 0; i < topology->location_count; i++) {
            const char *pci = position_pci(&topology->locations[i].position);
            if (pci && !strncmp(pci, place->pci, sizeof place->pci))
                location = topology->locations[i];
        }
        location.is_gpu = true;
        location.number = topology->preference_count ? device_ordinal(place) : -1;
    }
    return topology_distance(topology, &location, (size_t)(adapter->nic - topology->nics));
}

static void read_port_again(struct verbs *verbs, struct nic *nic)
{
    struct port port;
    topology_read_port(&verbs->topology, nic, &port);
    pthread_mutex_lock(&verbs->lock);
    port.mtu = port.mtu ? port.mtu : nic->port.mtu;
    nic->port = port;
    topology_rank_gids(&verbs->topology);
    pthread_mutex_unlock(&verbs->lock);
}

/* Returns whether the port has changed. */
static bool handle_event(struct verbs *verbs, struct adapter *adapter,
                         const struct ibv_async_event *event)
{
    const char *name = adapter->nic->name;
    struct log *log = verbs->transport.context.log;
    switch (event->event_type) {
    case IBV_EVENT_CQ_ERR:
        rails_break(verbs, NULL, event->element.cq->cq_context, "its completion queue broke");
        return false;
    case IBV_EVENT_QP_FATAL:
    case IBV_EVENT_QP_REQ_ERR:
        rails_break(verbs, NULL, event->element.qp->qp_context, "the NIC stopped its queue pair");
        return false;
    case IBV_EVENT_QP_ACCESS_ERR:
        rails_break(verbs, NULL, event->element.qp->qp_context,
                    "the peer reached for memory that is not registered");
        return false;
    case IBV_EVENT_DEVICE_FATAL:
        log_write(log, LOG_ERROR, "%s has failed: see the kernel's log", name);
        rails_break(verbs, adapter, NULL, "the NIC has failed: see the kernel's log");
        return true;
    case IBV_EVENT_PORT_ERR:
    case IBV_EVENT_PORT_ACTIVE:
    case IBV_EVENT_LID_CHANGE:
    case IBV_EVENT_GID_CHANGE:
        break;
    default:
        return false;
    }
    if (event->element.port_num != (int)adapter->nic->port_number)
        return false;
    if (event->event_type == IBV_EVENT_PORT_ERR) {
        log_write(log, LOG_WARNING, "the port of %s went down", name);
        rails_break(verbs, adapter, NULL, "its port went down: check the cable and the switch");
    } else if (event->event_type == IBV_EVENT_LID_CHANGE) {
        rails_break(verbs, adapter, NULL, "its port was given a new LID");
    } else if (event->event_type == IBV_EVENT_PORT_ACTIVE) {
        log_write(log, LOG_INFO, "the port of %s is active", name);
    }
    return true;
}

pyxfer_status adapter_attend(struct transport *transport, int fd, struct pipe **pipe,
                             struct error *error)
{
    struct verbs *verbs = verbs_of(transport);
    struct adapter *adapter = verbs->adapters;
    while (adapter->context->async_fd != fd)
        adapter++;
    *pipe = NULL;
    bool changed = false;
    struct ibv_async_event event;
    while (!verbs->ibv.get_async_event(adapter->context, &event)) {
        changed |= handle_event(verbs, adapter, &event);
        verbs->ibv.ack_async_event(&event); /* until now, its queue could not be destroyed */
    }
    pyxfer_status status =
        errno == EAGAIN ? PYXFER_OK
                        : error_from_errno(error, "reading events of %s", adapter->nic->name);
    if (changed)
        read_port_again(verbs, adapter->nic);
    return status;
}
