#include "transport/transport.h"

const struct transport_ops *const transport_table[MAX_TRANSPORTS] = {
    &cuda_ipc_transport,
    &shm_transport,
    &verbs_transport,
    &tcp_transport,
};
