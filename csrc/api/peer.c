/* The exported functions on peers. */
#include "api/call.h"
#include "base/text.h"
#include "core/session.h"

#include <inttypes.h>

static pyxfer_engine *engine_of(const pyxfer_peer *peer)
{
    return peer ? peer->engine : NULL;
}

pyxfer_status pyxfer_connect(pyxfer_engine *engine, const char *address, const char *name,
                             pyxfer_peer **peer)
{
    CALL_REQUIRE(engine, address);
    CALL_REQUIRE(engine, peer);
    if (call_check_name(name))
        return PYXFER_LIMIT;
    return peer_open(engine, address, name ? name : "", peer, call_error());
}

pyxfer_status pyxfer_peer_set_address(pyxfer_peer *peer, const char *address)
{
    CALL_REQUIRE(engine_of(peer), address);
    return peer_move(peer, address, call_error());
}

pyxfer_status pyxfer_peer_describe(pyxfer_peer *peer, pyxfer_peer_info *info)
{
    CALL_REQUIRE(engine_of(peer), info);
    engine_lock(peer->engine);
    pyxfer_peer_info ours = {.generation = peer->identity.generation,
                             .connected = peer->session && peer->session->state == SESSION_OPEN,
                             .wire_version = peer->identity.wire_version};
    text_copy(ours.name, sizeof ours.name, peer->identity.name);
    text_copy(ours.transport, sizeof ours.transport,
              peer->slot == CONTROL_SLOT ? "" : slot_name(peer->slot));
    text_copy(ours.reason, sizeof ours.reason, peer->reason);
    engine_unlock(peer->engine);
    return call_write_struct(info, &ours, sizeof ours);
}

/* By name or, if that is NULL, from an address on. */
static pyxfer_status describe_region(const pyxfer_peer *peer, const char *name, uint64_t address,
                                     pyxfer_region_info *info)
{
    if (peer_check_open(peer, call_error()))
        return PYXFER_CLOSED;
    if (!peer->session || peer->session->state != SESSION_OPEN)
        return error_set(call_error(), PYXFER_NOT_FOUND,
                         "%s is not connected, so its regions are unknown", peer->address);
    const struct region_table *table = &peer->session->regions;
    const struct region *region = name ? table_find_name(table, name) : table_next(table, address);
    if (region)
        return call_describe_region(region, &region->remote.place, info);
    if (name)
        return error_set(call_error(), PYXFER_NOT_FOUND,
                         "%s has opened no region called '%.200s' to peers", peer->address, name);
    return error_set(call_error(), PYXFER_NOT_FOUND,
                     "%s has opened no region from 0x%" PRIx64 " on", peer->address, address);
}

pyxfer_status pyxfer_peer_find_region(pyxfer_peer *peer, const char *name, pyxfer_region_info *info)
{
    CALL_REQUIRE(engine_of(peer), name);
    engine_lock(peer->engine);
    pyxfer_status status = describe_region(peer, name, 0, info);
    engine_unlock(peer->engine);
    return status;
}

pyxfer_status pyxfer_peer_next_region(pyxfer_peer *peer, uint64_t address, pyxfer_region_info *info)
{
    CALL_REQUIRE(engine_of(peer), info);
    engine_lock(peer->engine);
    pyxfer_status status = describe_region(peer, NULL, address, info);
    engine_unlock(peer->engine);
    return status;
}

void pyxfer_peer_close(pyxfer_peer *peer)
{
    if (peer && !call_is_inherited(peer->engine))
        peer_close(peer);
}

void pyxfer_peer_free(pyxfer_peer *peer)
{
    if (peer && !call_is_inherited(peer->engine))
        peer_free(peer);
}

pyxfer_status pyxfer_disconnect(pyxfer_engine *engine, const char *name)
{
    CALL_REQUIRE(engine, name);
    engine_lock(engine);
    pyxfer_status status = engine_check_open(engine, call_error());
    if (!status)
        status =
            *name ? peers_disconnect(engine, name, call_error()) : call_invalid("name is empty");
    engine_unlock(engine);
    return status;
}
