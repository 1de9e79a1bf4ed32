/* Which NICs and GIDs the settings allow. */
#include "topology/topology.h"

#include "base/text.h"

#include <ctype.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#define MAX_ITEM 128

static struct nic *end_of_nics(const struct topology *topology)
{
    return topology->nics ? topology->nics + topology->nic_count : NULL;
}

void nic_set_unused(struct nic *nic, const char *format, ...)
{
    if (!nic->used)
        return;
    nic->used = false;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(nic->reason, sizeof nic->reason, format, arguments);
    va_end(arguments);
}

bool nic_is_called(const struct nic *nic, const char *name)
{
    char with_port[MAX_ITEM];
    snprintf(with_port, sizeof with_port, "%s:%u", nic->device, nic->port_number);
    return !strcasecmp(name, nic->device) || !strcasecmp(name, with_port);
}

pyxfer_status topology_unknown_nic(const struct topology *topology, const char *setting,
                                   const char *name, struct error *error)
{
    char known[sizeof error->message] = "";
    for (struct nic *nic = topology->nics; nic != end_of_nics(topology); nic++)
        text_append(known, sizeof known, ", ", nic->name);
    return error_set(error, PYXFER_INVALID,
                     "the setting `%s` names '%.64s', which is no RDMA device; this host has %s",
                     setting, name, *known ? known : "none");
}

/* A prefix never ends inside a number: mlx5_1 does not mean mlx5_10. */
static bool starts_with(const char *name, const char *prefix)
{
    size_t length = strlen(prefix);
    return !strncasecmp(name, prefix, length) &&
           !(isdigit((unsigned char)name[length - 1]) && isdigit((unsigned char)name[length]));
}

static bool any_is_called(const struct topology *topology, const char *name)
{
    for (struct nic *nic = topology->nics; nic != end_of_nics(topology); nic++)
        if (nic_is_called(nic, name))
            return true;
    return false;
}

pyxfer_status topology_parse_devices(struct topology *topology, const char *text,
                                     struct error *error)
{
    bool *listed = calloc(topology->nic_count + 1, sizeof *listed);
    if (!listed)
        return error_no_memory(error);
    pyxfer_status status = PYXFER_OK;
    bool excluding = false, exact = false, restricted = false;
    for (char item[MAX_ITEM]; !status && text_next_item(&text, item, sizeof item);) {
        /* As in NCCL_IB_HCA, these marks hold for the rest of the list. */
        const char *name = item;
        for (; *name == '^' || *name == '='; name++)
            *(*name == '^' ? &excluding : &exact) = true;
        if (!*name || (excluding && !topology->nic_count))
            continue;
        bool whole = exact || any_is_called(topology, name), found = false;
        for (struct nic *nic = topology->nics; nic != end_of_nics(topology); nic++) {
            if (whole ? !nic_is_called(nic, name) : !starts_with(nic->name, name))
                continue;
            found = true;
            nic->named = !excluding && whole && (strchr(name, ':') || !strchr(nic->name, ':'));
            listed[nic - topology->nics] = true;
            if (excluding)
                nic_set_unused(nic, "the setting `devices` excludes it");
        }
        restricted |= !excluding;
        if (!found)
            status = topology_unknown_nic(topology, "devices", name, error);
    }
    for (struct nic *nic = topology->nics; nic != end_of_nics(topology); nic++)
        if (restricted && !listed[nic - topology->nics])
            nic_set_unused(nic, "the setting `devices` does not list it");
    free(listed);
    return status;
}

