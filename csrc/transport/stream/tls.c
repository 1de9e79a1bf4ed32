/* libssl never sees the socket. It writes records to the connection's buffer, and only when a whole
 * one fits, so it never has to come back for the caller's bytes. It hands out a record's bytes only
 * after checking its tag, so no altered byte reaches the caller's memory. */
#include "transport/stream/tls.h"

#include "base/clock.h"
#include "base/openssl.h"
#include "base/text.h"
#include "transport/stream/libssl.h"
#include "transport/stream/socket_state.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define RECORD_BYTES (16 * KIB)
#define SEALED_BYTES (RECORD_BYTES + 512) /* with its overhead, and a change of key before it */
/* AES-GCM wears a key out after some 300 GB, and libssl leaves it to us to change it. */
#define RECORDS_PER_KEY (1 << 14)
#define PAGE_BYTES (4 * KIB)
#define IDLE_TIME SECOND
#define CIPHER "TLS_AES_128_GCM_SHA256"
#define IDENTITY "pyxfer"

/* One record's bytes in the clear. */
struct record {
    char *start, *end;
    unsigned turns;
    _Alignas(CACHE_LINE) char space[RECORD_BYTES + PAGE_BYTES];
};

struct tls {
    struct ssl *ssl;
    struct writer key; /* until it is established */
    bool is_established;
    bool is_starved; /* libssl's last call ran out of input */
    bool has_failed; /* for the reason in the connection's error */
    size_t moved;    /* bytes, since it last slept */
    int64_t busy_at; /* when it last moved more than a few frames, or 0 if it has shrunk since */
    struct record out, in;
};

static struct ssl_context *shared_context;
static struct bio_method *buffer_method;

/* ------------------------------------------------------------------------ what libssl calls */

static int write_buffer(struct bio *bio, const char *data, int length)
{
    struct bounce *out = &((struct socket_connection *)libssl.BIO_get_data(bio))->out;
    if ((size_t)length > BOUNCE_BYTES - out->end)
        return -1;
    memcpy(out->data + out->end, data, (size_t)length);
    out->end += (size_t)length;
    return length;
}

static int read_buffer(struct bio *bio, char *data, int length)
{
    struct socket_connection *self = libssl.BIO_get_data(bio);
    size_t bytes = MIN((size_t)length, self->in.end - self->in.start);
    if (!bytes) {
        self->tls->is_starved = true;
        libssl.BIO_set_flags(bio, BIO_FLAGS_READ | BIO_FLAGS_SHOULD_RETRY);
        return -1;
    }
    memcpy(data, self->in.data + self->in.start, bytes);
    bounce_consume(&self->in, bytes);
    return (int)bytes;
}

static long control_buffer(struct bio *bio, int command, long number, void *pointer)
{
    (void)bio, (void)number, (void)pointer;
    return command == BIO_CTRL_FLUSH;
}

static unsigned give_listeners_key(struct ssl *ssl, const char *identity, unsigned char *key,
                                   unsigned room)
{
    (void)identity;
    const struct socket_connection *self = libssl.BIO_get_data(libssl.SSL_get_rbio(ssl));
    const struct writer *ours = &self->tls->key;
    if (ours->length > room)
        return 0;
    memcpy(key, ours->data, ours->length);
    return (unsigned)ours->length;
}

static unsigned give_callers_key(struct ssl *ssl, const char *hint, char *identity,
                                 unsigned identity_room, unsigned char *key, unsigned room)
{
    text_copy(identity, identity_room, IDENTITY);
    return give_listeners_key(ssl, hint, key, room);
}

/* ------------------------------------------------------------------------------- setting up */

