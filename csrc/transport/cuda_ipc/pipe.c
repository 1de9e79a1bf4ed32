#include "base/clock.h"
#include "base/process.h"
#include "transport/cuda_ipc/records.h"
#include "transport/stream/ring.h"

#include <stdlib.h>
#include <sys/epoll.h>

#define TURNS_TO_EMPTY_SOCKET 4 /* of NOTES_AT_A_TIME each */

pyxfer_status ipc_open_ledger(struct ipc_pipe *self, int socket, struct error *error)
{
    struct ucred peer;
    socklen_t size = sizeof peer;
    /* Edges suffice, as notes are read until none is left; and room is then told of only once. */
    struct epoll_event event = {.events = EPOLLIN | EPOLLOUT | EPOLLET};
    if (getsockopt(self->ring->fd, SOL_SOCKET, SO_PEERCRED, &peer, &size) ||
        epoll_ctl(self->pipe.fd, EPOLL_CTL_ADD, socket, &event)) {
        error_from_errno(error, "cannot watch the socket for CUDA IPC");
        socket_close(socket);
        return error->status;
    }
    return ledger_open(&self->ledger, &self->home->lender, socket, peer.pid, error);
}

int ipc_catch_up(struct ipc_pipe *self)
{
    if (!self->has_notes)
        return 0;
    pyxfer_status status = ledger_exchange(&self->ledger, &self->pipe.error);
    self->has_notes = status == PYXFER_PENDING;
    if (status && !self->has_notes)
        return -1;
    return ledger_settle(&self->ledger, self->records_done, &self->pipe.error) ? -1 : 0;
}

static int ipc_sleep(struct pipe *pipe, bool sending)
{
    struct ipc_pipe *self = ipc_of(pipe);
    if (self->has_notes || ipc_has_input(self))
        return 0;
    /* While a loan waits for its socket, room in the ring is no news. */
    bool waits_for_ledger = !self->ledger.account || self->ledger.account->blocked;
    int events =
        self->ring->ops->sleep(self->ring, self->output.length || (sending && !waits_for_ledger));
    return events < 0 ? ipc_ring_failed(self) : events;
}

static int ipc_wake(struct pipe *pipe, bool signalled)
{
    struct ipc_pipe *self = ipc_of(pipe);
    struct epoll_event events[2];
    bool ring_signalled = false;
    for (int count = signalled ? epoll_wait(pipe->fd, events, LENGTH(events), 0) : 0; count > 0;)
        *(events[--count].data.ptr ? &ring_signalled : &self->has_notes) = true;
    if (self->ring->ops->wake(self->ring, ring_signalled) < 0)
        return ipc_ring_failed(self);
    return ipc_catch_up(self);
}

/* The core may hear of a refusal on another rail, and close this one with the note unread. */
static void remember_refusal(struct ipc_pipe *self)
{
    struct error why = self->pipe.error;
    pyxfer_status status = why.status == PYXFER_DEVICE_ERROR ? PYXFER_DEVICE_ERROR : PYXFER_PENDING;
    for (unsigned turn = 0; turn < TURNS_TO_EMPTY_SOCKET && status == PYXFER_PENDING; turn++)
        status = ledger_exchange(&self->ledger, &why);
    if (status != PYXFER_DEVICE_ERROR)
        return;
    pthread_mutex_lock(&self->home->lender.lock);
    *self->refusal = (struct refusal){clock_now(), why};
    pthread_mutex_unlock(&self->home->lender.lock);
}

static void ipc_close(struct pipe *pipe)
{
    struct ipc_pipe *self = ipc_of(pipe);
    if (self->refusal)
        remember_refusal(self);
    /* In this order, so that the peer learns the reason before it sees the ring close. */
    if (self->ledger.account)
        ledger_close(&self->ledger, &pipe->error);
    self->ring->ops->close(self->ring);
    socket_close(pipe->fd);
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
};

/* Takes the ring, even on failure. */
static struct ipc_pipe *wrap(struct pipe_home *home, struct pipe *ring, struct error *error)
{
    struct ipc_pipe *self = calloc(1, sizeof *self);
    if (!self) {
        ring->ops->close(ring);
        error_no_memory(error);
        return NULL;
    }
    self->pipe = (struct pipe){.ops = &ipc_ops,
                               .fd = socket_own(epoll_create1(EPOLL_CLOEXEC)),
                               .numa_node = -1,
                               .local_name = "gpu",
                               .remote_name = "gpu"};
    self->home = home;
    self->ring = ring;
    self->input.rest.data = self->input_buffer;
    struct epoll_event event = {.events = EPOLLIN, .data.ptr = ring};
    if (self->pipe.fd >= 0 && !epoll_ctl(self->pipe.fd, EPOLL_CTL_ADD, ring->fd, &event))
        return self;
    error_from_errno(error, "cannot watch the ring for CUDA IPC");
    ipc_close(&self->pipe);
    return NULL;
}

pyxfer_status ipc_dial(struct pipe_home *home, const char *name, struct refusal *refusal,
                       struct pipe **pipe, struct error *error)
{
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends))
        return error_from_errno(error, "cannot make a socket for CUDA IPC");
    socket_own(ends[0]);
    struct pipe *ring = NULL;
    pyxfer_status status = ring_dial(name, socket_own(ends[1]), &ring, error);
    socket_close(ends[1]);
    struct ipc_pipe *self = status ? NULL : wrap(home, ring, error);
    if (!self) {
        socket_close(ends[0]);
        return error->status;
    }
    if (ipc_open_ledger(self, ends[0], error)) {
        ipc_close(&self->pipe);
        return error->status;
    }
    self->refusal = refusal;
    *pipe = &self->pipe;
    return PYXFER_OK;
}

pyxfer_status ipc_accept(struct pipe_home *home, int listener, struct pipe **pipe,
                         struct error *error)
{
    pyxfer_status status = ring_accept(listener, pipe, error);
    if (status || !*pipe)
        return status;
    struct ipc_pipe *self = wrap(home, *pipe, error);
    *pipe = self ? &self->pipe : NULL;
    return self ? PYXFER_OK : error->status;
}
