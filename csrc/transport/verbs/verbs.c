/* The RDMA transport: its start, its end and its reports. */
#include "transport/verbs/connection.h"

#include "base/text.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <unistd.h>

#define MAX_NAMED 4 /* of the NICs that share a reason, so that the reason still fits */

static struct verbs *verbs_new(void)
{
    struct verbs *verbs = calloc(1, sizeof *verbs);
    if (!verbs)
        return NULL;
    pthread_mutex_init(&verbs->lock, NULL);
    pthread_mutex_init(&verbs->preparing, NULL);
    pthread_rwlock_init(&verbs->registering, NULL);
    list_init(&verbs->registrations);
    setup_init(verbs);
    verbs->events_fd = -1;
    verbs->setup.references = 1;
    return verbs;
}

static pyxfer_status explain_no_nic(const struct topology *topology, struct error *error)
{
    char reasons[sizeof error->message] = "";
    const struct nic *nics = topology->nics;
    for (size_t first = 0, end = 0; first < topology->nic_count; first = end) {
        while (end < topology->nic_count && !strcmp(nics[end].reason, nics[first].reason))
            end++;
        for (size_t i = first; i < MIN(end, first + MAX_NAMED); i++)
            text_append(reasons, sizeof reasons, i > first ? ", " : "; ", nics[i].name);
        char more[32];
        snprintf(more, sizeof more, "%zu more", end - first - MAX_NAMED);
        if (end > first + MAX_NAMED)
            text_append(reasons, sizeof reasons, " and ", more);
        text_append(reasons, sizeof reasons, ": ", nics[first].reason);
    }
    if (!topology->nic_count)
        return error_set(error, PYXFER_NO_PATH, "this host has no RDMA device");
    return error_set(error, PYXFER_NO_PATH, "no RDMA device can be used (%s)", reasons);
}

static void warn_of_problems(const struct nic *nic, struct log *log)
{
    if (nic->lacks_fixed_gid)
        log_write(log, LOG_WARNING, "%s is not used, as %s", nic->name, nic->reason);
    if (!nic->used)
        return;
    if (!nic->port.active)
        log_write(log, LOG_WARNING, "the port of %s is %s; it will be used once it is active",
                  nic->name, nic->port.state);
    char address[GID_TEXT_SIZE];
    for (const struct gid *gid = nic->port.gids; gid < nic->port.gids + nic->port.gid_count; gid++)
        if (gid->shared && nic_allows_gid(nic, gid)) {
            log_write(log, LOG_WARNING,
                      "%s shares the GID %s (index %u) with another NIC, and only one of them can "
                      "receive at it; %s",
                      nic->name, gid_text(gid, address), gid->index,
                      nic->fixed ? "take it out of the setting `gids`" : "it is tried last");
            return;
        }
}

static pyxfer_status start(struct verbs *verbs, struct error *error)
{
    struct topology *topology = &verbs->topology;
    if (topology_read(topology, verbs->transport.context.settings, error))
        return error->status;
    adapters_mark_unlisted(verbs);
    if (topology_choose(topology, error))
        return error->status;
    adapters_open(verbs);
    topology_compare_rates(topology);
    for (size_t i = 0; i < topology->nic_count; i++)
        if (topology->nics[i].named && !topology->nics[i].used)
            return error_set(error, PYXFER_DEVICE_ERROR, "the setting `devices` names %s, but %s",
                             topology->nics[i].name, topology->nics[i].reason);
    if (!verbs->adapter_count)
        return explain_no_nic(topology, error);

    size_t page = (size_t)getpagesize();
    if (!(verbs->flush_bytes = aligned_alloc(page, page)))
        return error_no_memory(error);
    *verbs->flush_bytes = (struct flush_bytes){0};
    /* Only old kernels need this. It fails once anything in the process has registered memory. */
    if (!verbs->ibv.is_fork_initialized || verbs->ibv.is_fork_initialized() == IBV_FORK_DISABLED)
        verbs->ibv.fork_init();
    for (size_t i = 0; i < topology->nic_count; i++)
        warn_of_problems(&topology->nics[i], verbs->transport.context.log);
    bool is_watched = (verbs->events_fd = epoll_create1(EPOLL_CLOEXEC)) >= 0;
    for (size_t i = 0; is_watched && i < verbs->adapter_count; i++)
        is_watched = events_watch(verbs, &verbs->adapters[i]);
    if (!is_watched)
        return error_from_errno(error, "cannot watch the RDMA devices");
    verbs->transport.listeners[verbs->transport.listener_count++] = verbs->events_fd;
    return PYXFER_OK;
}

static pyxfer_status verbs_open(const struct transport_context *context,
                                struct transport **transport, struct error *error)
{
    struct verbs *verbs = verbs_new();
    if (!verbs)
        return error_no_memory(error);
    verbs->transport = (struct transport){.ops = &verbs_transport, .context = *context};
    if (start(verbs, error)) {
        verbs_release(verbs);
        return error->status;
    }
    *transport = &verbs->transport;
    return PYXFER_OK;
}

static void verbs_close(struct transport *transport)
{
    events_finish(verbs_of(transport));
    setup_finish(verbs_of(transport));
    buffers_close(verbs_of(transport));
    verbs_release(verbs_of(transport));
}

static pyxfer_status verbs_register(struct transport *transport, struct memory *memory,
                                    struct error *error)
{
    pyxfer_status status = region_register(transport, memory, error);
    if (!status && memory->location.kind != PYXFER_HOST_MEMORY)
        buffers_prepare(verbs_of(transport), memory);
    return status;
}

static void verbs_report(struct transport *transport, struct json *json)
{
    struct verbs *verbs = verbs_of(transport);
    memlock_report(json);
    buffers_report(verbs, json);
    pthread_mutex_lock(&verbs->setup.lock);
    json_uint(json, "queue_pairs", verbs->setup.count);
    pthread_mutex_unlock(&verbs->setup.lock);
    pthread_mutex_lock(&verbs->lock);
    topology_report(&verbs->topology, json);
    pthread_mutex_unlock(&verbs->lock);
}

static void verbs_survey(const struct settings *settings, struct json *json)
{
    struct verbs *verbs = verbs_new();
    struct error error;
    if (!verbs || topology_read(&verbs->topology, settings, &error)) {
        json->text.failed = true;
    } else {
        bool is_here = !strcmp(settings->sysfs, "/sys"); /* any other tree may be another host's */
        if (is_here)
            adapters_mark_unlisted(verbs);
        bool misconfigured = topology_choose(&verbs->topology, &error);
        if (is_here)
            adapters_open(verbs);
        topology_compare_rates(&verbs->topology);
        json_begin_object(json, "rdma");
        json_text(json, "error", misconfigured ? error.message : NULL);
        memlock_report(json);
        topology_report(&verbs->topology, json);
        json_end_object(json);
    }
    if (verbs)
        verbs_release(verbs);
}

const struct transport_ops verbs_transport = {
    .name = "rdma",
    .slice_bytes = MIB,
    .slice_pieces = 4096,
    .one_sided = true,
    .open = verbs_open,
    .close = verbs_close,
    .offer = plan_offer,
    .plan = plan_make,
    .forget = plan_free,
    .cost = plan_cost,
    .connect = plan_connect,
    .accept = events_handle,
    .answer = connection_answer,
    .register_memory = verbs_register,
    .deregister_memory = region_deregister,
    .pack_keys = keys_pack,
    .release_pages = region_release_pages,
    .explain = region_explain,
    .report = verbs_report,
    .survey = verbs_survey,
};
