/* Listening within the ports that a firewall lets through. */
#pragma once

#include "base/address.h"

/* As socket_listen(). An address without a port takes a free one of `ports`, which is the setting
 * of that name. */
pyxfer_status listen_within(const char *ports, struct sockaddr_storage *address, int *fd,
                            struct error *error);
