/* A slice of GPU memory as runs of pieces, which keep a batch's or a frame's index arrays. */
#pragma once

#include "batch/batch.h"
#include "memory/pieces.h"

/* Zero it to start. */
struct listing {
    struct writer runs;    /* of struct piece_run */
    struct writer remotes; /* of struct remote_run, one for each */
    struct writer numbers; /* arrays that the runs point at */
};

/* The same pieces in the peer's region. The run has no memory. */
struct remote_run {
    uint64_t key;
    struct piece_run run;
};

static inline struct piece_run *listing_runs(const struct listing *listing)
{
    return (struct piece_run *)listing->runs.data;
}

static inline size_t listing_count(const struct listing *listing)
{
    return listing->runs.length / sizeof(struct piece_run);
}

static inline struct piece_cursor listing_cursor(const struct listing *listing, uint64_t bytes)
{
    const struct piece_run *runs = listing_runs(listing);
    return (struct piece_cursor){runs, runs ? runs + listing_count(listing) : NULL, .bytes = bytes};
}

/* As batch_expand(), which it may use `scratch` for. The runs may point into the batch. */
bool batch_list(const struct batch *batch, struct extent extent, size_t pieces,
                struct expansion *scratch, struct listing *listing);
void listing_free(struct listing *listing);
