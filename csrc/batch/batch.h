/* A transfer's pieces. Lists and grids both become strided ranges: pieces that share a region on
 * each side, at base + index * stride. They are checked once, and expanded a slice at a time. */
#pragma once

#include "batch/region.h"
#include "control/descriptors.h"

enum side { LOCAL, REMOTE };

struct range_side {
    uint64_t key; /* as the caller gave it */
    /* Once it is resolved, a local base is an address, and a remote one an offset in the region. */
    uint64_t base, stride;
    const uint64_t *indexes;
    /* With addresses, unless these are 0: the region to use while it lasts, and the newest one that
     * may take its place. One that was registered later may hold somebody else's bytes. */
    uint64_t preferred_key, newest_key;
    struct region *region;
};

struct range {
    struct range_side sides[2];
    const uint64_t *lengths; /* NULL if each is `length` */
    uint64_t length;
    size_t count;
    size_t first_piece; /* its number in the batch, for messages */
};

/* Zero it for a batch with no pieces. */
struct batch {
    struct writer ranges;
    uint64_t *numbers;            /* our copy of the caller's arrays */
    struct pyxfer_picked *picked; /* or what has them instead */
    size_t index_count;           /* of a grid, else 0 */
    uint64_t bytes, pieces;
};

static inline struct range *batch_ranges(const struct batch *batch)
{
    return (struct range *)batch->ranges.data;
}

static inline size_t batch_range_count(const struct batch *batch)
{
    return batch->ranges.length / sizeof(struct range);
}

/* Call batch_free() whatever the result. It leaves `bytes` and `pieces`. */
pyxfer_status batch_from_list(struct batch *batch, const pyxfer_list *list, struct error *error);
pyxfer_status batch_from_grid(struct batch *batch, const pyxfer_grid *grid, struct error *error);
pyxfer_status batch_from_picked(struct batch *batch, struct pyxfer_picked *picked,
                                struct error *error);
void batch_free(struct batch *batch);
void picked_release(struct pyxfer_picked *picked); /* accepts NULL */
pyxfer_status batch_too_many_pieces(struct error *error);
/* Also lets go of their regions. */
void ranges_free(struct writer *ranges);

struct resolver {
    enum side side;
    bool is_written;          /* this side is the destination */
    bool allows_unregistered; /* local side only */
    region_finder *find;      /* as table_hold() */
    void *context;
};

/* Checks every piece on one side, and splits the ranges where the region changes. A failure names
 * the piece, and leaves the batch as it was. */
pyxfer_status batch_resolve(struct batch *batch, const struct resolver *resolver,
                            struct error *error);

/* One of the batch's regions on that side that has been unregistered, or NULL. */
const struct region *batch_unregistered_region(const struct batch *batch, enum side side);

/* If the batch is one small piece, starts to fetch its local side while the rest is arranged. */
void batch_prefetch(const struct batch *batch);

/* Some consecutive bytes of a batch. */
struct extent {
    size_t range, piece;
    uint64_t within; /* the first piece */
    uint64_t bytes;
};

/* Takes from the front of `rest` as much as fits the limits and lies in the same two memory
 * locations. `rest` must start at a piece that is not empty; batch_whole() and this both see to
 * that. */
struct extent batch_whole(const struct batch *batch);
struct extent batch_cut(const struct batch *batch, struct extent *rest, uint64_t most_bytes,
                        size_t most_pieces, size_t *pieces);

/* Room to expand a slice in. Zero it to start. */
struct expansion {
    struct pieces pieces;
    struct writer spans, offsets;
    struct span_group groups[MAX_SLICE_GROUPS];
    const struct remote_memory *remotes[MAX_SLICE_GROUPS];
};

/* `pieces` is what batch_cut() gave. Returns false if there is no memory. */
bool batch_expand(const struct batch *batch, struct extent extent, size_t pieces,
                  struct expansion *expansion);
void expansion_free(struct expansion *expansion);
