/* Follows what happens to the NICs, and opens one again after it has failed. */
#include "transport/verbs/connection.h"

#include "base/clock.h"
#include "base/process.h"

#include <errno.h>
#include <sys/epoll.h>

#define FIRST_PAUSE (100 * MILLISECOND)
#define LONGEST_PAUSE (5 * SECOND)

bool events_watch(struct verbs *verbs, struct adapter *adapter)
{
    struct epoll_event event = {.events = EPOLLIN, .data.ptr = adapter};
    return !epoll_ctl(verbs->events_fd, EPOLL_CTL_ADD, adapter->context->async_fd, &event);
}

static void read_port_again(struct verbs *verbs, struct adapter *adapter)
{
    struct nic *nic = adapter->nic;
    struct port port;
    topology_read_port(&verbs->topology, nic, &port);
    pthread_mutex_lock(&verbs->lock);
    port.mtu = port.mtu ? port.mtu : nic->port.mtu;
    nic->port = port;
    topology_rank_gids(&verbs->topology);
    trials_reset_unclear(adapter);
    pthread_mutex_unlock(&verbs->lock);
}

/* Waits for the adapter's last connection to go, and for `pause`. False if the engine is closing.
 */
static bool wait_to_reopen(struct verbs *verbs, const struct adapter *adapter, int64_t pause)
{
    struct setup *setup = &verbs->setup;
    int64_t due = clock_now() + pause;
    struct timespec until = clock_timespec(due);
    pthread_mutex_lock(&setup->lock);
    while (!setup->is_closing && clock_now() < due)
        pthread_cond_timedwait(&setup->changed, &setup->lock, &until);
    while (!setup->is_closing && adapter->connection_count)
        pthread_cond_wait(&setup->changed, &setup->lock);
    bool goes_on = !setup->is_closing;
    pthread_mutex_unlock(&setup->lock);
    return goes_on;
}

/* The driver resets a NIC that has failed, and all that was made on it is void. Some drivers wait
 * with that until every process has closed the device. */
static bool reopen(struct verbs *verbs, struct adapter *adapter)
{
    size_t index = (size_t)(adapter - verbs->adapters);
    pthread_rwlock_wrlock(&verbs->registering);
    regions_release(verbs, index);
    bool is_open = adapter_reopen(verbs, adapter);
    if (is_open) {
        read_port_again(verbs, adapter);
        regions_register_again(verbs, index);
        pthread_mutex_lock(&verbs->setup.lock);
        adapter->reopened_at = ++verbs->reopenings;
        is_open = events_watch(verbs, adapter);
        adapter->has_failed = !is_open;
        pthread_mutex_unlock(&verbs->setup.lock);
    }
    pthread_rwlock_unlock(&verbs->registering);
    return is_open;
}

static void *run_reopening(void *argument)
{
    struct adapter *adapter = argument;
    struct verbs *verbs = adapter->verbs;
    for (int64_t pause = FIRST_PAUSE; wait_to_reopen(verbs, adapter, pause);
         pause = MIN(2 * pause, LONGEST_PAUSE))
        if (reopen(verbs, adapter)) {
            log_write(verbs->transport.context.log, LOG_WARNING, "%s is open again",
                      adapter->nic->name);
            break;
        }
    return NULL;
}

static void join_reopening(struct adapter *adapter)
{
    if (adapter->has_reopener)
        pthread_join(adapter->reopener, NULL);
    adapter->has_reopener = false;
}

static void lose_adapter(struct verbs *verbs, struct adapter *adapter)
{
    struct log *log = verbs->transport.context.log;
    log_write(log, LOG_ERROR, "%s has failed: see the kernel's log", adapter->nic->name);
    join_reopening(adapter); /* of an earlier failure, and done */
    epoll_ctl(verbs->events_fd, EPOLL_CTL_DEL, adapter->context->async_fd, NULL);
    pthread_mutex_lock(&verbs->setup.lock);
    adapter->has_failed = true;
    pthread_mutex_unlock(&verbs->setup.lock);
    connections_break(verbs, adapter, NULL, "the NIC has failed: see the kernel's log");
    struct error error;
    adapter->has_reopener =
        !thread_start(&adapter->reopener, "pyxfer-reopen", run_reopening, adapter, &error);
    if (!adapter->has_reopener)
        log_write(log, LOG_ERROR, "%s stays closed: %s", adapter->nic->name, error.message);
}

void events_finish(struct verbs *verbs)
{
    pthread_mutex_lock(&verbs->setup.lock);
    verbs->setup.is_closing = true;
    pthread_cond_broadcast(&verbs->setup.changed);
    pthread_mutex_unlock(&verbs->setup.lock);
    for (size_t i = 0; i < verbs->adapter_count; i++)
        join_reopening(&verbs->adapters[i]);
}

/* Returns whether the port has changed. */
static bool handle_event(struct verbs *verbs, struct adapter *adapter,
                         const struct ibv_async_event *event)
{
    const char *name = adapter->nic->name;
    struct log *log = verbs->transport.context.log;
    switch (event->event_type) {
    case IBV_EVENT_CQ_ERR:
        connections_break(verbs, NULL, event->element.cq->cq_context, "its completion queue broke");
        return false;
    case IBV_EVENT_QP_FATAL:
    case IBV_EVENT_QP_REQ_ERR:
        connections_break(verbs, NULL, event->element.qp->qp_context,
                          "the NIC stopped its queue pair");
        return false;
    case IBV_EVENT_QP_ACCESS_ERR:
        connections_break(verbs, NULL, event->element.qp->qp_context,
                          "the peer reached for memory that is not registered");
        return false;
    case IBV_EVENT_PORT_ERR:
    case IBV_EVENT_PORT_ACTIVE:
    case IBV_EVENT_LID_CHANGE:
    case IBV_EVENT_PKEY_CHANGE:
    case IBV_EVENT_GID_CHANGE:
        break;
    default:
        return false;
    }
    if (event->element.port_num != (int)adapter->nic->port_number)
        return false;
    if (event->event_type == IBV_EVENT_PORT_ERR) {
        log_write(log, LOG_WARNING, "the port of %s went down", name);
        connections_break(verbs, adapter, NULL,
                          "its port went down: check the cable and the switch");
    } else if (event->event_type == IBV_EVENT_LID_CHANGE) {
        connections_break(verbs, adapter, NULL, "its port was given a new LID");
    } else if (event->event_type == IBV_EVENT_PORT_ACTIVE) {
        log_write(log, LOG_INFO, "the port of %s is active", name);
    }
    return true;
}

pyxfer_status events_handle(struct transport *transport, int fd, struct connection **base,
                            struct error *error)
{
    (void)error;
    struct verbs *verbs = verbs_of(transport);
    struct epoll_event ready;
    *base = NULL;
    if (epoll_wait(fd, &ready, 1, 0) < 1)
        return PYXFER_OK;
    struct adapter *adapter = ready.data.ptr;
    bool changed = false, fatal = false;
    struct ibv_async_event event;
    while (!verbs->ibv.get_async_event(adapter->context, &event)) {
        fatal |= event.event_type == IBV_EVENT_DEVICE_FATAL;
        changed |= handle_event(verbs, adapter, &event);
        verbs->ibv.ack_async_event(&event); /* until now, its queue could not be destroyed */
    }
    if (fatal || errno != EAGAIN) /* a device that is removed gives EIO */
        lose_adapter(verbs, adapter);
    else if (changed)
        read_port_again(verbs, adapter);
    return PYXFER_OK;
}
