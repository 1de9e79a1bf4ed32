#include "session/disconnects.h"

#include <stdlib.h>
#include <string.h>

#define MAX_NAMES 1024

struct disconnect {
    struct list node;
    int64_t time;
    char name[];
};

void disconnects_init(struct disconnects *disconnects)
{
    *disconnects = (struct disconnects){0};
    list_init(&disconnects->names);
}

void disconnects_clear(struct disconnects *disconnects)
{
    LIST_EACH (disconnect, &disconnects->names, struct disconnect, node)
        free(disconnect);
    disconnects_init(disconnects);
}

static struct disconnect *find(const struct disconnects *disconnects, const char *name)
{
    LIST_EACH (disconnect, &disconnects->names, struct disconnect, node)
        if (!strcmp(disconnect->name, name))
            return disconnect;
    return NULL;
}

void disconnects_add(struct disconnects *disconnects, const char *name)
{
    struct disconnect *old = find(disconnects, name);
    if (!old && disconnects->count == MAX_NAMES) {
        old = CONTAINER_OF(disconnects->names.next, struct disconnect, node);
        disconnects->forgotten = MAX(disconnects->forgotten, old->time);
    }
    if (old) {
        list_remove(&old->node);
        disconnects->count--;
        free(old);
    }
    size_t size = strlen(name) + 1;
    struct disconnect *disconnect = malloc(sizeof *disconnect + size);
    if (!disconnect) {
        disconnects->forgotten = clock_now();
        return;
    }
    disconnect->time = clock_now();
    memcpy(disconnect->name, name, size);
    list_append(&disconnects->names, &disconnect->node);
    disconnects->count++;
}

int64_t disconnects_find(const struct disconnects *disconnects, const char *name)
{
    const struct disconnect *disconnect = find(disconnects, name);
    return MAX(disconnect ? disconnect->time : 0, disconnects->forgotten);
}
