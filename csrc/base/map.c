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

struct member *group_first(const struct map *map, uint64_t key)
{
    return MAP_FIND(map, key, struct member, key);
}

struct member *group_next(const struct map *map, const struct member *member)
{
    struct member *next = CONTAINER_OF(member->ring.next, struct member, ring);
    return next == group_first(map, member->key) ? NULL : next;
}

struct member *group_previous(const struct map *map, const struct member *member)
{
    return member == group_first(map, member->key)
               ? NULL
               : CONTAINER_OF(member->ring.previous, struct member, ring);
}

bool group_join(struct map *map, struct member *member, uint64_t key)
{
    member->key = key;
    uint64_t **first = tsearch(&member->key, &map->root, compare);
    if (!first)
        return false;
    list_init(&member->ring);
    list_append(&CONTAINER_OF(*first, struct member, key)->ring, &member->ring);
    return true;
}

void group_leave(struct map *map, struct member *member)
{
    if (!member->ring.next)
        return;
    uint64_t **first = tfind(&member->key, &map->root, compare);
    if (list_empty(&member->ring))
        map_remove(map, &member->key);
    else if (*first == &member->key)
        *first = &CONTAINER_OF(member->ring.next, struct member, ring)->key;
    list_remove(&member->ring);
    member->ring = (struct list){0};
}
