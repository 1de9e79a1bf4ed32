/* The topology as JSON, for the engine's report and the doctor. */
#include "topology/topology.h"

#include <stdio.h>

static void report_gid(const struct topology *topology, const struct nic *nic,
                       const struct gid *gid, struct json *json)
{
    char address[GID_TEXT_SIZE];
    json_begin_object(json, NULL);
    json_uint(json, "index", gid->index);
    json_text(json, "address", gid_text(gid, address));
    json_text(json, "kind", gid_kind_name(gid));
    json_text(json, "interface", *gid->interface ? gid->interface : NULL);
    json_bool(json, "allowed", nic_allows_gid(nic, gid));
    json_bool(json, "foreign", gid->foreign);
    json_begin_array(json, "shared_with");
    for (size_t i = 0; gid->shared && i < topology->nic_count; i++)
        if (&topology->nics[i] != nic && nic_has_gid(&topology->nics[i], gid))
            json_text(json, NULL, topology->nics[i].name);
    json_end_array(json);
    json_end_object(json);
}

static void report_pkeys(const struct topology *topology, const struct nic *nic, struct json *json)
{
    struct pkey pkeys[MAX_PKEYS];
    size_t count = nic_pkeys(topology, nic, pkeys);
    json_begin_array(json, "pkeys");
    for (size_t i = 0; i < count && pkeys[i].value; i++) {
        json_begin_object(json, NULL);
        json_uint(json, "index", pkeys[i].index);
        json_uint(json, "key", pkeys[i].value);
        json_end_object(json);
    }
    json_end_array(json);
}

static void report_nic(const struct topology *topology, const struct nic *nic, struct json *json)
{
    static const char *const layers[] = {"infiniband", "ethernet", "unsupported"};
    json_begin_object(json, NULL);
    json_text(json, "name", nic->name);
    json_text(json, "device", nic->device);
    json_uint(json, "port", nic->port_number);
    json_text(json, "link", layers[nic->link_layer]);
    json_text(json, "state", nic->port.state);
    json_text(json, "rate", nic->port.rate);
    json_bool(json, "slow", nic->is_slow);
    json_uint(json, "traffic_class", nic_traffic_class(topology, nic));
    report_pkeys(topology, nic, json);
    if (nic->port.mtu)
        json_uint(json, "mtu", nic->port.mtu);
    else
        json_text(json, "mtu", NULL);
    json_text(json, "pci", position_pci(&nic->position));
    json_int(json, "numa_node", nic->position.numa_node);
    json_uint(json, "lanes", nic_lanes(topology, nic));
    json_bool(json, "used", nic->used);
    json_text(json, "reason", nic->used ? NULL : nic->reason);
    json_bool(json, "unlisted", nic->is_unlisted);
    if (nic->dmabuf == DMABUF_UNKNOWN)
        json_text(json, "dmabuf", NULL);
    else
        json_bool(json, "dmabuf", nic->dmabuf == DMABUF_YES);
    json_begin_array(json, "gids");
    for (size_t i = 0; i < nic->port.gid_count; i++)
        report_gid(topology, nic, &nic->port.gids[i], json);
    json_end_array(json);
    json_end_object(json);
}

static void report_location(const struct topology *topology, const struct site *location,
                            struct json *json)
{
    char name[32];
    snprintf(name, sizeof name, "%s:%d", location->is_gpu ? "cuda" : "cpu", location->number);
    json_begin_object(json, NULL);
    json_text(json, "name", name);
    json_text(json, "pci", position_pci(&location->position));
    json_int(json, "numa_node", location->position.numa_node);

    enum distance nearest = DISTANCE_NEVER;
    json_begin_object(json, "distances");
    for (size_t i = 0; i < topology->nic_count; i++) {
        const struct nic *nic = &topology->nics[i];
        json_text(json, nic->name,
                  distance_name(position_distance(&location->position, &nic->position)));
        if (nic->used)
            nearest = MIN(nearest, topology_distance(topology, location, i));
    }
    json_end_object(json);

    for (int preferred = 1; preferred >= 0; preferred--) {
        json_begin_array(json, preferred ? "preferred" : "fallback");
        for (size_t i = 0; i < topology->nic_count; i++) {
            enum distance distance = topology_distance(topology, location, i);
            if (topology->nics[i].used && distance != DISTANCE_NEVER &&
                (distance == nearest) == preferred)
                json_text(json, NULL, topology->nics[i].name);
        }
        json_end_array(json);
    }
    json_end_object(json);
}

void topology_report(const struct topology *topology, struct json *json)
{
    json_text(json, "peer_memory", topology->peer_memory);
    json_begin_array(json, "nics");
    for (size_t i = 0; i < topology->nic_count; i++)
        report_nic(topology, &topology->nics[i], json);
    json_end_array(json);
    json_begin_array(json, "locations");
    for (size_t i = 0; i < topology->location_count; i++)
        report_location(topology, &topology->locations[i], json);
    json_end_array(json);
}
