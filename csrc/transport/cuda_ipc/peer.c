#include "transport/cuda_ipc/peer.h"

#include "base/futex.h"
#include "base/process.h"
#include "base/text.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

/* Descriptors in a socket count against the sender's limit on open files, so let it hold few. */
#define SOCKET_BYTES (16 << 10)
/* The acceptor does not hear of a session's end. It keeps mappings this long for the next
 * connection. */
#define UNCONNECTED_TIME (10 * SECOND)
#define NOTES_AT_A_TIME 16

static const struct error closed = {PYXFER_PEER_LOST, "the peer closed the connection"};

void home_init(struct ipc_home *home, struct devices *devices, unsigned transport_index)
{
    *home = (struct ipc_home){
        .devices = devices, .transport_index = transport_index, .lock = PTHREAD_MUTEX_INITIALIZER};
    list_init(&home->regions);
    list_init(&home->peers);
}

void home_close(struct ipc_home *home)
{
    pthread_mutex_lock(&home->lock);
    LIST_EACH (peer, &home->peers, struct ipc_peer, in_home) {
        pthread_mutex_lock(&peer->lock);
        peer->is_abandoned = true;
        pthread_mutex_unlock(&peer->lock);
        ipc_peer_end(peer, &closed);
    }
    pthread_mutex_unlock(&home->lock);
    for (unsigned threads; (threads = home->threads);)
        futex_wait(&home->threads, threads, NEVER);
}

