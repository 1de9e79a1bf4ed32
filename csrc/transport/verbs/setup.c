/* A connection's life. Each step in it keeps a NIC's firmware busy for milliseconds, so it waits in
 * a queue for a thread that is started on demand. A connection has one step at a time. */
#include "transport/verbs/connection.h"

#include "base/clock.h"
#include "base/process.h"
#include "base/text.h"

#include <errno.h>
#include <fcntl.h>
#include <semaphore.h>
#include <stdlib.h>

/* So many connections have full rings and queues, of 1.2 MiB each. Further ones pin 90 KiB. */
#define MAX_LARGE_CONNECTIONS 96

/* The queues are apart so that no fence waits behind a set-up, and nothing behind a dead pair, on
 * which connecting blocks. */
static const struct {
    const char *thread_name;
    unsigned most_threads;
} queue_kinds[QUEUE_KINDS] = {
    [QUEUE_MAKING] = {"pyxfer-make", 8},
    [QUEUE_CONNECTING] = {"pyxfer-connect", 256},
    [QUEUE_ENDING] = {"pyxfer-close", 16},
};

static void *run_queue(void *argument);

void setup_init(struct verbs *verbs)
{
    struct setup *setup = &verbs->setup;
    pthread_mutex_init(&setup->lock, NULL);
    pthread_condattr_t monotonic;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_cond_init(&setup->changed, &monotonic);
    list_init(&setup->connections);
    for (size_t i = 0; i < QUEUE_KINDS; i++) {
        setup->queues[i].verbs = verbs;
        list_init(&setup->queues[i].waiting);
    }
}

void setup_finish(struct verbs *verbs)
{
    struct setup *setup = &verbs->setup;
    pthread_mutex_lock(&setup->lock);
    while (setup->queues[QUEUE_MAKING].threads || setup->queues[QUEUE_ENDING].threads)
        pthread_cond_wait(&setup->changed, &setup->lock);
    pthread_mutex_unlock(&setup->lock);
}

static enum step next_step(const struct verbs_connection *connection)
{
    if (connection->is_closing)
        return STEP_DESTROY;
    /* Stopping flushes the receives, which wakes whoever sleeps on the connection. */
    if (connection->failure)
        return connection->is_made && !connection->is_stopped ? STEP_STOP : STEP_NONE;
    if (!connection->is_made)
        return STEP_MAKE;
    return connection->knows_peer && !connection->is_connected ? STEP_CONNECT : STEP_NONE;
}

/* Under the lock. */
static void queue_next_step(struct verbs_connection *connection)
{
    if (connection->step || !(connection->step = next_step(connection)))
        return;
    enum queue_kind kind = connection->step == STEP_MAKE      ? QUEUE_MAKING
                           : connection->step == STEP_CONNECT ? QUEUE_CONNECTING
                                                              : QUEUE_ENDING;
    struct step_queue *queue = &connection->verbs->setup.queues[kind];
    list_append(&queue->waiting, &connection->queue_node);
    pthread_t thread;
    if (queue->threads >= queue_kinds[kind].most_threads ||
        thread_start(&thread, queue_kinds[kind].thread_name, run_queue, queue, &(struct error){0}))
        return;
    pthread_detach(thread);
    queue->threads++;
    queue->verbs->setup.references++;
}

static void explain_refusal(struct verbs_connection *connection, int number)
{
    const struct endpoint *remote = &connection->remote;
    char address[GID_TEXT_SIZE];
    gid_text(&remote->gid, address);
    errno = number;
    if (number == ETIMEDOUT || number == ENETUNREACH || number == EHOSTUNREACH)
        error_set(&connection->refusal, PYXFER_NO_PATH,
                  "it cannot reach %s at %s (%m): they are on separate networks, or a link is down",
                  remote->name, address);
    else
        error_set(&connection->refusal, PYXFER_NO_PATH, "it refuses to connect to %s at %s (%m)",
                  remote->name, address);
}

