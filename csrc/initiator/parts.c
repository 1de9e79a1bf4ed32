#include "initiator/parts.h"

#include "base/text.h"
#include "batch/coverage.h"

#include <stdlib.h>
#include <string.h>

struct part {
    struct request_member in_request;
    struct transfer *transfer; /* NULL once it has failed */
    const void *peer;
    bool promises_more;
    struct list in_failed;
    int64_t forget_at;
    pyxfer_status failure;
    bool is_gap, is_old;
    struct coverage *missing; /* of a gap; NULL if that is unknown */

    uint64_t generation;
    bool requires_name;
    char address[MAX_ADDRESS_TEXT], name[NAME_SIZE];
    char text[];
};

void parts_init(struct part_table *table)
{
    *table = (struct part_table){.lock = PTHREAD_ADAPTIVE_MUTEX_INITIALIZER_NP};
    list_init(&table->failed);
    list_init(&table->old);
}

static void forget(struct part_table *table, struct part *part)
{
    group_leave(part->is_gap ? &table->gaps : &table->by_request, &part->in_request.member);
    if (part->is_gap)
        table->gap_count--;
    table->old_count -= part->is_old;
    coverage_free(part->missing);
    list_remove(&part->in_failed);
    free(part);
}

static void keep_as_old(struct part_table *table, struct part *part)
{
    coverage_free(part->missing); /* which may be large */
    part->missing = NULL;
    part->is_old = true;
    list_move(&table->old, &part->in_failed);
    if (++table->old_count > PYXFER_MAX_ENDED_REQUESTS)
        forget(table, LIST_FRONT(&table->old, struct part, in_failed));
}

static void forget_failed(struct part_table *table, int64_t now)
{
    LIST_EACH (part, &table->failed, struct part, in_failed) {
        if (part->forget_at > now)
            break;
        if (part->in_request.id.text)
            keep_as_old(table, part);
        else
            forget(table, part);
    }
}

void parts_free(struct part_table *table)
{
    forget_failed(table, NEVER);
    LIST_EACH (part, &table->old, struct part, in_failed)
        forget(table, part);
}

static struct part *part_new(struct request_id request, const void *peer)
{
    struct part *part = malloc(sizeof *part + request_id_room(request));
    if (part) {
        *part = (struct part){.peer = peer};
        part->in_request.id = request_id_keep(request, part->text);
        list_init(&part->in_failed);
    }
    return part;
}

static void remember(struct part_table *table, struct part *part, int64_t remember_for)
{
    part->forget_at = clock_now() + remember_for;
    if (!part->is_old)
        list_move(&table->failed, &part->in_failed);
}

