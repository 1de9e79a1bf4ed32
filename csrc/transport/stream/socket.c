#include "transport/stream/socket.h"

#include "base/clock.h"
#include "base/process.h"
#include "base/text.h"
#include "transport/stream/socket_state.h"
#include "transport/stream/tls.h"

#include <errno.h>
#include <limits.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>

/* The kernel pays more for each small vector than it costs us to copy one. */
#define PACK_BELOW (4 * KIB)
/* Enough for a small frame and its payload to take one system call. */
#define SMALL_BYTES (16 * KIB)

static bool is_worth_packing(const struct spans *spans)
{
    return spans->bytes <= SMALL_BYTES || spans->bytes / spans->count < PACK_BELOW;
}

/* Turns what a failed system call left in errno into 0 for "not now", or -1. */
static int note_failure(struct connection *connection)
{
    if (errno == EAGAIN || errno == EINTR)
        return 0;
    error_set(&connection->error, errno == ECONNREFUSED ? PYXFER_REFUSED : PYXFER_PEER_LOST, "%m");
    return -1;
}

/* Lists the first spans, up to a megabyte. */
static size_t list_spans(const struct spans *spans, struct iovec *vectors, size_t capacity)
{
    size_t count = 0;
    for (size_t room = MIB; room && count < MIN(spans->count, capacity); count++) {
        vectors[count] = spans->next[count];
        vectors[count].iov_len = MIN(vectors[count].iov_len, room);
        room -= vectors[count].iov_len;
    }
    return count;
}

int socket_flush(struct connection *connection)
{
    struct bounce *out = &socket_of(connection)->out;
    if (!out->end)
        return 1;
    ssize_t sent =
        send(connection->fd, out->data + out->start, out->end - out->start, MSG_NOSIGNAL);
    if (sent < 0)
        return note_failure(connection);
    bounce_consume(out, (size_t)sent);
    return !out->end;
}

static ssize_t socket_send(struct connection *connection, struct spans *spans)
{
    struct bounce *out = &socket_of(connection)->out;
    if (is_worth_packing(spans)) {
        if (out->end == BOUNCE_BYTES && socket_flush(connection) < 0)
            return -1;
        size_t bytes = MIN(spans->bytes, BOUNCE_BYTES - out->end);
        host_gather(spans, out->data + out->end, bytes);
        out->end += bytes;
        return (ssize_t)bytes;
    }
    struct iovec vectors[IOV_MAX];
    size_t held = out->end - out->start;
    vectors[0] = (struct iovec){out->data + out->start, held};
    struct msghdr message = {.msg_iov = vectors,
                             .msg_iovlen = 1 + list_spans(spans, vectors + 1, IOV_MAX - 1)};
    ssize_t sent = sendmsg(connection->fd, &message, MSG_NOSIGNAL);
    if (sent < 0)
        return note_failure(connection);
    held = MIN(held, (size_t)sent);
    bounce_consume(out, held);
    spans_skip(spans, (size_t)sent - held);
    return sent - (ssize_t)held;
}

static ssize_t receive_vectors(struct connection *connection, struct iovec *vectors, size_t count)
{
    struct msghdr message = {.msg_iov = vectors, .msg_iovlen = count};
    ssize_t received = count == 1 ? recv(connection->fd, vectors->iov_base, vectors->iov_len, 0)
                                  : recvmsg(connection->fd, &message, 0);
    if (received)
        return received < 0 ? note_failure(connection) : received;
    error_set(&connection->error, PYXFER_PEER_LOST, "the peer closed the connection");
    return -1;
}

ssize_t socket_fill(struct socket_connection *self, size_t bytes)
{
    if (self->just_drained) {
        self->just_drained = false;
        return 0;
    }
    ssize_t received = receive_vectors(&self->connection, &(struct iovec){self->in.data, bytes}, 1);
    self->in.end = (size_t)MAX(received, 0);
    self->just_drained = received > 0 && self->in.end < bytes;
    return received;
}

static ssize_t socket_receive(struct connection *connection, struct spans *spans)
{
    struct socket_connection *self = socket_of(connection);
    struct bounce *in = &self->in;
    if (!in->end && !self->just_drained && !is_worth_packing(spans)) {
        struct iovec vectors[IOV_MAX];
        ssize_t received =
            receive_vectors(connection, vectors, list_spans(spans, vectors, IOV_MAX));
        spans_skip(spans, (size_t)MAX(received, 0));
        return received;
    }
    if (!in->end) {
        ssize_t received = socket_fill(self, MIN(spans->bytes + SMALL_BYTES, BOUNCE_BYTES));
        if (received <= 0)
            return received;
    }
    size_t bytes = MIN(spans->bytes, in->end - in->start);
    host_scatter(spans, in->data + in->start, bytes);
    bounce_consume(in, bytes);
    return (ssize_t)bytes;
}

int socket_sleep(struct connection *connection, bool sending)
{
    struct socket_connection *self = socket_of(connection);
    self->just_drained = false;
    return self->in.end ? 0 : EPOLLIN | (sending ? EPOLLOUT : 0);
}

