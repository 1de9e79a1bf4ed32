/* Regions, and tables of them: this engine's own, and a copy of each peer's. */
#pragma once

#include "base/map.h"
#include "base/use_count.h"
#include "transport/transport.h"

struct region {
    uint64_t key; /* 0 for local memory that was never registered */
    uint64_t address, length;
    uint32_t access;
    atomic_uint references;
    struct use_count users; /* closed once it is unregistered */
    bool is_lost;           /* removed with its session, and not unregistered by its owner */
    bool may_overlap;
    bool overlaps; /* another one did when it joined its table */
    const char *name;
    union {
        struct memory local;
        struct remote_memory remote;
    };
    uint8_t tail[]; /* the name, then a peer's keys */
};

/* Zero it to start. It holds a reference to each region. */
struct region_table {
    struct map by_key;
    void *by_address, *by_name;
    size_t count;
    /* Those that `by_address` cannot hold, in the cursors' order, and a bound on their lengths. */
    void *overlapping;
    uint64_t longest;
};

enum region_use { LOCAL_READ, LOCAL_WRITE, REMOTE_READ, REMOTE_WRITE };

static inline bool region_permits(const struct region *region, enum region_use use)
{
    if (use < REMOTE_READ)
        return use == LOCAL_READ || !(region->access & PYXFER_READ_ONLY);
    return region->access & (use == REMOTE_WRITE ? PYXFER_REMOTE_WRITE : PYXFER_REMOTE_READ);
}

/* A table's order: by address, then by key. Zero lies before all regions. */
struct region_cursor {
    uint64_t address, key;
};

static inline struct region_cursor region_cursor(const struct region *region)
{
    return (struct region_cursor){region->address, region->key};
}

static inline bool region_is_after(const struct region *region, struct region_cursor cursor)
{
    return region->address != cursor.address ? region->address > cursor.address
                                             : region->key > cursor.key;
}

/* `extra` bytes follow the name in the tail. NULL if there is no memory. */
struct region *region_new(uint64_t address, uint64_t length, uint32_t access, const char *name,
                          size_t extra);
void region_release(struct region *region); /* accepts NULL */

static inline struct region *region_hold(struct region *region)
{
    if (region)
        region->references++;
    return region;
}

static inline bool region_is_public(const struct region *region)
{
    return region->access & (PYXFER_REMOTE_READ | PYXFER_REMOTE_WRITE);
}

/* For messages: "region 'kv'", or "region at 0x7f00" if it has no name. */
struct region_label {
    char text[96];
};
struct region_label region_label(const struct region *region);

pyxfer_status table_add(struct region_table *table, struct region *region, struct error *error);
/* Closes the region to new users, and hands the table's reference to the caller. */
void table_remove(struct region_table *table, struct region *region);

struct region *table_find_key(const struct region_table *table, uint64_t key);
struct region *table_find_name(const struct region_table *table, const char *name);
/* A region by its key or, if that is 0, by an address in it. Of several, it is one that permits the
 * use, and of those the one that reaches furthest. */
struct region_query {
    uint64_t key, address;
    enum region_use use;
    uint64_t newest_key; /* unless 0, regions that were registered after that one do not count */
};
/* Finds a region, and holds it. */
struct region *table_hold(void *table, const struct region_query *query);
typedef struct region *region_finder(void *context, const struct region_query *query);
/* The first after the cursor. With a key of 0, that may start at the cursor's address. */
struct region *table_next(const struct region_table *table, struct region_cursor cursor);
