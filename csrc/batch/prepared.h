/* Prepared lists: pieces that are described and checked once, and then picked by index. */
#pragma once

#include "batch/batch.h"

#include <pyxfer_private.h>

pyxfer_status snapshot_index(pyxfer_snapshot *snapshot, struct error *error);
pyxfer_status prepared_new(const pyxfer_descriptors *descriptors, const pyxfer_snapshot *snapshot,
                           pyxfer_prepared **prepared, struct error *error);

/* Pairs of pieces from two prepared lists. Batches share its arrays, so it never changes. */
struct pyxfer_picked {
    atomic_uint references;
    struct writer ranges;
    uint64_t bytes, pieces;
    uint64_t *numbers;
};

/* Indexes that are NULL count from 0. */
pyxfer_status picked_new(const pyxfer_prepared *const lists[2], const uint64_t *const indexes[2],
                         size_t count, pyxfer_picked **picked, struct error *error);
/* How many pieces remain once those that are neighbours on both sides are merged. */
uint64_t picked_count_merged(const pyxfer_picked *picked);
