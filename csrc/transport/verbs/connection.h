/* A connection is the connection of an RDMA rail: one reliable queue pair. It carries a byte
 * stream, written into a ring at the far end, and one-sided reads and writes. */
#pragma once

#include "transport/verbs/verbs.h"

#define FULL_RING_BYTES (256 * KIB) /* each way; the only size without FEATURE_RDMA_EXTENSIONS */
#define SMALL_RING_BYTES (16 * KIB)
#define MAX_RECEIVE_DEPTH 256
#define MIN_DEPTH 64      /* of both queues */
#define STREAM_RESERVE 32 /* requests that slices leave to the stream */
#define PSN_MASK 0xffffff
#define MAX_GATHER 8 /* entries in one work request */

/* One end of a connection, as it describes itself to the other. */
struct endpoint {
    char name[MAX_END_NAME];
    uint8_t adapter;
    struct gid gid;
    uint16_t lid;
    struct pkey pkey; /* the peer is told its value alone */
    bool needs_grh;
    uint8_t mtu;        /* as verbs numbers them */
    uint8_t read_depth; /* how many READs it can serve at once */
    uint32_t max_message, qp_number, psn, ring_key, ring_bytes;
    uint64_t ring_address;
};

/* What firmware does for a connection, each on a thread of setup.c. */
enum step { STEP_NONE, STEP_MAKE, STEP_CONNECT, STEP_STOP, STEP_DESTROY };

struct verbs_connection {
    struct connection base;
    struct verbs *verbs;
    struct adapter *adapter;
    struct ibv_comp_channel *channel;
    struct ibv_cq *cq;
    struct ibv_qp *qp;
    struct ibv_mr *rings_mr;
    char *rings; /* the incoming one, and then the outgoing one */
    char *outgoing;
    struct endpoint local, remote;
    uint32_t ring_bytes; /* as agreed */
    uint32_t send_depth, receive_depth, max_inline, max_gather, max_scatter;
    bool connects;
    bool is_extended; /* both ends have FEATURE_RDMA_EXTENSIONS */
    bool is_small;    /* its queues are, as the engine has many */
    struct fresh_keys fresh_keys;

    /* Under the lock of `setup`. */
    struct list node, queue_node;
    enum step step; /* that is queued or running */
    bool is_made, knows_peer, is_connected, is_stopped, is_closing;
    void (*closed)(void *); /* NULL once it has been called */
    void *closed_argument;
    int64_t created, making_time;
    struct ibv_qp_attr attributes;
    _Atomic(const char *) failure;
    struct error refusal; /* what `failure` points to if a step fails */

    bool has_told_progress;
    bool is_usable; /* the driver has seen that the queues exist */
    bool open;      /* a packet has crossed */
    bool armed;     /* the next completion signals the descriptor */
    bool stalled;   /* something found no room, and nothing has completed since */

    /* Work requests and slices. The counts wrap. */
    uint32_t posted, signalled, retired, receives_used;
    uint32_t slices_posted, slices_done, slices_reaped;
    bool awaits_buffer; /* a write from one, which `awaited` retires */
    uint32_t awaited;
    struct {
        bool started;
        size_t span, group, done; /* `done` is bytes of that span */
    } cursor;

    /* Positions in the two streams. */
    uint64_t written, sent, freed;
    uint64_t arrived, consumed, credited;
};

static inline struct verbs_connection *connection_of(struct connection *base)
{
    return CONTAINER_OF(base, struct verbs_connection, base);
}

static inline uint32_t connection_free_requests(const struct verbs_connection *connection)
{
    return connection->send_depth - (connection->posted - connection->retired);
}

static inline bool connection_has_retired(const struct verbs_connection *connection,
                                          uint32_t posted)
{
    return (int32_t)(connection->retired - posted) >= 0;
}

static inline uint32_t connection_max_message(const struct verbs_connection *connection)
{
    return MIN(connection->local.max_message, connection->remote.max_message);
}

