/* The TCP transport: a few connections to the peer's address, or between pairs of interfaces. */
#include "base/process.h"
#include "base/text.h"
#include "transport/stream/ports.h"
#include "transport/stream/socket.h"

#include <stdlib.h>
#include <string.h>

#define MAX_INTERFACES 16
#define MAX_LANES 4

struct tcp {
    struct transport transport; /* listener i is on interface i */
    struct interface interfaces[MAX_INTERFACES];
};

struct tcp_plan {
    struct plan plan;
    struct interface remotes[MAX_INTERFACES];
    struct path paths[];
};

static struct tcp *tcp_of(struct transport *transport)
{
    return CONTAINER_OF(transport, struct tcp, transport);
}

static void tcp_close(struct transport *transport)
{
    for (size_t i = 0; i < transport->listener_count; i++)
        socket_close(transport->listeners[i]);
    free(tcp_of(transport));
}

static pyxfer_status listen_on(struct tcp *tcp, const char *name, struct error *error)
{
    size_t count = tcp->transport.listener_count;
    struct interface found;
    if (interface_find(name, &found, error))
        return error->status;
    for (size_t i = 0; i < count; i++)
        if (!strcmp(tcp->interfaces[i].name, found.name))
            return PYXFER_OK;
    if (count == MAX_INTERFACES)
        return error_set(error, PYXFER_LIMIT, "at most %d interfaces can be used", MAX_INTERFACES);
    if (listen_within(tcp->transport.context.settings->ports, &found.address,
                      &tcp->transport.listeners[count], error))
        return error->status;
    tcp->interfaces[tcp->transport.listener_count++] = found;
    return PYXFER_OK;
}

static pyxfer_status tcp_open(const struct transport_context *context, struct transport **transport,
                              struct error *error)
{
    struct tcp *tcp = calloc(1, sizeof *tcp);
    if (!tcp)
        return error_no_memory(error);
    tcp->transport.ops = &tcp_transport;
    tcp->transport.context = *context;
    char name[64];
    for (const char *rest = context->settings->interfaces;
         text_next_item(&rest, name, sizeof name);)
        if (listen_on(tcp, name, error)) {
            tcp_close(&tcp->transport);
            return error->status;
        }
    *transport = &tcp->transport;
    return PYXFER_OK;
}

static void tcp_offer(struct transport *transport, struct writer *offer)
{
    put_u8(offer, (uint8_t)MIN(transport->context.workers, MAX_LANES));
    put_u8(offer, (uint8_t)transport->listener_count);
    for (size_t i = 0; i < transport->listener_count; i++) {
        const struct interface *interface = &tcp_of(transport)->interfaces[i];
        struct endpoint endpoint = address_endpoint(&interface->address);
        put_text(offer, interface->name);
        put_text(offer, endpoint.host);
        put_u16(offer, endpoint.port);
    }
}

static size_t read_remotes(struct reader *offer, struct interface *remotes)
{
    size_t count = get_u8(offer);
    offer->failed |= count > MAX_INTERFACES;
    for (size_t i = 0; i < count && !offer->failed; i++) {
        struct endpoint endpoint;
        get_text(offer, remotes[i].name, sizeof remotes[i].name);
        get_text(offer, endpoint.host, sizeof endpoint.host);
        endpoint.port = get_u16(offer);
        offer->failed |= !address_of_numeric(&endpoint, &remotes[i].address);
    }
    return count;
}

/* Likelier pairs first: on one subnet, and among those, at the same position in their lists. */
static unsigned unlikeliness(const struct tcp *tcp, const struct tcp_plan *plan, unsigned local,
                             unsigned remote)
{
    return 2 * !interface_shares_subnet(&tcp->interfaces[local], &plan->remotes[remote].address) +
           (local != remote);
}