static void fail(struct verbs_connection *connection, const char *reason)
{
    atomic_compare_exchange_strong(&connection->failure, &(const char *){NULL}, reason);
}

static void destroy(struct verbs_connection *connection)
{
    struct setup *setup = &connection->verbs->setup;
    queue_pair_destroy(connection);
    if (connection->closed)
        connection->closed(connection->closed_argument);
    queue_pair_free_queues(connection);
    pthread_mutex_lock(&setup->lock);
    setup->count--;
    setup->large_count -= !connection->is_small;
    connection->adapter->connection_count--;
    pthread_cond_broadcast(&setup->changed);
    pthread_mutex_unlock(&setup->lock);
    fresh_keys_free(&connection->fresh_keys);
    free(connection);
}

/* Under the lock, which it gives up meanwhile. */
static void run_step(struct verbs_connection *connection)
{
    pthread_mutex_t *lock = &connection->verbs->setup.lock;
    enum step step =
        connection->is_closing && connection->step != STEP_DESTROY ? STEP_NONE : connection->step;
    int failure = 0;
    pthread_mutex_unlock(lock);
    if (step == STEP_MAKE)
        failure = queue_pair_open(connection, &connection->refusal);
    else if (step == STEP_CONNECT)
        failure = queue_pair_connect(connection);
    else if (step == STEP_STOP)
        queue_pair_stop(connection);
    else if (step == STEP_DESTROY)
        destroy(connection);
    if (step == STEP_MAKE && !failure && !connection->connects)
        queue_pair_agree(connection);
    pthread_mutex_lock(lock);
    if (step == STEP_DESTROY)
        return;

    if (step == STEP_MAKE) {
        connection->is_made = !failure;
        connection->making_time = clock_now() - connection->created;
    } else if (step == STEP_CONNECT) {
        if (!failure && connection->connects && !connection->is_closing)
            failure = connection_probe(connection);
        if (failure)
            explain_refusal(connection, failure);
        connection->is_connected = !failure;
    }
    connection->is_stopped |= step == STEP_STOP;
    if (failure)
        fail(connection, connection->refusal.message);
    connection->step = STEP_NONE;
    queue_next_step(connection);
}

/* If no thread could be started for a queue, this one does its work. */
static void serve_unattended(struct setup *setup)
{
    for (size_t i = 0; i < QUEUE_KINDS;) {
        struct step_queue *queue = &setup->queues[i++];
        if (queue->threads || list_empty(&queue->waiting))
            continue;
        run_step(CONTAINER_OF(list_pop(&queue->waiting), struct verbs_connection, queue_node));
        i = 0;
    }
}

static void unlock(struct setup *setup)
{
    serve_unattended(setup);
    pthread_mutex_unlock(&setup->lock);
}

static void *run_queue(void *argument)
{
    struct step_queue *queue = argument;
    struct verbs *verbs = queue->verbs;
    pthread_mutex_lock(&verbs->setup.lock);
    while (!list_empty(&queue->waiting))
        run_step(CONTAINER_OF(list_pop(&queue->waiting), struct verbs_connection, queue_node));
    queue->threads--;
    serve_unattended(&verbs->setup);
    pthread_cond_broadcast(&verbs->setup.changed);
    verbs_unlock_and_release(verbs);
    return NULL;
}

/* Under the lock. */
static pyxfer_status enlist(struct verbs_connection *connection, struct error *error)
{
    struct setup *setup = &connection->verbs->setup;
    size_t most = (size_t)connection->verbs->transport.context.settings->rdma_max_queue_pairs;
    if (connection->adapter->has_failed)
        return error_set(error, PYXFER_NO_PATH, "%s has failed: see the kernel's log",
                         connection->local.name);
    if (setup->count >= most)
        return error_set(error, PYXFER_LIMIT,
                         "the engine has %zu queue pairs: raise the setting `rdma_max_queue_pairs`",
                         most);
    connection->is_small = setup->large_count >= MAX_LARGE_CONNECTIONS;
    setup->large_count += !connection->is_small;
    setup->count++;
    connection->adapter->connection_count++;
    list_append(&setup->connections, &connection->node);
    return PYXFER_OK;
}

