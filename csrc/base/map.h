/* Finds objects by a 64-bit key that they hold. Zero it to start. */
#pragma once

#include "base/util.h"

struct map {
    void *root;
};

/* The key must be absent. Returns false if there is no memory. */
bool map_add(struct map *map, uint64_t *key);
void map_remove(struct map *map, const uint64_t *key);
void *map_find(const struct map *map, uint64_t key, size_t offset);

#define MAP_FIND(map, key, type, member) ((type *)map_find(map, key, offsetof(type, member)))
