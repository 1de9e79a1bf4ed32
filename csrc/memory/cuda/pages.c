#include "memory/cuda/pages.h"

#include "base/codec.h"

#include <stdlib.h>

#define GRANULE (2 * MIB) /* no GPU maps memory in smaller steps */
#define SWEPT_AT_A_TIME 8
/* A driver call takes about as long as finding the mappings of this many pieces. */
#define PIECES_PER_CALL 16

static CUmemGenericAllocationHandle retain(CUdeviceptr address)
{
    CUmemGenericAllocationHandle handle = 0;
    return cuda.cuMemRetainAllocationHandle(&handle, (void *)address) == CUDA_SUCCESS ? handle : 0;
}

/* Which is 0 unless the virtual-memory API has mapped the address. */
static CUmemGenericAllocationHandle handle_at(CUdeviceptr address)
{
    CUmemGenericAllocationHandle handle = retain(address);
    if (handle)
        cuda.cuMemRelease(handle);
    return handle;
}

/* A chunk that has just been mapped allows no access until the application's next call. */
static bool allows_access(const struct gpu *gpu, CUdeviceptr address)
{
    unsigned long long flags = 0;
    CUmemLocation location = {CU_MEM_LOCATION_TYPE_DEVICE, gpu->device};
    return cuda.cuMemGetAccess(&flags, &location, address) == CUDA_SUCCESS && flags;
}

static struct mapping look_up(const struct gpu *gpu, CUdeviceptr address, bool is_remappable)
{
    CUdeviceptr start = 0;
    size_t size = 0;
    if (cuda.cuMemGetAddressRange_v2(&start, &size, address) == CUDA_SUCCESS &&
        address - start < size && (!is_remappable || allows_access(gpu, address)))
        return (struct mapping){.start = start, .end = start + size};
    return (struct mapping){.start = address, .end = address / GRANULE * GRANULE + GRANULE, true};
}

bool pages_are_mapped(const struct gpu *gpu, CUdeviceptr start, uint64_t length)
{
    for (struct mapping last = {.end = start}; last.end - start < length;)
        if ((last = look_up(gpu, last.end, handle_at(last.end))).is_hole)
            return false;
    return true;
}

static void release_handles(struct mapping *mappings, size_t count)
{
    for (struct mapping *mapping = mappings; mapping < mappings + count; mapping++) {
        if (mapping->handle)
            cuda.cuMemRelease(mapping->handle);
        mapping->handle = 0;
    }
}

/* Makes the table anew. Returns false if there is no memory. */
static bool scan(struct page_map *map)
{
    struct writer table = {0};
    struct mapping *last = NULL;
    for (CUdeviceptr at = map->start; at < map->end && !table.failed;) {
        struct mapping found = look_up(map->gpu, at, map->is_remappable);
        at = found.end;
        if (last && last->is_hole && found.is_hole) {
            last->end = found.end;
        } else if ((last = writer_extend(&table, sizeof found))) {
            *last = found;
            if (map->is_pinned && map->is_remappable && !found.is_hole)
                last->handle = retain(found.start);
        }
    }
    struct mapping *mappings = (struct mapping *)table.data;
    if (table.failed) {
        release_handles(mappings, table.length / sizeof *mappings);
        writer_free(&table);
        return false;
    }
    free(map->mappings);
    map->mappings = mappings;
    map->count = table.length / sizeof *mappings;
    return true;
}

static struct page_map *open_map(struct page_map wanted, struct error *error)
{
    CUstreamCaptureMode mode;
    if (gpu_enter(wanted.gpu, &mode, error))
        return NULL;
    struct page_map *map = malloc(sizeof *map);
    if (map) {
        *map = wanted;
        map->references = 1;
        pthread_mutex_init(&map->lock, NULL);
        if (!map->is_pinned)
            map->is_remappable = handle_at(map->start) || !gpu_holding(map->start);
        if (!scan(map)) {
            free(map);
            map = NULL;
        }
    }
    gpu_leave(mode);
    if (!map)
        error_no_memory(error);
    return map;
}

struct page_map *pages_open(struct gpu *gpu, CUdeviceptr start, uint64_t length,
                            struct error *error)
{
    return open_map((struct page_map){.gpu = gpu, .start = start, .end = start + length}, error);
}

struct page_map *pages_pin(struct gpu *gpu, CUdeviceptr start, uint64_t length, bool is_remappable,
                           struct error *error)
{
    return open_map((struct page_map){.gpu = gpu,
                                      .start = start,
                                      .end = start + length,
                                      .is_remappable = is_remappable,
                                      .is_pinned = true},
                    error);
}

void pages_release(struct page_map *map)
{
    if (!map || --map->references)
        return;
    free(map->mappings);
    free(map);
}

static void make_stale(struct page_map *map)
{
    map->is_stale = true;
    release_handles(map->mappings, map->count);
}