static struct ssl_context *make_context(void)
{
    if (!buffer_method && !(buffer_method = libssl.BIO_meth_new(BIO_TYPE_SOURCE_SINK, IDENTITY)))
        return NULL;
    libssl.BIO_meth_set_write(buffer_method, write_buffer);
    libssl.BIO_meth_set_read(buffer_method, read_buffer);
    libssl.BIO_meth_set_ctrl(buffer_method, control_buffer);
    struct ssl_context *context = libssl.SSL_CTX_new(libssl.TLS_method());
    if (!context ||
        !libssl.SSL_CTX_ctrl(context, SSL_CTRL_SET_MIN_PROTO_VERSION, TLS1_3_VERSION, NULL) ||
        !libssl.SSL_CTX_ctrl(context, SSL_CTRL_SET_MAX_PROTO_VERSION, TLS1_3_VERSION, NULL) ||
        !libssl.SSL_CTX_set_ciphersuites(context, CIPHER) ||
        !libssl.SSL_CTX_set_num_tickets(context, 0)) {
        libssl.SSL_CTX_free(context);
        return NULL;
    }
    /* The host's configuration may ask for certificates. */
    libssl.SSL_CTX_set_verify(context, SSL_VERIFY_NONE, NULL);
    libssl.SSL_CTX_set_psk_client_callback(context, give_callers_key);
    libssl.SSL_CTX_set_psk_server_callback(context, give_listeners_key);
    return context;
}

static pyxfer_status set_up(struct error *error)
{
    if (libssl_load(error))
        return error->status;
    struct ssl_context *context = make_context();
    struct ssl *ssl = context ? libssl.SSL_new(context) : NULL;
    /* With none, every handshake would fail, and seem to do so for a wrong secret. */
    struct cipher_stack *allowed = ssl ? libssl.SSL_get1_supported_ciphers(ssl) : NULL;
    if (allowed)
        shared_context = context;
    else if (ssl)
        error_set(error, PYXFER_SYSTEM_ERROR,
                  "OpenSSL's configuration forbids TLS 1.3 with " CIPHER
                  "; allow it in openssl.cnf, at a security level of at most 3");
    else
        error_set(error, PYXFER_SYSTEM_ERROR, "libssl cannot set TLS 1.3 up: %s",
                  libssl_take_reason());
    libssl.OPENSSL_sk_free((struct stack *)allowed);
    libssl.SSL_free(ssl);
    if (allowed)
        return PYXFER_OK;
    libssl.SSL_CTX_free(context);
    libssl.ERR_clear_error();
    return error->status;
}

pyxfer_status tls_prepare(struct error *error)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&lock);
    pyxfer_status status = shared_context ? PYXFER_OK : set_up(error);
    pthread_mutex_unlock(&lock);
    return status;
}

/* ----------------------------------------------------------------------------- a connection */

/* Each lies elsewhere in its page. On AMD's processors, a copy to just past its source's place in a
 * page is ten times slower, and libssl's buffers could otherwise stay in that spot for good. */
static void record_begin(struct record *record)
{
    record->start = record->end = record->space + ++record->turns * CACHE_LINE % PAGE_BYTES;
}

static size_t record_length(const struct record *record)
{
    return (size_t)(record->end - record->start);
}

static bool enter(struct socket_connection *self)
{
    if (self->tls->has_failed)
        return false;
    if (openssl_enter())
        return true;
    error_set(&self->connection.error, PYXFER_CLOSED, "the process is exiting");
    self->tls->has_failed = true;
    return false;
}

static void forget_key(struct tls *tls)
{
    if (tls->key.data)
        explicit_bzero(tls->key.data, tls->key.length);
    writer_free(&tls->key);
}

static void shake_hands(struct socket_connection *self)
{
    struct tls *tls = self->tls;
    tls->is_starved = false;
    bool is_done = libssl.SSL_do_handshake(tls->ssl) == 1;
    if (!is_done && tls->is_starved)
        return;
    forget_key(tls);
    /* libssl would also take a listener that ignores our key and shows any certificate. */
    tls->is_established = is_done && libssl.SSL_session_reused(tls->ssl);
    tls->has_failed = !tls->is_established;
    if (tls->has_failed)
        error_set(&self->connection.error, PYXFER_UNAUTHENTICATED,
                  "the two ends hold different secrets, or the handshake was altered on its way "
                  "(TLS: %s); give both the same PYXFER_SECRET",
                  is_done ? "the key was not used" : libssl_take_reason());
}