struct ipc_peer *ipc_peer_open(struct ipc_home *home, int socket, pid_t pid, uint64_t token,
                               bool is_connector, struct error *error)
{
    int wake_fd = socket_own(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
    struct ipc_peer *peer = wake_fd < 0 ? NULL : malloc(sizeof *peer);
    if (!peer) {
        error_from_errno(error, "cannot keep track of the peer's GPU memory");
        socket_close(wake_fd);
        socket_close(socket);
        return NULL;
    }
    setsockopt(socket, SOL_SOCKET, SO_SNDBUF, &(int){SOCKET_BYTES}, sizeof(int));
    *peer =
        (struct ipc_peer){home,         socket, wake_fd,         pid,
                          is_connector, token,  .references = 1, .lock = PTHREAD_MUTEX_INITIALIZER};
    struct list *lists[] = {&peer->exports_to_send, &peer->exports_sent, &peer->exports_revoked,
                            &peer->imports_to_map,  &peer->imports_idle, &peer->imports_revoked};
    for (size_t i = 0; i < LENGTH(lists); i++)
        list_init(lists[i]);
    pthread_mutex_lock(&home->lock);
    list_append(&home->peers, &peer->in_home);
    pthread_mutex_unlock(&home->lock);
    return peer;
}

/* Needs the home's lock. */
static bool try_hold(struct ipc_peer *peer)
{
    pthread_mutex_lock(&peer->lock);
    bool is_open = !peer->failure.status;
    pthread_mutex_unlock(&peer->lock);
    peer->references += is_open;
    return is_open;
}

bool ipc_peer_try_hold(struct ipc_peer *peer)
{
    pthread_mutex_lock(&peer->home->lock);
    bool is_held = try_hold(peer);
    pthread_mutex_unlock(&peer->home->lock);
    return is_held;
}

struct ipc_peer *ipc_peer_find(struct ipc_home *home, pid_t pid, uint64_t token)
{
    struct ipc_peer *found = NULL;
    pthread_mutex_lock(&home->lock);
    LIST_EACH (peer, &home->peers, struct ipc_peer, in_home)
        if (!found && token && peer->token == token && peer->pid == pid && !peer->is_connector &&
            try_hold(peer))
            found = peer;
    pthread_mutex_unlock(&home->lock);
    return found;
}

void ipc_peer_release(struct ipc_peer *peer)
{
    pthread_mutex_lock(&peer->home->lock);
    bool is_last = !--peer->references;
    if (is_last)
        list_remove(&peer->in_home);
    pthread_mutex_unlock(&peer->home->lock);
    if (!is_last)
        return;
    socket_close(peer->socket);
    socket_close(peer->wake_fd);
    writer_free(&peer->outbox);
    free(peer);
}

void ipc_peer_wake(struct ipc_peer *peer)
{
    eventfd_write(peer->wake_fd, 1);
}

void ipc_peer_end(struct ipc_peer *peer, const struct error *why)
{
    /* First, as whoever finds the peer ending connects again. */
    if (why->status == PYXFER_DEVICE_ERROR) {
        pthread_mutex_lock(&peer->home->lock);
        if (peer->refusal)
            *peer->refusal = (struct refusal){clock_now(), *why};
        pthread_mutex_unlock(&peer->home->lock);
    }
    pthread_mutex_lock(&peer->lock);
    if (!peer->failure.status)
        peer->failure = *why;
    pthread_mutex_unlock(&peer->lock);
    ipc_peer_wake(peer);
}

void ipc_peer_post(struct ipc_peer *peer, const struct note *note)
{
    struct writer *outbox = &peer->outbox;
    if (note)
        put_raw(outbox, note, sizeof *note);
    size_t sent = 0;
    while (sent < outbox->length && note_send(peer->socket, outbox->data + sent, -1))
        sent += sizeof *note;
    if (sent < outbox->length && errno != EAGAIN)
        sent = outbox->length; /* reading will show that the peer has gone */
    if (sent)
        memmove(outbox->data, outbox->data + sent, outbox->length -= sent);
    peer->is_blocked = outbox->length;
}

static pyxfer_status act_on(struct ipc_peer *peer, const struct note *note, int fd, bool is_ending,
                            struct error *error)
{
    if (note->kind == NOTE_UNMAPPED)
        return exports_take_back(peer, note->id, error);
    if (note->kind != NOTE_REFUSAL)
        return is_ending ? PYXFER_OK : imports_hear(peer, note, fd, error);
    error_set(error, PYXFER_DEVICE_ERROR, "the peer says: %.*s", (int)sizeof note->reason,
              note->reason);
    peer->has_refused = true;
    return error->status;
}

static void set_reading(struct ipc_peer *peer, bool is_reading)
{
    pthread_mutex_lock(&peer->lock);
    peer->is_reading = is_reading;
    pthread_mutex_unlock(&peer->lock);
}

/* Returns whether there were any. */
static bool read_notes(struct ipc_peer *peer, bool is_ending)
{
    unsigned count = 0;
    set_reading(peer, true);
    for (; count < NOTES_AT_A_TIME && !peer->has_hung_up; count++) {
        struct note note;
        struct error error = closed;
        int fd = -1;
        ssize_t size = note_receive(peer->socket, &note, &fd);
        if (size < 0 && errno == EAGAIN)
            break;
        peer->has_hung_up = size <= 0;
        if (size <= 0 || (size == sizeof note ? act_on(peer, &note, fd, is_ending, &error)
                                              : ipc_violation(&error, "a short note")))
            ipc_peer_end(peer, &error);
        if (fd >= 0)
            close(fd);
    }
    set_reading(peer, false);
    return count;
}

static void sleep_until(struct ipc_peer *peer, int64_t due)
{
    /* Copies and connections let go of an import without a word. */
    int64_t now = clock_now();
    if (!list_empty(&peer->imports_revoked))
        due = MIN(due, now + MILLISECOND);
    struct pollfd watched[] = {
        {peer->wake_fd, POLLIN, 0},
        {peer->has_hung_up ? -1 : peer->socket, POLLIN | (peer->is_blocked ? POLLOUT : 0), 0}};
    struct timespec pause = clock_timespec(MAX(due - now, 0));
    if (ppoll(watched, LENGTH(watched), due == NEVER ? NULL : &pause, NULL) > 0 && watched->revents)
        eventfd_read(peer->wake_fd, &(eventfd_t){0});
}

/* One driver call or a few of each kind in turn, so that none waits behind all of another. */
static struct error serve(struct ipc_peer *peer)
{
    for (struct error error;;) {
        pthread_mutex_lock(&peer->lock);
        error = peer->failure;
        int64_t ends = peer->connections || peer->is_connector
                           ? NEVER
                           : peer->unconnected_since + UNCONNECTED_TIME;
        pthread_mutex_unlock(&peer->lock);
        if (error.status)
            return error;
        ipc_peer_post(peer, NULL);
        bool has_worked = read_notes(peer, false);
        pyxfer_status status = exports_step(peer, &error);
        has_worked |= imports_step(peer) || status == PYXFER_PENDING;
        if (peer->outbox.failed)
            status = error_no_memory(&error);
        if (status && status != PYXFER_PENDING)
            ipc_peer_end(peer, &error);
        else if (clock_now() >= ends)
            ipc_peer_end(peer, &closed);
        else if (!has_worked)
            sleep_until(peer, MIN(ends, peer->sweep_due));
    }
}

/* Unmaps the peer's memory, and then waits until the peer has done the same with ours. */
static void wind_up(struct ipc_peer *peer, const struct error *why)
{
    if (why->status == PYXFER_DEVICE_ERROR && !peer->has_refused) {
        struct note note = {.kind = NOTE_REFUSAL};
        text_copy(note.reason, sizeof note.reason, why->message);
        /* Past the limit on the socket, as the peer must hear it. */
        setsockopt(peer->socket, SOL_SOCKET, SO_SNDBUF, &(int){2 * SOCKET_BYTES}, sizeof(int));
        note_send(peer->socket, &note, -1);
    }
    imports_end(peer);
    for (bool is_shut = false, is_abandoned = false; !is_shut || !is_abandoned;) {
        bool has_worked = read_notes(peer, true);
        exports_end(peer);
        has_worked |= imports_step(peer);
        is_shut = list_empty(&peer->imports_revoked);
        if (is_shut)
            shutdown(peer->socket, SHUT_WR);
        pthread_mutex_lock(&peer->lock);
        is_abandoned = peer->is_abandoned || peer->has_hung_up;
        pthread_mutex_unlock(&peer->lock);
        peer->is_blocked = false;
        if (!has_worked && !(is_shut && is_abandoned))
            sleep_until(peer, NEVER);
    }
    peer->has_hung_up = true;
    exports_end(peer);
}

static void *run(void *argument)
{
    struct ipc_peer *peer = argument;
    struct ipc_home *home = peer->home;
    struct error why = serve(peer);
    wind_up(peer, &why);
    ipc_peer_release(peer);
    home->threads--;
    futex_wake(&home->threads);
    return NULL;
}

/* Needs both locks. */
static pyxfer_status start(struct ipc_peer *peer, struct error *error)
{
    pthread_t thread;
    if (thread_start(&thread, "pyxfer-mapper", run, peer, error))
        return error->status;
    pthread_detach(thread);
    peer->is_started = true;
    peer->references++;
    peer->home->threads++;
    LIST_EACH (region, &peer->home->regions, struct shared_region, in_home)
        if (region->is_readable && peer->token)
            exports_want(peer, region, false);
    return PYXFER_OK;
}

pyxfer_status ipc_peer_add_connection(struct ipc_peer *peer, struct error *error)
{
    pthread_mutex_lock(&peer->home->lock);
    pthread_mutex_lock(&peer->lock);
    pyxfer_status status = peer->is_started ? PYXFER_OK : start(peer, error);
    peer->connections += !status;
    pthread_mutex_unlock(&peer->lock);
    pthread_mutex_unlock(&peer->home->lock);
    return status;
}

void ipc_peer_remove_connection(struct ipc_peer *peer)
{
    pthread_mutex_lock(&peer->lock);
    peer->connections--;
    peer->unconnected_since = clock_now();
    if (!peer->token && !peer->failure.status)
        peer->failure = closed;
    pthread_mutex_unlock(&peer->lock);
    ipc_peer_wake(peer);
}
