#include "target/listener.h"

#include "session/liveness.h"
#include "target/accept.h"
#include "transport/stream/socket.h"

#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/resource.h>

#define MAX_HANDSHAKES 512
/* Connections that have proved nothing leave this many descriptors to the rest of the process. */
#define RESERVED_DESCRIPTORS 32
/* A real peer says hello as soon as it is connected, and is done a round trip later. */
#define SLOW_HELLO (20 * MILLISECOND)
#define SLOW_HANDSHAKE SECOND

struct listener {
    struct task task;
    struct target *target;
    unsigned transport;
    int fd;
    bool has_failed;
};

#define EACH_UNAUTHENTICATED(incoming, target)                                                     \
    LIST_EACH (incoming, &(target)->unauthenticated, struct incoming_rail, member.node)

void handshakes_fail_all(struct target *target, const struct error *why)
{
    EACH_UNAUTHENTICATED (incoming, target)
        rail_fail(&incoming->rail, why);
}

/* Counted in ticks, so that time during which this process was stopped is not held against one. */
static void tick_handshakes(struct timer *timer)
{
    struct target *target = CONTAINER_OF(timer, struct target, handshake_timer);
    EACH_UNAUTHENTICATED (incoming, target)
        if (incoming->member.silent_ticks++ * LONGEST_TICK > HANDSHAKE_TIME)
            rail_fail(&incoming->rail,
                      &(struct error){PYXFER_TIMED_OUT, "the handshake took too long"});
    if (!list_empty(&target->unauthenticated))
        timer_set(&target->domain, timer, clock_now() + LONGEST_TICK);
}

static const struct error too_many = {PYXFER_BUSY, "too many handshakes are unfinished"};

static void drop_oldest_past_limit(struct target *target)
{
    size_t count = 0;
    EACH_UNAUTHENTICATED (incoming, target)
        count += !rail_has_failed(&incoming->rail);
    EACH_UNAUTHENTICATED (incoming, target)
        if (!rail_has_failed(&incoming->rail) && count-- > MAX_HANDSHAKES)
            rail_fail(&incoming->rail, &too_many);
}

/* For when descriptors are few. Returns whether any handshake is unfinished. */
static bool drop_slow(struct target *target)
{
    int64_t now = clock_now();
    domain_lock(&target->domain);
    EACH_UNAUTHENTICATED (incoming, target)
        if (now - incoming->accepted > (incoming->has_said_hello ? SLOW_HANDSHAKE : SLOW_HELLO))
            rail_fail(&incoming->rail, &too_many);
    bool any = !list_empty(&target->unauthenticated);
    domain_unlock(&target->domain);
    return any;
}

bool handshake_accept(struct target *target, unsigned transport, struct connection *connection)
{
    struct incoming_rail *incoming = use_count_is_closed(&target->context->calls)
                                         ? NULL
                                         : incoming_rail_start(target, transport, connection);
    if (!incoming)
        return false;
    list_append(&target->unauthenticated, &incoming->member.node);
    drop_oldest_past_limit(target);
    target->handshake_timer.fire = tick_handshakes;
    timer_set_by(&target->domain, &target->handshake_timer, clock_now() + LONGEST_TICK);
    return true;
}

/* A new descriptor has the lowest number that is free. */
static bool is_in_reserve(int fd)
{
    struct rlimit limit;
    return !getrlimit(RLIMIT_NOFILE, &limit) && (rlim_t)fd + RESERVED_DESCRIPTORS >= limit.rlim_cur;
}

static bool listener_step(struct task *task)
{
    struct listener *listener = CONTAINER_OF(task, struct listener, task);
    struct target *target = listener->target;
    task_clear(task, TASK_WOKEN | TASK_READABLE);
    struct connection *connection = NULL;
    struct error error;
    struct transport *transport = listener->transport == CONTROL_TRANSPORT
                                      ? NULL
                                      : target->context->transports[listener->transport];
    if (transport ? transport->ops->accept(transport, listener->fd, &connection, &error)
                  : socket_accept(listener->fd, &connection, &error)) {
        /* Out of descriptors, most likely: the caller stays queued, and we must not spin. */
        log_write(&target->context->log, listener->has_failed ? LOG_DEBUG : LOG_WARNING, "%s",
                  error.message);
        listener->has_failed = true;
        task_poll_by(task, clock_now() + (drop_slow(target) ? SLOW_HELLO / 4 : LONGEST_TICK));
        return false;
    }
    if (!connection)
        return false;
    listener->has_failed = false;
    bool is_short = is_in_reserve(connection->fd);
    domain_lock(&target->domain);
    bool is_accepted = handshake_accept(target, listener->transport, connection);
    domain_unlock(&target->domain);
    if (!is_accepted)
        connection->ops->close(connection);
    if (is_short && drop_slow(target))
        task_poll_by(task, clock_now() + SLOW_HELLO / 4);
    return !is_short;
}

static enum task_sleep listener_sleep(struct task *task)
{
    const struct listener *listener = CONTAINER_OF(task, struct listener, task);
    if (!task_watch(task, listener->fd, task->poll_due ? 0 : EPOLLIN))
        task_poll_by(task, clock_now() + LONGEST_TICK);
    return TASK_SLEEPS;
}

pyxfer_status target_listen(struct target *target, int fd, struct error *error)
{
    /* They are never closed: they end with the loop. */
    static const struct task_ops ops = {.step = listener_step, .sleep = listener_sleep};
    struct writer list = {0};
    put_raw(&list, &(struct listener){.target = target, .transport = CONTROL_TRANSPORT, .fd = fd},
            sizeof(struct listener));
    for (unsigned index = 0; index < MAX_TRANSPORTS; index++) {
        const struct transport *transport = target->context->transports[index];
        for (size_t i = 0; transport && i < transport->listener_count; i++)
            put_raw(&list,
                    &(struct listener){
                        .target = target, .transport = index, .fd = transport->listeners[i]},
                    sizeof(struct listener));
    }
    target->listeners = (struct listener *)list.data;
    if (list.failed)
        return error_no_memory(error);
    domain_lock(&target->domain);
    for (size_t i = 0; i < list.length / sizeof(struct listener); i++)
        task_start(&target->listeners[i].task, &ops, &target->domain, false);
    domain_unlock(&target->domain);
    return PYXFER_OK;
}