void pages_unpin(struct page_map *map)
{
    CUstreamCaptureMode mode;
    if (gpu_enter(map->gpu, &mode, &(struct error){0}))
        return;
    pthread_mutex_lock(&map->lock);
    make_stale(map);
    pthread_mutex_unlock(&map->lock);
    gpu_leave(mode);
}

struct mapping *pages_find(const struct page_map *map, CUdeviceptr address)
{
    struct mapping *low = map->mappings;
    for (size_t count = map->count; count > 1; count -= count / 2)
        low += low[count / 2].start <= address ? count / 2 : 0;
    return low;
}

/* Whether the driver agrees with the table. Of a hole, only `address` is tried. */
static bool is_current(const struct page_map *map, struct mapping *mapping, CUdeviceptr address)
{
    if (mapping->last_check == map->checks && !mapping->is_hole)
        return true;
    mapping->last_check = map->checks;
    if (mapping->handle)
        return handle_at(mapping->start) == mapping->handle;
    if (mapping->is_hole)
        return look_up(map->gpu, address, map->is_remappable).is_hole;
    /* It was unmapped just as scan() came to hold it, so nothing would tell its pages apart. */
    if (map->is_pinned && map->is_remappable && handle_at(mapping->start))
        return false;
    struct mapping now = look_up(map->gpu, mapping->start, map->is_remappable);
    return !now.is_hole && now.start == mapping->start && now.end == mapping->end;
}

enum finding { MAPPED, CHANGED, NOT_MAPPED };

static enum finding check_all(struct page_map *map)
{
    enum finding finding = MAPPED;
    for (struct mapping *mapping = map->mappings; mapping < map->mappings + map->count; mapping++) {
        if (!is_current(map, mapping, mapping->start))
            return CHANGED;
        finding = mapping->is_hole ? NOT_MAPPED : finding;
    }
    return finding;
}

/* Leaves in `at` the first address that is not MAPPED. */
static enum finding check_use(const struct page_use *use, CUdeviceptr *at)
{
    for (size_t i = 0; i < use->count; i++) {
        *at = use->addresses ? use->addresses[i] : use->address;
        CUdeviceptr end = *at + use->length;
        for (struct mapping *mapping = pages_find(use->map, *at); *at < end; *at = mapping++->end) {
            if (!is_current(use->map, mapping, *at))
                return CHANGED;
            if (mapping->is_hole)
                return NOT_MAPPED;
        }
    }
    return MAPPED;
}

static enum finding check_uses(const struct page_use *uses, size_t count, CUdeviceptr *at)
{
    struct page_map *map = uses->map;
    size_t pieces = 0;
    for (size_t i = 0; i < count; i++)
        pieces += uses[i].count;
    map->checks++;
    enum finding finding = map->count <= 1 + pieces / PIECES_PER_CALL ? check_all(map) : NOT_MAPPED;
    if (finding != NOT_MAPPED)
        return finding;
    finding = MAPPED;
    for (size_t i = 0; i < count && finding == MAPPED; i++)
        finding = check_use(&uses[i], at);
    return finding;
}

pyxfer_status pages_check(const struct page_use *uses, size_t count, struct error *error)
{
    struct page_map *map = uses->map;
    CUdeviceptr at = map->start;
    pthread_mutex_lock(&map->lock);
    enum finding finding = map->is_stale ? CHANGED : check_uses(uses, count, &at);
    /* An application that is waking up goes on mapping chunks while we look. */
    for (unsigned tries = 0; finding == CHANGED && !map->is_pinned && tries < 4 && scan(map);
         tries++)
        finding = check_uses(uses, count, &at);
    if (finding == CHANGED && map->is_pinned)
        make_stale(map);
    pthread_mutex_unlock(&map->lock);
    if (finding == MAPPED)
        return PYXFER_OK;
    return error_set(error, map->is_stale ? PYXFER_STALE : PYXFER_DEVICE_ERROR,
                     "the registered memory at 0x%llx is not mapped on GPU %s: its process is "
                     "asleep, or has freed it",
                     at, map->gpu->location.pci);
}

bool pages_sweep(struct page_map *map, bool whole)
{
    CUstreamCaptureMode mode;
    if (!map->is_remappable || map->is_stale || gpu_enter(map->gpu, &mode, &(struct error){0}))
        return !map->is_stale;
    pthread_mutex_lock(&map->lock);
    map->checks++;
    bool is_same = !map->is_stale && is_current(map, map->mappings, map->start);
    for (size_t left = whole ? map->count : SWEPT_AT_A_TIME; is_same && left; left--) {
        struct mapping *mapping = &map->mappings[map->next_swept++ % map->count];
        is_same = is_current(map, mapping, mapping->start);
    }
    if (!is_same)
        make_stale(map);
    pthread_mutex_unlock(&map->lock);
    gpu_leave(mode);
    return is_same;
}