void socket_sample(struct connection *connection, struct connection_sample *sample)
{
    struct tcp_info info = {0};
    getsockopt(connection->fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info});
    sample->path = socket_of(connection)->path;
    sample->acknowledgements = info.tcpi_segs_in;
    sample->bytes = info.tcpi_bytes_acked + info.tcpi_bytes_received;
    /* What this host could not even send, for want of a carrier or a route, counts too. */
    sample->is_waiting =
        info.tcpi_unacked || (info.tcpi_notsent_bytes && info.tcpi_snd_wnd > 2 * info.tcpi_snd_mss);
    /* A repeated segment is acknowledged at once. */
    sample->may_be_delayed = info.tcpi_unacked && !info.tcpi_retrans;
    sample->round_trip = (info.tcpi_rtt + 2 * (int64_t)info.tcpi_rttvar) * MICROSECOND;
}

void socket_disconnect(struct connection *connection)
{
    socket_close(connection->fd);
    free(socket_of(connection));
}

static const struct connection_ops socket_ops = {
    .send = socket_send,
    .receive = socket_receive,
    .flush = socket_flush,
    .sleep = socket_sleep,
    .close = socket_disconnect,
    .sample = socket_sample,
    .encrypt = tls_start,
};

static int open_socket(const struct sockaddr_storage *address)
{
    int on = 1, fd = socket(address->ss_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (socket_own(fd) < 0)
        return -1;
    /* Accepted sockets inherit these. Loopback has no congestion, and pacing only slows it. */
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    if (address_is_loopback(address))
        setsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, "reno", strlen("reno"));
    return fd;
}

static void name_end(const struct sockaddr_storage *address, char *name)
{
    struct endpoint endpoint = address_endpoint(address);
    text_copy(name, MAX_END_NAME, endpoint.host);
}

/* Takes the descriptor, even on failure. */
static pyxfer_status wrap(int fd, const struct sockaddr_storage *remote,
                          struct connection **connection, struct error *error)
{
    struct socket_connection *self = aligned_alloc(CACHE_LINE, sizeof *self);
    if (!self) {
        socket_close(fd);
        return error_no_memory(error);
    }
    /* Not all of it: the buffers take no memory until they are used. */
    self->connection = (struct connection){.ops = &socket_ops, .fd = fd, .numa_node = -1};
    self->just_drained = false;
    self->tls = NULL;
    self->out.start = self->out.end = self->in.start = self->in.end = 0;
    struct sockaddr_storage local = {0};
    if (!getsockname(fd, (struct sockaddr *)&local, &(socklen_t){sizeof local}))
        name_end(&local, self->connection.local_name);
    name_end(remote, self->connection.remote_name);
    self->path = connection_path(self->connection.local_name, self->connection.remote_name);
    *connection = &self->connection;
    return PYXFER_OK;
}

pyxfer_status socket_listen(struct sockaddr_storage *address, int *listener, struct error *error)
{
    int on = 1, fd = open_socket(address);
    socklen_t size = address_size(address);
    if (fd < 0 || setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) ||
        bind(fd, (struct sockaddr *)address, size) || listen(fd, SOMAXCONN) ||
        getsockname(fd, (struct sockaddr *)address, &size)) {
        int number = errno;
        char text[MAX_ADDRESS_TEXT];
        struct endpoint endpoint = address_endpoint(address);
        endpoint_format(&endpoint, text);
        socket_close(fd);
        errno = number;
        return error_from_errno(error, "cannot listen on %s", text);
    }
    *listener = fd;
    return PYXFER_OK;
}

static bool leave_by(int fd, const struct interface *from)
{
    /* An old kernel refuses the first to ordinary users; the routing table then decides. */
    setsockopt(fd, SOL_SOCKET, SO_BINDTODEVICE, from->name, (socklen_t)strlen(from->name));
    struct sockaddr_storage address = from->address;
    address_set_port(&address, 0);
    return !bind(fd, (struct sockaddr *)&address, address_size(&address));
}

pyxfer_status socket_connect(const struct sockaddr_storage *to, const struct interface *from,
                             struct connection **connection, struct error *error)
{
    int fd = open_socket(to);
    if (fd < 0)
        return error_from_errno(error, "cannot make a socket");
    if ((from && !leave_by(fd, from)) ||
        (connect(fd, (const struct sockaddr *)to, address_size(to)) && errno != EINPROGRESS)) {
        error_set(error, PYXFER_REFUSED, "%m");
        socket_close(fd);
        return error->status;
    }
    return wrap(fd, to, connection, error);
}

pyxfer_status socket_accept_fd(int listener, int *fd, struct error *error)
{
    *fd = socket_own(accept4(listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC));
    if (*fd < 0 && errno != EAGAIN && errno != ECONNABORTED && errno != EINTR)
        return error_from_errno(error, "cannot accept a connection");
    return PYXFER_OK;
}

pyxfer_status socket_accept(int listener, struct connection **connection, struct error *error)
{
    int fd = -1;
    *connection = NULL;
    if (socket_accept_fd(listener, &fd, error))
        return error->status;
    if (fd < 0)
        return PYXFER_OK;
    /* This fails only for a connection that is gone already, as its first read then shows. */
    struct sockaddr_storage remote = {.ss_family = AF_INET};
    getpeername(fd, (struct sockaddr *)&remote, &(socklen_t){sizeof remote});
    return wrap(fd, &remote, connection, error);
}
