#include "initiator/parts.h"

#include "base/text.h"

#include <stdlib.h>
#include <string.h>

struct part {
    struct member in_request;
    struct transfer *transfer; /* NULL once it has failed */
    const void *peer;
    bool promises_more;
    struct list in_failed;
    int64_t forget_at;

    uint64_t generation;
    bool requires_name;
    char address[MAX_ADDRESS_TEXT], name[NAME_SIZE];
};

void parts_init(struct part_table *table)
{
    *table = (struct part_table){.lock = PTHREAD_ADAPTIVE_MUTEX_INITIALIZER_NP};
    list_init(&table->failed);
}

static void forget(struct part_table *table, struct part *part)
{
    group_leave(&table->by_request, &part->in_request);
    list_remove(&part->in_failed);
    free(part);
}

static void forget_failed(struct part_table *table, int64_t now)
{
    LIST_EACH (part, &table->failed, struct part, in_failed) {
        if (part->forget_at > now)
            break;
        forget(table, part);
    }
}

void parts_free(struct part_table *table)
{
    forget_failed(table, NEVER);
}

struct part *part_add(struct part_table *table, uint64_t request, bool promises_more,
                      struct transfer *transfer, const void *peer)
{
    struct part *part = malloc(sizeof *part);
    if (!part)
        return NULL;
    *part = (struct part){.transfer = transfer, .peer = peer, .promises_more = promises_more};
    list_init(&part->in_failed);
    pthread_mutex_lock(&table->lock);
    forget_failed(table, clock_now());
    bool joined = group_join(&table->by_request, &part->in_request, request);
    pthread_mutex_unlock(&table->lock);
    if (joined)
        return part;
    free(part);
    return NULL;
}

/* A request id may also go to other receivers, whose parts have nothing to do with these. */
static bool share_receiver(const struct part *a, const struct part *b)
{
    return (a->generation && a->generation == b->generation) ||
           (*a->address && !strcmp(a->address, b->address)) ||
           ((a->requires_name || b->requires_name || a->peer == b->peer) && *a->name &&
            !strcmp(a->name, b->name));
}

static struct part *part_of(struct member *member)
{
    return member ? CONTAINER_OF(member, struct part, in_request) : NULL;
}

enum part_order part_check(struct part_table *table, struct part *part,
                           const struct receiver *receiver)
{
    enum part_order order = PART_MAY_COMMIT;
    pthread_mutex_lock(&table->lock);
    part->generation = receiver->generation;
    part->requires_name = receiver->requires_name;
    text_copy(part->address, sizeof part->address, receiver->address);
    text_copy(part->name, sizeof part->name, receiver->name);
    /* Only as far back as the nearest that is under way, which looks further by itself. */
    struct part *earlier = part_of(group_previous(&table->by_request, &part->in_request));
    for (struct part *before = NULL; earlier; earlier = before) {
        before = part_of(group_previous(&table->by_request, &earlier->in_request));
        if (!share_receiver(earlier, part))
            continue;
        if (earlier->transfer) {
            if (!order && earlier->promises_more && earlier->peer != part->peer)
                order = PART_MUST_WAIT;
            break;
        }
        order = PART_MUST_FAIL;
        forget(table, earlier);
    }
    pthread_mutex_unlock(&table->lock);
    return order;
}

struct transfer *part_remove(struct part_table *table, struct part *part, bool has_failed,
                             int64_t remember_for)
{
    struct transfer *next_here = NULL;
    pthread_mutex_lock(&table->lock);
    if (has_failed && part->promises_more) {
        part->transfer = NULL;
        part->forget_at = clock_now() + remember_for;
        list_append(&table->failed, &part->in_failed);
        for (struct part *next = part;
             !next_here && (next = part_of(group_next(&table->by_request, &next->in_request)));)
            next_here = next->peer == part->peer ? next->transfer : NULL;
    } else {
        forget(table, part);
    }
    pthread_mutex_unlock(&table->lock);
    return next_here;
}
