#include "transport/stream/ring.h"

#include "base/clock.h"
#include "base/process.h"
#include "transport/stream/stores.h"

#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define RING_BYTES (512 * KIB)
/* Counters move in steps this large, so that both ends copy at once without sharing lines. */
#define STEP_BYTES (64 * KIB)
#define SMALL_BYTES (8 * KIB)

enum { WANTS_BYTES = 1, WANTS_ROOM = 2 };

/* What one side writes. The other side trusts none of it, and it never reads its own back. */
struct side {
    _Alignas(128) _Atomic uint64_t sent;
    _Alignas(128) _Atomic uint64_t received;
    _Atomic int64_t step_time;       /* that its last whole step of receiving took */
    _Alignas(128) atomic_uint sleep; /* what to wake it for; cleared by whoever does */
    _Alignas(4096) char ring[RING_BYTES];
};

struct shared {
    struct side connector, acceptor;
};

struct ring_connection {
    struct connection connection;
    struct shared *shared; /* NULL until the acceptor has the memfd */
    struct side *ours, *theirs;
    uint64_t sent, received;
    uint64_t shown_sent;                 /* as far as the peer has been told */
    uint64_t their_sent, their_received; /* as last read, and checked */
    int64_t their_time;
    struct store_choice stores;
    int passed_fd;
    bool asleep, hung_up;
};

/* The memfd, then perhaps a descriptor. */
union handover {
    struct cmsghdr header;
    char space[CMSG_SPACE(2 * sizeof(int))];
};

static struct ring_connection *ring_of(struct connection *connection)
{
    return CONTAINER_OF(connection, struct ring_connection, connection);
}

static int fail(struct ring_connection *self, const char *why)
{
    error_set(&self->connection.error, PYXFER_PEER_LOST, "%s", why);
    return -1;
}

static pyxfer_status map_rings(struct ring_connection *self, int memfd, bool reached,
                               struct error *error)
{
    struct shared *shared =
        mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED, memfd, 0);
    if (shared == MAP_FAILED)
        return error_from_errno(error, "cannot map shared memory");
    madvise(shared, sizeof *shared, MADV_DONTFORK);
    self->shared = shared;
    self->ours = reached ? &shared->connector : &shared->acceptor;
    self->theirs = reached ? &shared->acceptor : &shared->connector;
    return PYXFER_OK;
}

/* Returns 1 once the rings are mapped, 0 before the memfd has come, or -1. */
static int take_memfd(struct ring_connection *self)
{
    char byte = 0;
    union handover control = {0};
    struct msghdr message = {.msg_iov = &(struct iovec){&byte, 1},
                             .msg_iovlen = 1,
                             .msg_control = &control,
                             .msg_controllen = sizeof control};
    ssize_t received = recvmsg(self->connection.fd, &message, MSG_CMSG_CLOEXEC);
    if (received < 0 && errno == EAGAIN)
        return 0;
    if (received <= 0 || control.header.cmsg_level != SOL_SOCKET ||
        control.header.cmsg_type != SCM_RIGHTS)
        return fail(self, "no shared memory came with the connection");
    int fds[2] = {-1, -1};
    memcpy(fds, CMSG_DATA(&control.header), control.header.cmsg_len - CMSG_LEN(0));
    int memfd = fds[0];
    self->passed_fd = socket_own(fds[1]);
    /* A file that could shrink would let the peer kill us with SIGBUS. */
    int seals = fcntl(memfd, F_GET_SEALS), result = 1;
    struct stat file;
    if (seals < 0 || !(seals & F_SEAL_SHRINK) || fstat(memfd, &file) ||
        file.st_size != sizeof(struct shared))
        result = fail(self, "the shared memory is not a sealed pair of rings");
    else if (map_rings(self, memfd, false, &self->connection.error))
        result = -1;
    close(memfd);
    return result;
}

static void wake_peer(struct ring_connection *self, unsigned news)
{
    if (self->theirs->sleep & news && atomic_exchange(&self->theirs->sleep, 0))
        send(self->connection.fd, "", 1, MSG_NOSIGNAL);
}

/* A small frame is likely to be followed by its like. Storing to the next lines takes them back
 * from the peer's cache while we would only be waiting; a prefetch does not. */
