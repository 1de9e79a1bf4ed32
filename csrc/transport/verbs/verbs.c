#include "transport/transport.h"

static pyxfer_status verbs_open(const struct transport_context *context,
                                struct transport **transport, struct error *error)
{
    (void)context;
    (void)transport;
    return error_set(error, PYXFER_NO_PATH, "this host has no RDMA device");
}

const struct transport_ops verbs_transport = {.name = "rdma", .open = verbs_open};
