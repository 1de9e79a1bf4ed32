/* Registers each GPU's buffers with the NICs, and writes from one to a peer's. */
#include "transport/verbs/connection.h"

#include "base/text.h"
#include "memory/cuda/buffers.h"

#include <stdlib.h>
#include <string.h>

#define PARTS 3

struct buffer_set {
    struct buffer_set *next;
    struct location location;
    struct gpu_buffers *buffers; /* NULL if the GPU has none */
    char route[1024];            /* or why not */
};

static struct memory *part_of(struct gpu_buffers *buffers, size_t index)
{
    return (struct memory *[PARTS]){&buffers->outgoing.memory, &buffers->incoming.memory,
                                    &buffers->readable}[index];
}

static const struct registration *registration_of(const struct verbs *verbs,
                                                  const struct memory *memory)
{
    return memory->registrations[verbs->transport.context.transport_index];
}

static uint64_t adapters_of(const struct verbs *verbs, const struct buffer_set *set)
{
    uint64_t adapters = set && set->buffers ? UINT64_MAX : 0;
    for (size_t i = 0; i < PARTS && adapters; i++)
        adapters &= registration_of(verbs, part_of(set->buffers, i))->adapters;
    return adapters;
}

static struct buffer_set *find_set(const struct verbs *verbs, const uint8_t *uuid)
{
    struct buffer_set *set = verbs->buffer_sets;
    while (set && memcmp(set->location.uuid, uuid, sizeof set->location.uuid) != 0)
        set = set->next;
    return set;
}

static void close_set(struct verbs *verbs, struct buffer_set *set)
{
    if (!set->buffers)
        return;
    for (size_t i = 0; i < PARTS; i++)
        region_deregister(&verbs->transport, part_of(set->buffers, i), NULL);
    gpu_buffers_close(set->buffers);
    set->buffers = NULL;
}

/* Sets `error` even on success, to how the NICs reach them. */
static bool register_set(struct verbs *verbs, struct buffer_set *set, struct error *error)
{
    for (size_t i = 0; i < PARTS; i++) {
        struct memory *memory = part_of(set->buffers, i);
        if (region_register_own(verbs, memory, error))
            return false;
        const struct registration *registration = registration_of(verbs, memory);
        error_set(error, PYXFER_OK, "%s", registration->description);
        if (!registration->adapters)
            return false;
    }
    return true;
}

/* A write has one key at each end. */
static bool would_be_split(const struct verbs *verbs, uint64_t length)
{
    for (size_t i = 0; i < verbs->adapter_count; i++)
        if (verbs->adapters[i].limits.max_mr_size - 1 < length - 1)
            return true;
    return false;
}

static void open_set(struct verbs *verbs, struct buffer_set *set)
{
    size_t count = (size_t)verbs->transport.context.settings->rdma_gpu_buffers;
    struct error why = {PYXFER_OK, "the setting `rdma_gpu_buffers` is 0"};
    if (region_is_to_be_staged(verbs))
        error_set(&why, PYXFER_OK, "the setting `rdma_gpu_route` asks for staging");
    else if (count && would_be_split(verbs, count * GPU_BUFFER_STRIDE))
        error_set(&why, PYXFER_OK, "a NIC cannot register so much at once: see `rdma_gpu_buffers`");
    else if (count)
        set->buffers = gpu_buffers_open(&set->location, count, &why);
    if (set->buffers && !register_set(verbs, set, &why))
        close_set(verbs, set);
    text_copy(set->route, sizeof set->route, why.message);
}

/* A read from host memory takes another way through PCIe than the writes to a GPU. */
static void lend_flush_source(struct verbs *verbs, const struct memory *memory)
{
    const struct buffer_set *set = find_set(verbs, memory->location.uuid);
    struct registration *registration =
        memory->registrations[verbs->transport.context.transport_index];
    if (!registration->flush_source || !set || !set->buffers ||
        registration->adapters & ~adapters_of(verbs, set))
        return;
    pthread_mutex_lock(&verbs->lock);
    registration->gpu_flush_source = &set->buffers->readable;
    pthread_mutex_unlock(&verbs->lock);
}

