#include "simulation.h"

#include "check.h"

#include "initiator/outgoing_rail.h"
#include "loop/worker.h"
#include "target/listener.h"

#include <sys/eventfd.h>

struct simulation simulation;

static struct plug *plug_of(struct connection *connection)
{
    return CONTAINER_OF(connection, struct plug, connection);
}

static ssize_t hang_up(struct connection *connection)
{
    error_set(&connection->error, PYXFER_PEER_LOST, "the other end is closed");
    return -1;
}

static ssize_t plug_send(struct connection *connection, struct spans *spans)
{
    struct plug *other = plug_of(connection)->other;
    if (other->is_closed)
        return hang_up(connection);
    size_t held = MIN(other->unread.length, simulation.capacity);
    size_t bytes = MIN(spans->bytes, simulation.capacity - held);
    host_gather(spans, writer_extend(&other->unread, bytes), bytes);
    return (ssize_t)bytes;
}

static ssize_t plug_receive(struct connection *connection, struct spans *spans)
{
    struct plug *plug = plug_of(connection);
    struct writer *unread = &plug->unread;
    if (plug->is_stuck)
        return 0;
    if (!unread->length)
        return plug->is_closed || plug->other->is_closed ? hang_up(connection) : 0;
    size_t bytes = MIN(spans->bytes, unread->length);
    host_scatter(spans, unread->data, bytes);
    memmove(unread->data, unread->data + bytes, unread->length -= bytes);
    return (ssize_t)bytes;
}

static int plug_flush(struct connection *connection)
{
    return connection != NULL;
}

static void plug_close(struct connection *connection)
{
    plug_of(connection)->is_closed = true;
    plug_of(connection)->session = NULL;
}

/* No rail is ever parked, so none sleeps. */
static const struct connection_ops plug_ops = {
    .send = plug_send, .receive = plug_receive, .flush = plug_flush, .close = plug_close};

/* Whatever address the input has made up, it leads to the second engine. */
pyxfer_status __wrap_socket_connect(const void *to, const void *from,
                                    struct connection **connection, struct error *error)
{
    (void)to, (void)from;
    pyxfer_engine *target = simulation.engines[1];
    if (context_check_open(&target->context, error) ||
        simulation.plug_count == LENGTH(simulation.plugs))
        return error_set(error, PYXFER_REFUSED, "nobody listens");
    struct plug *ends = &simulation.plugs[simulation.plug_count];
    simulation.plug_count += 2;
    for (int i = 0; i < 2; i++)
        ends[i] = (struct plug){.connection = {.ops = &plug_ops, .fd = -1}, .other = &ends[!i]};
    domain_lock(&target->target->domain);
    CHECK(handshake_accept(target->target, CONTROL_TRANSPORT, &ends[1].connection));
    domain_unlock(&target->target->domain);
    *connection = &ends[0].connection;
    return PYXFER_OK;
}

pyxfer_status __wrap_socket_listen(struct sockaddr_storage *address, int *fd)
{
    address_set_port(address, 1);
    *fd = eventfd(0, 0);
    return PYXFER_OK;
}

pyxfer_status __wrap_target_listen(void)
{
    return PYXFER_OK;
}

pyxfer_status __wrap_thread_start(void)
{
    return PYXFER_OK;
}

int __wrap_pthread_join(void)
{
    return 0;
}

int __wrap_timerfd_settime(void)
{
    return 0;
}

int __wrap_clock_gettime(clockid_t clock, struct timespec *time)
{
    (void)clock;
    *time = clock_timespec(simulation.now);
    return 0;
}

pyxfer_status __wrap_random_fill(void *data, size_t length)
{
    memset(data, ++simulation.last_random, length);
    return PYXFER_OK;
}

/* Whoever waits does the workers' job. A wait that never ends is the fuzzer's timeout. */
void __wrap_domain_wait(struct domain *domain)
{
    domain_unlock(domain);
    if (!simulation_step(CONTAINER_OF(domain->loop, pyxfer_engine, context.loop)))
        simulation_pass_time(50 * MILLISECOND);
    domain_lock(domain);
}

/* With no listeners, every task is a rail. */
static bool step(struct task *task)
{
    struct rail *rail = CONTAINER_OF(task, struct rail, task);
    bool progress = task->ops->step(task);
    if (rail->connection)
        plug_of(rail->connection)->session = rail->is_initiator
                                                 ? outgoing_rail_of(rail)->member.session
                                                 : incoming_rail_of(rail)->member.session;
    if (!task_is(task, TASK_CLOSING))
        return progress;
    list_remove(&task->node);
    CHECK(task->ops->close(task));
    return true;
}

bool simulation_step(pyxfer_engine *engine)
{
    struct loop *loop = &engine->context.loop;
    bool any = false;
    for (struct worker *worker = loop->threads; worker < loop->threads + loop->thread_count;
         worker++) {
        LIST_EACH (task, &worker->inbox, struct task, node)
            list_move(&worker->active, &task->node);
        LIST_EACH (task, &worker->active, struct task, node)
            any |= step(task);
    }
    if (loop->timer_due <= simulation.now)
        timers_run(loop);
    return any;
}

void simulation_run(unsigned rounds)
{
    for (bool any = true; any && rounds--;) {
        any = simulation_step(simulation.engines[0]);
        any |= simulation_step(simulation.engines[1]);
    }
}

void simulation_pass_time(int64_t duration)
{
    simulation.now += duration;
    for (int i = 0; i < 2; i++)
        if (simulation.engines[i]->context.loop.timer_due <= simulation.now)
            timers_run(&simulation.engines[i]->context.loop);
}

void simulation_open(size_t capacity, const char *workers)
{
    simulation = (struct simulation){.capacity = capacity, .now = SECOND};
    for (int i = 0; i < 2; i++)
        CHECK(!pyxfer_engine_open((const char *[]){"name", i ? "target" : "initiator", "transports",
                                                   "tcp", "workers", workers, "log", "queue", NULL},
                                  &simulation.engines[i]));
}

void simulation_close(void)
{
    for (int i = 0; i < 2; i++)
        pyxfer_engine_close(simulation.engines[i]);
    for (int i = 0; i < 2; i++)
        pyxfer_engine_free(simulation.engines[i]);
    for (size_t i = 0; i < simulation.plug_count; i++) {
        CHECK(simulation.plugs[i].is_closed);
        writer_free(&simulation.plugs[i].unread);
    }
}
