/* What a transport is: mechanism, and its limits. Choice, striping, retry, deadlines, framing and
 * fences are the core's.
 *
 * A transport gives connections: reliable, ordered byte streams that never block. The core runs one
 * protocol over all of them, starting with a handshake that is also the probe. A connection that
 * can reach the peer's memory by itself adds post() and reap(). One thread at a time uses a
 * connection, though not always the same one.
 */
#pragma once

#include "base/codec.h"
#include "base/features.h"
#include "base/json.h"
#include "base/log.h"
#include "base/settings.h"
#include "base/text.h"
#include "memory/device.h"
#include "memory/memory.h"

#include <sys/socket.h>

#define MAX_END_NAME 64
#define MAX_PATHS 1024      /* in one plan */
#define MAX_ENDS 64         /* NICs on one side of a plan */
#define MAX_LISTENERS 64    /* of one transport */
#define MAX_BLOB (48 * KIB) /* an offer, connection info or a region's keys */

/* What a path costs: the core uses the cheapest that work. Add up to 99 for distance. */
enum cost {
    COST_DEVICE_TO_DEVICE = 0,
    COST_SHARED_MEMORY = 100,
    COST_RDMA = 200,
    COST_STAGED = 300, /* GPU memory through pinned host memory */
    COST_TCP = 500,
    COST_IMPOSSIBLE = 1000,
};

/* A peer's region. The blobs are what its transports' pack_keys() wrote, and are untrusted. */
struct remote_memory {
    uint64_t address, length;
    uint32_t access; /* pyxfer_access bits */
    struct location location;
    struct bytes keys[MAX_TRANSPORTS];
};

/* One slice of a transfer, checked and expanded, with neighbours merged. */
struct pieces {
    struct spans local;
    const uint64_t *remote_offsets;             /* one for each span */
    size_t group_count;                         /* of local.groups */
    const struct remote_memory *const *remotes; /* one for each group */
    bool writes;
    /* post() sets these. The bytes count only once the target has flushed and checked its GPU
     * memory, once we have flushed ours, and once we have checked ours: see device_pin(). */
    bool needs_flush, needs_local_flush, is_pinned;
    bool has_buffers; /* post() sets it if it declines, and both ends' GPUs have buffers */
};

enum posting {
    POST_DONE,     /* all are with the NIC, and reap() will count the slice */
    POST_PARTLY,   /* no room: the same pieces come again, before any others */
    POST_DECLINED, /* none was posted: they go through the stream */
    POST_FAILED,
};

/* What write_info() returns, bar -1. */
enum { INFO_PENDING, INFO_WRITTEN, INFO_PARTLY_WRITTEN };

/* What the network has done for a connection, whatever the process at its far end is doing. */
struct connection_sample {
    uint64_t path; /* not 0, and the same for connections between the same two addresses or NICs */
    uint64_t acknowledgements; /* changes whenever the far kernel or NIC is heard */
    uint64_t bytes;            /* that have crossed, if known */
    bool is_waiting;     /* for that kernel or NIC, which has room, to acknowledge something */
    bool may_be_delayed; /* that acknowledgement, on purpose */
    int64_t round_trip;  /* a generous one; 0 if unknown */
    int64_t time;        /* the core sets it */
};

static inline uint64_t connection_path(const char *local_name, const char *remote_name)
{
    return text_hash(remote_name, text_hash(local_name, 0)) | 1;
}

/* How a peer's NIC reaches a GPU buffer, and a byte on the same GPU that it may read. */
struct buffer_keys {
    uint64_t address, readable_address;
    uint32_t key, readable_key;
};

struct gpu_buffers;
struct gpu_intake;
struct piece_cursor;

struct connection {
    const struct connection_ops *ops;
    int fd;        /* for epoll; the same for the connection's whole life */
    int numa_node; /* where its worker should run, or -1 */
    /* Until then its ends are being set up, and a delay says nothing about the network. NEVER while
     * that time is unknown. Only write_info() and read_info() change it. */
    int64_t probe_from;
    char local_name[MAX_END_NAME], remote_name[MAX_END_NAME]; /* the NICs or the addresses */
    char detail[2 * MAX_END_NAME];                            /* chosen: GIDs, MTU, cipher */
    struct error error;                                       /* set by an operation that fails */
};

