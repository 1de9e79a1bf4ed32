#include "session/disconnects.h"

#include <stdlib.h>
#include <string.h>

struct disconnect {
    struct list node;
    int64_t time;
    char name[];
};

static struct disconnect *find(const struct list *disconnects, const char *name)
{
    LIST_EACH (disconnect, disconnects, struct disconnect, node)
        if (!strcmp(disconnect->name, name))
            return disconnect;
    return NULL;
}

bool disconnects_add(struct list *disconnects, const char *name)
{
    struct disconnect *disconnect = find(disconnects, name);
    if (!disconnect) {
        size_t size = strlen(name) + 1;
        if (!(disconnect = malloc(sizeof *disconnect + size)))
            return false;
        memcpy(disconnect->name, name, size);
        list_append(disconnects, &disconnect->node);
    }
    disconnect->time = clock_now();
    return true;
}

int64_t disconnects_find(const struct list *disconnects, const char *name)
{
    const struct disconnect *disconnect = find(disconnects, name);
    return disconnect ? disconnect->time : 0;
}

void disconnects_forget_before(struct list *disconnects, int64_t time)
{
    LIST_EACH (disconnect, disconnects, struct disconnect, node)
        if (disconnect->time < time) {
            list_remove(&disconnect->node);
            free(disconnect);
        }
}
