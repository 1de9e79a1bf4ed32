#include "session/session.h"

#include "session/liveness.h"
#include "session/stall.h"

#define MAX_BACKLOG_BYTES (256 * MIB)
#define BACKLOG_BYTES_PER_REGION (2 * KIB)
/* Acknowledge messages after this many bytes, rather than at the next heartbeat. */
#define UNACKNOWLEDGED_BYTES (256 * KIB)
#define MAX_HEARTBEAT_PADDING (64 * KIB)

static void destroy(struct session *session)
{
    struct domain *domain = session->domain;
    list_remove(&session->node);
    writer_free(&session->channel.log);
    session->ops->destroy(session);
    domain_broadcast(domain);
    domain_release(domain);
}

static void timer_fired(struct timer *timer)
{
    struct session *session = CONTAINER_OF(timer, struct session, timer);
    if (session->state != SESSION_ENDED)
        liveness_tick(session);
    else if (list_empty(&session->rails))
        destroy(session);
}

void session_start(struct session *session, const struct session_ops *ops, struct context *context,
                   struct domain *domain, struct list *list)
{
    session->ops = ops;
    session->context = context;
    session->domain = domain;
    session->timer.fire = timer_fired;
    domain_hold(domain);
    list_init(&session->rails);
    list_append(list, &session->node);
    liveness_start(session);
}

static void destroy_if_unused(struct session *session)
{
    if (session->state == SESSION_ENDED && list_empty(&session->rails))
        timer_set(session->domain, &session->timer, clock_now());
}

static void explain(const struct session *session, const struct error *why, struct error *full)
{
    if (session->state == SESSION_OPENING)
        error_set(full, why->status == PYXFER_PEER_LOST ? PYXFER_REFUSED : why->status,
                  "cannot connect to %s: %s", session->address, why->message);
    else
        error_set(full, why->status, "lost the connection %s '%s': %s",
                  session->is_initiator ? "to" : "from", session->identity.name, why->message);
}

void session_end(struct session *session, const struct error *why)
{
    if (session->state == SESSION_ENDED)
        return;
    struct error full;
    explain(session, why, &full);
    log_write(&session->context->log, LOG_INFO, "%s", full.message);
    session->state = SESSION_ENDED;
    timer_cancel(session->domain, &session->stalls.timer);
    /* The rails first, or one could still tell the peer of what follows from the end, such as a
     * revoked request, and hide the cause. */
    SESSION_EACH_RAIL (member, session)
        rail_fail(member->rail, &full);
    session->ops->ended(session, &full);
    domain_broadcast(session->domain);
    destroy_if_unused(session);
}

static void wake_message_rail(const struct session *session)
{
    if (session->message_rail)
        task_wake(&session->message_rail->rail->task);
}

void session_send(struct session *session)
{
    struct channel *channel = &session->channel;
    channel_end(channel);
    /* A peer that never acknowledges must not eat our memory. The message rail ends the session. */
    if (channel_backlog(channel) >
        MAX_BACKLOG_BYTES + BACKLOG_BYTES_PER_REGION * session->context->region_count)
        channel->log.failed = true;
    wake_message_rail(session);
    stall_watch(session);
}

void session_send_number(struct session *session, enum message_kind kind, uint64_t number)
{
    put_u64(session_begin(session, kind), number);
    session_send(session);
}

void session_release_messages(struct session *session)
{
    session->holds_messages = false;
    wake_message_rail(session);
}

void put_identity(struct writer *out, const struct context *context)
{
    put_u64(out, context->generation);
    put_text(out, context->name);
}

void get_identity(struct reader *in, const struct rail *rail, struct identity *identity)
{
    identity->generation = get_u64(in);
    get_text(in, identity->name, sizeof identity->name);
    identity->wire_version = rail->handshake.version;
    identity->features = rail->handshake.features;
}

void session_move_messages(struct session *session, struct session_rail *member)
{
    if (session->message_rail == member)
        return;
    session->message_rail = member;
    channel_rewind(&session->channel);
    wake_message_rail(session);
}

/* Lower is better. */
static uint64_t doubt(const struct session_rail *member)
{
    return (uint64_t)(member->stall.since != 0) << 32 | member->silent_ticks;
}

static void choose_message_rail(struct session *session)
{
    struct session_rail *best = NULL;
    SESSION_EACH_RAIL (member, session)
        if (member->rail->is_up && !rail_has_failed(member->rail) &&
            (!best || doubt(member) < doubt(best)))
            best = member;
    session_move_messages(session, best);
}

void session_add_rail(struct session *session, struct session_rail *member, uint64_t id)
{
    member->session = session;
    member->id = id;
    list_append(&session->rails, &member->node);
}

pyxfer_status session_rail_up(struct session_rail *member, struct error *error)
{
    struct session *session = member->session;
    struct rail *rail = member->rail;
    unsigned siblings[MAX_THREADS] = {0};
    SESSION_EACH_RAIL (other, session)
        siblings[other->rail->task.home] +=
            other->rail->is_up && other->rail->transport == rail->transport;
    if (rail_come_up(rail, error))
        return error->status;
    enum thread_kind kind = rail->lane == SMALL_LANE ? SMALL_TRANSFER_THREAD : WORKER_THREAD;
    task_place(&rail->task, rail_transport(rail) ? kind : CONTROL_THREAD,
               rail->connection->numa_node, siblings);
    member->silent_ticks = session->silent_ticks = 0;
    stall_note_rail_up(member);
    /* On the control connection they wait behind no data. The target follows the initiator. */
    if (!session->message_rail || (session->is_initiator && !rail_transport(rail)))
        session_move_messages(session, member);
    return PYXFER_OK;
}

