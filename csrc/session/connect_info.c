#include "session/connect_info.h"

pyxfer_status connect_info_read(const struct session *session, struct reader *in,
                                struct connect_info *info, struct error *error)
{
    info->rail_id = get_u64(in);
    info->transport = get_transport(in);
    info->blob = get_bytes(in);
    if (in->failed || info->blob.length > MAX_BLOB || info->transport >= MAX_TRANSPORTS ||
        !session->context->transports[info->transport] || !transport_table[info->transport]->answer)
        return wire_violation(error, "malformed details of a connection");
    return PYXFER_OK;
}

pyxfer_status connect_info_deliver(struct session_rail *member, struct bytes blob,
                                   struct error *error)
{
    member->peer_connect_info.length = 0;
    put_raw(&member->peer_connect_info, blob.data, blob.length);
    task_wake(&member->rail->task);
    return member->peer_connect_info.failed ? error_no_memory(error) : PYXFER_OK;
}

struct writer connect_info_take(struct session_rail *member)
{
    domain_lock(member->session->domain);
    struct writer blob = member->peer_connect_info;
    member->peer_connect_info = (struct writer){0};
    domain_unlock(member->session->domain);
    return blob;
}

static void send_ours(struct session_rail *member, const struct writer *blob)
{
    struct session *session = member->session;
    domain_lock(session->domain);
    struct writer *out = session_begin(session, MESSAGE_CONNECT_INFO);
    put_u64(out, member->id);
    put_text(out, transport_name(member->rail->transport));
    put_bytes(out, writer_bytes(blob));
    out->failed |= blob->failed;
    session_send(session);
    domain_unlock(session->domain);
}

static void note_probe_time(struct session_rail *member, int64_t now)
{
    member->set_up_by = member->set_up_by ? member->set_up_by : now + LONGEST_SET_UP;
    int64_t probe_from = MIN(member->rail->connection->probe_from, member->set_up_by);
    if (probe_from == member->probe_from)
        return;
    domain_lock(member->session->domain);
    member->probe_from = probe_from;
    domain_unlock(member->session->domain);
}

int connect_info_exchange(struct session_rail *member)
{
    struct rail *rail = member->rail;
    struct connection *connection = rail->connection;
    if (!connection->ops->write_info || !member->session)
        return 0;
    struct writer blob = {0};
    int result = 0;
    int64_t now = clock_now();
    note_probe_time(member, now);
    if (!member->has_sent_connect_info) {
        result = connection->ops->write_info(connection, &blob);
        if (result > 0)
            send_ours(member, &blob);
        member->has_sent_connect_info = result == INFO_WRITTEN;
        /* Less often as it takes longer, since then there are many. */
        int64_t age = now - (member->set_up_by - LONGEST_SET_UP);
        if (result != INFO_WRITTEN)
            task_poll_by(&rail->task, now + 100 * MICROSECOND + age / 16);
    } else if (rail->is_initiator) {
        blob = connect_info_take(member);
        result = blob.data ? connection->ops->read_info(connection, writer_bytes(&blob)) : 0;
    }
    writer_free(&blob);
    note_probe_time(member, now);
    return result;
}
