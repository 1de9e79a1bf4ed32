#include "base/map.h"

#include <search.h>

static int compare(const void *left, const void *right)
{
    uint64_t a = *(const uint64_t *)left, b = *(const uint64_t *)right;
    return (a > b) - (a < b);
}

bool map_add(struct map *map, uint64_t *key)
{
    return tsearch(key, &map->root, compare);
}

void map_remove(struct map *map, const uint64_t *key)
{
    tdelete(key, &map->root, compare);
}

void *map_find(const struct map *map, uint64_t key, size_t offset)
{
    char **found = tfind(&key, &map->root, compare);
    return found ? *found - offset : NULL;
}
