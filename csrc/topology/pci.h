/* How far apart two things in a host are. */
#pragma once

#include "base/util.h"

/* Nearest first, and named as `nvidia-smi topo -m` names them. */
enum distance {
    DISTANCE_PIX,  /* one PCIe switch */
    DISTANCE_PXB,  /* several */
    DISTANCE_PHB,  /* a host bridge */
    DISTANCE_NODE, /* within a NUMA node */
    DISTANCE_SYS,  /* across nodes */
    DISTANCE_NEVER,
};

/* A PCI device, or with an empty path, a NUMA node's memory or a virtual device. */
struct position {
    char path[256]; /* from the host bridge down: "pci0000:00/0000:00:01.0/0000:01:00.0" */
    int numa_node;  /* -1 if unknown */
};

/* `link` is a sysfs link to a device. */
void position_read(const char *link, struct position *position);

/* The device's PCI address, or NULL. */
const char *position_pci(const struct position *position);

enum distance position_distance(const struct position *memory, const struct position *nic);
const char *distance_name(enum distance distance);
