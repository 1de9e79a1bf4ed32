#include "engine/registry.h"

#include "base/text.h"
#include "memory/file/disk.h"

/* Files get addresses that no memory has, so that tables, batches and arrivals treat them alike. */
#define FIRST_FILE_ADDRESS (UINT64_C(1) << 60)
#define FILE_ADDRESSES (UINT64_C(1) << 62)

/* Undoes register_memory() for the transports below `end`. */
static pyxfer_status deregister_memory(struct context *context, struct region *region, unsigned end,
                                       struct error *error)
{
    pyxfer_status status = PYXFER_OK;
    if (region->local.file) {
        file_close(region->local.file);
        return PYXFER_OK;
    }
    device_unpin(&region->local);
    for (unsigned index = 0; index < end; index++) {
        struct transport *transport = context->transports[index];
        struct error failure;
        if (transport && transport->ops->deregister_memory &&
            transport->ops->deregister_memory(transport, &region->local, &failure)) {
            *error = failure;
            status = failure.status;
        }
    }
    device_deregister(&region->local);
    return status;
}

/* A copy into memory that is mapped read-only would crash this process. */
static pyxfer_status check_writable(struct region *region, struct error *error)
{
    if (region->access & PYXFER_READ_ONLY || memory_is_writable(region->address, region->length))
        return PYXFER_OK;
    if (region->access & PYXFER_REMOTE_WRITE)
        return error_set(error, PYXFER_DENIED, "the memory is read-only, so peers cannot write it");
    region->local.access = region->access |= PYXFER_READ_ONLY;
    return PYXFER_OK;
}

/* Finds out where the memory lives, and registers it with each transport. */
static pyxfer_status register_memory(struct context *context, struct region *region,
                                     struct error *error)
{
    struct memory *memory = &region->local;
    if (memory_locate(memory->address, memory->length, &memory->location, error) ||
        (memory->location.kind == PYXFER_HOST_MEMORY && check_writable(region, error)))
        return error->status;
    if (memory->location.kind == PYXFER_HOST_MEMORY)
        memory->location.numa_node = (int16_t)host_numa_node(memory->address, memory->length);
    else if (device_register(context->devices, memory, error))
        return error->status;
    for (unsigned index = 0; index < MAX_TRANSPORTS; index++) {
        struct transport *transport = context->transports[index];
        if (transport && transport->ops->register_memory &&
            transport->ops->register_memory(transport, memory, error)) {
            deregister_memory(context, region, index, &(struct error){0});
            return error->status;
        }
    }
    return PYXFER_OK;
}

static void notice_remap(void *argument, struct memory *memory)
{
    struct pyxfer_engine *engine = argument;
    struct region *region = CONTAINER_OF(memory, struct region, local);
    log_write(&engine->context.log, LOG_WARNING,
              "the GPU pages under %s have changed, as in a sleep mode. RDMA copies it through "
              "buffers until it is registered again",
              region_label(region).text);
    target_renew_region(engine->target, region);
}

static void release_pages(void *argument, struct memory *memory)
{
    const struct pyxfer_engine *engine = argument;
    for (unsigned index = 0; index < MAX_TRANSPORTS; index++) {
        struct transport *transport = engine->context.transports[index];
        if (transport && transport->ops->release_pages)
            transport->ops->release_pages(transport, memory);
    }
}

void registry_start(struct pyxfer_engine *engine)
{
    devices_handle_remaps(engine->context.devices,
                          (struct remap_handler){notice_remap, release_pages, engine});
}

static pyxfer_status add(struct pyxfer_engine *engine, struct region *region, struct error *error)
{
    if (register_memory(&engine->context, region, error))
        return error->status;
    pyxfer_status status = target_add_region(engine->target, region, error);
    if (status)
        deregister_memory(&engine->context, region, MAX_TRANSPORTS, &(struct error){0});
    else
        initiator_note_location(engine->initiator, &region->local.location);
    return status;
}

