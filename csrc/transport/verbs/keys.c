/* What peers are told of a registered region. */
#include "transport/verbs/verbs.h"

#include <stdlib.h>

enum {
    FLAG_NEEDS_FLUSH = 1,
    FLAG_IS_DIRECT = 2,
    FLAG_HAS_TRAILER = 4,
    FLAG_IS_REMAPPABLE = 8,
    FLAG_HAS_BUFFERS = 16,
};

#define TRAILER_END_BYTES (sizeof(uint64_t) + sizeof(uint32_t) + 1)
#define MAX_FRESH_BYTES (MAX_BLOB - KIB) /* what an endpoint leaves */

/* A writer gathers a slice before it asks for a buffer, so it should seldom be refused. */
static bool has_buffers(const struct verbs *verbs, const struct memory *memory)
{
    const struct registration *registration =
        memory->registrations[verbs->transport.context.transport_index];
    uint64_t adapters = buffers_adapters(verbs, &memory->location);
    enum distance nearest = DISTANCE_NEVER, nearest_lacking = DISTANCE_NEVER;
    for (size_t i = 0; adapters && i < verbs->adapter_count; i++) {
        if (registration->adapters && !(registration->adapters >> i & 1))
            continue;
        enum distance distance = adapter_distance(verbs, &verbs->adapters[i], &memory->location);
        nearest = MIN(nearest, distance);
        nearest_lacking = adapters >> i & 1 ? nearest_lacking : MIN(nearest_lacking, distance);
    }
    return nearest < nearest_lacking;
}

/* What peers may use of a region on one NIC: nothing, unless they can flush it there too. */
struct offered {
    const struct chunk *chunks;
    uint32_t flush_key;
};

static struct offered offered_on(const struct verbs *verbs, const struct registration *registration,
                                 size_t adapter)
{
    const struct chunk *chunks = region_chunks(verbs, registration->memory, adapter);
    if (!chunks)
        return (struct offered){0};
    const struct chunk *flush = registration->gpu_flush_source
                                    ? region_chunks(verbs, registration->gpu_flush_source, adapter)
                                    : &chunks[registration->chunk_count];
    return flush ? (struct offered){chunks, flush->rkey} : (struct offered){0};
}

/* The shift and the flags, then for each NIC its distance, whether it has keys, and its keys. */
void keys_pack(struct transport *transport, const struct memory *memory, struct writer *keys)
{
    struct verbs *verbs = verbs_of(transport);
    const struct registration *registration =
        memory->registrations[transport->context.transport_index];
    uint32_t reopenings = verbs->reopenings; /* first: no key below is older than it says */
    bool has_trailer = reopenings || registration->flush_source;
    put_u8(keys, (uint8_t)registration->shift);
    put_u8(keys, (registration->needs_flush ? FLAG_NEEDS_FLUSH : 0) |
                     (memory->pin ? FLAG_NEEDS_FLUSH | FLAG_IS_REMAPPABLE : 0) |
                     (registration->adapters ? FLAG_IS_DIRECT : 0) |
                     (has_buffers(verbs, memory) ? FLAG_HAS_BUFFERS : 0) |
                     (has_trailer ? FLAG_HAS_TRAILER : 0));
    for (size_t i = 0; i < verbs->adapter_count; i++) {
        const struct chunk *chunks = offered_on(verbs, registration, i).chunks;
        put_u8(keys, (uint8_t)adapter_distance(verbs, &verbs->adapters[i], &memory->location));
        put_u8(keys, chunks && !memory->is_remapped);
        for (size_t k = 0; k < registration->chunk_count; k++)
            put_u32(keys, chunks ? chunks[k].rkey : 0);
    }
    if (!has_trailer)
        return;
    for (size_t i = 0; i < verbs->adapter_count; i++)
        put_u32(keys, offered_on(verbs, registration, i).flush_key);
    const struct memory *on_gpu = registration->gpu_flush_source;
    put_u64(keys, (uintptr_t)(on_gpu ? on_gpu->address : registration->flush_source));
    put_u32(keys, reopenings);
    put_u8(keys, (uint8_t)verbs->adapter_count);
}

/* A reader does not know how many NICs the rows are for, so the trailer is read from its end. */
static void read_trailer(struct bytes keys, size_t adapter, struct remote_keys *found)
{
    size_t nics = keys.data[keys.length - 1], size = nics * sizeof(uint32_t) + TRAILER_END_BYTES;
    if (adapter >= nics || size > keys.length)
        return;
    struct reader in = reader_of((struct bytes){keys.data + keys.length - size, size});
    reader_take(&in, adapter * sizeof(uint32_t));
    found->flush_source.rkey = get_u32(&in);
    reader_take(&in, (nics - adapter - 1) * sizeof(uint32_t));
    found->flush_source.address = get_u64(&in);
    found->reopenings = get_u32(&in);
}

