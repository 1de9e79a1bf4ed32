#include "base/interfaces.h"

#include "base/text.h"

#include <fnmatch.h>
#include <ifaddrs.h>
#include <limits.h>
#include <linux/ethtool.h>
#include <linux/sockios.h>
#include <netinet/in.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/ioctl.h>
#include <unistd.h>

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

/* Of several default routes, the one with the lowest metric. `name` stays empty if there is none.
 */
static void find_default_route(int family, char name[IF_NAMESIZE])
{
    FILE *routes = fopen(family == AF_INET ? "/proc/net/route" : "/proc/net/ipv6_route", "re");
    char line[256], device[IF_NAMESIZE], metric[12], mask[9];
    unsigned long lowest = ULONG_MAX;
    while (routes && fgets(line, sizeof line, routes)) {
        int found =
            family == AF_INET
                ? sscanf(line, "%15s %*s %*s %*s %*s %*s %11s %8s", device, metric, mask)
                : sscanf(line, "%*s %8s %*s %*s %*s %11s %*s %*s %*s %15s", mask, metric, device);
        /* Routes that reject are on no device, or on loopback. */
        if (found != 3 || mask[strspn(mask, "0")] || !strcmp(device, "*") || !strcmp(device, "lo"))
            continue;
        unsigned long cost = strtoul(metric, NULL, family == AF_INET ? 10 : 16);
        if (cost < lowest) {
            lowest = cost;
            text_copy(name, IF_NAMESIZE, device);
        }
    }
    if (routes)
        fclose(routes);
}

/* What container runtimes and hypervisors make for their guests. */
static bool is_for_guests(const char *name)
{
    static const char *const patterns[] = {
        "docker*",   "br-????????????", "podman*",  "cni*",   "cbr*",         "virbr*",
        "lx[cd]br*", "incusbr*",        "vboxnet*", "vmnet*", "kube-*",       "flannel*",
        "cilium_*",  "*cali*",          "tunl*",    "weave*", "nodelocaldns",
    };
    for (size_t i = 0; i < LENGTH(patterns); i++)
        if (!fnmatch(patterns[i], name, 0))
            return true;
    return false;
}

/* Asks the driver, since a container's sysfs may show the interfaces of another namespace. */
static bool is_virtual(const char *name)
{
    struct ethtool_drvinfo info = {.cmd = ETHTOOL_GDRVINFO};
    struct ifreq request = {.ifr_data = (char *)&info};
    text_copy(request.ifr_name, sizeof request.ifr_name, name);
    int fd = socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return false;
    bool is_known = !ioctl(fd, SIOCETHTOOL, &request);
    close(fd);
    return is_known && text_position("bridge dummy tun vxlan geneve", info.driver) >= 0;
}

/* How likely an address is to be reached from another host, the least first. */
enum reach { REACH_LOOPBACK, REACH_LOCAL, REACH_VIRTUAL, REACH_REAL, REACH_ROUTED };

static enum reach reach_of(const struct ifaddrs *entry, const struct interface *interface,
                           const char *routed)
{
    if (address_is_loopback(&interface->address))
        return REACH_LOOPBACK;
    if (address_is_link_local(&interface->address))
        return REACH_LOCAL;
    if (!strcmp(interface->name, routed))
        return REACH_ROUTED;
    if (is_for_guests(interface->name))
        return REACH_LOCAL;
    return entry->ifa_flags & (IFF_LOOPBACK | IFF_POINTOPOINT) || is_virtual(interface->name)
               ? REACH_VIRTUAL
               : REACH_REAL;
}

pyxfer_status interface_outward(int family, struct outward *outward, struct error *error)
{
    static const char *const reasons[] = {
        [REACH_LOOPBACK] = "is the only interface that is up with such an address",
        [REACH_LOCAL] = "is for this host's guests or its link, but there is no other",
        [REACH_VIRTUAL] = "is virtual, but there is no default route and no real interface",
        [REACH_REAL] = "is the first real interface, and there is no default route",
        [REACH_ROUTED] = "has the default route",
    };
    char routed[IF_NAMESIZE] = "";
    find_default_route(AF_INET, routed);
    if (!*routed)
        find_default_route(AF_INET6, routed);
    struct ifaddrs *all = NULL;
    if (getifaddrs(&all))
        return error_from_errno(error, "cannot list the network interfaces");
    int best = -1;
    for (struct ifaddrs *entry = all; entry; entry = entry->ifa_next) {
        if (!is_usable(entry) || !(entry->ifa_flags & IFF_UP) ||
            entry->ifa_addr->sa_family > family)
            continue;
        struct interface interface;
        adopt(entry, &interface);
        enum reach reach = reach_of(entry, &interface, routed);
        int merit = 4 * (int)reach + 2 * !!(entry->ifa_flags & IFF_RUNNING) +
                    (entry->ifa_addr->sa_family == family);
        if (merit > best) {
            best = merit;
            *outward = (struct outward){interface, reasons[reach], reach <= REACH_LOCAL};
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
