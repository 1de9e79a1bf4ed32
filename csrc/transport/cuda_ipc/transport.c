#include "transport/transport.h"

#pragma GCC diagnostic ignored "-Wunused-parameter"

static pyxfer_status ipc_open(const struct transport_context *context, struct transport **transport,
                              struct error *error)
{
    return error_set(error, PYXFER_NO_PATH, "this process has not started CUDA");
}

const struct transport_ops cuda_ipc_transport = {.name = "cuda", .open = ipc_open};