void buffers_prepare(struct verbs *verbs, const struct memory *memory)
{
    pthread_mutex_lock(&verbs->preparing);
    struct buffer_set *set = find_set(verbs, memory->location.uuid) ? NULL : calloc(1, sizeof *set);
    if (set) {
        set->location = memory->location;
        open_set(verbs, set);
        set->next = verbs->buffer_sets;
        verbs->buffer_sets = set;
    }
    pthread_mutex_unlock(&verbs->preparing);
    lend_flush_source(verbs, memory);
    /* Where the region is refused too, that has been warned of. */
    if (set && !set->buffers && registration_of(verbs, memory)->adapters &&
        verbs->transport.context.settings->rdma_gpu_buffers)
        log_write(verbs->transport.context.log, LOG_WARNING,
                  "RDMA has no buffers on GPU %s, so small pieces move slowly: %s",
                  set->location.pci, set->route);
}

void buffers_close(struct verbs *verbs)
{
    for (struct buffer_set *set; (set = verbs->buffer_sets); free(set)) {
        verbs->buffer_sets = set->next;
        close_set(verbs, set);
    }
}

void buffers_report(const struct verbs *verbs, struct json *json)
{
    json_begin_array(json, "gpu_buffers");
    for (const struct buffer_set *set = verbs->buffer_sets; set; set = set->next) {
        json_begin_object(json, NULL);
        json_text(json, "pci", set->location.pci);
        json_uint(json, "bytes", set->buffers ? 2 * set->buffers->incoming.memory.length : 0);
        json_text(json, "route", set->buffers ? set->route : NULL);
        json_text(json, "reason", set->buffers ? NULL : set->route);
        json_end_object(json);
    }
    json_end_array(json);
}

uint64_t buffers_adapters(const struct verbs *verbs, const struct location *location)
{
    return location->kind == PYXFER_HOST_MEMORY
               ? 0
               : adapters_of(verbs, find_set(verbs, location->uuid));
}

struct gpu_buffers *buffers_find(struct connection *base, const uint8_t *gpu)
{
    const struct verbs_connection *connection = connection_of(base);
    const struct buffer_set *set = find_set(connection->verbs, gpu);
    bool works = connection->is_extended && connection_max_message(connection) >= GPU_BUFFER_BYTES;
    return works && adapters_of(connection->verbs, set) >> connection->local.adapter & 1
               ? set->buffers
               : NULL;
}

/* The NIC keeps these while it has a connection. */
static const struct chunk *chunk_of(const struct verbs_connection *connection,
                                    const struct memory *memory)
{
    return region_chunks(connection->verbs, memory, connection->local.adapter);
}

struct buffer_keys buffers_describe(struct connection *base, const struct gpu_buffers *buffers,
                                    const char *address)
{
    const struct verbs_connection *connection = connection_of(base);
    return (struct buffer_keys){
        .address = (uintptr_t)address,
        .key = chunk_of(connection, &buffers->incoming.memory)->rkey,
        .readable_address = (uintptr_t)buffers->readable.address,
        .readable_key = chunk_of(connection, &buffers->readable)->rkey,
    };
}

int buffers_write(struct connection *base, const struct gpu_buffers *buffers, struct iovec from,
                  const struct buffer_keys *to, uint32_t *ticket)
{
    struct verbs_connection *connection = connection_of(base);
    struct ibv_sge entries[] = {
        {(uintptr_t)from.iov_base, (uint32_t)from.iov_len,
         chunk_of(connection, &buffers->outgoing.memory)->lkey},
        {(uintptr_t)&connection->verbs->flush_bytes->sink, 1, connection->adapter->sink->lkey},
    };
    /* The frame that follows goes to host memory, and could pass the write on its way to the GPU. A
     * read from that GPU cannot. */
    struct ibv_send_wr requests[] = {
        {.next = &requests[1],
         .sg_list = &entries[0],
         .num_sge = 1,
         .opcode = IBV_WR_RDMA_WRITE,
         .wr.rdma = {to->address, to->key}},
        {.sg_list = &entries[1],
         .num_sge = 1,
         .opcode = IBV_WR_RDMA_READ,
         .wr.rdma = {to->readable_address, to->readable_key}},
    };
    if (connection_free_requests(connection) < LENGTH(requests))
        return connection_poll(connection);
    if (connection_post(connection, &requests[1], LENGTH(requests), true))
        return -1;
    *ticket = connection->posted;
    return 1;
}

int buffers_has_written(struct connection *base, uint32_t ticket)
{
    struct verbs_connection *connection = connection_of(base);
    if (!connection_has_retired(connection, ticket) && connection_poll(connection))
        return -1;
    connection->awaited = ticket;
    connection->awaits_buffer = !connection_has_retired(connection, ticket);
    return !connection->awaits_buffer;
}
