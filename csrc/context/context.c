#include "context/context.h"

#include <string.h>

struct region *context_find_region(void *argument, const struct region_query *query)
{
    struct context *context = argument;
    pthread_rwlock_rdlock(&context->regions_lock);
    struct region *region = table_hold(&context->regions, query);
    pthread_rwlock_unlock(&context->regions_lock);
    return region;
}

struct region *context_next_region(struct context *context, struct region_cursor cursor)
{
    pthread_rwlock_rdlock(&context->regions_lock);
    struct region *region = region_hold(table_next(&context->regions, cursor));
    pthread_rwlock_unlock(&context->regions_lock);
    return region;
}

const char *transport_name(unsigned index)
{
    return index < MAX_TRANSPORTS ? transport_table[index]->name : "control";
}

unsigned get_transport(struct reader *in)
{
    char name[32];
    get_text(in, name, sizeof name);
    unsigned index = 0;
    while (index <= CONTROL_TRANSPORT && strcmp(name, transport_name(index)) != 0)
        index++;
    return index;
}
