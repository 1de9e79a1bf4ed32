#include "core/registry.h"

#include "core/transfer.h"
#include "core/withdrawal.h"

#include <string.h>

static void announce(struct session *session, const struct region *region)
{
    if (session->outgoing || session->state != SESSION_OPEN || !region_is_public(region))
        return;
    struct writer *out = session_begin(session, MESSAGE_REGION);
    put_u64(out, region->key);
    put_u64(out, region->address);
    put_u64(out, region->length);
    put_u32(out, region->access);
    put_raw(out, &region->local.place, sizeof region->local.place);
    put_text(out, region->name);
    for (unsigned slot = 0; slot < MAX_TRANSPORTS; slot++) {
        struct transport *transport = session->engine->transports[slot];
        struct writer keys = {0};
        if (transport && transport->ops->publish)
            transport->ops->publish(transport, &region->local, &keys);
        if (keys.length) {
            put_text(out, slot_name(slot));
            put_bytes(out, writer_bytes(&keys));
        }
        out->failed |= keys.failed;
        writer_free(&keys);
    }
    session_send(session);
}

void registry_announce_all(struct session *session)
{
    const struct region_table *table = &session->engine->regions;
    for (struct region *region = table_next(table, 0); region;
         region = table_next(table, region->address + region->length))
        announce(session, region);
}

