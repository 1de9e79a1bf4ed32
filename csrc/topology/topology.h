/* A host's RDMA NICs, GPUs and memory nodes, from sysfs alone, and the user's choice among them. */
#pragma once

#include "base/settings.h"
#include "topology/gid.h"
#include "topology/pci.h"

#define NIC_NAME_SIZE 64
#define MAX_USED_NICS 64
#define MAX_GIDS 64
#define MAX_PKEYS 32

enum link_layer { LAYER_INFINIBAND, LAYER_ETHERNET, LAYER_UNSUPPORTED };

/* An entry of an InfiniBand port's table of partition keys. */
struct pkey {
    uint16_t index, value; /* the value is 0 if it is unknown */
};

static inline uint16_t pkey_partition(uint16_t value)
{
    return value & 0x7fff;
}

static inline bool pkey_is_full(uint16_t value)
{
    return value & 0x8000;
}

/* What can change while an engine runs. */
struct port {
    char state[16], rate[32];
    bool active;
    unsigned mtu; /* 0 if unknown */
    unsigned bond_members;
    uint8_t traffic_class;
    size_t gid_count, pkey_count;
    struct gid gids[MAX_GIDS]; /* both best first */
    struct pkey pkeys[MAX_PKEYS];
};

/* One port of an RDMA device. */
struct nic {
    char name[NIC_NAME_SIZE]; /* the device's, with ":port" if it has several */
    char device[NIC_NAME_SIZE];
    unsigned port_number;
    enum link_layer link_layer;
    struct position position;
    struct port port;

    bool used;
    bool named;           /* asked for by its full name */
    char reason[256];     /* why it is not used */
    bool lacks_fixed_gid; /* which is that reason */
    unsigned gigabits;    /* its rate when the engine started */
    bool is_slow;         /* faster NICs have enough for every GPU */
    enum {
        FIXED_NONE,
        FIXED_COMMON_INDEX,
        FIXED_INDEX,
        FIXED_ADDRESS
    } fixed; /* by the setting `gids` */
    struct gid fixed_gid;

    /* Set by whoever opens the device. */
    bool is_unlisted; /* libibverbs does not have it, as for another pod's virtual function */
    enum { DMABUF_UNKNOWN, DMABUF_NO, DMABUF_YES } dmabuf;
};

/* Where memory can be: a NUMA node or a GPU. */
struct site {
    bool is_gpu;
    int number; /* of the node, or of the GPU in PCI order; -1 if unknown */
    struct position position;
};

/* A priority matrix names this NIC for this location. */
struct preference {
    bool is_gpu;
    int number;
    size_t nic;
    bool fallback;
};

struct topology {
    const struct settings *settings;
    struct nic *nics;
    struct site *locations;
    struct preference *preferences;
    size_t nic_count, location_count, preference_count;
    const char *peer_memory; /* the loaded module that lets NICs pin GPU memory, or NULL */
};

/* Reads the tree. Call topology_free() whatever the result. */
pyxfer_status topology_read(struct topology *topology, const struct settings *settings,
                            struct error *error);
void topology_free(struct topology *topology);

/* Reads a port again. After storing it, call topology_rank_gids(). */
void topology_read_port(const struct topology *topology, const struct nic *nic, struct port *port);
void topology_rank_gids(struct topology *topology);
bool nic_has_gid(const struct nic *nic, const struct gid *gid);

/* Applies the settings, and decides which NICs are used. Errors: INVALID. */
pyxfer_status topology_choose(struct topology *topology, struct error *error);

/* Its three parsers, for the settings `devices`, `gids` and `nic_matrix`. */
pyxfer_status topology_parse_devices(struct topology *topology, const char *text,
                                     struct error *error);
pyxfer_status topology_parse_gids(struct topology *topology, const char *text, struct error *error);
pyxfer_status topology_parse_matrix(struct topology *topology, const char *text,
                                    struct error *error);

/* Call it once the NICs that cannot be opened are unused. */
void topology_compare_rates(struct topology *topology);

/* Whether `name` is the NIC's own or its device's. */
bool nic_is_called(const struct nic *nic, const char *name);
/* Gives INVALID, with the names that exist. */
pyxfer_status topology_unknown_nic(const struct topology *topology, const char *setting,
                                   const char *name, struct error *error);
void nic_set_unused(struct nic *nic, const char *format, ...) PRINTF_LIKE(2);
bool nic_allows_gid(const struct nic *nic, const struct gid *gid);
unsigned nic_lanes(const struct topology *topology, const struct nic *nic);
unsigned nic_traffic_class(const struct topology *topology, const struct nic *nic);
/* Copies the partition keys that may be tried, best first, and returns how many: at least one. */
size_t nic_pkeys(const struct topology *topology, const struct nic *nic,
                 struct pkey pkeys[MAX_PKEYS]);

/* The PCIe distance, unless the matrix names the location or the NIC is slow. */
enum distance topology_distance(const struct topology *topology, const struct site *location,
                                size_t nic);

/* Writes the members "peer_memory", "nics" and "locations". */
void topology_report(const struct topology *topology, struct json *json);