/* No transport registers it, so none can give a peer a key or a reference to it. */
static pyxfer_status add_file(struct pyxfer_engine *engine, const pyxfer_file *given,
                              struct region *region, struct error *error)
{
    struct memory *memory = &region->local;
    if (disk_prepare(engine->context.disk, error) ||
        file_open(&engine->inodes, given, memory, error))
        return error->status;
    region->length = memory->length;
    region->access = memory->access;
    /* With a gap, so that a piece cannot run on into the next. In the end they wrap around. */
    uint64_t room = roundup(memory->length + 1, MIB);
    pyxfer_status status = PYXFER_OVERLAP;
    for (uint64_t tried = 0; status == PYXFER_OVERLAP && tried < FILE_ADDRESSES; tried += room) {
        region->address =
            FIRST_FILE_ADDRESS + atomic_fetch_add(&engine->file_addresses, room) % FILE_ADDRESSES;
        memory->address = (char *)region->address;
        text_copy(memory->file->label, sizeof memory->file->label, region_label(region).text);
        status = target_add_region(engine->target, region, error);
        /* Skip what is in the way in ever larger steps. */
        room = MIN(2 * room, 2 * MAX_FILE_BYTES);
    }
    if (status)
        file_close(memory->file);
    return status;
}

/* `file` is NULL for memory. */
static pyxfer_status add_and_release(struct pyxfer_engine *engine, struct region *region,
                                     const pyxfer_file *file, uint64_t *key, struct error *error)
{
    pyxfer_status status = context_begin_call(&engine->context, error);
    if (!status) {
        if (!(status = file ? add_file(engine, file, region, error) : add(engine, region, error)))
            *key = region->key;
        context_end_call(&engine->context);
    }
    region_release(region);
    return status;
}

pyxfer_status registry_add(struct pyxfer_engine *engine, void *address, uint64_t length,
                           const char *name, uint32_t access, uint64_t *key, struct error *error)
{
    bool may_overlap = access & PYXFER_MAY_OVERLAP;
    access &= ~(uint32_t)PYXFER_MAY_OVERLAP;
    struct region *region = region_new((uintptr_t)address, length, access, name, 0);
    if (!region)
        return error_no_memory(error);
    region->may_overlap = may_overlap;
    region->local = (struct memory){.address = address, .length = length, .access = access};
    return add_and_release(engine, region, NULL, key, error);
}

pyxfer_status registry_add_file(struct pyxfer_engine *engine, const pyxfer_file *file,
                                const char *name, uint32_t access, uint64_t *key,
                                struct error *error)
{
    struct region *region = region_new(0, 0, access, name, 0);
    if (!region)
        return error_no_memory(error);
    region->local.access = access;
    return add_and_release(engine, region, file, key, error);
}

/* Takes the table's reference. */
static pyxfer_status fence(struct pyxfer_engine *engine, struct region *region, uint64_t revocation,
                           struct error *error)
{
    if (region->references > 1)
        initiator_release_regions(engine->initiator);
    /* No later region has a file's address, so without a name it cannot be mistaken for one. */
    if (!region->local.file || *region->name)
        target_await_confirmations(engine->target, revocation);
    use_count_wait(&region->users);
    pyxfer_status status = deregister_memory(&engine->context, region, MAX_TRANSPORTS, error);
    region_release(region);
    return status;
}

/* If another thread got there first, our caller too may free the memory on return. So we wait for
 * the engine to have closed, or for the fences that are under way. */
pyxfer_status registry_remove(struct pyxfer_engine *engine, uint64_t key, struct error *error)
{
    if (context_begin_call(&engine->context, error)) {
        engine_close(engine);
        return error->status;
    }
    engine->unregistering++;
    uint64_t revocation = 0;
    struct region *region = target_remove_region(engine->target, key, &revocation);
    pyxfer_status status =
        region ? fence(engine, region, revocation, error)
               : error_set(error, PYXFER_STALE, "the region is not registered with this engine");
    if (!--engine->unregistering)
        futex_wake(&engine->unregistering);
    for (unsigned others; !region && (others = engine->unregistering);)
        futex_wait(&engine->unregistering, others, NEVER);
    context_end_call(&engine->context);
    return status;
}

void registry_clear(struct pyxfer_engine *engine)
{
    struct context *context = &engine->context;
    for (struct region *region;
         (region = context_next_region(context, (struct region_cursor){0}));) {
        region_release(target_remove_region(engine->target, region->key, &(uint64_t){0}));
        struct error error;
        pyxfer_status status = deregister_memory(context, region, MAX_TRANSPORTS, &error);
        if (status)
            log_write(&context->log, LOG_WARNING, "%s", error.message);
        if (status == PYXFER_STILL_MAPPED)
            engine->still_mapped = error;
        region_release(region);
    }
}