static void add_pair(const struct tcp *tcp, struct tcp_plan *plan, unsigned local, unsigned remote,
                     size_t lanes)
{
    for (unsigned lane = 0; lane < lanes; lane++) {
        struct path *path = &plan->paths[plan->plan.count++];
        *path = (struct path){.local_end = local, .remote_end = remote, .lane = lane, .choices = 1};
        text_copy(path->local_name, MAX_END_NAME, tcp->interfaces[local].name);
        struct endpoint endpoint = address_endpoint(&plan->remotes[remote].address);
        text_copy(path->remote_name, MAX_END_NAME,
                  *plan->remotes[remote].name ? plan->remotes[remote].name : endpoint.host);
    }
}

static pyxfer_status tcp_plan(struct transport *transport, struct bytes offer,
                              const struct sockaddr_storage *reached, struct plan **planned,
                              struct error *error)
{
    struct reader reader = reader_of(offer);
    struct interface remotes[MAX_INTERFACES] = {{.address = *reached}};
    size_t lanes = get_u8(&reader), remote_count = read_remotes(&reader, remotes);
    if (reader.failed || !lanes)
        return error_set(error, PYXFER_NO_PATH, "the peer's offer is malformed");
    size_t local_count = MAX(transport->listener_count, 1);
    remote_count = MAX(remote_count, 1);
    /* One connection keeps one core busy at each end; more than the workers would gain nothing. */
    size_t workers = transport->context.workers, links = MAX(local_count, remote_count);
    lanes = MIN(MIN(lanes, MAX_LANES), (workers + links - 1) / links);

    struct tcp_plan *plan =
        calloc(1, sizeof *plan + local_count * remote_count * lanes * sizeof *plan->paths);
    if (!plan)
        return error_no_memory(error);
    plan->plan.paths = plan->paths;
    memcpy(plan->remotes, remotes, sizeof remotes);
    for (unsigned rank = 0; rank < 4; rank++)
        for (unsigned local = 0; local < local_count; local++)
            for (unsigned remote = 0; remote < remote_count; remote++)
                if (unlikeliness(tcp_of(transport), plan, local, remote) == rank)
                    add_pair(tcp_of(transport), plan, local, remote, lanes);
    *planned = &plan->plan;
    return PYXFER_OK;
}

static void tcp_forget(struct plan *plan)
{
    free(CONTAINER_OF(plan, struct tcp_plan, plan));
}

static unsigned tcp_cost(struct transport *transport, const struct plan *plan, size_t path,
                         const struct memory *local, const struct remote_memory *remote)
{
    (void)transport, (void)plan, (void)path, (void)local, (void)remote;
    return COST_TCP;
}

static pyxfer_status tcp_connect(struct transport *transport, const struct plan *plan, size_t index,
                                 unsigned choice, struct connection **connection,
                                 struct error *error)
{
    (void)choice;
    const struct path *path = &plan->paths[index];
    const struct interface *from =
        transport->listener_count ? &tcp_of(transport)->interfaces[path->local_end] : NULL;
    const struct interface *to =
        &CONTAINER_OF(plan, struct tcp_plan, plan)->remotes[path->remote_end];
    if (socket_connect(&to->address, from, connection, error))
        return error->status;
    if (from)
        text_copy((*connection)->local_name, MAX_END_NAME, from->name);
    text_copy((*connection)->remote_name, MAX_END_NAME, path->remote_name);
    return PYXFER_OK;
}

static pyxfer_status tcp_accept(struct transport *transport, int fd, struct connection **connection,
                                struct error *error)
{
    if (socket_accept(fd, connection, error))
        return error->status;
    for (size_t i = 0; *connection && i < transport->listener_count; i++)
        if (transport->listeners[i] == fd)
            text_copy((*connection)->local_name, MAX_END_NAME,
                      tcp_of(transport)->interfaces[i].name);
    return PYXFER_OK;
}

const struct transport_ops tcp_transport = {
    .name = "tcp",
    .slice_bytes = 512 * KIB, /* with more, what waits in the sockets falls out of the cache */
    .slice_pieces = 2048,
    .shares_listener = true,
    .open = tcp_open,
    .close = tcp_close,
    .offer = tcp_offer,
    .plan = tcp_plan,
    .forget = tcp_forget,
    .cost = tcp_cost,
    .connect = tcp_connect,
    .accept = tcp_accept,
};
