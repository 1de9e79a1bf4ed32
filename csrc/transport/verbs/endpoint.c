/* The two ends of a connection tell each other of their queue pairs, in the core's messages. */
#include "transport/verbs/connection.h"

#include "base/clock.h"
#include "base/text.h"

#include <stdio.h>

/* Connecting is firmware work as well, and waits in the same line as making the queue pair did. */
#define CONNECTING_FACTOR 3
#define PROGRESS_BYTES sizeof(uint32_t)

void put_gid(struct writer *writer, const struct gid *gid)
{
    put_raw(writer, gid->address, sizeof gid->address);
    put_u8(writer, gid->kind);
    put_u8(writer, gid->index);
    put_u8(writer, gid->shared);
}

struct gid get_gid(struct reader *reader)
{
    struct gid gid = {0};
    get_raw(reader, gid.address, sizeof gid.address);
    gid.kind = get_u8(reader);
    gid.index = get_u8(reader);
    gid.shared = get_u8(reader);
    reader->failed |= gid.kind >= GID_KINDS;
    return gid;
}

static void describe(struct verbs_connection *connection)
{
    const struct endpoint *local = &connection->local, *remote = &connection->remote;
    char here[GID_TEXT_SIZE], there[GID_TEXT_SIZE], more[32], *detail = connection->base.detail;
    size_t size = sizeof connection->base.detail;
    if (local->gid.kind == GID_INFINIBAND)
        snprintf(detail, size, "LID %u to LID %u", local->lid, remote->lid);
    else
        snprintf(detail, size, "GID %u (%s) to GID %u (%s)", local->gid.index,
                 gid_text(&local->gid, here), remote->gid.index, gid_text(&remote->gid, there));
    snprintf(more, sizeof more, "MTU %u", mtu_bytes(connection->attributes.path_mtu));
    if (connection->attributes.path_mtu)
        text_append(detail, size, ", ", more);
    snprintf(more, sizeof more, "pkey %#06x", local->pkey.value);
    if (local->pkey.value && local->pkey.value != UINT16_MAX)
        text_append(detail, size, ", ", more);
    text_copy(connection->base.remote_name, MAX_END_NAME, remote->name);
}

static void probe_after(struct verbs_connection *connection, int64_t making_time)
{
    connection->base.probe_from = clock_now() + CONNECTING_FACTOR * making_time;
}

/* The NIC and the GID that the reader is to use, and then the writer's endpoint. */
static void put_endpoint(struct verbs_connection *connection, struct writer *blob)
{
    const struct endpoint *local = &connection->local;
    put_u8(blob, connection->remote.adapter);
    put_gid(blob, &connection->remote.gid);
    put_text(blob, local->name);
    put_u8(blob, local->adapter);
    put_gid(blob, &local->gid);
    put_u16(blob, local->lid);
    put_u8(blob, local->needs_grh);
    put_u8(blob, local->mtu);
    put_u8(blob, local->read_depth);
    put_u32(blob, local->max_message);
    put_u32(blob, local->qp_number);
    put_u32(blob, local->psn);
    put_u32(blob, local->ring_key);
    put_u64(blob, local->ring_address);
    if (!connection->is_extended)
        return;
    put_u32(blob, local->ring_bytes);
    put_u16(blob, local->pkey.value);
    if (!connection->connects)
        fresh_keys_write(connection->verbs, local->adapter, blob);
}

static int endpoint_write(struct connection *base, struct writer *blob)
{
    struct verbs_connection *connection = connection_of(base);
    pthread_mutex_lock(&connection->verbs->setup.lock);
    bool is_made = connection->is_made, is_connected = connection->is_connected;
    pthread_mutex_unlock(&connection->verbs->setup.lock);
    if (connection_check(connection))
        return -1;
    if (!is_made)
        return INFO_PENDING;
    /* From here on a delay may be the network's, which the connector needs to know. */
    if (!connection->connects && !is_connected) {
        if (connection->has_told_progress)
            return INFO_PENDING;
        connection->has_told_progress = true;
        if (!connection->is_extended)
            return INFO_PENDING;
        put_u32(blob, (uint32_t)MIN(connection->making_time / MICROSECOND, UINT32_MAX));
        return INFO_PARTLY_WRITTEN;
    }
    connection->is_usable = true;
    describe(connection);
    put_endpoint(connection, blob);
    if (connection->connects && !connection->is_extended)
        probe_after(connection, connection->making_time);
    return INFO_WRITTEN;
}

/* Leaves `blob` at what only an answer has. `remote->ring_bytes` stays 0 without the extensions. */
static pyxfer_status get_endpoint(const struct verbs *verbs, struct reader *blob,
                                  struct endpoint *wanted, struct endpoint *remote,
                                  struct error *error)
{
    *wanted = (struct endpoint){.adapter = get_u8(blob), .mtu = IBV_MTU_4096};
    wanted->gid = get_gid(blob);
    *remote = (struct endpoint){0};
    get_text(blob, remote->name, sizeof remote->name);
    remote->adapter = get_u8(blob);
    remote->gid = get_gid(blob);
    remote->lid = get_u16(blob);
    remote->needs_grh = get_u8(blob);
    remote->mtu = get_u8(blob);
    remote->read_depth = get_u8(blob);
    remote->max_message = get_u32(blob);
    remote->qp_number = get_u32(blob);
    remote->psn = get_u32(blob) & PSN_MASK;
    remote->ring_key = get_u32(blob);
    remote->ring_address = get_u64(blob);
    if (blob->rest.length) {
        uint32_t size = remote->ring_bytes = get_u32(blob);
        remote->pkey.value = get_u16(blob);
        blob->failed |= size < SMALL_RING_BYTES || size > FULL_RING_BYTES || size & (size - 1);
    }
    if (blob->failed || wanted->adapter >= verbs->adapter_count || remote->mtu < IBV_MTU_256 ||
        remote->mtu > IBV_MTU_4096 || remote->max_message < mtu_bytes(remote->mtu))
        return error_set(error, PYXFER_INVALID, "the peer's RDMA endpoint is malformed");
    return PYXFER_OK;
}