static void reclaim_lines(struct ring_connection *self, uint64_t bytes)
{
    if (bytes > SMALL_BYTES || self->sent - self->their_received > RING_BYTES - 2 * SMALL_BYTES)
        return;
    for (uint64_t at = CACHE_LINE; at <= bytes + CACHE_LINE; at += CACHE_LINE)
        self->ours->ring[(self->sent + at) % RING_BYTES] = 0;
}

static int ring_flush(struct connection *connection)
{
    struct ring_connection *self = ring_of(connection);
    if (self->sent != self->shown_sent) {
        uint64_t bytes = self->sent - self->shown_sent;
        self->ours->sent = self->shown_sent = self->sent;
        wake_peer(self, WANTS_BYTES);
        reclaim_lines(self, bytes);
    }
    return 1;
}

/* These two read the peer's counter only when what is known of it runs out. -1 if it is absurd. */
static ssize_t room(struct ring_connection *self)
{
    if (self->sent - self->their_received > RING_BYTES - STEP_BYTES) {
        self->their_received = self->theirs->received;
        self->their_time = self->theirs->step_time;
    }
    uint64_t used = self->sent - self->their_received;
    return used <= RING_BYTES ? (ssize_t)(RING_BYTES - used) : -1;
}

static ssize_t waiting(struct ring_connection *self)
{
    bool looks = self->their_sent == self->received;
    if (looks)
        self->their_sent = self->theirs->sent;
    uint64_t used = self->their_sent - self->received;
    /* A small frame is read in three parts, which must not each wait for the other core. */
    for (uint64_t at = 0; looks && used <= SMALL_BYTES && at < used; at += CACHE_LINE)
        __builtin_prefetch(self->theirs->ring + (self->received + at) % RING_BYTES);
    return used <= RING_BYTES ? (ssize_t)used : -1;
}

static ssize_t stalled(struct ring_connection *self, ssize_t available)
{
    if (available < 0)
        return fail(self, "the shared ring is corrupt");
    return self->hung_up ? fail(self, "the peer closed the connection") : 0;
}

static size_t next_step(uint64_t position, ssize_t available, const struct spans *spans)
{
    return MIN(MIN(spans->bytes, (size_t)available), STEP_BYTES - position % STEP_BYTES);
}

static ssize_t ring_send(struct connection *connection, struct spans *spans)
{
    struct ring_connection *self = ring_of(connection);
    if (!self->shared)
        return 0;
    /* A peer that is polling can look a small payload's frame over while we copy the payload. */
    if (spans->groups && spans->bytes <= SMALL_BYTES)
        atomic_store_explicit(&self->ours->sent, self->sent, memory_order_release);
    uint64_t start = self->sent;
    ssize_t available = 0;
    bool is_large = spans->streaming || spans->bytes >= STEP_BYTES;
    while (spans->bytes && self->sent - start < RING_BYTES && (available = room(self)) > 0) {
        size_t bytes = next_step(self->sent, available, spans);
        int64_t began = bytes == STEP_BYTES ? clock_now() : 0;
        (is_large && self->stores.streams ? host_gather_streaming : host_gather)(
            spans, self->ours->ring + self->sent % RING_BYTES, bytes);
        self->sent += bytes;
        if (self->sent % STEP_BYTES == 0)
            ring_flush(connection);
        if (began) { /* only whole steps compare fairly */
            int64_t took = clock_now() - began;
            store_choice_note(&self->stores, MAX(took, self->their_time));
        }
    }
    return self->sent != start && available >= 0 ? (ssize_t)(self->sent - start)
                                                 : stalled(self, available);
}

static ssize_t ring_receive(struct connection *connection, struct spans *spans)
{
    struct ring_connection *self = ring_of(connection);
    int mapped = self->shared ? 1 : take_memfd(self);
    if (mapped <= 0)
        return mapped;
    uint64_t start = self->received;
    ssize_t available = 0;
    while (spans->bytes && self->received - start < RING_BYTES && (available = waiting(self)) > 0) {
        size_t bytes = next_step(self->received, available, spans);
        int64_t began = bytes == STEP_BYTES ? clock_now() : 0;
        host_scatter(spans, self->theirs->ring + self->received % RING_BYTES, bytes);
        if (began)
            atomic_store_explicit(&self->ours->step_time, clock_now() - began,
                                  memory_order_relaxed);
        self->received += bytes;
        if (self->received % STEP_BYTES == 0) {
            self->ours->received = self->received;
            wake_peer(self, WANTS_ROOM);
        }
    }
    return self->received != start && available >= 0 ? (ssize_t)(self->received - start)
                                                     : stalled(self, available);
}

