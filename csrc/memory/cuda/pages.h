/* Which pages lie under a range of GPU addresses. With the virtual-memory API an application can
 * take them away, or put others in their place, and tell nobody: vLLM's sleep mode does both.
 * Unless they are said to be quick, these calls may wait for the driver. */
#pragma once

#include "base/clock.h"
#include "memory/cuda/gpu.h"
#include "memory/pieces.h"

#include <pthread.h>
#include <stdatomic.h>

/* How often to call pages_sweep(). */
#define SWEEP_INTERVAL (200 * MILLISECOND)

/* One allocation or chunk, or a hole between them. */
struct mapping {
    CUdeviceptr start, end;
    bool is_hole;
    CUmemGenericAllocationHandle handle; /* only in a pinned map */
    uint64_t last_check;
};

/* A plain map follows the application's changes, and tells whether a kernel may touch an address.
 * A pinned map stands for what a peer or a NIC was given, and tells whether that is still there. It
 * holds each chunk's handle, so the driver cannot give the same handle to other pages. */
struct page_map {
    atomic_uint references;
    struct gpu *gpu;
    CUdeviceptr start, end;
    bool is_remappable, is_pinned;
    atomic_bool is_stale; /* a pinned map's pages have changed, and it holds them no more */

    pthread_mutex_t lock;
    struct mapping *mappings; /* in order, with no gap; a pinned map's extents never change */
    size_t count, next_swept;
    uint64_t checks;
};

/* Each gives NULL on failure. Close a map with pages_unpin() if it is pinned, and pages_release().
 * `is_remappable` is the plain map's: memory that is being remapped may pass for any kind. */
struct page_map *pages_open(struct gpu *gpu, CUdeviceptr start, uint64_t length,
                            struct error *error);
struct page_map *pages_pin(struct gpu *gpu, CUdeviceptr start, uint64_t length, bool is_remappable,
                           struct error *error);
/* Makes a pinned map stale. */
void pages_unpin(struct page_map *map);

/* Both quick. */
void pages_release(struct page_map *map);
static inline struct page_map *pages_hold(struct page_map *map)
{
    map->references++;
    return map;
}

/* Pieces of one length that a copy is to touch. */
struct page_use {
    struct page_map *map;
    const uint64_t *addresses; /* NULL for one piece at `address` */
    CUdeviceptr address;
    uint32_t count, length;
};

/* Asks the driver about each mapping that the uses, all of one map, touch. The GPU is entered.
 * Errors: DEVICE for a piece that is not mapped, STALE if the map is. */
pyxfer_status pages_check(const struct page_use *uses, size_t count, struct error *error);

/* Checks a pinned map: all of it, or its first chunk and a few others in turn. False if stale. */
bool pages_sweep(struct page_map *map, bool whole);

/* Whether the GPU, which is entered, can touch all these bytes now, be they host memory. */
bool pages_are_mapped(const struct gpu *gpu, CUdeviceptr start, uint64_t length);

/* The mapping that holds an address of the map's range. Quick, for a pinned map. */
struct mapping *pages_find(const struct page_map *map, CUdeviceptr address);