/* Undoes attach() for the transports below `end`. */
static pyxfer_status detach(struct pyxfer_engine *engine, struct region *region, unsigned end,
                            struct error *error)
{
    pyxfer_status status = PYXFER_OK;
    for (unsigned slot = 0; slot < end; slot++) {
        struct transport *transport = engine->transports[slot];
        struct error failure;
        if (transport && transport->ops->detach &&
            transport->ops->detach(transport, &region->local, &failure)) {
            *error = failure;
            status = failure.status;
        }
    }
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

static pyxfer_status attach(struct pyxfer_engine *engine, struct region *region,
                            struct error *error)
{
    struct memory *memory = &region->local;
    if (memory_locate(memory->address, memory->length, &memory->place, error) ||
        (memory->place.kind == PYXFER_HOST_MEMORY && check_writable(region, error)))
        return error->status;
    if (memory->place.kind == PYXFER_HOST_MEMORY)
        memory->place.numa_node = (int16_t)host_numa_node(memory->address, memory->length);
    else if (device_prepare(engine->devices, &memory->place, error))
        return error->status;
    else
        device_admit(memory);
    for (unsigned slot = 0; slot < MAX_TRANSPORTS; slot++) {
        struct transport *transport = engine->transports[slot];
        if (transport && transport->ops->attach &&
            transport->ops->attach(transport, memory, error)) {
            detach(engine, region, slot, &(struct error){0});
            return error->status;
        }
    }
    return PYXFER_OK;
}

static pyxfer_status publish(struct pyxfer_engine *engine, struct region *region,
                             struct error *error)
{
    engine_lock(engine);
    region->key = ++engine->last_serial;
    pyxfer_status status = table_add(&engine->regions, region, error);
    if (!status)
        LIST_EACH (session, &engine->sessions, struct session, node)
            announce(session, region);
    engine_unlock(engine);
    if (status)
        detach(engine, region, MAX_TRANSPORTS, &(struct error){0});
    return status;
}

pyxfer_status registry_add(struct pyxfer_engine *engine, void *address, uint64_t length,
                           const char *name, uint32_t access, uint64_t *key, struct error *error)
{
    struct region *region = region_new((uintptr_t)address, length, access, name, 0);
    if (!region)
        return error_no_memory(error);
    region->local = (struct memory){.address = address, .length = length, .access = access};
    pyxfer_status status = engine_begin_slow_call(engine, error);
    if (!status) {
        if (!(status = attach(engine, region, error)) && !(status = publish(engine, region, error)))
            *key = region->key;
        engine_end_slow_call(engine);
    }
    region_release(region);
    return status;
}

static bool is_in_use(const struct pyxfer_engine *engine, const struct region *region,
                      uint64_t withdrawal)
{
    LIST_EACH (transfer, &engine->draining, struct transfer, node)
        if (batch_withdrawn_region(&transfer->batch, LOCAL))
            return true;
    /* The fence needs no answer. But an initiator that has answered cannot mistake the next region
     * at this address for this one, and has not lost its rails to a key that no longer works. */
    LIST_EACH (session, &engine->sessions, struct session, node)
        if (!session->outgoing && withdrawal_is_awaited(session, withdrawal))
            return true;
    return !gate_is_drained(&region->gate);
}

static void withdraw(struct pyxfer_engine *engine, struct region *region)
{
    table_withdraw(&engine->regions, region);
    if (region->references > 1)
        LIST_EACH (peer, &engine->peers, struct pyxfer_peer, node)
            peer_end_withdrawn(peer, LOCAL);
    uint64_t last = 0;
    LIST_EACH (session, &engine->sessions, struct session, node)
        if (!session->outgoing && session->state == SESSION_OPEN && region_is_public(region))
            last = withdrawal_send(session, MESSAGE_WITHDRAW_REGION, region->key, NULL);
    engine->withdrawing++;
    while (is_in_use(engine, region, last))
        engine_wait(engine, NEVER);
    engine->withdrawing--;
    engine_announce(engine);
}

pyxfer_status registry_remove(struct pyxfer_engine *engine, uint64_t key, struct error *error)
{
    /* If another thread got there first, our caller too may free the memory on return. */
    if (engine_begin_slow_call(engine, error)) {
        engine_close(engine);
        return error->status;
    }
    engine_lock(engine);
    struct region *region = table_find_key(&engine->regions, key);
    if (region)
        withdraw(engine, region);
    while (!region && engine->withdrawing)
        engine_wait(engine, NEVER);
    engine_unlock(engine);
    pyxfer_status status =
        region ? detach(engine, region, MAX_TRANSPORTS, error)
               : error_set(error, PYXFER_STALE, "the region is not registered with this engine");
    region_release(region);
    engine_end_slow_call(engine);
    return status;
}

void registry_clear(struct pyxfer_engine *engine)
{
    for (;;) {
        engine_lock(engine);
        struct region *region = table_next(&engine->regions, 0);
        if (region)
            table_withdraw(&engine->regions, region);
        engine_unlock(engine);
        if (!region)
            return;
        struct error error;
        pyxfer_status status = detach(engine, region, MAX_TRANSPORTS, &error);
        if (status)
            log_write(&engine->log, LOG_WARNING, "%s", error.message);
        if (status == PYXFER_STILL_MAPPED)
            engine->still_mapped = error;
        region_release(region);
    }
}

pyxfer_status registry_learn(struct session *session, struct reader *in, struct error *error)
{
    uint64_t key = get_u64(in), address = get_u64(in), length = get_u64(in);
    uint32_t access = get_u32(in);
    struct remote_memory remote = {.address = address, .length = length};
    get_raw(in, &remote.place, sizeof remote.place);
    remote.place.pci[sizeof remote.place.pci - 1] = '\0';
    char name[NAME_SIZE];
    get_text(in, name, sizeof name);
    if (in->failed || !key || !length || length >= UINT64_MAX - address ||
        in->rest.length > MAX_TRANSPORTS * (MAX_BLOB + KIB))
        return wire_violation(error, "a malformed region");

    struct region *region = region_new(address, length, access, name, in->rest.length);
    if (!region)
        return error_no_memory(error);
    struct reader keys = reader_of((struct bytes){
        memcpy(region->tail + strlen(name) + 1, in->rest.data, in->rest.length), in->rest.length});
    while (keys.rest.length && !keys.failed) {
        unsigned slot = get_slot(&keys);
        struct bytes blob = get_bytes(&keys);
        if (slot < MAX_TRANSPORTS)
            remote.keys[slot] = blob;
    }
    region->key = key;
    region->remote = remote;
    pyxfer_status status =
        keys.failed ? PYXFER_INVALID : table_add(&session->regions, region, error);
    region_release(region);
    return status && status != PYXFER_NO_MEMORY ? wire_violation(error, "an impossible region")
                                                : status;
}

void registry_forget(struct session *session, uint64_t key)
{
    struct region *region = table_find_key(&session->regions, key);
    if (!region)
        return;
    table_withdraw(&session->regions, region);
    if (region->references > 1)
        peer_end_withdrawn(session->peer, REMOTE);
    region_release(region);
}