/* An operation that returns -1, or POST_FAILED, has set connection->error, and only close()
 * follows. */
struct connection_ops {
    /* Both consume what they can of host spans, up to about a megabyte, and return how many bytes.
     * They are done with those bytes on return. */
    ssize_t (*send)(struct connection *connection, struct spans *spans);
    ssize_t (*receive)(struct connection *connection, struct spans *spans);
    /* send() may hold bytes back until this. Returns 1 when none is left, else 0. */
    int (*flush)(struct connection *connection);
    /* Nobody will poll for a while. Returns the epoll events on `fd` that mean "look again", or 0
     * if there is work already. `sending` asks to hear of room, too. */
    int (*sleep)(struct connection *connection, bool sending);
    /* Optional: polling starts again, so keep `fd` quiet. `signalled` says that it is readable,
     * and may come at any time. Without this the core takes `fd` out of epoll instead. */
    int (*wake)(struct connection *connection, bool signalled);
    /* On return the connection and its NIC touch no memory any more, at this end. */
    void (*close)(struct connection *connection);
    /* Optional, where that is slow: the same holds once `closed` is called, on any thread. */
    void (*close_later)(struct connection *connection, void (*closed)(void *), void *argument);
    /* For connections that cross a network. It may send a probe, whose answer the next call shows.
     */
    void (*sample)(struct connection *connection, struct connection_sample *sample);
    /* For TCP. Sends `clear` as it is, and from then on encrypts both ways under a key that the two
     * ends share. It may replace `ops`. Another key, or an altered byte, fails receive() as
     * UNAUTHENTICATED. Only a handshake's few bytes may have been sent before. */
    int (*encrypt)(struct connection *connection, bool is_caller, struct bytes key,
                   struct bytes clear);

    /* Optional, for connections that find each other through the core. write_info() is polled until
     * it returns INFO_WRITTEN, having written a blob. The connector's blob goes to the target's
     * answer(), and the answering connection's to the connector's read_info(), as does one that it
     * writes before that with INFO_PARTLY_WRITTEN. Until then send() and receive() return 0. */
    int (*write_info)(struct connection *connection, struct writer *blob);
    int (*read_info)(struct connection *connection, struct bytes blob);

    /* All three for a transport that `carries_device`. admit() says that the peer has passed the
     * handshake. send_gpu() takes a frame and its payload at once, and returns 1. Until it can, it
     * returns 0, having set `refusal` if it never will. It may be reading the pieces meanwhile, and
     * until a call with none has returned 1. receive_gpu() lists copies, and returns their bytes.
     */
    int (*admit)(struct connection *connection);
    int (*send_gpu)(struct connection *connection, struct bytes frame,
                    const struct piece_cursor *pieces, struct error *refusal);
    ssize_t (*receive_gpu)(struct connection *connection, struct gpu_intake *intake);

    /* Optional, one-sided. post() may consume the pieces, unless it declines. reap() returns how
     * many more posted slices, oldest first, are now complete at their destination. */
    enum posting (*post)(struct connection *connection, struct pieces *pieces);
    int (*reap)(struct connection *connection);

    /* Optional, all four: see rail/buffered.h. find_buffers() gives those of the GPU with this
     * UUID, or NULL if the connection cannot use them. write_buffer() returns 1, or 0 if there is
     * no room. has_written() returns 1 once the bytes are in the peer's buffer. After a 0, sleep()
     * wakes the rail for that. */
    struct gpu_buffers *(*find_buffers)(struct connection *connection, const uint8_t *gpu);
    struct buffer_keys (*describe_buffer)(struct connection *connection,
                                          const struct gpu_buffers *buffers, const char *address);
    int (*write_buffer)(struct connection *connection, const struct gpu_buffers *buffers,
                        struct iovec from, const struct buffer_keys *to, uint32_t *ticket);
    int (*has_written)(struct connection *connection, uint32_t ticket);
};

/* A candidate rail. Of the paths that cost the same, the core connects just enough, in the plan's
 * order, to use every NIC at both ends, and turns to the rest when those fail or are slow. */
struct path {
    unsigned local_end, remote_end; /* the NICs, each below MAX_ENDS */
    unsigned lane;                  /* further connections between the same NICs follow lane 0 */
    unsigned choices;               /* ways to connect it, such as GIDs; at least 1 */
    char local_name[MAX_END_NAME], remote_name[MAX_END_NAME];
};

