#include "transport/staging.h"

#pragma GCC diagnostic ignored "-Wunused-parameter"

ssize_t staging_send(struct devices *devices, struct staging **staging, struct pipe *pipe,
                     struct spans *spans)
{
    error_set(&pipe->error, PYXFER_DEVICE, "this process has not started CUDA");
    return -1;
}

ssize_t staging_receive(struct devices *devices, struct staging **staging, struct pipe *pipe,
                        struct spans *spans)
{
    return staging_send(devices, staging, pipe, spans);
}

void staging_abandon(struct devices *devices, struct staging **staging)
{
}