struct verbs_connection *connection_new(struct verbs *verbs, const struct endpoint *local,
                                        bool is_extended, struct error *error)
{
    struct verbs_connection *connection = malloc(sizeof *connection);
    if (!connection) {
        error_no_memory(error);
        return NULL;
    }
    struct adapter *adapter = &verbs->adapters[local->adapter];
    *connection = (struct verbs_connection){
        .base = {.numa_node = adapter->nic->position.numa_node, .probe_from = NEVER},
        .verbs = verbs,
        .adapter = adapter,
        .local = *local,
        .is_extended = is_extended,
        .created = clock_now(),
    };
    text_copy(connection->local.name, MAX_END_NAME, adapter->nic->name);
    text_copy(connection->base.local_name, MAX_END_NAME, adapter->nic->name);
    pthread_mutex_lock(&verbs->setup.lock);
    pyxfer_status status = enlist(connection, error);
    pthread_mutex_unlock(&verbs->setup.lock);
    if (status) {
        free(connection);
        return NULL;
    }
    if (connection->is_small && is_extended)
        connection->local.ring_bytes = SMALL_RING_BYTES;
    /* This is the connection's descriptor, and needs no firmware. */
    connection->channel = verbs->ibv.create_comp_channel(adapter->context);
    if (!connection->channel || fcntl(connection->channel->fd, F_SETFL, O_NONBLOCK)) {
        bool lacks_descriptors = errno == EMFILE;
        error_from_errno(error, "%s cannot make a queue pair", connection->local.name);
        if (lacks_descriptors)
            text_append(error->message, sizeof error->message, ": ",
                        "each takes a descriptor, so raise `ulimit -n`");
        connection_close_later(&connection->base, NULL, NULL);
        return NULL;
    }
    connection->base.fd = connection->channel->fd;
    return connection;
}

void connection_advance(struct verbs_connection *connection, bool knows_peer)
{
    struct setup *setup = &connection->verbs->setup;
    pthread_mutex_lock(&setup->lock);
    connection->knows_peer = knows_peer;
    queue_next_step(connection);
    unlock(setup);
}

void connection_close_later(struct connection *base, void (*closed)(void *), void *argument)
{
    struct verbs_connection *connection = connection_of(base);
    struct setup *setup = &connection->verbs->setup;
    pthread_mutex_lock(&setup->lock);
    list_remove(&connection->node);
    /* Until it is connected the accepting end has told nobody of its queue pair, and a connector
     * has not sent the probe that the peer waits for. So no packet can come, however long the step
     * takes.
     */
    bool is_unreachable = connection->step == STEP_MAKE || connection->step == STEP_CONNECT;
    connection->closed = is_unreachable ? NULL : closed;
    connection->closed_argument = argument;
    connection->is_closing = true;
    queue_next_step(connection);
    unlock(setup);
    if (is_unreachable && closed)
        closed(argument);
}

static void post_semaphore(void *semaphore)
{
    sem_post(semaphore);
}

void connection_close(struct connection *base)
{
    sem_t closed;
    sem_init(&closed, 0, 0);
    connection_close_later(base, post_semaphore, &closed);
    while (sem_wait(&closed))
        continue;
    sem_destroy(&closed);
}

void connections_break(struct verbs *verbs, const struct adapter *adapter,
                       const struct verbs_connection *only, const char *reason)
{
    pthread_mutex_lock(&verbs->setup.lock);
    LIST_EACH (connection, &verbs->setup.connections, struct verbs_connection, node)
        if (connection == only || connection->adapter == adapter) {
            fail(connection, reason);
            queue_next_step(connection);
        }
    unlock(&verbs->setup);
}
