#include "topology/pci.h"

#include "base/text.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void position_read(const char *link, struct position *position)
{
    *position = (struct position){.numa_node = -1};
    char path[PATH_MAX], text[16];
    if (!realpath(link, path))
        return;
    /* Hypervisors hang host bridges below buses of their own. */
    for (const char *at = path; (at = strstr(at, "/pci")); at++)
        if (at[4 + strspn(at + 4, "0123456789abcdef")] == ':')
            text_copy(position->path, sizeof position->path, at + 1);
    text_append(path, sizeof path, "/", "numa_node");
    if (text_read_file(path, text, sizeof text))
        position->numa_node = (int)strtol(text, NULL, 10);
}

const char *position_pci(const struct position *position)
{
    const char *last = strrchr(position->path, '/');
    return last ? last + 1 : NULL;
}

static unsigned steps(const char *path)
{
    unsigned count = 0;
    for (; *path; path++)
        count += *path == '/';
    return count;
}

enum distance position_distance(const struct position *memory, const struct position *nic)
{
    const char *a = memory->path, *b = nic->path;
    if (!*a && memory->numa_node < 0)
        return DISTANCE_NODE;
    unsigned shared = 0;
    for (; *a && *a == *b; a++, b++)
        shared += *a == '/';
    /* They share more than the host bridge. A switch shows as two steps, its upstream port and a
     * downstream port, and they part at the latter. */
    if (shared > 1)
        return steps(a) <= 1 && steps(b) <= 1 ? DISTANCE_PIX : DISTANCE_PXB;
    if (memory->numa_node != nic->numa_node)
        return DISTANCE_SYS;
    return shared ? DISTANCE_PHB : DISTANCE_NODE;
}

const char *distance_name(enum distance distance)
{
    static const char *const names[] = {"PIX", "PXB", "PHB", "NODE", "SYS"};
    return names[distance];
}
