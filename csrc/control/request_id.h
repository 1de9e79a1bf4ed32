/* A request's id is a number or a text. */
#pragma once

#include "base/map.h"

#include <pyxfer.h>

#define REQUEST_TEXT_SIZE (PYXFER_MAX_NAME + 1)

struct request_id {
    uint64_t key;     /* the number, or the text's hash, which only speeds up a search */
    const char *text; /* NULL for a number; not owned */
};

/* `number` counts only if `text` is NULL. */
struct request_id request_id(uint64_t number, const char *text);
bool request_id_equal(struct request_id a, struct request_id b);

/* Copies the text to `room`, which has request_id_room() bytes. */
size_t request_id_room(struct request_id id);
struct request_id request_id_keep(struct request_id id, void *room);

/* For messages: 7, or 'chatcmpl-123'. */
struct request_label {
    char text[104];
};
struct request_label request_label(struct request_id id);

/* As struct member, for a map of groups by request. group_leave() takes its `member`. */
struct request_member {
    struct member member;
    struct request_id id;
};

static inline bool request_join(struct map *map, struct request_member *member)
{
    return group_join(map, &member->member, member->id.key);
}

struct request_member *request_first(const struct map *map, struct request_id id);
struct request_member *request_next(const struct map *map, const struct request_member *member);
struct request_member *request_previous(const struct map *map, const struct request_member *member);

/* The body may remove `item`, but no other. */
#define REQUEST_EACH(item, map, id)                                                                \
    for (struct request_member *item = request_first(map, id), *item##_next = NULL;                \
         item && (item##_next = request_next(map, item), 1); item = item##_next)
