#include "control/request_id.h"

#include "base/text.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

struct request_id request_id(uint64_t number, const char *text)
{
    return (struct request_id){text ? text_hash(text, 0) : number, text};
}

bool request_id_equal(struct request_id a, struct request_id b)
{
    return a.key == b.key && (a.text && b.text ? !strcmp(a.text, b.text) : a.text == b.text);
}

size_t request_id_room(struct request_id id)
{
    return id.text ? strlen(id.text) + 1 : 0;
}

struct request_id request_id_keep(struct request_id id, void *room)
{
    if (id.text)
        id.text = memcpy(room, id.text, request_id_room(id));
    return id;
}

struct request_label request_label(struct request_id id)
{
    struct request_label label;
    if (id.text)
        snprintf(label.text, sizeof label.text, "'%.100s'", id.text);
    else
        snprintf(label.text, sizeof label.text, "%" PRIu64, id.key);
    return label;
}

static struct request_member *
skip_others(const struct map *map, struct member *member, struct request_id id,
            struct member *(*step)(const struct map *, const struct member *))
{
    for (; member; member = step(map, member)) {
        struct request_member *found = CONTAINER_OF(member, struct request_member, member);
        if (request_id_equal(found->id, id))
            return found;
    }
    return NULL;
}

struct request_member *request_first(const struct map *map, struct request_id id)
{
    return skip_others(map, group_first(map, id.key), id, group_next);
}

struct request_member *request_next(const struct map *map, const struct request_member *member)
{
    return skip_others(map, group_next(map, &member->member), member->id, group_next);
}

struct request_member *request_previous(const struct map *map, const struct request_member *member)
{
    return skip_others(map, group_previous(map, &member->member), member->id, group_previous);
}
