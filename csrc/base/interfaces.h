/* This host's network interfaces. */
#pragma once

#include "base/address.h"

#include <net/if.h>

struct interface {
    char name[IF_NAMESIZE];
    struct sockaddr_storage address, mask;
};

/* Prefers IPv4. Errors: INVALID, which lists the interfaces that have an address. */
pyxfer_status interface_find(const char *name, struct interface *interface, struct error *error);

/* The address that other hosts most likely reach this one at: that of the interface with the
 * default route, as the first interface is often a container bridge. AF_INET6 allows both kinds. */
pyxfer_status interface_outward(int family, struct interface *interface, struct error *error);

bool interface_shares_subnet(const struct interface *interface,
                             const struct sockaddr_storage *address);
