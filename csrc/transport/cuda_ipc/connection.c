#include "base/process.h"
#include "transport/cuda_ipc/records.h"
#include "transport/stream/ring.h"

#include <stdlib.h>
#include <unistd.h>

static const struct error forgotten = {PYXFER_PEER_LOST, "the connection was closed"};

void own_copy_drop(struct own_copy *own)
{
    if (own->copy)
        copy_cancel(own->copy);
    copy_release(own->copy);
    own->copy = NULL;
    copy_leave_line(&own->user);
}

static uint64_t process_salt;
static _Atomic uint64_t token_count;

static void make_salt(void)
{
    struct error ignored;
    random_fill(&process_salt, sizeof process_salt, &ignored);
}

uint64_t ipc_process_id(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, make_salt);
    return process_salt + (uint64_t)getpid();
}

/* The count is in the upper half, as the ids of forked processes differ only in the lower. */
static uint64_t new_token(void)
{
    return ipc_process_id() + (++token_count << 32);
}

static bool is_own_token(uint64_t token)
{
    uint64_t distance = token - ipc_process_id();
    return !(uint32_t)distance && (distance >> 32) - 1 < token_count;
}

/* Gives 0 if it is unknown. Older gVisor sandboxes name the caller as the peer of every socket, and
 * a peer that passed for this process would have its addresses read from this process's memory. */
static pid_t pid_of(const struct connection *ring, bool same_process)
{
    struct ucred peer = {0};
    getsockopt(ring->fd, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer});
    return peer.pid == getpid() && !same_process ? 0 : peer.pid;
}

/* The connector hands over a socket with its first connection, and later ones only name it. */
static pyxfer_status find_peer(struct ipc_connection *self, struct error *error)
{
    int socket = ring_take_passed_fd(self->ring);
    pid_t pid = pid_of(self->ring, is_own_token(self->token));
    if (socket >= 0)
        self->peer = ipc_peer_open(self->home, socket, pid, self->token, false, error);
    else if (!(self->peer = ipc_peer_find(self->home, pid, self->token)))
        error_set(error, PYXFER_PEER_LOST, "the mappings of an earlier connection are gone");
    if (!self->peer)
        return error->status;
    ipc_send_hello(self);
    return PYXFER_OK;
}

int ipc_admit(struct connection *connection)
{
    struct ipc_connection *self = ipc_of(connection);
    if (self->is_admitted)
        return 0;
    if (!self->peer && find_peer(self, &connection->error))
        return -1;
    self->peer->records_done = self->records_done;
    self->is_admitted = !ipc_peer_add_connection(self->peer, &connection->error);
    return self->is_admitted && ipc_flush(connection) >= 0 ? 0 : -1;
}

static int ipc_sleep(struct connection *connection, bool sending)
{
    struct ipc_connection *self = ipc_of(connection);
    if (ipc_has_input(self))
        return 0;
    int events = self->ring->ops->sleep(self->ring, self->output.length || sending);
    return events < 0 ? ipc_ring_failed(self) : events;
}

static int ipc_wake(struct connection *connection, bool signalled)
{
    struct ipc_connection *self = ipc_of(connection);
    return self->ring->ops->wake(self->ring, signalled) < 0 ? ipc_ring_failed(self) : 0;
}

static void ipc_close(struct connection *connection)
{
    struct ipc_connection *self = ipc_of(connection);
    own_copy_drop(&self->outgoing);
    own_copy_drop(&self->incoming);
    ipc_drop_source(self);
    if (self->peer && (connection->error.status == PYXFER_DEVICE_ERROR || !self->peer->is_started))
        ipc_peer_end(self->peer, connection->error.status ? &connection->error : &forgotten);
    if (self->is_admitted)
        ipc_peer_remove_connection(self->peer);
    if (self->peer)
        ipc_peer_release(self->peer);
    self->ring->ops->close(self->ring);
    writer_free(&self->output);
    free(self);
}