static inline unsigned mtu_bytes(int mtu)
{
    return 128U << mtu;
}

/* queue_pair.c. All but queue_pair_agree() wait for firmware. */

/* Also fills in the rest of `local`. Close it whatever the result. */
pyxfer_status queue_pair_open(struct verbs_connection *connection, struct error *error);
/* Settles everything with `remote`, so that queue_pair_connect() needs nothing of the engine's. */
void queue_pair_agree(struct verbs_connection *connection);
/* Returns 0 or an errno. On RoCE it resolves the peer's address, which can take a second. */
int queue_pair_connect(struct verbs_connection *connection);
void queue_pair_stop(struct verbs_connection *connection);
/* After the first of these the NIC neither sends nor takes a packet for the connection. */
void queue_pair_destroy(struct verbs_connection *connection);
void queue_pair_free_queues(struct verbs_connection *connection);

/* setup.c */

void setup_init(struct verbs *verbs);
/* Waits for all steps but connecting, which needs nothing of the engine's. */
void setup_finish(struct verbs *verbs);

/* It has no queue pair yet. NULL on failure. */
struct verbs_connection *connection_new(struct verbs *verbs, const struct endpoint *local,
                                        bool is_extended, struct error *error);
/* Starts to make the queue pair, or to connect it to `remote`, or the one after the other. */
void connection_advance(struct verbs_connection *connection, bool knows_peer);
void connection_close_later(struct connection *base, void (*closed)(void *), void *argument);
void connection_close(struct connection *base);

/* Fails one connection, or all of one adapter's, from any thread. `reason` is static. */
void connections_break(struct verbs *verbs, const struct adapter *adapter,
                       const struct verbs_connection *only, const char *reason);

/* endpoint.c */

void put_gid(struct writer *writer, const struct gid *gid);
struct gid get_gid(struct reader *reader);
/* `local` has the adapter, the GID, the partition key and the largest MTU. */
pyxfer_status connection_start(struct verbs *verbs, const struct endpoint *local,
                               const struct endpoint *remote, bool is_extended,
                               struct connection **base, struct error *error);
pyxfer_status connection_answer(struct transport *transport, struct bytes blob,
                                struct connection **base, struct error *error);

/* stream.c */

ssize_t stream_send(struct connection *base, struct spans *spans);
ssize_t stream_receive(struct connection *base, struct spans *spans);
int stream_flush(struct connection *base);
int stream_sleep(struct connection *base, bool sending);
int stream_wake(struct connection *base, bool signalled);
void stream_sample(struct connection *base, struct connection_sample *sample);

/* Both return 0 or an errno. The probe is a packet of the full size that adds nothing to the
 * stream, and its completion opens the connection. */
int connection_post_receives(struct verbs_connection *connection, uint32_t count);
int connection_probe(struct verbs_connection *connection);

/* Each of these returns 0, or -1 with the connection's error set. */

/* Fails if another thread has failed the connection. */
int connection_check(struct verbs_connection *connection);
/* Takes in what has completed. */
int connection_poll(struct verbs_connection *connection);
/* Posts the `count` linked requests that end with `last`. */
int connection_post(struct verbs_connection *connection, struct ibv_send_wr *last, uint32_t count,
                    bool signal);

/* buffers.c: as in struct connection_ops. */

struct gpu_buffers *buffers_find(struct connection *base, const uint8_t *gpu);
struct buffer_keys buffers_describe(struct connection *base, const struct gpu_buffers *buffers,
                                    const char *address);
int buffers_write(struct connection *base, const struct gpu_buffers *buffers, struct iovec from,
                  const struct buffer_keys *to, uint32_t *ticket);
int buffers_has_written(struct connection *base, uint32_t ticket);

/* slices.c */

enum posting slices_post(struct connection *base, struct pieces *pieces);
int slices_reap(struct connection *base);