void session_rail_failed(struct session_rail *member)
{
    struct session *session = member->session;
    if (session && session->message_rail == member)
        session->message_rail = NULL;
    if (!session || !member->rail->is_up || session->state != SESSION_OPEN)
        return;
    session->has_lost_rail = true;
    if (!session->message_rail)
        choose_message_rail(session);
    if (!session->message_rail) {
        struct error lost = member->rail->failure;
        lost.status = lost.status == PYXFER_NO_MEMORY ? lost.status : PYXFER_PEER_LOST;
        session_end(session, &lost);
    }
    /* Whatever ended this rail may have ended others, which only traffic would show. */
    SESSION_EACH_RAIL (other, session)
        liveness_ping(other);
}

void session_rail_closed(struct session_rail *member)
{
    list_remove(&member->node);
    writer_free(&member->peer_connect_info);
    if (member->session)
        destroy_if_unused(member->session);
}

struct session_rail *session_find_rail(struct session *session, uint64_t id)
{
    SESSION_EACH_RAIL (member, session)
        if (member->id == id)
            return member;
    return NULL;
}

pyxfer_status session_check_room(const struct session *session, struct error *error)
{
    size_t count = 0;
    SESSION_EACH_RAIL (member, session)
        count++;
    return count <= MAX_PATHS
               ? PYXFER_OK
               : error_set(error, PYXFER_LIMIT, "a peer may have at most %d rails", MAX_PATHS);
}

bool session_write_frames(struct session_rail *member)
{
    struct session *session = member->session;
    struct writer *out = &member->rail->out.frames;
    bool has_more = false;
    if (session->channel.log.failed) {
        session_end(session, &(struct error){PYXFER_NO_MEMORY, "out of memory for messages"});
    } else if (session->message_rail == member && !session->holds_messages) {
        size_t before = out->length;
        has_more = channel_drain(&session->channel, out);
        member->rail->task.has_worked |= out->length > before;
    }
    if (member->owes_heartbeat) {
        channel_write_heartbeat(&session->channel, member->wants_answer ? FRAME_WANTS_ANSWER : 0,
                                member->unreported, member->heartbeat_padding, out);
        member->heartbeat_padding = 0;
        member->unreported = (struct one_sided_bytes){0};
    }
    member->owes_heartbeat = member->wants_answer = false;
    return has_more;
}

static pyxfer_status receive_message(struct session_rail *via, struct bytes body,
                                     struct error *error)
{
    struct reader in = reader_of(body);
    pyxfer_status status = channel_accept(&via->session->channel, &in, error);
    if (status)
        return status == PYXFER_PENDING ? PYXFER_OK : status;
    struct session *session = via->session;
    /* The initiator has moved its messages off a link that ours are unlikely to cross either. */
    if (!session->is_initiator && session->peers_message_rail != via && !rail_has_failed(via->rail))
        session_move_messages(session, session->peers_message_rail = via);
    enum message_kind kind = get_u8(&in);
    status = session->ops->message(via, kind, &in, error);
    return !status && in.failed ? wire_violation(error, "a malformed message") : status;
}

pyxfer_status session_receive_frame(struct session_rail *member, struct frame_header header,
                                    struct bytes body, struct traffic *traffic)
{
    struct session *session = member->session;
    struct channel *channel = &session->channel;
    struct error *error = &member->rail->connection->error;
    pyxfer_status status = PYXFER_OK;
    struct one_sided_bytes moved = {0};
    domain_lock(session->domain);
    if (session->state == SESSION_OPEN)
        status = header.type == FRAME_MESSAGE
                     ? receive_message(member, body, error)
                     : channel_read_heartbeat(channel, body, &moved, error);
    if (moved.written || moved.read)
        nic_count(member->rail->nic, traffic,
                  &(struct traffic){.bytes_received = moved.written, .bytes_sent = moved.read}, 0);
    if (status)
        session_end(session, error);
    if (use_count_is_closed(&session->context->calls))
        domain_broadcast(session->domain); /* for sessions_await_acknowledgement() */
    if (header.type == FRAME_HEARTBEAT && header.flags & FRAME_WANTS_ANSWER &&
        body.length > HEARTBEAT_BYTES)
        member->heartbeat_padding = MIN(body.length - HEARTBEAT_BYTES, MAX_HEARTBEAT_PADDING);
    if (header.flags & FRAME_WANTS_ANSWER ||
        channel->received - channel->reported > UNACKNOWLEDGED_BYTES)
        liveness_send_heartbeat(member);
    domain_unlock(session->domain);
    return status;
}

static bool is_unacknowledged(const struct session *session)
{
    return session->message_rail && channel_backlog(&session->channel);
}

void sessions_ask_acknowledgement(struct list *sessions)
{
    LIST_EACH (session, sessions, struct session, node)
        if (is_unacknowledged(session)) {
            session->message_rail->is_pinged = false;
            liveness_ping(session->message_rail);
        }
}

static bool is_any_unacknowledged(const struct list *sessions)
{
    LIST_EACH (session, sessions, struct session, node)
        if (is_unacknowledged(session))
            return true;
    return false;
}

void sessions_await_acknowledgement(struct domain *domain, struct list *sessions, int64_t deadline)
{
    while (is_any_unacknowledged(sessions) && clock_now() < deadline)
        domain_wait(domain, deadline);
}
