/* Which NICs are best for a location: the nearest, unless the matrix or their rates say otherwise.
 */
#include "topology/topology.h"

#include <stdlib.h>

#define FASTER 2     /* times the rate */
#define FAR_FASTER 4 /* a NIC that others beat by this much is kept for when they fail */

/* In Gb/s; 0 if it is unknown, or the NIC carries nothing. A bond gives the rate of one member. */
static unsigned rate_of(const struct nic *nic)
{
    unsigned rate = (uint16_t)strtoul(nic->port.rate, NULL, 10);
    return nic->used && nic->port.active ? rate * MAX(nic->port.bond_members, 1) : 0;
}

static bool is_faster(const struct nic *nic, const struct nic *than, unsigned times)
{
    return nic->gigabits >= times * than->gigabits;
}

void topology_compare_rates(struct topology *topology)
{
    uint64_t gpus = 0;
    for (size_t i = 0; i < topology->location_count; i++)
        gpus += topology->locations[i].is_gpu;
    for (size_t i = 0; i < topology->nic_count; i++)
        topology->nics[i].gigabits = rate_of(&topology->nics[i]);
    for (size_t i = 0; i < topology->nic_count; i++) {
        struct nic *nic = &topology->nics[i];
        uint64_t faster = 0;
        for (const struct nic *other = topology->nics; other < topology->nics + topology->nic_count;
             other++)
            faster += is_faster(other, nic, FASTER) ? other->gigabits : 0;
        /* Eight GPUs with a NIC each do not crowd onto the one faster NIC that serves storage. */
        nic->is_slow = nic->gigabits && faster > MAX(gpus, 1) * nic->gigabits;
    }
}

/* A slow NIC is never nearer than a faster one. */
static enum distance distance_by_rate(const struct topology *topology, const struct site *location,
                                      const struct nic *nic)
{
    enum distance own = position_distance(&location->position, &nic->position);
    if (!nic->is_slow)
        return own;
    enum distance nearest = DISTANCE_SYS;
    for (const struct nic *other = topology->nics; other < topology->nics + topology->nic_count;
         other++) {
        if (is_faster(other, nic, FAR_FASTER))
            return DISTANCE_SYS;
        if (is_faster(other, nic, FASTER))
            nearest = MIN(nearest, position_distance(&location->position, &other->position));
    }
    return MAX(own, nearest);
}

enum distance topology_distance(const struct topology *topology, const struct site *location,
                                size_t nic)
{
    /* Host memory on no known node takes any node's row. */
    bool has_row = false, any_node = !location->is_gpu && location->number < 0;
    enum distance distance = DISTANCE_NEVER;
    for (size_t i = 0; i < topology->preference_count; i++) {
        const struct preference *entry = &topology->preferences[i];
        if (entry->is_gpu != location->is_gpu || (entry->number != location->number && !any_node))
            continue;
        has_row = true;
        if (entry->nic == nic)
            distance = MIN(distance, entry->fallback ? DISTANCE_SYS : DISTANCE_PIX);
    }
    return has_row ? distance : distance_by_rate(topology, location, &topology->nics[nic]);
}
