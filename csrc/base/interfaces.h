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

struct outward {
    struct interface interface;
    const char *reason; /* a phrase that follows the interface's name */
    bool is_doubtful;   /* there is nothing better, but it is unlikely to lead to another host */
};

/* The address that other hosts most likely reach this one at: that of the interface with the
 * default route, or else of a real one, as the first is often a container bridge. AF_INET6 allows
 * both kinds. */
pyxfer_status interface_outward(int family, struct outward *outward, struct error *error);

bool interface_shares_subnet(const struct interface *interface,
                             const struct sockaddr_storage *address);
