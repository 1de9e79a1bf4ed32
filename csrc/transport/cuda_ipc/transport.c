/* The CUDA IPC transport: from GPU to GPU on one host. */
#include "base/clock.h"
#include "base/process.h"
#include "transport/cuda_ipc/connection.h"
#include "transport/stream/ring.h"

#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* After a driver refuses a peer's memory, that peer's transfers are staged for this long. */
#define REFUSAL_LASTS (60 * SECOND)

/* Follows the offer of a release whose connections take all kinds of record. */
#define KEEPS_MAPPINGS 1

struct ipc {
    struct transport transport;
    struct ipc_home home;
    char name[RENDEZVOUS_NAME_SIZE];
    _Atomic bool has_warned;
};

struct ipc_plan {
    struct plan plan;
    struct path path;
    struct ipc_home *home;
    struct ipc_destination destination;
};

struct registration {
    struct shared_region region; /* first, as connections take an registration for one */
    char route[];
};

static struct ipc *ipc_of(struct transport *transport)
{
    return CONTAINER_OF(transport, struct ipc, transport);
}

/* The process may start CUDA later, so this does not look for a GPU. */
static pyxfer_status ipc_open(const struct transport_context *context, struct transport **transport,
                              struct error *error)
{
    struct ipc *ipc = calloc(1, sizeof *ipc);
    if (!ipc)
        return error_no_memory(error);
    ipc->transport =
        (struct transport){.ops = &cuda_ipc_transport, .context = *context, .listener_count = 1};
    home_init(&ipc->home, context->devices, context->transport_index);
    if (!rendezvous_listen(ipc->name, ipc->transport.listeners, error)) {
        *transport = &ipc->transport;
        return PYXFER_OK;
    }
    free(ipc);
    return error->status;
}

static void ipc_close(struct transport *transport)
{
    socket_close(transport->listeners[0]);
    home_close(&ipc_of(transport)->home);
    free(ipc_of(transport));
}

static void ipc_offer(struct transport *transport, struct writer *offer)
{
    put_u64(offer, ipc_process_id());
    rendezvous_write_offer(ipc_of(transport)->name, offer);
    put_u8(offer, KEEPS_MAPPINGS);
}

static pyxfer_status ipc_plan(struct transport *transport, struct bytes offer,
                              const struct sockaddr_storage *reached, struct plan **planned,
                              struct error *error)
{
    (void)reached;
    struct ipc_plan *plan = malloc(sizeof *plan);
    if (!plan)
        return error_no_memory(error);
    struct reader reader = reader_of(offer);
    *plan = (struct ipc_plan){.plan = {.count = 1, .paths = &plan->path},
                              .path = {.choices = 1, .local_name = "gpu", .remote_name = "gpu"},
                              .home = &ipc_of(transport)->home,
                              .destination.same_process = get_u64(&reader) == ipc_process_id()};
    if (rendezvous_read_offer(&reader, plan->destination.name, error)) {
        free(plan);
        return error->status;
    }
    plan->destination.keeps_mappings = get_u8(&reader) & KEEPS_MAPPINGS;
    *planned = &plan->plan;
    return PYXFER_OK;
}

static struct ipc_plan *plan_of(const struct plan *plan)
{
    return CONTAINER_OF(plan, struct ipc_plan, plan);
}

static void ipc_forget(struct plan *plan)
{
    ipc_forget_destination(plan_of(plan)->home, &plan_of(plan)->destination);
    free(plan_of(plan));
}

static bool can_read(const struct gpu *reader, const struct gpu *owner)
{
    int can = 0;
    return cuda.cuDeviceCanAccessPeer(&can, reader->device, owner->device) == CUDA_SUCCESS && can;
}

/* Either end may be the source, so both must be shareable and each must reach the other. */
static unsigned ipc_cost(struct transport *transport, const struct plan *plan, size_t path,
                         const struct memory *local, const struct remote_memory *remote)
{
    (void)transport, (void)path;
    if (!local->location.shareable || !remote->location.shareable ||
        remote->location.kind != PYXFER_CUDA_MEMORY)
        return COST_IMPOSSIBLE;
    const struct gpu *ours = gpu_in(&local->location), *theirs = gpu_in(&remote->location);
    /* Within a process, access between GPUs is the application's to switch on. A GPU that
     * CUDA_VISIBLE_DEVICES hides can often be mapped, but only trying tells. */
    bool works = ours && (ours == theirs ||
                          (!plan_of(plan)->destination.same_process &&
                           (!theirs || (can_read(ours, theirs) && can_read(theirs, ours)))));
    return works ? COST_DEVICE_TO_DEVICE : COST_IMPOSSIBLE;
}

