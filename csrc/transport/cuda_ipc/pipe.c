#include "base/process.h"
#include "transport/cuda_ipc/records.h"
#include "transport/stream/ring.h"

#include <stdlib.h>

static const struct error forgotten = {PYXFER_PEER_LOST, "the connection was closed"};

void own_copy_drop(struct own_copy *own)
{
    if (own->copy)
        copy_cancel(own->copy);
    copy_release(own->copy);
    own->copy = NULL;
    copy_leave_line(&own->user);
}

static pid_t pid_of(const struct pipe *ring)
{
    struct ucred peer = {0};
    getsockopt(ring->fd, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer});
    return peer.pid;
}

/* The dialler hands over a socket with its first pipe, and later ones only name it. */
static pyxfer_status find_peer(struct ipc_pipe *self, struct error *error)
{
    int socket = ring_take_parcel(self->ring);
    if (socket >= 0)
        self->peer =
            ipc_peer_open(self->home, socket, pid_of(self->ring), self->token, false, error);
    else if (!(self->peer = ipc_peer_find(self->home, pid_of(self->ring), self->token)))
        error_set(error, PYXFER_PEER_LOST, "the mappings of an earlier connection are gone");
    if (!self->peer)
        return error->status;
    ipc_send_hello(self);
    return PYXFER_OK;
}

int ipc_admit(struct pipe *pipe)
{
    struct ipc_pipe *self = ipc_of(pipe);
    if (self->is_admitted)
        return 0;
    if (!self->peer && find_peer(self, &pipe->error))
        return -1;
    self->peer->records_done = self->records_done;
    self->is_admitted = !ipc_peer_add_pipe(self->peer, &pipe->error);
    return self->is_admitted && ipc_flush(pipe) >= 0 ? 0 : -1;
}

static int ipc_sleep(struct pipe *pipe, bool sending)
{
    struct ipc_pipe *self = ipc_of(pipe);
    if (ipc_has_input(self))
        return 0;
    int events = self->ring->ops->sleep(self->ring, self->output.length || sending);
    return events < 0 ? ipc_ring_failed(self) : events;
}

static int ipc_wake(struct pipe *pipe, bool signalled)
{
    struct ipc_pipe *self = ipc_of(pipe);
    return self->ring->ops->wake(self->ring, signalled) < 0 ? ipc_ring_failed(self) : 0;
}

static void ipc_close(struct pipe *pipe)
{
    struct ipc_pipe *self = ipc_of(pipe);
    own_copy_drop(&self->outgoing);
    own_copy_drop(&self->incoming);
    ipc_drop_source(self);
    if (self->peer && (pipe->error.status == PYXFER_DEVICE_ERROR || !self->peer->is_started))
        ipc_peer_end(self->peer, pipe->error.status ? &pipe->error : &forgotten);
    if (self->is_admitted)
        ipc_peer_remove_pipe(self->peer);
    if (self->peer)
        ipc_peer_release(self->peer);
    self->ring->ops->close(self->ring);
    writer_free(&self->output);
    free(self);
}

static const struct pipe_ops ipc_ops = {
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
static struct ipc_pipe *wrap(struct ipc_home *home, struct pipe *ring, struct error *error)
{
    struct ipc_pipe *self = calloc(1, sizeof *self);
    if (!self) {
        ring->ops->close(ring);
        error_no_memory(error);
        return NULL;
    }
    self->pipe = (struct pipe){.ops = &ipc_ops,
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
static pyxfer_status dial_first(struct ipc_home *home, struct ipc_destination *destination,
                                struct pipe **ring, struct error *error)
{
    int ends[2];
    uint64_t token = 0;
    if (destination->keeps_mappings && random_fill(&token, sizeof token, error))
        return error->status;
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends))
        return error_from_errno(error, "cannot make a socket for CUDA IPC");
    socket_own(ends[0]);
    pyxfer_status status = ring_dial(destination->name, socket_own(ends[1]), ring, error);
    socket_close(ends[1]);
    if (status) {
        socket_close(ends[0]);
        return status;
    }
    if (!(destination->peer = ipc_peer_open(home, ends[0], pid_of(*ring), token, true, error))) {
        (*ring)->ops->close(*ring);
        return error->status;
    }
    pthread_mutex_lock(&home->lock);
    destination->peer->refusal = &destination->refusal;
    destination->peer->references++;
    pthread_mutex_unlock(&home->lock);
    return PYXFER_OK;
}

pyxfer_status ipc_dial(struct ipc_home *home, struct ipc_destination *destination,
                       struct pipe **pipe, struct error *error)
{
    struct pipe *ring = NULL;
    if (destination->peer && !ipc_peer_try_hold(destination->peer))
        drop_peer(destination);
    pyxfer_status status = destination->peer ? ring_dial(destination->name, -1, &ring, error)
                                             : dial_first(home, destination, &ring, error);
    struct ipc_pipe *self = status || !ring ? NULL : wrap(home, ring, error);
    if (!self) {
        if (destination->peer)
            ipc_peer_release(destination->peer);
        drop_peer(destination);
        return error->status;
    }
    self->peer = destination->peer;
    ipc_send_hello(self);
    *pipe = &self->pipe;
    return PYXFER_OK;
}

pyxfer_status ipc_accept(struct ipc_home *home, int listener, struct pipe **pipe,
                         struct error *error)
{
    pyxfer_status status = ring_accept(listener, pipe, error);
    if (status || !*pipe)
        return status;
    struct ipc_pipe *self = wrap(home, *pipe, error);
    *pipe = self ? &self->pipe : NULL;
    return self ? PYXFER_OK : error->status;
}
