/* Reads what can change about a port: its state, its rate, its GIDs and its partition keys. */
#include "topology/sysfs.h"
#include "topology/topology.h"

#include "base/text.h"

#include <errno.h>
#include <ifaddrs.h>
#include <stdlib.h>
#include <string.h>

#define GID_INDEXES 256 /* a queue pair's address holds the index in a byte */
#define ROCE_HEADERS 96 /* what the kernel allows for them in an Ethernet frame */
/* Reading an entry can be a firmware command, and a subnet manager fills the table from its start.
 */
#define EMPTY_PKEYS_READ 16

static bool read_gid(const char *port, enum link_layer layer, unsigned index, struct gid *gid,
                     bool *last)
{
    static const uint8_t zeros[8];
    char path[PATH_MAX], text[MAX_TEXT];
    *gid = (struct gid){.index = (uint8_t)index};
    if (!text_read_file(path_of(path, "%s/gids/%u", port, index), text, sizeof text)) {
        *last = errno == ENOENT;
        return false;
    }
    if (!gid_parse(text, gid->address) || !memcmp(gid->address + 8, zeros, sizeof zeros))
        return false;
    if (layer == LAYER_INFINIBAND)
        return true;
    /* NVIDIA's OFED hides these if the interface is in another network namespace. */
    read_text(text, port, path_of(path, "gid_attrs/ndevs/%u", index));
    text_copy(gid->interface, sizeof gid->interface, text);
    read_text(text, port, path_of(path, "gid_attrs/types/%u", index));
    gid->kind = gid_roce_kind(gid->address, strstr(text, "v2"));
    return *gid->interface && *text;
}

/* Upstream Linux lists the GIDs of every network namespace, and pods often give their interfaces
 * one name. So ours are told by their addresses. A port with none of ours keeps the others'. */
static void read_gids(const char *directory, enum link_layer layer, struct port *port)
{
    struct ifaddrs *interfaces = NULL;
    if (layer == LAYER_ETHERNET && getifaddrs(&interfaces))
        interfaces = NULL;
    struct gid others[MAX_GIDS], gid;
    size_t other_count = 0;
    bool last = false;
    for (unsigned index = 0; index < GID_INDEXES && port->gid_count < MAX_GIDS && !last; index++) {
        if (!read_gid(directory, layer, index, &gid, &last))
            continue;
        if (gid_is_held(&gid, interfaces))
            port->gids[port->gid_count++] = gid;
        else if (other_count < MAX_GIDS)
            others[other_count++] = gid;
    }
    if (interfaces)
        freeifaddrs(interfaces);
    bool has_own = port->gid_count;
    for (size_t i = 0; i < other_count && port->gid_count < MAX_GIDS; i++) {
        others[i].foreign = has_own;
        port->gids[port->gid_count++] = others[i];
    }
}

/* Two limited members of a partition cannot talk, so full memberships come first. */
static void read_pkeys(const char *directory, struct port *port)
{
    char name[PATH_MAX], text[MAX_TEXT];
    struct pkey limited[MAX_PKEYS];
    size_t limited_count = 0;
    for (unsigned index = 0, empty = 0; empty < EMPTY_PKEYS_READ && index <= UINT16_MAX; index++) {
        read_text(text, directory, path_of(name, "pkeys/%u", index));
        struct pkey pkey = {(uint16_t)index, (uint16_t)strtoul(text, NULL, 16)};
        empty = pkey_partition(pkey.value) ? 0 : empty + 1;
        if (!empty && pkey_is_full(pkey.value) && port->pkey_count < MAX_PKEYS)
            port->pkeys[port->pkey_count++] = pkey;
        else if (!empty && limited_count < MAX_PKEYS)
            limited[limited_count++] = pkey;
    }
    for (size_t i = 0; i < limited_count && port->pkey_count < MAX_PKEYS; i++)
        port->pkeys[port->pkey_count++] = limited[i];
}

static void read_interface(const char *root, const char *interface, struct port *port)
{
    char directory[PATH_MAX], text[MAX_TEXT], member[32];
    path_of(directory, "%s/class/net/%s", root, interface);
    long frame = strtol(read_text(text, directory, "mtu"), NULL, 10);
    for (unsigned mtu = 256; mtu <= 4096 && mtu + ROCE_HEADERS <= frame; mtu *= 2)
        port->mtu = mtu;
    const char *rest = read_text(text, directory, "bonding/slaves");
    while (text_next_item(&rest, member, sizeof member))
        port->bond_members++;
}

/* The class that an operator has made lossless, where NVIDIA's driver keeps it. */
static uint8_t read_traffic_class(const char *root, const struct nic *nic)
{
    static const char label[] = "Global tclass=";
    char path[PATH_MAX], text[MAX_TEXT];
    path_of(path, "%s/class/infiniband/%s/tc/%u", root, nic->device, nic->port_number);
    const char *found = strstr(read_text(text, path, "traffic_class"), label);
    return found ? (uint8_t)strtoul(found + strlen(label), NULL, 10) : 0;
}

void topology_read_port(const struct topology *topology, const struct nic *nic, struct port *port)
{
    const char *root = topology->settings->sysfs;
    char directory[PATH_MAX], text[MAX_TEXT];
    path_of(directory, "%s/class/infiniband/%s/ports/%u", root, nic->device, nic->port_number);
    *port = (struct port){.traffic_class = read_traffic_class(root, nic)};

    static const char *const states[] = {"unknown", "down", "initializing", "armed", "active"};
    unsigned long state = strtoul(read_text(text, directory, "state"), NULL, 10);
    text_copy(port->state, sizeof port->state, states[state < LENGTH(states) ? state : 0]);
    port->active = !strcmp(port->state, "active");
    text_copy(port->rate, sizeof port->rate, read_text(text, directory, "rate"));

    read_gids(directory, nic->link_layer, port);
    if (nic->link_layer == LAYER_INFINIBAND)
        read_pkeys(directory, port);
    /* The first entry is the port's own interface, and not one stacked on it. */
    if (nic->link_layer == LAYER_ETHERNET && port->gid_count)
        read_interface(root, port->gids[0].interface, port);
    if (!port->bond_members && strstr(nic->device, "bond"))
        port->bond_members = 2;
}

bool nic_has_gid(const struct nic *nic, const struct gid *gid)
{
    for (size_t i = 0; i < nic->port.gid_count; i++)
        if (gid_equal(&nic->port.gids[i], gid))
            return true;
    return false;
}

static int compare_gids(const void *first, const void *second)
{
    const struct gid *a = first, *b = second;
    if (a->foreign != b->foreign)
        return a->foreign - b->foreign;
    return gid_rank(a) != gid_rank(b) ? (int)gid_rank(a) - (int)gid_rank(b) : a->index - b->index;
}

void topology_rank_gids(struct topology *topology)
{
    for (size_t i = 0; i < topology->nic_count; i++) {
        struct port *port = &topology->nics[i].port;
        for (struct gid *gid = port->gids; gid < port->gids + port->gid_count; gid++) {
            gid->shared = false;
            for (size_t other = 0; other < topology->nic_count; other++)
                gid->shared |= other != i && nic_has_gid(&topology->nics[other], gid);
        }
        qsort(port->gids, port->gid_count, sizeof *port->gids, compare_gids);
    }
}