static int endpoint_read_answer(struct connection *base, struct bytes blob)
{
    struct verbs_connection *connection = connection_of(base);
    struct reader in = reader_of(blob);
    if (connection->is_extended && blob.length == PROGRESS_BYTES) {
        probe_after(connection, get_u32(&in) * MICROSECOND);
        return 0;
    }
    struct endpoint wanted, remote;
    if (get_endpoint(connection->verbs, &in, &wanted, &remote, &base->error))
        return -1;
    if (connection->attributes.path_mtu || remote.adapter != connection->remote.adapter ||
        !remote.ring_bytes == connection->is_extended) {
        error_set(&base->error, PYXFER_INVALID, "the peer answered twice, or not as it was asked");
        return -1;
    }
    if (connection->is_extended && fresh_keys_read(&in, &connection->fresh_keys, &base->error))
        return -1;
    connection->remote = remote;
    queue_pair_agree(connection);
    describe(connection);
    probe_after(connection, connection->making_time);
    connection_advance(connection, true);
    return 0;
}

static const struct connection_ops verbs_connection_ops = {
    .send = stream_send,
    .receive = stream_receive,
    .flush = stream_flush,
    .sleep = stream_sleep,
    .wake = stream_wake,
    .sample = stream_sample,
    .close = connection_close,
    .close_later = connection_close_later,
    .write_info = endpoint_write,
    .read_info = endpoint_read_answer,
    .post = slices_post,
    .reap = slices_reap,
    .find_buffers = buffers_find,
    .describe_buffer = buffers_describe,
    .write_buffer = buffers_write,
    .has_written = buffers_has_written,
};

pyxfer_status connection_start(struct verbs *verbs, const struct endpoint *local,
                               const struct endpoint *remote, bool is_extended,
                               struct connection **base, struct error *error)
{
    struct verbs_connection *connection = connection_new(verbs, local, is_extended, error);
    if (!connection)
        return error->status;
    connection->base.ops = &verbs_connection_ops;
    connection->connects = true;
    connection->posted = connection->signalled = 1; /* the probe */
    connection->remote = *remote;
    describe(connection);
    connection_advance(connection, false);
    *base = &connection->base;
    return PYXFER_OK;
}

/* The connector chose from our offer. If that GID has gone since, take the best that fits. */
static pyxfer_status choose_gid(struct verbs *verbs, struct endpoint *local,
                                const struct endpoint *remote, struct error *error)
{
    const struct adapter *adapter = &verbs->adapters[local->adapter];
    struct gid gids[MAX_CANDIDATES];
    const struct gid *gid = NULL;
    size_t count = adapter_gids(verbs, adapter, gids);
    for (size_t i = 0; i < count; i++)
        if (gid_compatible(&gids[i], &remote->gid) && (!gid || gid_equal(&gids[i], &local->gid)))
            gid = &gids[i];
    if (!gid)
        return error_set(error, PYXFER_NO_PATH, "%s no longer has a GID of the kind %s",
                         adapter->nic->name, gid_kind_name(&remote->gid));
    local->gid = *gid;
    return PYXFER_OK;
}

/* A connector that names no partition uses the first entry of its table, or the one that is set. */
static pyxfer_status choose_pkey(struct verbs *verbs, struct endpoint *local, uint16_t theirs,
                                 struct error *error)
{
    const struct adapter *adapter = &verbs->adapters[local->adapter];
    struct pkey pkeys[MAX_PKEYS];
    size_t count = adapter_pkeys(verbs, adapter, pkeys), found = 0;
    while (found < count && (theirs ? pkey_partition(pkeys[found].value) != pkey_partition(theirs)
                                    : pkeys[found].index))
        found++;
    local->pkey = pkeys[found < count ? found : 0];
    if (!theirs || !local->pkey.value ||
        (found < count && pkey_is_full(theirs | local->pkey.value)))
        return PYXFER_OK;
    return error_set(error, PYXFER_NO_PATH,
                     "%s %s the partition %#06x: check the subnet manager's pkeys, and the setting "
                     "`rdma_pkey_index`",
                     adapter->nic->name,
                     found < count ? "and its peer are both limited members of" : "is not using",
                     pkey_partition(theirs));
}

pyxfer_status connection_answer(struct transport *transport, struct bytes blob,
                                struct connection **base, struct error *error)
{
    struct verbs *verbs = verbs_of(transport);
    struct reader in = reader_of(blob);
    struct endpoint local, remote;
    if (get_endpoint(verbs, &in, &local, &remote, error) ||
        choose_gid(verbs, &local, &remote, error) ||
        choose_pkey(verbs, &local, remote.pkey.value, error))
        return error->status;
    local.ring_bytes = remote.ring_bytes ? remote.ring_bytes : FULL_RING_BYTES;
    struct verbs_connection *connection = connection_new(verbs, &local, remote.ring_bytes, error);
    if (!connection)
        return error->status;
    if (!connection->is_extended && connection->adapter->reopened_at) {
        error_set(error, PYXFER_NO_PATH,
                  "%s has been reset, and this peer's release cannot learn its new keys",
                  connection->local.name);
        connection_close_later(&connection->base, NULL, NULL);
        return error->status;
    }
    connection->base.ops = &verbs_connection_ops;
    connection->remote = remote;
    describe(connection);
    connection_advance(connection, true);
    *base = &connection->base;
    return PYXFER_OK;
}
