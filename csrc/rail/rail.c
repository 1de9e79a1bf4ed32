/* The life of a rail, as a task. */
#include "rail/rail.h"

#include "base/text.h"

static struct rail *rail_of(struct task *task)
{
    return CONTAINER_OF(task, struct rail, task);
}

void rail_fail(struct rail *rail, const struct error *why)
{
    if (rail_has_failed(rail))
        return;
    rail->failure = *why;
    task_close(&rail->task);
    rail->ops->failed(rail);
}

/* Unlocked. Returns false, for a step that has come to nothing. */
static bool fail_unlocked(struct rail *rail, struct error why)
{
    if (rail->is_initiator && rail->in.reading == READING_PREAMBLE &&
        why.status == PYXFER_PEER_LOST && rail->transport == CONTROL_TRANSPORT)
        error_set(&why, PYXFER_REFUSED, "%s before the handshake; do both ends run pyxfer?",
                  why.message);
    domain_lock(rail->task.domain);
    rail_fail(rail, &why);
    domain_unlock(rail->task.domain);
    return false;
}

static bool start_handshake(struct rail *rail)
{
    struct error error;
    if (!rail->connection && rail->ops->open(rail, &error)) {
        rail->connection = NULL;
        return fail_unlocked(rail, error);
    }
    rail->is_started = true;
    rail->task.needs_muting = !rail->connection->ops->wake;
    rail->task.replies_quickly = rail->connection->ops->wake && !rail->connection->ops->post;
    rail->handshake.encryption = rail->connection->ops->encrypt ? &rail->context->encryption : NULL;
    put_raw(&rail->out.frames, WIRE_PREAMBLE, WIRE_PREAMBLE_SIZE);
    rail->expected = rail->is_initiator ? FRAME_CHALLENGE : FRAME_HELLO;
    if (rail->is_initiator && handshake_write_hello(&rail->handshake, &rail->out.frames, &error))
        return fail_unlocked(rail, error);
    return true;
}

pyxfer_status rail_come_up(struct rail *rail, struct error *error)
{
    const struct connection *connection = rail->connection;
    if (rail_transport(rail) &&
        !(rail->nic = nics_find(&rail->context->nics, rail->transport, connection->local_name)))
        return error_no_memory(error);
    text_copy(rail->names.local, sizeof rail->names.local, connection->local_name);
    text_copy(rail->names.remote, sizeof rail->names.remote, connection->remote_name);
    text_copy(rail->names.detail, sizeof rail->names.detail, connection->detail);
    if (connection->ops->sample)
        connection->ops->sample(rail->connection, &rail->sample);
    rail->network_path = rail->sample.path;
    rail->is_up = true;
    handshake_free(&rail->handshake);
    return PYXFER_OK;
}

/* Returns 1 for progress, 0 for none, or -1. */
static int exchange(struct rail *rail)
{
    int set_up = 0;
    if (!rail->is_up) {
        task_clear(&rail->task, TASK_WOKEN);
        set_up = rail->ops->set_up(rail);
    }
    int sent = set_up < 0 ? -1 : rail_send(rail), received = sent < 0 ? -1 : rail_receive(rail);
    int collected = received >= 0 && rail->deferred.in.payload_count ? deferred_collect(rail) : 0;
    received = collected ? collected : received;
    if (received > 0 && !rail->out.is_blocked && rail_send(rail) < 0)
        return -1; /* what we have just received usually needs an answer */
    int reaped = received < 0 ? -1 : rail->ops->reap ? rail->ops->reap(rail) : 0;
    return reaped < 0 ? -1 : set_up || sent || received || reaped;
}

static void take_sample(struct rail *rail)
{
    rail->wants_sample = false;
    struct connection_sample sample = {.path = rail->network_path, .time = clock_now()};
    rail->connection->ops->sample(rail->connection, &sample);
    domain_lock(rail->task.domain);
    rail->sample = sample;
    domain_unlock(rail->task.domain);
}