/* `name` is empty for a value that holds for every RoCE NIC that has none of its own. */
static pyxfer_status fix_gid(struct topology *topology, const char *name, const char *value,
                             struct error *error)
{
    char *end = NULL;
    unsigned long index = strtoul(value, &end, 10);
    bool is_index = *value && !*end && index <= UINT8_MAX;
    struct gid gid = {.index = (uint8_t)index};
    if (!is_index && !(*name && gid_parse(value, gid.address)))
        return error_set(error, PYXFER_INVALID,
                         "the setting `gids` has '%.64s', but takes an index from 0 to 255, or a "
                         "list such as mlx5_0=3,mlx5_1=10.0.0.2",
                         value);
    if (*name && !any_is_called(topology, name))
        return topology_unknown_nic(topology, "gids", name, error);
    for (struct nic *nic = topology->nics; nic != end_of_nics(topology); nic++)
        if (*name ? nic_is_called(nic, name) : nic->link_layer == LAYER_ETHERNET && !nic->fixed) {
            nic->fixed = !*name ? FIXED_COMMON_INDEX : is_index ? FIXED_INDEX : FIXED_ADDRESS;
            nic->fixed_gid = gid;
        }
    return PYXFER_OK;
}

pyxfer_status topology_parse_gids(struct topology *topology, const char *text, struct error *error)
{
    bool has_default = false;
    for (char item[MAX_ITEM], more[MAX_ITEM]; text_next_item(&text, item, sizeof item);) {
        while ((item[strlen(item) - 1] == '=' || text[strspn(text, " \t")] == '=') &&
               text_next_item(&text, more, sizeof more))
            text_append(item, sizeof item, "", more);
        char *equals = strchr(item, '=');
        if (equals)
            *equals = '\0';
        if (fix_gid(topology, equals ? item : "", equals ? equals + 1 : item, error))
            return error->status;
        if (!equals && has_default)
            return error_set(error, PYXFER_INVALID,
                             "the setting `gids` has two indexes for every device: name the "
                             "devices, as in mlx5_0=3,mlx5_1=5");
        has_default |= !equals;
    }
    return PYXFER_OK;
}

bool nic_allows_gid(const struct nic *nic, const struct gid *gid)
{
    if (nic->fixed == FIXED_ADDRESS)
        return !memcmp(gid->address, nic->fixed_gid.address, sizeof gid->address);
    return nic->fixed == FIXED_NONE ? !gid->foreign : gid->index == nic->fixed_gid.index;
}

static pyxfer_status check_fixed_gid(const struct nic *nic, struct error *error)
{
    char known[sizeof error->message] = "", entry[MAX_ITEM], address[GID_TEXT_SIZE];
    for (const struct gid *gid = nic->port.gids; gid < nic->port.gids + nic->port.gid_count;
         gid++) {
        if (nic_allows_gid(nic, gid))
            return PYXFER_OK;
        snprintf(entry, sizeof entry, "%u (%s, %s)", gid->index, gid_text(gid, address),
                 gid_kind_name(gid));
        text_append(known, sizeof known, ", ", entry);
    }
    return error_set(error, PYXFER_INVALID,
                     "%s has no GID that the setting `gids` allows; it has %s", nic->name,
                     *known ? known : "none");
}

/* A NIC that was asked for by name is kept while it is down, and used once it is up. */
static void check_nic(const struct settings *settings, struct nic *nic)
{
    if (settings->rdma_port && settings->rdma_port != nic->port_number)
        nic_set_unused(nic, "the setting `rdma_port` names another port");
    nic->named &= nic->used; /* another setting may narrow the list */
    if (nic->link_layer == LAYER_UNSUPPORTED)
        nic_set_unused(nic, "it is neither InfiniBand nor RoCE");
    if (nic->is_unlisted)
        nic_set_unused(nic, "libibverbs does not list it: install its provider (Debian: "
                            "ibverbs-providers), and give a container /dev/infiniband");
    if (!nic->named && !nic->port.active)
        nic_set_unused(nic, "its port is %s: check the cable, and %s", nic->port.state,
                       nic->link_layer == LAYER_ETHERNET ? "that its interface is up"
                                                         : "that a subnet manager runs");
    if (!nic->named && !nic->port.gid_count)
        nic_set_unused(nic, "it has no GID: give it an interface with an IP address in this "
                            "network namespace");
}

