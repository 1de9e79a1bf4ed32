#include "target/ended.h"

#include "base/clock.h"
#include "base/text.h"

#include <stdlib.h>
#include <string.h>

#define MAX_KEPT_MESSAGE 256

void ended_init(struct ended_table *table)
{
    *table = (struct ended_table){0};
    list_init(&table->oldest_first);
}

void ended_remove(struct ended_table *table, struct ended_request *ended)
{
    group_leave(&table->by_id, &ended->by_id.member);
    list_remove(&ended->node);
    table->count--;
    free(ended);
}

static void trim(struct ended_table *table, size_t most)
{
    int64_t now = table->count ? clock_now() : 0;
    LIST_EACH (ended, &table->oldest_first, struct ended_request, node) {
        if (table->count <= most && ended->forget_at > now)
            break;
        ended_remove(table, ended);
    }
}

void ended_clear(struct ended_table *table)
{
    trim(table, 0);
}

struct ended_request *ended_add(struct ended_table *table, struct request_id id, uint64_t sender,
                                const struct error *outcome, int64_t forget_at)
{
    trim(table, PYXFER_MAX_ENDED_REQUESTS - 1);
    size_t size = strnlen(outcome->message, MAX_KEPT_MESSAGE) + 1;
    struct ended_request *ended = malloc(sizeof *ended + size + request_id_room(id));
    if (!ended)
        return NULL;
    *ended =
        (struct ended_request){.sender = sender, .forget_at = forget_at, .status = outcome->status};
    text_copy(ended->message, size, outcome->message);
    ended->by_id.id = request_id_keep(id, ended->message + size);
    if (!request_join(&table->by_id, &ended->by_id)) {
        free(ended);
        return NULL;
    }
    list_append(&table->oldest_first, &ended->node);
    table->count++;
    return ended;
}

struct ended_request *ended_find(struct ended_table *table, struct request_id id, uint64_t sender)
{
    trim(table, PYXFER_MAX_ENDED_REQUESTS);
    REQUEST_EACH (member, &table->by_id, id) {
        struct ended_request *ended = CONTAINER_OF(member, struct ended_request, by_id);
        if (ended->sender == sender)
            return ended;
    }
    return NULL;
}

void ended_forget(struct ended_table *table, struct request_id id)
{
    REQUEST_EACH (member, &table->by_id, id)
        ended_remove(table, CONTAINER_OF(member, struct ended_request, by_id));
}