static const struct connection_ops ipc_ops = {
    .send = ipc_send,
    .receive = ipc_receive,
    .flush = ipc_flush,
    .sleep = ipc_sleep,
    .wake = ipc_wake,
    .close = ipc_close,
    .admit = ipc_admit,
    .send_gpu = ipc_send_gpu,
    .receive_gpu = ipc_receive_gpu,
};

/* Takes the ring, even on failure. */
static struct ipc_connection *wrap(struct ipc_home *home, struct connection *ring,
                                   struct error *error)
{
    struct ipc_connection *self = calloc(1, sizeof *self);
    if (!self) {
        ring->ops->close(ring);
        error_no_memory(error);
        return NULL;
    }
    self->connection = (struct connection){.ops = &ipc_ops,
                                           .fd = ring->fd,
                                           .numa_node = -1,
                                           .local_name = "gpu",
                                           .remote_name = "gpu"};
    self->home = home;
    self->ring = ring;
    self->input.rest.data = self->input_buffer;
    return self;
}

static void drop_peer(struct ipc_destination *destination)
{
    if (!destination->peer)
        return;
    ipc_peer_end(destination->peer, &forgotten);
    ipc_peer_release(destination->peer);
    destination->peer = NULL;
}

void ipc_forget_destination(struct ipc_home *home, struct ipc_destination *destination)
{
    drop_peer(destination);
    pthread_mutex_lock(&home->lock);
    LIST_EACH (peer, &home->peers, struct ipc_peer, in_home)
        if (peer->refusal == &destination->refusal)
            peer->refusal = NULL;
    pthread_mutex_unlock(&home->lock);
}

/* Gives the destination a new peer, which the caller holds too. */
static pyxfer_status connect_first(struct ipc_home *home, struct ipc_destination *destination,
                                   struct connection **ring, struct error *error)
{
    int ends[2];
    uint64_t token = destination->keeps_mappings ? new_token() : 0;
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends))
        return error_from_errno(error, "cannot make a socket for CUDA IPC");
    socket_own(ends[0]);
    pyxfer_status status = ring_connect(destination->name, socket_own(ends[1]), ring, error);
    socket_close(ends[1]);
    if (status) {
        socket_close(ends[0]);
        return status;
    }
    pid_t pid = pid_of(*ring, destination->same_process);
    if (!(destination->peer = ipc_peer_open(home, ends[0], pid, token, true, error))) {
        (*ring)->ops->close(*ring);
        return error->status;
    }
    pthread_mutex_lock(&home->lock);
    destination->peer->refusal = &destination->refusal;
    destination->peer->references++;
    pthread_mutex_unlock(&home->lock);
    return PYXFER_OK;
}

pyxfer_status ipc_connect(struct ipc_home *home, struct ipc_destination *destination,
                          struct connection **connection, struct error *error)
{
    struct connection *ring = NULL;
    if (destination->peer && !ipc_peer_try_hold(destination->peer))
        drop_peer(destination);
    pyxfer_status status = destination->peer ? ring_connect(destination->name, -1, &ring, error)
                                             : connect_first(home, destination, &ring, error);
    struct ipc_connection *self = status || !ring ? NULL : wrap(home, ring, error);
    if (!self) {
        if (destination->peer)
            ipc_peer_release(destination->peer);
        drop_peer(destination);
        return error->status;
    }
    self->peer = destination->peer;
    ipc_send_hello(self);
    *connection = &self->connection;
    return PYXFER_OK;
}

pyxfer_status ipc_accept(struct ipc_home *home, int listener, struct connection **connection,
                         struct error *error)
{
    pyxfer_status status = ring_accept(listener, connection, error);
    if (status || !*connection)
        return status;
    struct ipc_connection *self = wrap(home, *connection, error);
    *connection = self ? &self->connection : NULL;
    return self ? PYXFER_OK : error->status;
}