static pyxfer_status load_matrix(struct topology *topology, const char *setting,
                                 struct error *error)
{
    if (!*setting || strchr(setting, '{'))
        return *setting ? topology_parse_matrix(topology, setting, error) : PYXFER_OK;
    char *text = calloc(1, MIB + 2);
    if (!text)
        return error_no_memory(error);
    pyxfer_status status = PYXFER_INVALID;
    if (!text_read_file(setting, text, MIB + 2)) {
        error_from_errno(error, "the setting `nic_matrix` names %.200s", setting);
        error->status = status;
    } else if (text[MIB]) {
        status = error_set(error, PYXFER_LIMIT, "the matrix in %.200s is over 1 MiB", setting);
    } else {
        status = topology_parse_matrix(topology, text, error);
    }
    free(text);
    return status;
}

/* One index for all devices leaves out the ports that lack it, as a host often has a spare port
 * with no address. It is a mistake only if it fits none, or a device that was asked for by name. */
static pyxfer_status check_fixed_gids(struct topology *topology, struct error *error)
{
    bool any_fits = false, any_lacks = false;
    for (struct nic *nic = topology->nics; nic != end_of_nics(topology); nic++) {
        if (!nic->used || !nic->port.active)
            continue;
        if (!nic->fixed || !check_fixed_gid(nic, error)) {
            any_fits = true;
            continue;
        }
        if (nic->named || nic->fixed != FIXED_COMMON_INDEX)
            return error->status;
        any_lacks = nic->lacks_fixed_gid = true;
        nic_set_unused(nic,
                       "it has no GID at index %u, which the setting `gids` names: give it an IP "
                       "address, or unset that",
                       nic->fixed_gid.index);
    }
    return any_lacks && !any_fits ? PYXFER_INVALID : PYXFER_OK;
}

pyxfer_status topology_choose(struct topology *topology, struct error *error)
{
    const struct settings *settings = topology->settings;
    if (topology_parse_devices(topology, settings->devices, error) ||
        topology_parse_gids(topology, settings->gids, error) ||
        load_matrix(topology, settings->nic_matrix, error))
        return error->status;
    for (struct nic *nic = topology->nics; nic != end_of_nics(topology); nic++) {
        bool wanted = false;
        for (size_t i = 0; i < topology->location_count; i++)
            wanted |= topology_distance(topology, &topology->locations[i],
                                        (size_t)(nic - topology->nics)) != DISTANCE_NEVER;
        for (size_t i = 0; i < topology->preference_count; i++)
            wanted |= &topology->nics[topology->preferences[i].nic] == nic;
        if (!wanted)
            nic_set_unused(nic, "the setting `nic_matrix` does not list it");
        check_nic(settings, nic);
    }
    return check_fixed_gids(topology, error);
}

unsigned nic_lanes(const struct topology *topology, const struct nic *nic)
{
    /* A bond keeps each queue pair on one member, chosen by a hash. */
    if (topology->settings->rdma_lanes)
        return (unsigned)topology->settings->rdma_lanes;
    return nic->port.bond_members ? MIN(2 * nic->port.bond_members, 16) : 1;
}

unsigned nic_traffic_class(const struct topology *topology, const struct nic *nic)
{
    int64_t chosen = topology->settings->rdma_traffic_class;
    return (unsigned)(chosen ? chosen : nic->port.traffic_class);
}

size_t nic_pkeys(const struct topology *topology, const struct nic *nic,
                 struct pkey pkeys[MAX_PKEYS])
{
    int64_t chosen = nic->link_layer == LAYER_INFINIBAND ? topology->settings->rdma_pkey_index : 0;
    size_t count = 0;
    pkeys[0] = (struct pkey){.index = (uint16_t)MAX(chosen, 0)};
    for (size_t i = 0; i < nic->port.pkey_count; i++)
        if (chosen < 0 || nic->port.pkeys[i].index == chosen)
            pkeys[count++] = nic->port.pkeys[i];
    return MAX(count, 1);
}
