#include "topology/gid.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netpacket/packet.h>
#include <string.h>

static const uint8_t ipv4_prefix[12] = {[10] = 0xff, [11] = 0xff};

static bool is_ipv4(const uint8_t address[16])
{
    return !memcmp(address, ipv4_prefix, sizeof ipv4_prefix);
}

bool gid_parse(const char *text, uint8_t address[16])
{
    memcpy(address, ipv4_prefix, sizeof ipv4_prefix);
    return inet_pton(AF_INET, text, address + sizeof ipv4_prefix) == 1 ||
           inet_pton(AF_INET6, text, address) == 1;
}

const char *gid_text(const struct gid *gid, char text[GID_TEXT_SIZE])
{
    if (is_ipv4(gid->address))
        return inet_ntop(AF_INET, gid->address + sizeof ipv4_prefix, text, GID_TEXT_SIZE);
    return inet_ntop(AF_INET6, gid->address, text, GID_TEXT_SIZE);
}

const char *gid_kind_name(const struct gid *gid)
{
    static const char *const names[GID_KINDS] = {"InfiniBand", "RoCE v2 IPv4", "RoCE v2 IPv6",
                                                 "RoCE v2 link-local", "RoCE v1"};
    return names[gid->kind];
}

enum gid_kind gid_roce_kind(const uint8_t address[16], bool version_2)
{
    if (!version_2)
        return GID_V1;
    if (is_ipv4(address))
        return address[12] == 169 && address[13] == 254 ? GID_V2_LINK_LOCAL : GID_V2_IPV4;
    return address[0] == 0xfe && (address[1] & 0xc0) == 0x80 ? GID_V2_LINK_LOCAL : GID_V2_IPV6;
}

static bool comes_from(const uint8_t gid[16], const struct ifaddrs *entry)
{
    const void *address = entry->ifa_addr;
    if (entry->ifa_addr->sa_family == AF_INET6)
        return !memcmp(gid, &((const struct sockaddr_in6 *)address)->sin6_addr, 16);
    if (entry->ifa_addr->sa_family == AF_INET) {
        /* A loopback interface holds all of its network. */
        size_t length = entry->ifa_flags & IFF_LOOPBACK && gid[12] == IN_LOOPBACKNET ? 1 : 4;
        return is_ipv4(gid) &&
               !memcmp(gid + 12, &((const struct sockaddr_in *)address)->sin_addr, length);
    }
    if (entry->ifa_addr->sa_family != AF_PACKET)
        return false;
    /* A port's default GID is made of its hardware address, even with IPv6 turned off. */
    const uint8_t *mac = ((const struct sockaddr_ll *)address)->sll_addr;
    const uint8_t made[16] = {0xfe, 0x80, [8] = mac[0] ^ 2, mac[1], mac[2],
                              0xff, 0xfe, mac[3],           mac[4], mac[5]};
    return !memcmp(gid, made, sizeof made);
}

bool gid_is_held(const struct gid *gid, const struct ifaddrs *interfaces)
{
    for (const struct ifaddrs *entry = interfaces; entry; entry = entry->ifa_next) {
        size_t length = strcspn(entry->ifa_name, ":"); /* an address may have a label */
        if (entry->ifa_addr && length == strlen(gid->interface) &&
            !strncmp(entry->ifa_name, gid->interface, length) && comes_from(gid->address, entry))
            return true;
    }
    return false;
}

unsigned gid_rank(const struct gid *gid)
{
    /* The network delivers a shared address to one of its NICs, and may change its mind. */
    return gid->kind + (gid->shared ? GID_KINDS : 0);
}

bool gid_equal(const struct gid *a, const struct gid *b)
{
    return a->kind == b->kind && !memcmp(a->address, b->address, sizeof a->address);
}

bool gid_compatible(const struct gid *a, const struct gid *b)
{
    return a->kind == b->kind && is_ipv4(a->address) == is_ipv4(b->address);
}

bool gid_same_subnet(const struct gid *a, const struct gid *b)
{
    return !memcmp(a->address, b->address, is_ipv4(a->address) ? 15 : 8);
}
