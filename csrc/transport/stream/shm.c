/* The shared-memory transport: a few rings to a peer on this host. */
#include "base/process.h"
#include "transport/stream/ring.h"

#include <stdlib.h>

#define MAX_LANES 4

struct shm {
    struct transport transport;
    char name[RENDEZVOUS_NAME_SIZE];
};

struct shm_plan {
    struct plan plan;
    char name[RENDEZVOUS_NAME_SIZE];
    struct path paths[MAX_LANES];
};

static pyxfer_status shm_transport_open(const struct transport_context *context,
                                        struct transport **transport, struct error *error)
{
    struct shm *shm = calloc(1, sizeof *shm);
    if (!shm)
        return error_no_memory(error);
    shm->transport =
        (struct transport){.ops = &shm_transport, .context = *context, .listener_count = 1};
    if (rendezvous_listen(shm->name, shm->transport.listeners, error)) {
        free(shm);
        return error->status;
    }
    *transport = &shm->transport;
    return PYXFER_OK;
}

static void shm_close(struct transport *transport)
{
    socket_close(transport->listeners[0]);
    free(CONTAINER_OF(transport, struct shm, transport));
}

/* A ring keeps two of this host's cores busy, one at each end. */
static uint8_t lanes_for(const struct transport *transport)
{
    return (uint8_t)MIN(MAX(transport->context.workers / 2, 1), MAX_LANES);
}

static void shm_offer(struct transport *transport, struct writer *offer)
{
    put_u8(offer, lanes_for(transport));
    rendezvous_write_offer(CONTAINER_OF(transport, struct shm, transport)->name, offer);
}

static pyxfer_status shm_plan(struct transport *transport, struct bytes offer,
                              const struct sockaddr_storage *reached, struct plan **planned,
                              struct error *error)
{
    (void)reached;
    struct shm_plan *plan = malloc(sizeof *plan);
    if (!plan)
        return error_no_memory(error);
    struct reader reader = reader_of(offer);
    uint8_t lanes = get_u8(&reader);
    reader.failed |= !lanes;
    if (rendezvous_read_offer(&reader, plan->name, error)) {
        free(plan);
        return error->status;
    }
    plan->plan = (struct plan){.count = MIN(lanes, lanes_for(transport)), .paths = plan->paths};
    for (unsigned lane = 0; lane < plan->plan.count; lane++)
        plan->paths[lane] =
            (struct path){.lane = lane, .choices = 1, .local_name = "ring", .remote_name = "ring"};
    *planned = &plan->plan;
    return PYXFER_OK;
}

static void shm_forget(struct plan *plan)
{
    free(CONTAINER_OF(plan, struct shm_plan, plan));
}

static unsigned shm_cost(struct transport *transport, const struct plan *plan, size_t path,
                         const struct memory *local, const struct remote_memory *remote)
{
    (void)transport, (void)plan, (void)path;
    return local->location.kind == PYXFER_HOST_MEMORY && remote->location.kind == PYXFER_HOST_MEMORY
               ? COST_SHARED_MEMORY
               : COST_STAGED;
}

static pyxfer_status shm_connect(struct transport *transport, const struct plan *plan, size_t path,
                                 unsigned choice, struct connection **connection,
                                 struct error *error)
{
    (void)transport, (void)path, (void)choice;
    return ring_connect(CONTAINER_OF(plan, struct shm_plan, plan)->name, -1, connection, error);
}

static pyxfer_status shm_accept(struct transport *transport, int fd, struct connection **connection,
                                struct error *error)
{
    (void)transport;
    return ring_accept(fd, connection, error);
}

const struct transport_ops shm_transport = {
    .name = "shm",
    .slice_bytes = MIB,
    .slice_pieces = 2048,
    .open = shm_transport_open,
    .close = shm_close,
    .offer = shm_offer,
    .plan = shm_plan,
    .forget = shm_forget,
    .cost = shm_cost,
    .connect = shm_connect,
    .accept = shm_accept,
};
