#include "transport/stream/rendezvous.h"

#include "base/process.h"
#include "base/text.h"
#include "transport/stream/socket.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/un.h>
#include <unistd.h>

#define BOOT_ID_SIZE 40

/* Abstract sockets have no permissions, so each end checks who the other is. */
static pyxfer_status check_user(int fd, struct error *error)
{
    struct ucred peer;
    socklen_t size = sizeof peer;
    if (getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &size))
        return error_from_errno(error, "cannot tell the peer's user");
    if (peer.uid != geteuid())
        return error_set(error, PYXFER_DENIED,
                         "the peer runs as user %u and this process as %u; run both as one user",
                         peer.uid, geteuid());
    return PYXFER_OK;
}

static int open_socket(const char *name, struct sockaddr_un *address, socklen_t *size)
{
    *address = (struct sockaddr_un){.sun_family = AF_UNIX};
    text_copy(address->sun_path + 1, sizeof address->sun_path - 1, name);
    *size = (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + strlen(name));
    return socket_own(socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
}

pyxfer_status rendezvous_listen(char name[RENDEZVOUS_NAME_SIZE], int *listener, struct error *error)
{
    uint64_t random[2];
    if (random_fill(random, sizeof random, error))
        return error->status;
    snprintf(name, RENDEZVOUS_NAME_SIZE, "pyxfer-%016" PRIx64 "%016" PRIx64, random[0], random[1]);
    struct sockaddr_un address;
    socklen_t size = 0;
    int fd = open_socket(name, &address, &size);
    if (fd < 0 || bind(fd, (struct sockaddr *)&address, size) || listen(fd, SOMAXCONN)) {
        error_from_errno(error, "cannot listen for shared memory");
        socket_close(fd);
        return error->status;
    }
    *listener = fd;
    return PYXFER_OK;
}

/* Empty if it is unknown. Then only connecting can tell whether a peer is on this host. */
static void read_boot_id(char id[BOOT_ID_SIZE])
{
    if (!text_read_file("/proc/sys/kernel/random/boot_id", id, BOOT_ID_SIZE))
        *id = '\0';
}

void rendezvous_write_offer(const char *name, struct writer *offer)
{
    char boot_id[BOOT_ID_SIZE];
    read_boot_id(boot_id);
    put_text(offer, boot_id);
    put_text(offer, name);
}

pyxfer_status rendezvous_read_offer(struct reader *offer, char name[RENDEZVOUS_NAME_SIZE],
                                    struct error *error)
{
    char ours[BOOT_ID_SIZE], theirs[BOOT_ID_SIZE];
    read_boot_id(ours);
    get_text(offer, theirs, sizeof theirs);
    get_text(offer, name, RENDEZVOUS_NAME_SIZE);
    /* The prefix keeps a peer from pointing us at some other program's socket. */
    if (offer->failed || strncmp(name, "pyxfer-", strlen("pyxfer-")) != 0)
        return error_set(error, PYXFER_NO_PATH, "the peer's offer is malformed");
    if (*ours && *theirs && strcmp(ours, theirs) != 0)
        return error_set(error, PYXFER_NO_PATH, "the peer is on another host");
    return PYXFER_OK;
}

pyxfer_status rendezvous_connect(const char *name, int *reached, struct error *error)
{
    struct sockaddr_un address;
    socklen_t size = 0;
    int fd = open_socket(name, &address, &size);
    if (fd < 0)
        return error_from_errno(error, "cannot make a socket");
    if (connect(fd, (struct sockaddr *)&address, size)) {
        error_set(error, PYXFER_REFUSED,
                  "cannot reach the peer's socket (%m); run both in one network namespace");
    } else if (!check_user(fd, error)) {
        *reached = fd;
        return PYXFER_OK;
    }
    socket_close(fd);
    return error->status;
}

pyxfer_status rendezvous_accept(int listener, int *fd, struct error *error)
{
    if (socket_accept_fd(listener, fd, error))
        return error->status;
    if (*fd >= 0 && check_user(*fd, error)) {
        socket_close(*fd);
        *fd = -1;
    }
    return PYXFER_OK;
}
