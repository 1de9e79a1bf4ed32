#include "batch/region.h"

#include <inttypes.h>
#include <search.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct region *region_new(uint64_t address, uint64_t length, uint32_t access, const char *name,
                          size_t extra)
{
    size_t name_size = strlen(name) + 1;
    struct region *region = calloc(1, sizeof *region + name_size + extra);
    if (!region)
        return NULL;
    region->address = address;
    region->length = length;
    region->access = access;
    region->references = 1;
    region->name = memcpy(region->tail, name, name_size);
    return region;
}

void region_release(struct region *region)
{
    if (region && !--region->references)
        free(region);
}

struct region_label region_label(const struct region *region)
{
    struct region_label label;
    if (*region->name)
        snprintf(label.text, sizeof label.text, "region '%.80s'", region->name);
    else
        snprintf(label.text, sizeof label.text, "region at 0x%" PRIx64, region->address);
    return label;
}

/* Ranges that overlap compare equal. */
static int compare_ranges(const void *left, const void *right)
{
    const struct region *a = left, *b = right;
    return a->address > b->address ? a->address - b->address >= b->length
                                   : -(b->address - a->address >= a->length);
}

static int compare_names(const void *left, const void *right)
{
    return strcmp(((const struct region *)left)->name, ((const struct region *)right)->name);
}

static struct region *find(const struct region *like, void *const *root,
                           int (*compare)(const void *, const void *))
{
    struct region **found = tfind(like, root, compare);
    return found ? *found : NULL;
}

static int compare_cursors(const void *left, const void *right)
{
    return region_is_after(left, region_cursor(right)) -
           region_is_after(right, region_cursor(left));
}

struct ceiling {
    struct region_cursor cursor;
    struct region **lowest;
};

/* Never equal, so that the search passes every candidate on its way down. */
static int compare_ceiling(const void *left, const void *right)
{
    const struct ceiling *ceiling = left;
    struct region *region = (struct region *)right;
    if (!region_is_after(region, ceiling->cursor))
        return 1;
    *ceiling->lowest = region;
    return -1;
}

static struct region *first_after(void *const *root, struct region_cursor cursor)
{
    struct region *lowest = NULL;
    tfind(&(struct ceiling){cursor, &lowest}, root, compare_ceiling);
    return lowest;
}

static bool serves_better(const struct region *a, const struct region *b, enum region_use use)
{
    if (region_permits(a, use) != region_permits(b, use))
        return region_permits(a, use);
    return a->address + a->length > b->address + b->length;
}

static bool is_too_new(const struct region *region, const struct region_query *query)
{
    return query->newest_key && region->key > query->newest_key;
}

/* One that has bytes in common with `like`. If that is one byte, the best for the use. */
static struct region *find_range(const struct region_table *table, const struct region *like,
                                 const struct region_query *query)
{
    struct region *best = find(like, &table->by_address, compare_ranges);
    if (best && is_too_new(best, query))
        best = NULL;
    if (!table->overlapping)
        return best;
    struct region_cursor from = {like->address - MIN(like->address, table->longest), 0};
    for (struct region *other;
         (other = first_after(&table->overlapping, from)) && compare_ranges(other, like) <= 0;
         from = region_cursor(other))
        if (!compare_ranges(other, like) && !is_too_new(other, query) &&
            (!best || serves_better(other, best, query->use)))
            best = other;
    return best;
}

static void unlink_region(struct region_table *table, struct region *region)
{
    map_remove(&table->by_key, &region->key);
    if (region->overlaps)
        tdelete(region, &table->overlapping, compare_cursors);
    else
        tdelete(region, &table->by_address, compare_ranges);
    tdelete(region, &table->by_name, compare_names);
}

pyxfer_status table_add(struct region_table *table, struct region *region, struct error *error)
{
    struct region *other =
        region->may_overlap ? NULL : find_range(table, region, &(struct region_query){0});
    if (other)
        return error_set(error, PYXFER_OVERLAP,
                         "the %" PRIu64 " bytes at 0x%" PRIx64 " overlap the %s", region->length,
                         region->address, region_label(other).text);
    if (table_find_name(table, region->name) || table_find_key(table, region->key))
        return error_set(error, PYXFER_EXISTS, "there is a %s already", region_label(region).text);
    if (table->count == PYXFER_MAX_REGIONS)
        return error_set(error, PYXFER_LIMIT, "an engine holds at most %d regions",
                         PYXFER_MAX_REGIONS);
    region->overlaps = region->may_overlap && find(region, &table->by_address, compare_ranges);
    if (region->overlaps)
        table->longest = MAX(table->overlapping ? table->longest : 0, region->length);
    if (!map_add(&table->by_key, &region->key) ||
        !(region->overlaps ? tsearch(region, &table->overlapping, compare_cursors)
                           : tsearch(region, &table->by_address, compare_ranges)) ||
        (*region->name && !tsearch(region, &table->by_name, compare_names))) {
        unlink_region(table, region);
        return error_no_memory(error);
    }
    region_hold(region);
    table->count++;
    return PYXFER_OK;
}

void table_remove(struct region_table *table, struct region *region)
{
    use_count_close(&region->users);
    unlink_region(table, region);
    table->count--;
}

struct region *table_find_key(const struct region_table *table, uint64_t key)
{
    return MAP_FIND(&table->by_key, key, struct region, key);
}

struct region *table_find_name(const struct region_table *table, const char *name)
{
    return find(&(struct region){.name = name}, &table->by_name, compare_names);
}

struct region *table_hold(void *context, const struct region_query *query)
{
    const struct region_table *table = context;
    if (query->key)
        return region_hold(table_find_key(table, query->key));
    struct region like; /* no initialiser: this is on the path of every transfer */
    like.address = query->address;
    like.length = 1;
    return region_hold(find_range(table, &like, query));
}

struct region *table_next(const struct region_table *table, struct region_cursor cursor)
{
    struct region *plain = first_after(&table->by_address, cursor);
    struct region *other = first_after(&table->overlapping, cursor);
    return !other || (plain && region_is_after(other, region_cursor(plain))) ? plain : other;
}