struct part *part_add(struct part_table *table, struct request_id request, bool promises_more,
                      struct transfer *transfer, const void *peer)
{
    struct part *part = part_new(request, peer);
    if (!part)
        return NULL;
    part->transfer = transfer;
    part->promises_more = promises_more;
    pthread_mutex_lock(&table->lock);
    forget_failed(table, clock_now());
    bool joined = request_join(&table->by_request, &part->in_request);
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

static void set_receiver(struct part *part, const struct receiver *receiver)
{
    part->generation = receiver->generation;
    part->requires_name = receiver->requires_name;
    text_copy(part->address, sizeof part->address, receiver->address);
    text_copy(part->name, sizeof part->name, receiver->name);
}

static struct part *part_of(struct request_member *member)
{
    return member ? CONTAINER_OF(member, struct part, in_request) : NULL;
}

enum part_order part_check(struct part_table *table, struct part *part,
                           const struct receiver *receiver)
{
    enum part_order order = PART_MAY_COMMIT;
    pthread_mutex_lock(&table->lock);
    set_receiver(part, receiver);
    /* Only as far back as the nearest that is under way, which looks further by itself. */
    struct part *earlier = part_of(request_previous(&table->by_request, &part->in_request));
    for (struct part *before = NULL; earlier; earlier = before) {
        before = part_of(request_previous(&table->by_request, &earlier->in_request));
        if (!share_receiver(earlier, part))
            continue;
        if (earlier->transfer) {
            if (!order && earlier->promises_more && earlier->peer != part->peer)
                order = PART_MUST_WAIT;
            break;
        }
        order = earlier->failure == PYXFER_REVOKED ? PART_IS_REVOKED : PART_MUST_FAIL;
        forget(table, earlier);
    }
    pthread_mutex_unlock(&table->lock);
    return order;
}

struct transfer *part_remove(struct part_table *table, struct part *part, pyxfer_status failure,
                             int64_t remember_for)
{
    struct transfer *next_here = NULL;
    pthread_mutex_lock(&table->lock);
    if (failure) {
        part->transfer = NULL;
        part->failure = failure;
        remember(table, part, remember_for);
        for (struct part *next = part;
             !next_here && (next = part_of(request_next(&table->by_request, &next->in_request)));)
            next_here = next->peer == part->peer ? next->transfer : NULL;
    } else {
        forget(table, part);
    }
    pthread_mutex_unlock(&table->lock);
    return next_here;
}

static bool is_in(const struct part *part, const struct part_scope *scope)
{
    struct part like = {.peer = scope->peer};
    set_receiver(&like, &scope->receiver);
    return share_receiver(part, &like);
}

/* Returns whether a gap of unknown pieces is left. */
static bool fill(struct part_table *table, const struct part_scope *scope, struct bytes destination)
{
    bool has_unknown = false;
    REQUEST_EACH (member, &table->gaps, scope->request) {
        struct part *gap = part_of(member);
        if (!is_in(gap, scope))
            continue;
        has_unknown |= !gap->missing;
        if (gap->missing && !coverage_mark(gap->missing, destination, true, &(struct error){0}) &&
            !coverage_missing(gap->missing))
            forget(table, gap);
        else
            remember(table, gap, scope->remember_for); /* for as long as the request goes on */
    }
    return has_unknown;
}

void gaps_add(struct part_table *table, const struct part_scope *scope, const struct batch *batch)
{
    struct part *gap = part_new(scope->request, scope->peer);
    if (!gap)
        return;
    struct writer destination = {0};
    struct error error;
    if (batch && !destination_write_as_given(&destination, batch, &error))
        gap->missing = coverage_of_destination(writer_bytes(&destination), &error);
    if (!gap->missing)
        writer_free(&destination);
    gap->is_gap = true;
    set_receiver(gap, &scope->receiver);
    pthread_mutex_lock(&table->lock);
    forget_failed(table, clock_now());
    table->gap_count++;
    /* It takes over from those that it holds, so a call that is refused many times leaves one. */
    if (fill(table, scope, writer_bytes(&destination)) ||
        !request_join(&table->gaps, &gap->in_request))
        forget(table, gap);
    else
        remember(table, gap, scope->remember_for);
    pthread_mutex_unlock(&table->lock);
    writer_free(&destination);
}

void gaps_fill(struct part_table *table, const struct part_scope *scope, const struct batch *batch)
{
    if (!table->gap_count)
        return;
    struct writer destination = {0};
    pthread_mutex_lock(&table->lock);
    if (request_first(&table->gaps, scope->request) &&
        !destination_write_as_given(&destination, batch, &(struct error){0}))
        fill(table, scope, writer_bytes(&destination));
    pthread_mutex_unlock(&table->lock);
    writer_free(&destination);
}

static bool forget_in(struct part_table *table, struct map *map, const struct part_scope *scope)
{
    bool any = false;
    pthread_mutex_lock(&table->lock);
    REQUEST_EACH (member, map, scope->request)
        if (!part_of(member)->transfer && is_in(part_of(member), scope)) {
            forget(table, part_of(member));
            any = true;
        }
    pthread_mutex_unlock(&table->lock);
    return any;
}

bool gaps_take(struct part_table *table, const struct part_scope *scope)
{
    return table->gap_count && forget_in(table, &table->gaps, scope);
}

void parts_forgive(struct part_table *table, const struct part_scope *scope)
{
    forget_in(table, &table->by_request, scope);
    gaps_take(table, scope);
}
