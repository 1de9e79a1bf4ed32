/* A NIC's addresses: which are best, and which can talk to each other. */
#pragma once

#include "base/util.h"

#define GID_TEXT_SIZE 46

/* Best first. */
enum gid_kind { GID_INFINIBAND, GID_V2_IPV4, GID_V2_IPV6, GID_V2_LINK_LOCAL, GID_V1, GID_KINDS };

struct gid {
    uint8_t address[16];
    uint8_t kind;
    uint8_t index; /* in the port's table */
    bool shared;   /* another NIC of the host has it too */
    bool foreign;  /* it is of another network namespace, and the port has one of ours too */
    char interface[16];
};

/* Reads an IPv6 or an IPv4 address. */
bool gid_parse(const char *text, uint8_t address[16]);
const char *gid_text(const struct gid *gid, char text[GID_TEXT_SIZE]);
const char *gid_kind_name(const struct gid *gid);

enum gid_kind gid_roce_kind(const uint8_t address[16], bool version_2);

/* Whether the GID comes from an address of its interface, as getifaddrs() lists those. */
struct ifaddrs;
bool gid_is_held(const struct gid *gid, const struct ifaddrs *interfaces);

/* Lower is better. */
unsigned gid_rank(const struct gid *gid);

bool gid_equal(const struct gid *a, const struct gid *b);
bool gid_compatible(const struct gid *a, const struct gid *b);
/* A guess, for want of the mask: the same /24, or the same /64. */
bool gid_same_subnet(const struct gid *a, const struct gid *b);