static bool rail_step(struct task *task)
{
    struct rail *rail = rail_of(task);
    if (rail_has_failed(rail) || (!rail->is_started && !start_handshake(rail)))
        return false;
    struct connection *connection = rail->connection;
    bool is_readable = task_clear(task, TASK_READABLE);
    if (connection->ops->wake && (rail->is_asleep || is_readable) &&
        connection->ops->wake(connection, is_readable) < 0)
        return fail_unlocked(rail, connection->error);
    rail->is_asleep = false;
    rail->deferred.is_waiting = false;
    int progress = exchange(rail);
    if (progress >= 0 && rail->is_up && !rail->is_admitted) {
        rail->is_admitted = true;
        progress = connection->ops->admit && connection->ops->admit(connection) < 0 ? -1 : progress;
    }
    if (progress < 0)
        return fail_unlocked(rail, connection->error);
    if (rail->wants_sample)
        take_sample(rail);
    deferred_schedule_poll(rail, progress);
    return progress;
}

static enum task_sleep rail_sleep(struct task *task)
{
    struct rail *rail = rail_of(task);
    const struct rail_output *out = &rail->out;
    if (!deferred_may_sleep(rail) ||
        (!out->is_blocked && !deferred_is_in_mid_frame(rail) &&
         (out->frames_sent < out->frames.length || out->payload.left || out->has_more)))
        return TASK_STAYS_AWAKE;
    bool is_blocked = rail->is_up && (out->is_blocked || deferred_is_in_mid_frame(rail));
    if (rail->in.is_held) {
        task_unwatch(task);
        return is_blocked ? TASK_SLEEPS_BLOCKED : TASK_SLEEPS;
    }
    struct connection *connection = rail->connection;
    int events =
        connection->ops->sleep(connection, out->is_blocked || out->is_unflushed || out->needs_room);
    rail->is_asleep = true;
    if (events > 0 && task_watch(task, connection->fd, (uint32_t)events))
        return is_blocked ? TASK_SLEEPS_BLOCKED : TASK_SLEEPS;
    if (events > 0)
        error_from_errno(&connection->error, "cannot watch a connection");
    if (events)
        fail_unlocked(rail, connection->error);
    return TASK_STAYS_AWAKE;
}

static void note_connection_closed(void *rail)
{
    ((struct rail *)rail)->is_connection_closed = true;
}

/* Until this returns true the rail stays in its session, and so holds up every fence. */
static bool close_connection(struct rail *rail)
{
    struct connection *connection = rail->connection;
    int64_t now = clock_now();
    rail->connection = NULL;
    if (connection && connection->ops->close_later) {
        rail->closing_since = now;
        connection->ops->close_later(connection, note_connection_closed, rail);
    } else if (connection) {
        connection->ops->close(connection);
    }
    if (!rail->closing_since || rail->is_connection_closed)
        return true;
    task_poll_by(&rail->task,
                 now + MIN(50 * MICROSECOND + (now - rail->closing_since) / 8, 10 * MILLISECOND));
    return false;
}

static bool rail_close(struct task *task)
{
    struct rail *rail = rail_of(task);
    rail_count_if_dropped(rail);
    if ((!rail->closing_since && !deferred_close(rail)) || !close_connection(rail))
        return false;
    buffered_free(rail);
    handshake_free(&rail->handshake);
    writer_free(&rail->in.body);
    writer_free(&rail->out.frames);
    task_finish(task);

    struct domain *domain = task->domain;
    domain_lock(domain);
    rail->ops->closed(rail);
    domain_unlock(domain);
    return true;
}

void rail_start(struct rail *rail, const struct rail_ops *ops, struct context *context,
                struct domain *domain)
{
    static const struct task_ops task_ops = {rail_step, rail_sleep, rail_close};
    rail->ops = ops;
    rail->context = context;
    rail->handshake.secret = &context->secret;
    rail->in.wanted = (struct iovec){&rail->in.header, WIRE_PREAMBLE_SIZE};
    deferred_init(rail);
    task_start(&rail->task, &task_ops, domain, rail_transport(rail));
}
