/* Finds objects by a 64-bit key that they hold. Zero it to start. */
#pragma once

#include "base/list.h"

struct map {
    void *root;
};

/* The key must be absent. Returns false if there is no memory. */
bool map_add(struct map *map, uint64_t *key);
void map_remove(struct map *map, const uint64_t *key);
void *map_find(const struct map *map, uint64_t key, size_t offset);

#define MAP_FIND(map, key, type, member) ((type *)map_find(map, key, offsetof(type, member)))

/* A map may instead hold groups: all the objects that share a key, the oldest first. */
struct member {
    uint64_t key;
    struct list ring; /* of the group, with no head; zero while it is in none */
};

/* Returns false if there is no memory. */
bool group_join(struct map *map, struct member *member, uint64_t key);
/* Does nothing if the member is in no group. */
void group_leave(struct map *map, struct member *member);
/* These give NULL if there is none. */
struct member *group_first(const struct map *map, uint64_t key);
struct member *group_next(const struct map *map, const struct member *member);
struct member *group_previous(const struct map *map, const struct member *member);
