/* What a transport is: mechanism, and its limits. Choice, striping, retry, deadlines, framing and
 * fences are the core's.
 *
 * A transport gives pipes: reliable, ordered byte streams that never block. The core runs one
 * protocol over all of them, starting with a handshake that is also the probe. A pipe that can
 * reach the peer's memory by itself adds post() and reap(). One thread at a time uses a pipe,
 * though not always the same one.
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
#define MAX_BLOB (48 * KIB) /* an offer, an introduction or a region's keys */

/* What a path costs: the core uses the cheapest that work. Add up to 99 for distance. */
enum cost {
    COST_DEVICE_TO_DEVICE = 0,
    COST_SHARED_MEMORY = 100,
    COST_RDMA = 200,
    COST_STAGED = 300, /* GPU memory through pinned host memory */
    COST_TCP = 500,
    COST_IMPOSSIBLE = 1000,
};

/* A peer's region. The blobs are what its transports' publish() wrote, and are untrusted. */
struct remote_memory {
    uint64_t address, length;
    uint32_t access; /* pyxfer_access bits */
    struct place place;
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

/* What introduce() returns, bar -1. */
enum { INTRODUCING, INTRODUCED, INTRODUCED_PARTLY };

/* What the network has done for a pipe, whatever the process at its far end is doing. */
struct pipe_sample {
    uint64_t path; /* not 0, and the same for pipes between the same two addresses or NICs */
    uint64_t acknowledgements; /* changes whenever the far kernel or NIC is heard */
    uint64_t bytes;            /* that have crossed, if known */
    bool is_waiting;    /* for that kernel or NIC, which has room, to acknowledge something */
    int64_t round_trip; /* a generous one; 0 if unknown */
    int64_t time;       /* the core sets it */
};

static inline uint64_t pipe_path(const char *local_name, const char *remote_name)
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

struct pipe {
    const struct pipe_ops *ops;
    int fd;        /* for epoll; the same for the pipe's whole life */
    int numa_node; /* where its worker should run, or -1 */
    /* Until then its ends are being set up, and a delay says nothing about the network. NEVER while
     * that time is unknown. Only introduce() and meet() change it. */
    int64_t probe_from;
    char local_name[MAX_END_NAME], remote_name[MAX_END_NAME]; /* the NICs or the addresses */
    char detail[2 * MAX_END_NAME];                            /* what was chosen: GIDs, MTU */
    struct error error;                                       /* set by an operation that fails */
};

/* An operation that returns -1, or POST_FAILED, has set pipe->error, and only close() follows. */
struct pipe_ops {
    /* Both consume what they can of host spans, up to about a megabyte, and return how many bytes.
     * They are done with those bytes on return. */
    ssize_t (*send)(struct pipe *pipe, struct spans *spans);
    ssize_t (*receive)(struct pipe *pipe, struct spans *spans);
    /* send() may hold bytes back until this. Returns 1 when none is left, else 0. */
    int (*flush)(struct pipe *pipe);
    /* Nobody will poll for a while. Returns the epoll events on `fd` that mean "look again", or 0
     * if there is work already. `sending` asks to hear of room, too. */
    int (*sleep)(struct pipe *pipe, bool sending);
    /* Optional: polling starts again, so keep `fd` quiet. `signalled` says that it is readable,
     * and may come at any time. Without this the core takes `fd` out of epoll instead. */
    int (*wake)(struct pipe *pipe, bool signalled);
    /* On return the pipe and its NIC touch no memory any more, at this end. */
    void (*close)(struct pipe *pipe);
    /* Optional, where that is slow: the same holds once `closed` is called, on any thread. */
    void (*close_later)(struct pipe *pipe, void (*closed)(void *), void *argument);
    /* For pipes that cross a network. It may send a probe, whose answer the next call shows. */
    void (*sample)(struct pipe *pipe, struct pipe_sample *sample);

    /* Optional, for pipes that find each other through the core. introduce() is polled until it
     * returns INTRODUCED, having written a blob. The dialler's blob goes to the target's answer(),
     * and the answering pipe's to the dialler's meet(), as does one that it writes before that with
     * INTRODUCED_PARTLY. Until then send() and receive() return 0. */
    int (*introduce)(struct pipe *pipe, struct writer *blob);
    int (*meet)(struct pipe *pipe, struct bytes blob);

    /* All three for a transport that `carries_device`. admit() says that the peer has passed the
     * handshake. send_gpu() takes a frame and its payload at once, and returns 1. Until it can, it
     * returns 0, having set `refusal` if it never will. It may be reading the pieces meanwhile, and
     * until a call with none has returned 1. receive_gpu() lists copies, and returns their bytes.
     */
    int (*admit)(struct pipe *pipe);
    int (*send_gpu)(struct pipe *pipe, struct bytes frame, const struct piece_cursor *pieces,
                    struct error *refusal);
    ssize_t (*receive_gpu)(struct pipe *pipe, struct gpu_intake *intake);

    /* Optional, one-sided. post() may consume the pieces, unless it declines. reap() returns how
     * many more posted slices, oldest first, are now complete at their destination. */
    enum posting (*post)(struct pipe *pipe, struct pieces *pieces);
    int (*reap)(struct pipe *pipe);

