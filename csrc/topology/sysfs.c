/* Finds the NICs, the NUMA nodes and the GPUs. */
#include "topology/sysfs.h"
#include "topology/topology.h"

#include "base/text.h"

#include <dirent.h>
#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

const char *path_of(char path[PATH_MAX], const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(path, PATH_MAX, format, arguments);
    va_end(arguments);
    return path;
}

const char *read_text(char text[MAX_TEXT], const char *directory, const char *name)
{
    char path[PATH_MAX];
    if (!text_read_file(path_of(path, "%s/%s", directory, name), text, MAX_TEXT))
        text[0] = '\0';
    return text;
}

/* One entry of a directory, for a visitor that returns false if memory ran out. */
struct entry {
    const char *path, *name;
    int count; /* of the directory's entries */
    const char *parent;
};

static int is_visible(const struct dirent *entry)
{
    return entry->d_name[0] != '.';
}

static bool visit_each(struct topology *topology, const char *parent, const char *below,
                       int (*order)(const struct dirent **, const struct dirent **),
                       bool (*visit)(struct topology *, const struct entry *))
{
    char path[PATH_MAX];
    struct dirent **names = NULL;
    int count = scandir(path_of(path, "%s/%s", parent, below), &names, is_visible, order);
    bool ok = count >= 0 || errno != ENOMEM;
    for (int i = 0; i < count; i++) {
        path_of(path, "%s/%s/%s", parent, below, names[i]->d_name);
        ok = ok && visit(topology, &(struct entry){path, names[i]->d_name, count, parent});
        free(names[i]);
    }
    free(names);
    return ok;
}

static bool add_port(struct topology *topology, const struct entry *port)
{
    struct nic *nics = reallocarray(topology->nics, topology->nic_count + 1, sizeof *nics);
    if (!nics)
        return false;
    topology->nics = nics;
    struct nic *nic = &nics[topology->nic_count++];
    *nic = (struct nic){.port_number = (uint8_t)strtoul(port->name, NULL, 10), .used = true};
    text_copy(nic->device, sizeof nic->device, strrchr(port->parent, '/') + 1);
    text_copy(nic->name, sizeof nic->name, nic->device);
    if (port->count > 1)
        text_append(nic->name, sizeof nic->name, ":", port->name);

    char path[PATH_MAX], text[MAX_TEXT];
    read_text(text, port->path, "link_layer");
    nic->link_layer = !strcmp(text, "Ethernet") ? LAYER_ETHERNET : LAYER_INFINIBAND;
    if (strtol(read_text(text, port->parent, "node_type"), NULL, 10) > 1) /* not an adapter's */
        nic->link_layer = LAYER_UNSUPPORTED;
    position_read(path_of(path, "%s/device", port->parent), &nic->position);
    topology_read_port(topology, nic, &nic->port);
    return true;
}

static bool add_device(struct topology *topology, const struct entry *device)
{
    return visit_each(topology, device->path, "ports", versionsort, add_port);
}

static bool add_location(struct topology *topology, struct site location)
{
    struct site *locations =
        reallocarray(topology->locations, topology->location_count + 1, sizeof *locations);
    if (!locations)
        return false;
    topology->locations = locations;
    locations[topology->location_count++] = location;
    return true;
}

static bool add_node(struct topology *topology, const struct entry *entry)
{
    if (strncmp(entry->name, "node", 4) != 0)
        return true;
    int node = (int)strtol(entry->name + 4, NULL, 10);
    return add_location(topology, (struct site){.number = node, .position.numa_node = node});
}

static bool add_gpu(struct topology *topology, const struct entry *entry)
{
    char text[MAX_TEXT];
    if (strcmp(read_text(text, entry->path, "vendor"), "0x10de") != 0 || /* NVIDIA's */
        strncmp(read_text(text, entry->path, "class"), "0x03", 4) != 0)  /* display controllers */
        return true;
    const struct site *previous = &topology->locations[topology->location_count - 1];
    struct site gpu = {.is_gpu = true, .number = previous->is_gpu ? previous->number + 1 : 0};
    position_read(entry->path, &gpu.position);
    return add_location(topology, gpu);
}

pyxfer_status topology_read(struct topology *topology, const struct settings *settings,
                            struct error *error)
{
    *topology = (struct topology){.settings = settings};
    const char *root = settings->sysfs;
    if (!visit_each(topology, root, "class/infiniband", versionsort, add_device) ||
        !visit_each(topology, root, "devices/system/node", versionsort, add_node) ||
        (!topology->location_count &&
         !add_location(topology, (struct site){.position.numa_node = -1})) ||
        !visit_each(topology, root, "bus/pci/devices", alphasort, add_gpu))
        return error_no_memory(error);
    topology_rank_gids(topology);

    static const char *const modules[] = {"nv_peer_mem", "nvidia_peermem"};
    char path[PATH_MAX];
    for (size_t i = 0; i < LENGTH(modules); i++)
        if (!access(path_of(path, "%s/module/%s", root, modules[i]), F_OK))
            topology->peer_memory = modules[i];
    return PYXFER_OK;
}

void topology_free(struct topology *topology)
{
    free(topology->nics);
    free(topology->locations);
    free(topology->preferences);
}