static pyxfer_status ipc_connect_path(struct transport *transport, const struct plan *plan,
                                      size_t path, unsigned choice, struct connection **connection,
                                      struct error *error)
{
    (void)path, (void)choice;
    struct ipc_home *home = &ipc_of(transport)->home;
    pthread_mutex_lock(&home->lock);
    struct refusal refusal = plan_of(plan)->destination.refusal;
    pthread_mutex_unlock(&home->lock);
    if (refusal.error.status && clock_now() - refusal.time < REFUSAL_LASTS)
        return error_set(
            error, PYXFER_NO_PATH,
            "%s. CUDA IPC needs GPUs with peer access, best both visible to both processes, and "
            "containers that share their IPC and PID namespaces",
            refusal.error.message);
    return ipc_connect(home, &plan_of(plan)->destination, connection, error);
}

static pyxfer_status ipc_transport_accept(struct transport *transport, int fd,
                                          struct connection **connection, struct error *error)
{
    return ipc_accept(&ipc_of(transport)->home, fd, connection, error);
}

/* A refusal is never fatal: the memory is then staged. */
static pyxfer_status ipc_register(struct transport *transport, struct memory *memory,
                                  struct error *error)
{
    if (memory->location.kind != PYXFER_CUDA_MEMORY)
        return PYXFER_OK;
    struct ipc *ipc = ipc_of(transport);
    struct shared_region region = {.id = ++ipc->home.last_id,
                                   .gpu = gpu_in(&memory->location),
                                   .address = (uintptr_t)memory->address,
                                   .length = memory->length,
                                   .is_remappable = device_is_remappable(memory),
                                   .is_readable = memory->access & PYXFER_REMOTE_READ};
    struct share share;
    struct error refusal;
    char route[2 * sizeof refusal.message];
    memory->location.shareable =
        !share_export(region.gpu, region.address, region.length, &share, &refusal);
    if (memory->location.shareable) {
        snprintf(route, sizeof route, "CUDA IPC, by %s",
                 share.sharing == SHARED_BY_HANDLE ? "the allocation's handle"
                                                   : "a file descriptor for each chunk");
    } else {
        const char *remedy = device_allocator_remedy(memory->address);
        snprintf(route, sizeof route, "staged through pinned host memory: %s%s%s", refusal.message,
                 remedy ? "; " : "", remedy ? remedy : "");
        if (!atomic_exchange(&ipc->has_warned, true))
            log_write(transport->context.log, LOG_WARNING,
                      "on this host, the GPU memory at %p is %s", (void *)memory->address, route);
    }
    size_t size = strlen(route) + 1;
    struct registration *registration = malloc(sizeof *registration + size);
    if (!registration)
        return error_no_memory(error);
    registration->region = region;
    memcpy(registration->route, route, size);
    memory->registrations[transport->context.transport_index] = registration;
    if (memory->location.shareable)
        exports_add_region(&ipc->home, &registration->region);
    return PYXFER_OK;
}

static pyxfer_status ipc_deregister(struct transport *transport, struct memory *memory,
                                    struct error *error)
{
    struct registration *registration = memory->registrations[transport->context.transport_index];
    if (!registration)
        return PYXFER_OK;
    pyxfer_status status = PYXFER_OK;
    if (memory->location.shareable)
        status = exports_remove_region(&ipc_of(transport)->home, &registration->region,
                                       transport->context.settings->gpu_unmap_timeout, error);
    memory->registrations[transport->context.transport_index] = NULL;
    free(registration);
    return status;
}

/* Handles go by notes, and only to peers that use this transport. */
static void ipc_pack_keys(struct transport *transport, const struct memory *memory,
                          struct writer *keys)
{
    (void)transport, (void)memory, (void)keys;
}

static const char *ipc_explain(struct transport *transport, const struct memory *memory)
{
    const struct registration *registration =
        memory->registrations[transport->context.transport_index];
    return registration ? registration->route : NULL;
}

const struct transport_ops cuda_ipc_transport = {
    .name = "cuda",
    /* A slice is one launch, which may wait milliseconds for a busy GPU: make few. */
    .slice_bytes = COPY_MAX_BYTES,
    .slice_pieces = COPY_MAX_PIECES,
    .carries_device = true,
    .sends_references = true,
    .open = ipc_open,
    .close = ipc_close,
    .offer = ipc_offer,
    .plan = ipc_plan,
    .forget = ipc_forget,
    .cost = ipc_cost,
    .connect = ipc_connect_path,
    .accept = ipc_transport_accept,
    .register_memory = ipc_register,
    .deregister_memory = ipc_deregister,
    .pack_keys = ipc_pack_keys,
    .explain = ipc_explain,
};