static int ring_sleep(struct connection *connection, bool sending)
{
    struct ring_connection *self = ring_of(connection);
    if (!self->shared)
        return EPOLLIN;
    /* Set first and look second, as the peer does the reverse: one of us sees the other. */
    self->ours->sleep = WANTS_BYTES | (sending ? WANTS_ROOM : 0);
    self->asleep = true;
    return self->hung_up || waiting(self) || (sending && room(self)) ? 0 : EPOLLIN;
}

static int ring_wake(struct connection *connection, bool signalled)
{
    struct ring_connection *self = ring_of(connection);
    if (self->asleep)
        atomic_store_explicit(&self->ours->sleep, 0, memory_order_relaxed);
    self->asleep = false;
    if (signalled && self->shared) {
        char wake_ups[256];
        ssize_t count = recv(connection->fd, wake_ups, sizeof wake_ups, 0);
        self->hung_up |= count == 0 || (count < 0 && errno != EAGAIN);
    }
    return 0;
}

static void ring_close(struct connection *connection)
{
    struct ring_connection *self = ring_of(connection);
    if (self->shared)
        munmap(self->shared, sizeof *self->shared);
    socket_close(self->passed_fd);
    socket_close(connection->fd);
    free(self);
}

static const struct connection_ops ring_ops = {
    .send = ring_send,
    .receive = ring_receive,
    .flush = ring_flush,
    .sleep = ring_sleep,
    .wake = ring_wake,
    .close = ring_close,
};

/* Takes the descriptor, even on failure. */
static struct ring_connection *wrap(int fd, struct error *error)
{
    struct ring_connection *self = calloc(1, sizeof *self);
    if (!self) {
        socket_close(fd);
        error_no_memory(error);
        return NULL;
    }
    self->connection = (struct connection){
        .ops = &ring_ops, .fd = fd, .numa_node = -1, .local_name = "ring", .remote_name = "ring"};
    self->passed_fd = -1;
    return self;
}

static pyxfer_status give_memfd(struct ring_connection *self, int passed_fd, struct error *error)
{
    int memfd = memfd_create("pyxfer-ring", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (memfd < 0)
        return error_from_errno(error, "cannot make shared memory");
    union handover control = {.space = {0}};
    int fds[2] = {memfd, passed_fd};
    control.header.cmsg_len = CMSG_LEN(passed_fd < 0 ? sizeof *fds : sizeof fds);
    control.header.cmsg_level = SOL_SOCKET;
    control.header.cmsg_type = SCM_RIGHTS;
    memcpy(CMSG_DATA(&control.header), fds, sizeof fds);
    struct msghdr message = {.msg_iov = &(struct iovec){"", 1},
                             .msg_iovlen = 1,
                             .msg_control = &control,
                             .msg_controllen = sizeof control};
    bool given = !ftruncate(memfd, sizeof(struct shared)) &&
                 !fcntl(memfd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) &&
                 sendmsg(self->connection.fd, &message, MSG_NOSIGNAL) == 1;
    pyxfer_status status = given ? map_rings(self, memfd, true, error)
                                 : error_from_errno(error, "cannot hand over shared memory");
    close(memfd);
    return status;
}

pyxfer_status ring_connect(const char *name, int passed_fd, struct connection **connection,
                           struct error *error)
{
    int fd = -1;
    struct ring_connection *self = rendezvous_connect(name, &fd, error) ? NULL : wrap(fd, error);
    if (!self)
        return error->status;
    if (give_memfd(self, passed_fd, error)) {
        ring_close(&self->connection);
        return error->status;
    }
    *connection = &self->connection;
    return PYXFER_OK;
}

pyxfer_status ring_accept(int listener, struct connection **connection, struct error *error)
{
    int fd = -1;
    *connection = NULL;
    pyxfer_status status = rendezvous_accept(listener, &fd, error);
    if (status || fd < 0)
        return status;
    struct ring_connection *self = wrap(fd, error);
    if (!self)
        return error->status;
    *connection = &self->connection;
    return PYXFER_OK;
}

int ring_take_passed_fd(struct connection *connection)
{
    int passed_fd = ring_of(connection)->passed_fd;
    ring_of(connection)->passed_fd = -1;
    return passed_fd;
}
