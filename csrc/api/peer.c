/* The exported functions on peers. */
#include "api/call.h"

static pyxfer_status connect_on(struct peer_terms terms, pyxfer_engine *engine, const char *address,
                                pyxfer_peer **peer)
{
    CALL_REQUIRE(engine, address);
    CALL_REQUIRE(engine, peer);
    if (call_check_name(terms.name))
        return PYXFER_LIMIT;
    pyxfer_status status = peer_open(engine->initiator, address, terms, peer, call_error());
    engine->references += !status;
    return status;
}

pyxfer_status pyxfer_connect(pyxfer_engine *engine, const char *address, const char *name,
                             pyxfer_peer **peer)
{
    return connect_on((struct peer_terms){.name = name ? name : ""}, engine, address, peer);
}

pyxfer_status pyxfer_connect_exactly(pyxfer_engine *engine, const char *address,
                                     uint64_t generation, const char *secret, pyxfer_peer **peer)
{
    return connect_on((struct peer_terms){"", generation, secret}, engine, address, peer);
}

pyxfer_status pyxfer_peer_set_address(pyxfer_peer *peer, const char *address)
{
    CALL_REQUIRE(call_engine_of_peer(peer), address);
    return peer_set_address(peer, address, call_error());
}

pyxfer_status pyxfer_peer_describe(pyxfer_peer *peer, pyxfer_peer_info *info)
{
    CALL_REQUIRE(call_engine_of_peer(peer), info);
    pyxfer_peer_info ours;
    peer_describe(peer, &ours);
    return call_write_struct(info, &ours, sizeof ours);
}

/* By name or, if that is NULL, the first after a cursor. */
static pyxfer_status describe_region(pyxfer_peer *peer, const char *name,
                                     struct region_cursor after, pyxfer_region_info *info)
{
    struct region *region = NULL;
    pyxfer_status status = peer_find_region(peer, name, after, &region, call_error());
    if (!status)
        status = call_describe_region(region, &region->remote.location, info);
    region_release(region);
    return status;
}

pyxfer_status pyxfer_peer_find_region(pyxfer_peer *peer, const char *name, pyxfer_region_info *info)
{
    CALL_REQUIRE(call_engine_of_peer(peer), name);
    return describe_region(peer, name, (struct region_cursor){0}, info);
}

pyxfer_status pyxfer_peer_next_region(pyxfer_peer *peer, uint64_t address, pyxfer_region_info *info)
{
    CALL_REQUIRE(call_engine_of_peer(peer), info);
    bool goes_on = call_struct_size(info) >= offsetof(pyxfer_region_info, length) && info->key &&
                   address && info->address == address - 1;
    struct region_cursor after = {address - goes_on, goes_on ? info->key : 0};
    return describe_region(peer, NULL, after, info);
}

pyxfer_status pyxfer_peer_rest(pyxfer_peer *peer)
{
    CALL_REQUIRE(call_engine_of_peer(peer), peer);
    peer_rest(peer);
    return PYXFER_OK;
}

void pyxfer_peer_close(pyxfer_peer *peer)
{
    if (!call_is_refused(call_engine_of_peer(peer)))
        peer_close(peer);
}

void pyxfer_peer_free(pyxfer_peer *peer)
{
    pyxfer_engine *engine = call_engine_of_peer(peer);
    if (call_is_refused(engine))
        return;
    peer_close(peer);
    peer_release(peer);
    engine_release(engine);
}

pyxfer_status pyxfer_disconnect(pyxfer_engine *engine, const char *name)
{
    CALL_REQUIRE(engine, name);
    return *name ? engine_disconnect(engine, name, call_error()) : call_invalid("name is empty");
}
