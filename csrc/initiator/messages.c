#include "initiator/messages.h"

#include "initiator/failover.h"
#include "initiator/route.h"
#include "initiator/transfer.h"
#include "session/connect_info.h"

#include <string.h>

static pyxfer_status receive_region(struct outgoing_session *session, struct reader *in,
                                    struct error *error)
{
    uint64_t key = get_u64(in), address = get_u64(in), length = get_u64(in);
    uint32_t access = get_u32(in);
    struct remote_memory remote = {.address = address, .length = length, .access = access};
    get_raw(in, &remote.location, sizeof remote.location);
    remote.location.pci[sizeof remote.location.pci - 1] = '\0';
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
        unsigned transport = get_transport(&keys);
        struct bytes blob = get_bytes(&keys);
        if (transport < MAX_TRANSPORTS)
            remote.keys[transport] = blob;
    }
    region->key = key;
    region->remote = remote;
    region->may_overlap = session_has(&session->base, FEATURE_OVERLAPS);
    pyxfer_status status =
        keys.failed ? PYXFER_INVALID : table_add(&session->regions, region, error);
    region_release(region);
    if (!status && remote.location.shareable) {
        session->gpu = remote.location;
        route_prepare_gpus(session);
    }
    return status && status != PYXFER_NO_MEMORY ? wire_violation(error, "an impossible region")
                                                : status;
}

static void forget_region(struct outgoing_session *session, uint64_t key)
{
    struct region *region = table_find_key(&session->regions, key);
    if (!region)
        return;
    table_remove(&session->regions, region);
    if (region->references > 1)
        transfers_end_unregistered(session->peer, REMOTE);
    region_release(region);
}

static void receive_revocation(struct outgoing_session *session, enum message_kind kind,
                               struct reader *in)
{
    uint64_t number = get_u64(in), key = get_u64(in);
    struct error why;
    get_outcome(in, &why);
    why.status = PYXFER_REVOKED;
    if (kind == MESSAGE_REVOKE_REGION)
        forget_region(session, key);
    else
        transfers_end_granted(session, key, &why);
    session->revoked = number;
    transfers_confirm_revocations(session);
}

static pyxfer_status receive_connect_info(struct session *session, struct reader *in,
                                          struct error *error)
{
    struct connect_info info;
    if (connect_info_read(session, in, &info, error))
        return error->status;
    struct session_rail *member = session_find_rail(session, info.rail_id);
    return member ? connect_info_deliver(member, info.blob, error) : PYXFER_OK;
}

pyxfer_status initiator_receive_message(struct session_rail *via, enum message_kind kind,
                                        struct reader *in, struct error *error)
{
    struct outgoing_session *session = outgoing_of(via->session);
    switch (kind) {
    case MESSAGE_CONNECT_INFO:
        return receive_connect_info(&session->base, in, error);
    case MESSAGE_REGION:
        return receive_region(session, in, error);
    case MESSAGE_SYNCED:
    case MESSAGE_CLEAR_TO_SEND:
    case MESSAGE_COMMITTED:
    case MESSAGE_REFUSED:
    case MESSAGE_WANT_DESTINATION:
        transfer_receive_answer(session, kind, in);
        return PYXFER_OK;
    case MESSAGE_FENCED: {
        uint64_t id = get_u64(in);
        get_outcome(in, error);
        failover_rail_fenced(session, id, error);
        return PYXFER_OK;
    }
    case MESSAGE_REVOKE_REGION:
    case MESSAGE_REVOKE_GRANT:
        receive_revocation(session, kind, in);
        return PYXFER_OK;
    default:
        return wire_violation(error, "a message that an initiator does not take");
    }
}