struct remote_keys keys_read(struct bytes keys, uint64_t length, size_t adapter)
{
    const struct remote_keys none = {.distance = DISTANCE_NODE};
    if (keys.length < 2 || keys.data[0] > UNSPLIT)
        return none;
    size_t chunks = count_chunks(length, keys.data[0]), row = 2 + sizeof(uint32_t) * chunks;
    if (chunks > MAX_KEYS || keys.length - 2 < (adapter + 1) * row)
        return none;
    const uint8_t *entry = keys.data + 2 + adapter * row;
    struct remote_keys found = {
        .distance = MIN(entry[0], DISTANCE_NEVER),
        .shift = keys.data[0],
        .needs_flush = keys.data[1] & FLAG_NEEDS_FLUSH,
        .is_remappable = keys.data[1] & FLAG_IS_REMAPPABLE,
        .is_direct = keys.data[1] & FLAG_IS_DIRECT,
        .has_buffers = keys.data[1] & FLAG_HAS_BUFFERS,
        .rkeys = entry[1] ? entry + 2 : NULL,
    };
    if (keys.data[1] & FLAG_HAS_TRAILER)
        read_trailer(keys, adapter, &found);
    return found;
}

/* One region of `fresh_keys`: a key for each chunk, and then that of its flush source. */
struct fresh_region {
    uint64_t address;
    struct bytes rkeys;
};

void fresh_keys_write(struct verbs *verbs, size_t adapter, struct writer *blob)
{
    uint32_t reopened_at = verbs->adapters[adapter].reopened_at;
    struct writer table = {0};
    pthread_mutex_lock(&verbs->lock);
    if (reopened_at)
        LIST_EACH (registration, &verbs->registrations, struct registration, node) {
            const struct memory *memory = registration->memory;
            struct offered offered = offered_on(verbs, registration, adapter);
            size_t size = (registration->chunk_count + 1) * sizeof(uint32_t);
            if (!offered.chunks || !(memory->access & (PYXFER_REMOTE_READ | PYXFER_REMOTE_WRITE)) ||
                table.length + size > MAX_FRESH_BYTES)
                continue;
            put_u64(&table, (uintptr_t)memory->address);
            put_u32(&table, (uint32_t)size);
            for (size_t i = 0; i < registration->chunk_count; i++)
                put_u32(&table, offered.chunks[i].rkey);
            put_u32(&table, offered.flush_key);
        }
    pthread_mutex_unlock(&verbs->lock);
    put_u32(blob, reopened_at);
    put_bytes(blob, writer_bytes(&table));
    blob->failed |= table.failed;
    writer_free(&table);
}

static int by_address(const void *first, const void *second)
{
    const struct fresh_region *a = first, *b = second;
    return (a->address > b->address) - (a->address < b->address);
}

pyxfer_status fresh_keys_read(struct reader *in, struct fresh_keys *fresh, struct error *error)
{
    fresh->reopened_at = get_u32(in);
    struct bytes sent = get_bytes(in);
    put_raw(&fresh->table, sent.data, sent.length);
    struct reader table = reader_of(writer_bytes(&fresh->table));
    while (table.rest.length && !table.failed) {
        struct fresh_region region = {.address = get_u64(&table)};
        region.rkeys = get_bytes(&table);
        put_raw(&fresh->regions, &region, sizeof region);
    }
    if (fresh->table.failed || fresh->regions.failed)
        return error_no_memory(error);
    if (in->failed || table.failed)
        return error_set(error, PYXFER_INVALID, "the peer's RDMA keys are malformed");
    if (fresh->regions.length)
        qsort(fresh->regions.data, fresh->regions.length / sizeof(struct fresh_region),
              sizeof(struct fresh_region), by_address);
    return PYXFER_OK;
}

void fresh_keys_apply(const struct fresh_keys *fresh, const struct remote_memory *remote,
                      struct remote_keys *keys)
{
    if (keys->reopenings >= fresh->reopened_at || !keys->rkeys)
        return;
    const struct fresh_region *found = NULL;
    if (fresh->regions.length)
        found = bsearch(&(struct fresh_region){.address = remote->address}, fresh->regions.data,
                        fresh->regions.length / sizeof *found, sizeof *found, by_address);
    size_t size = count_chunks(remote->length, keys->shift) * sizeof(uint32_t);
    keys->rkeys = NULL;
    if (!found || found->rkeys.length != size + sizeof(uint32_t))
        return;
    struct reader in = reader_of(found->rkeys);
    keys->rkeys = reader_take(&in, size);
    keys->flush_source.rkey = get_u32(&in);
}