/* Returns whether a record can be sealed now. */
static bool make_room(struct socket_connection *self)
{
    if (self->out.end > BOUNCE_BYTES - SEALED_BYTES && socket_flush(&self->connection) < 0)
        self->tls->has_failed = true;
    return self->out.end <= BOUNCE_BYTES - SEALED_BYTES && !self->tls->has_failed;
}

/* Seals what has been gathered. Returns false if there is no room, or on failure. */
static bool seal(struct socket_connection *self)
{
    struct tls *tls = self->tls;
    int bytes = (int)record_length(&tls->out);
    if (!bytes)
        return true;
    if (!make_room(self) || !enter(self))
        return false;
    bool is_worn = tls->out.turns % RECORDS_PER_KEY == 0;
    tls->has_failed = (is_worn && !libssl.SSL_key_update(tls->ssl, SSL_KEY_UPDATE_NOT_REQUESTED)) ||
                      libssl.SSL_write(tls->ssl, tls->out.start, bytes) != bytes;
    if (tls->has_failed)
        error_set(&self->connection.error, PYXFER_PEER_LOST, "libssl cannot encrypt: %s",
                  libssl_take_reason());
    openssl_leave();
    record_begin(&tls->out);
    return !tls->has_failed;
}

static ssize_t tls_send(struct connection *connection, struct spans *spans)
{
    struct socket_connection *self = socket_of(connection);
    struct record *out = &self->tls->out;
    size_t total = 0;
    while (self->tls->is_established && spans->bytes && total < BOUNCE_BYTES &&
           (record_length(out) < RECORD_BYTES || seal(self))) {
        size_t bytes = MIN(spans->bytes, RECORD_BYTES - record_length(out));
        host_gather(spans, out->end, bytes);
        out->end += bytes;
        total += bytes;
    }
    self->tls->moved += total;
    return self->tls->has_failed ? -1 : (ssize_t)total;
}

static int tls_flush(struct connection *connection)
{
    struct socket_connection *self = socket_of(connection);
    bool is_sealed = seal(self);
    return self->tls->has_failed ? -1 : is_sealed ? socket_flush(connection) : 0;
}

/* Decrypts the next record. Returns false unless all of it has come, unaltered. */
static bool unseal(struct socket_connection *self)
{
    struct tls *tls = self->tls;
    if (!self->in.end || !enter(self))
        return false;
    record_begin(&tls->in);
    tls->is_starved = false;
    int bytes = libssl.SSL_read(tls->ssl, tls->in.start, RECORD_BYTES);
    tls->has_failed = bytes <= 0 && !tls->is_starved;
    if (tls->has_failed)
        error_set(&self->connection.error, PYXFER_UNAUTHENTICATED,
                  "encrypted bytes were altered on their way (TLS: %s)", libssl_take_reason());
    openssl_leave();
    tls->in.end += MAX(bytes, 0);
    return bytes > 0;
}

static void advance_handshake(struct socket_connection *self)
{
    if (!enter(self))
        return;
    shake_hands(self);
    openssl_leave();
    if (!self->tls->has_failed && socket_flush(&self->connection) < 0)
        self->tls->has_failed = true;
}

static ssize_t tls_receive(struct connection *connection, struct spans *spans)
{
    struct socket_connection *self = socket_of(connection);
    struct tls *tls = self->tls;
    struct record *in = &tls->in;
    size_t total = 0;
    /* The rail knows nothing of the handshake's bytes, and does not flush what is left of them. */
    if (!tls->is_established && socket_flush(connection) < 0)
        return -1;
    while (!total && !tls->has_failed) {
        if (!record_length(in) && !self->in.end) {
            ssize_t received = socket_fill(self, BOUNCE_BYTES);
            if (received <= 0)
                return received;
        }
        if (!tls->is_established)
            advance_handshake(self);
        while (tls->is_established && spans->bytes && (record_length(in) || unseal(self))) {
            size_t bytes = MIN(spans->bytes, record_length(in));
            host_scatter(spans, in->start, bytes);
            in->start += bytes;
            total += bytes;
        }
    }
    tls->moved += total;
    return tls->has_failed ? -1 : (ssize_t)total;
}

