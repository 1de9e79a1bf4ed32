#include "base/interfaces.h"

#include "base/text.h"

#include <ifaddrs.h>
#include <netinet/in.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

/* A link-local address means nothing to a peer without the name of its own interface. */
static bool is_usable(const struct ifaddrs *entry)
{
    const struct sockaddr *address = entry->ifa_addr;
    return address && entry->ifa_netmask &&
           (address->sa_family == AF_INET ||
            (address->sa_family == AF_INET6 &&
             !IN6_IS_ADDR_LINKLOCAL(&((const struct sockaddr_in6 *)address)->sin6_addr)));
}

static void adopt(const struct ifaddrs *entry, struct interface *interface)
{
    *interface = (struct interface){.address.ss_family = entry->ifa_addr->sa_family};
    text_copy(interface->name, sizeof interface->name, entry->ifa_name);
    memcpy(&interface->address, entry->ifa_addr, address_size(&interface->address));
    memcpy(&interface->mask, entry->ifa_netmask, address_size(&interface->address));
}

pyxfer_status interface_find(const char *name, struct interface *interface, struct error *error)
{
    struct ifaddrs *all = NULL, *best = NULL;
    if (getifaddrs(&all))
        return error_from_errno(error, "cannot list the network interfaces");
    char known[400] = "";
    for (struct ifaddrs *entry = all; entry; entry = entry->ifa_next) {
        if (!is_usable(entry))
            continue;
        if (text_position(known, entry->ifa_name) < 0)
            text_append(known, sizeof known, ", ", entry->ifa_name);
        if (!strcasecmp(entry->ifa_name, name) &&
            (!best || entry->ifa_addr->sa_family < best->ifa_addr->sa_family))
            best = entry;
    }
    if (best)
        adopt(best, interface);
    freeifaddrs(all);
    return best ? PYXFER_OK
                : error_set(error, PYXFER_INVALID,
                            "no network interface called '%.32s' has an address; these do: %s",
                            name, known);
}

static void find_default_route(char name[IF_NAMESIZE])
{
    FILE *routes = fopen("/proc/net/route", "re");
    char line[256], candidate[IF_NAMESIZE], destination[9];
    while (routes && !*name && fgets(line, sizeof line, routes))
        if (sscanf(line, "%15s %8s", candidate, destination) == 2 &&
            !strcmp(destination, "00000000"))
            text_copy(name, IF_NAMESIZE, candidate);
    if (routes)
        fclose(routes);
}

pyxfer_status interface_outward(int family, struct interface *interface, struct error *error)
{
    char routed[IF_NAMESIZE] = "";
    find_default_route(routed);
    struct ifaddrs *all = NULL;
    if (getifaddrs(&all))
        return error_from_errno(error, "cannot list the network interfaces");
    int best = -1;
    for (struct ifaddrs *entry = all; entry; entry = entry->ifa_next) {
        if (!is_usable(entry) || !(entry->ifa_flags & IFF_UP) ||
            entry->ifa_addr->sa_family > family)
            continue;
        int merit = 8 * !strcmp(entry->ifa_name, routed) + 4 * !(entry->ifa_flags & IFF_LOOPBACK) +
                    2 * !!(entry->ifa_flags & IFF_RUNNING) + (entry->ifa_addr->sa_family == family);
        if (merit > best) {
            best = merit;
            adopt(entry, interface);
        }
    }
    freeifaddrs(all);
    return best >= 0 ? PYXFER_OK
                     : error_set(error, PYXFER_SYSTEM_ERROR,
                                 "no network interface is up with an address");
}

static const uint8_t *host_bytes(const struct sockaddr_storage *address, int family)
{
    return family == AF_INET ? (const uint8_t *)&((const struct sockaddr_in *)address)->sin_addr
                             : ((const struct sockaddr_in6 *)address)->sin6_addr.s6_addr;
}

bool interface_shares_subnet(const struct interface *interface,
                             const struct sockaddr_storage *address)
{
    int family = interface->address.ss_family;
    if (family != address->ss_family)
        return false;
    const uint8_t *ours = host_bytes(&interface->address, family),
                  *mask = host_bytes(&interface->mask, family),
                  *theirs = host_bytes(address, family);
    for (int i = 0; i < (family == AF_INET ? 4 : 16); i++)
        if ((ours[i] ^ theirs[i]) & mask[i])
            return false;
    return true;
}