/* The paths to one peer. It outlives the connections reached from it. */
struct plan {
    size_t count;
    struct path *paths;
    uint32_t peer_features; /* set by the core before it connects */
};

/* All of it outlives the transport. */
struct transport_context {
    const struct settings *settings;
    struct log *log;
    struct devices *devices;
    unsigned transport_index; /* the transport's position in `registrations` and `keys` */
    unsigned workers;
};

/* The head of a transport's own state. */
struct transport {
    const struct transport_ops *ops;
    struct transport_context context;
    /* Descriptors that the core watches, to call accept() when one is readable. */
    int listeners[MAX_LISTENERS];
    size_t listener_count;
};

/* Any thread may call these. Those marked "quick" run under a lock of the core's, and side by side.
 */
struct transport_ops {
    const char *name;                 /* in settings and on the wire */
    size_t slice_bytes, slice_pieces; /* the most in one slice; at most 1 GiB and 1 Mi */
    bool one_sided;                   /* its connections have post() */
    bool carries_device;   /* its connections take GPU memory; for others the core stages it */
    bool sends_references; /* the receiver copies from the sender's memory, after send() returns */
    bool shares_listener;  /* its connections may arrive at the engine's own address */

    /* NO_PATH says why this host cannot use it. Any other failure stops the engine's start. */
    pyxfer_status (*open)(const struct transport_context *context, struct transport **transport,
                          struct error *error);
    void (*close)(struct transport *transport);

    /* Quick. Writes what a peer needs to make a plan. */
    void (*offer)(struct transport *transport, struct writer *offer);
    /* Quick. `reached` is the address at which the peer answered. NO_PATH says why there is none.
     */
    pyxfer_status (*plan)(struct transport *transport, struct bytes offer,
                          const struct sockaddr_storage *reached, struct plan **plan,
                          struct error *error);
    void (*forget)(struct plan *plan);
    /* Quick. The core remembers the answer for the two locations. Before any transfer it asks about
     * host memory with no registrations and no keys. */
    unsigned (*cost)(struct transport *transport, const struct plan *plan, size_t path,
                     const struct memory *local, const struct remote_memory *remote);

    /* None of these three may wait for the network: a connection connects while the core polls it.
     */
    pyxfer_status (*connect)(struct transport *transport, const struct plan *plan, size_t path,
                             unsigned choice, struct connection **connection, struct error *error);
    /* Optional. OK with no connection is fine. After a failure the core leaves `fd` alone for a
     * while. */
    pyxfer_status (*accept)(struct transport *transport, int fd, struct connection **connection,
                            struct error *error);
    /* Optional: see write_info(). */
    pyxfer_status (*answer)(struct transport *transport, struct bytes blob,
                            struct connection **connection, struct error *error);

    /* Optional, all four or none, for transports with state for each region. register_memory() may
     * be slow, and leaves its state in memory->registrations. When deregister_memory() returns,
     * peers cannot write the memory; it may give STILL_MAPPED. pack_keys() is quick, and writes the
     * keys for peers. explain() gives the route, its reason and a remedy, or NULL. */
    pyxfer_status (*register_memory)(struct transport *transport, struct memory *memory,
                                     struct error *error);
    pyxfer_status (*deregister_memory)(struct transport *transport, struct memory *memory,
                                       struct error *error);
    void (*pack_keys)(struct transport *transport, const struct memory *memory,
                      struct writer *keys);
    const char *(*explain)(struct transport *transport, const struct memory *memory);

    /* Optional: the memory `is_remapped`, so let go of its old pages. It stays registered. */
    void (*release_pages)(struct transport *transport, struct memory *memory);

    /* Optional. report() is quick, and adds members to the transport's object in the engine's
     * report. survey() adds members to a host's survey. */
    void (*report)(struct transport *transport, struct json *json);
    void (*survey)(const struct settings *settings, struct json *json);
};

/* Every transport, the most preferred first. */
extern const struct transport_ops *const transport_table[MAX_TRANSPORTS];

extern const struct transport_ops cuda_ipc_transport, shm_transport, verbs_transport, tcp_transport;