/* Lets go of the whole pages in a buffer that holds nothing. */
static void give_back(char *buffer, size_t bytes)
{
    size_t page = (size_t)getpagesize(), before = -(uintptr_t)buffer % page;
    if (bytes >= before + page)
        madvise(buffer + before, (bytes - before) / page * page, MADV_DONTNEED);
}

/* Every byte passes the buffers, so each peer that was ever busy would keep a megabyte or more.
 * Heartbeats bring an idle connection here every few seconds. */
static void shrink_if_idle(struct socket_connection *self)
{
    struct tls *tls = self->tls;
    if (tls->moved >= KIB)
        tls->busy_at = clock_now();
    tls->moved = 0;
    if (!tls->busy_at || self->in.end || self->out.end || record_length(&tls->in) ||
        record_length(&tls->out) || clock_now() - tls->busy_at < IDLE_TIME)
        return;
    tls->busy_at = 0;
    give_back(self->in.data, sizeof self->in.data);
    give_back(self->out.data, sizeof self->out.data);
    give_back(tls->in.space, sizeof tls->in.space);
    give_back(tls->out.space, sizeof tls->out.space);
}

static int tls_sleep(struct connection *connection, bool sending)
{
    struct socket_connection *self = socket_of(connection);
    const struct tls *tls = self->tls;
    shrink_if_idle(self);
    /* Until it is established, a sender waits for the peer and not for room. */
    int events = socket_sleep(connection, tls->is_established ? sending : self->out.end);
    return record_length(&tls->in) ? 0 : events;
}

static void tls_close(struct connection *connection)
{
    struct tls *tls = socket_of(connection)->tls;
    if (tls->has_failed)
        socket_flush(connection); /* one try for the alert that tells the peer why */
    if (openssl_enter()) {
        libssl.SSL_free(tls->ssl);
        openssl_leave();
    }
    forget_key(tls);
    free(tls);
    socket_disconnect(connection);
}

static const struct connection_ops tls_ops = {
    .send = tls_send,
    .receive = tls_receive,
    .flush = tls_flush,
    .sleep = tls_sleep,
    .close = tls_close,
    .sample = socket_sample,
};

static bool make_ssl(struct socket_connection *self, bool is_caller)
{
    struct ssl *ssl = self->tls->ssl = libssl.SSL_new(shared_context);
    struct bio *bio = ssl ? libssl.BIO_new(buffer_method) : NULL;
    if (!bio) {
        libssl.ERR_clear_error();
        return false;
    }
    libssl.BIO_set_data(bio, self);
    libssl.SSL_set_bio(ssl, bio, bio);
    (is_caller ? libssl.SSL_set_connect_state : libssl.SSL_set_accept_state)(ssl);
    return true;
}

int tls_start(struct connection *connection, bool is_caller, struct bytes key, struct bytes clear)
{
    struct socket_connection *self = socket_of(connection);
    struct tls *tls = self->tls = aligned_alloc(CACHE_LINE, sizeof *tls);
    if (!tls) {
        error_no_memory(&connection->error);
        return -1;
    }
    /* Not all of it: the records take no memory until they are used. */
    memset(tls, 0, offsetof(struct tls, out));
    tls->out.turns = tls->in.turns = 0;
    record_begin(&tls->out);
    record_begin(&tls->in);
    connection->ops = &tls_ops;
    text_copy(connection->detail, sizeof connection->detail, "encrypted: " CIPHER);
    put_raw(&tls->key, key.data, key.length);
    memcpy(self->out.data + self->out.end, clear.data, clear.length);
    self->out.end += clear.length;
    if (!enter(self))
        return -1;
    tls->has_failed = tls->key.failed || !make_ssl(self, is_caller);
    openssl_leave();
    if (tls->has_failed)
        error_no_memory(&connection->error);
    advance_handshake(self);
    return tls->has_failed ? -1 : 0;
}