    /* Optional, all four: see rail/buffered.h. find_buffers() gives those of the GPU with this
     * UUID, or NULL if the pipe cannot use them. write_buffer() returns 1, or 0 if there is no
     * room. has_written() returns 1 once the bytes are in the peer's buffer. After a 0, sleep()
     * wakes the rail for that. */
    struct gpu_buffers *(*find_buffers)(struct pipe *pipe, const uint8_t *gpu);
    struct buffer_keys (*describe_buffer)(struct pipe *pipe, const struct gpu_buffers *buffers,
                                          const char *address);
    int (*write_buffer)(struct pipe *pipe, const struct gpu_buffers *buffers, struct iovec from,
                        const struct buffer_keys *to, uint32_t *ticket);
    int (*has_written)(struct pipe *pipe, uint32_t ticket);
};

/* A candidate rail. Of the paths that cost the same, the core dials just enough, in the plan's
 * order, to use every NIC at both ends, and turns to the rest when those fail or are slow. */
struct path {
    unsigned local_end, remote_end; /* the NICs, each below MAX_ENDS */
    unsigned lane;                  /* further pipes between the same NICs follow lane 0 */
    unsigned variants;              /* ways to dial it, such as GIDs; at least 1 */
    char local_name[MAX_END_NAME], remote_name[MAX_END_NAME];
};

/* The paths to one peer. It outlives the pipes dialled from it. */
struct plan {
    size_t count;
    struct path *paths;
    uint32_t peer_features; /* set by the core before it dials */
};

/* All of it outlives the transport. */
struct transport_context {
    const struct settings *settings;
    struct log *log;
    struct devices *devices;
    unsigned slot; /* the transport's position in `attachments` and `keys` */
    unsigned workers;
};

/* The head of a transport's own state. */
struct transport {
    const struct transport_ops *ops;
    struct transport_context context;
    /* Descriptors that the core watches, to call attend() when one is readable. */
    int listeners[MAX_LISTENERS];
    size_t listener_count;
};

/* Any thread may call these. Those marked "quick" run under a lock of the core's, and side by side.
 */
struct transport_ops {
    const char *name;                 /* in settings and on the wire */
    size_t slice_bytes, slice_pieces; /* the most in one slice; at most 1 GiB and 1 Mi */
    bool one_sided;                   /* its pipes have post() */
    bool carries_device;              /* its pipes take GPU memory; for others the core stages it */
    bool lends;           /* the receiver copies from the sender's memory, after send() returns */
    bool shares_listener; /* its pipes may arrive at the engine's own address */

    /* NO_PATH says why this host cannot use it. Any other failure stops the engine's start. */
    pyxfer_status (*open)(const struct transport_context *context, struct transport **transport,
                          struct error *error);
    void (*close)(struct transport *transport);

    /* Quick. Writes what a peer needs to make a plan. */
    void (*offer)(struct transport *transport, struct writer *offer);
    /* Quick. `dialled` is the address at which the peer answered. NO_PATH says why there is none.
     */
    pyxfer_status (*plan)(struct transport *transport, struct bytes offer,
                          const struct sockaddr_storage *dialled, struct plan **plan,
                          struct error *error);
    void (*forget)(struct plan *plan);
    /* Quick. The core remembers the answer for the two places. Before any transfer it asks about
     * host memory with no attachments and no keys. */
    unsigned (*cost)(struct transport *transport, const struct plan *plan, size_t path,
                     const struct memory *local, const struct remote_memory *remote);

    /* None of these three may wait for the network: a pipe connects while the core polls it. */
    pyxfer_status (*dial)(struct transport *transport, const struct plan *plan, size_t path,
                          unsigned variant, struct pipe **pipe, struct error *error);
    /* Optional. OK with no pipe is fine. After a failure the core leaves `fd` alone for a while. */
    pyxfer_status (*attend)(struct transport *transport, int fd, struct pipe **pipe,
                            struct error *error);
    /* Optional: see introduce(). */
    pyxfer_status (*answer)(struct transport *transport, struct bytes blob, struct pipe **pipe,
                            struct error *error);

    /* Optional, all four or none, for transports with state for each region. attach() may be slow,
     * and leaves its state in memory->attachments. When detach() returns, peers cannot write the
     * memory; it may give STILL_MAPPED. publish() is quick, and writes the
     * keys for peers. explain() gives the route, its reason and a remedy, or NULL. */
    pyxfer_status (*attach)(struct transport *transport, struct memory *memory,
                            struct error *error);
    pyxfer_status (*detach)(struct transport *transport, struct memory *memory,
                            struct error *error);
    void (*publish)(struct transport *transport, const struct memory *memory, struct writer *keys);
    const char *(*explain)(struct transport *transport, const struct memory *memory);

    /* Optional: the memory `is_remapped`, so let go of its old pages. It stays attached. */
    void (*release_pages)(struct transport *transport, struct memory *memory);

    /* Optional. report() is quick, and adds members to the transport's object in the engine's
     * report. survey() adds members to a host's survey. */
    void (*report)(struct transport *transport, struct json *json);
    void (*survey)(const struct settings *settings, struct json *json);
};

/* Every transport, the most preferred first. */
extern const struct transport_ops *const transport_table[MAX_TRANSPORTS];

extern const struct transport_ops cuda_ipc_transport, shm_transport, verbs_transport, tcp_transport;
