/* What this process and one other have mapped of each other's GPU memory. Mapping and unmapping can
 * take the driver seconds, so each peer has a thread for them, which also reads and writes the
 * notes. Connections only look things up, and never wait. Mappings outlive a connection if the peer
 * is of a release that can find them again; the end of the socket says that all is unmapped. */
#pragma once

#include "base/codec.h"
#include "base/map.h"
#include "base/settings.h"
#include "transport/cuda_ipc/note.h"

/* A registered region that other processes can map. */
struct shared_region {
    uint64_t id;
    struct list in_home;
    struct gpu *gpu;
    CUdeviceptr address;
    uint64_t length;
    bool is_remappable;
    bool is_readable; /* by any peer, so that it is exported before it is needed */
};

/* What peers and connections share with their transport. */
struct ipc_home {
    struct devices *devices;
    unsigned transport_index; /* of a region's `struct shared_region` in its registrations */
    _Atomic uint64_t last_id;

    pthread_mutex_t lock; /* it comes before a peer's */
    struct list regions, peers;
    atomic_uint threads; /* a futex */
};

/* When a driver last refused to share memory with one peer. The home's lock guards it. */
struct refusal {
    int64_t time;
    struct error error;
};

/* Mapped stretches of a region go as one part each. Only a region that is partly asleep has two. */
struct export_part {
    uint64_t id, offset, length;
    bool is_out; /* the peer has been told of it, and has not said that it is unmapped */
};

enum export_state { EXPORT_WANTED, EXPORT_SENDING, EXPORT_SENT, EXPORT_REVOKED };

/* One region's pages, as they were when the peer was given them. Only the thread frees it. */
struct exported {
    uint64_t region_id;
    struct list node;
    struct shared_region region;
    enum export_state state;
    bool is_sampled;
    struct sample sample; /* for a peer that takes it with the first note */
    uint64_t sampled_for;

    /* The thread writes these, and others read them in EXPORT_SENT. */
    struct page_map *pages;
    struct export_part *parts;
    size_t part_count;

    /* The thread's own. */
    size_t next_part;
    struct share share;
    uint64_t unsent; /* bytes of chunks */
    bool is_revocation_sent;
};

/* The peer's memory in this process. Only the thread frees it, once it has no users. */
struct imported {
    uint64_t id;
    atomic_uint users;

    /* Under the peer's lock. */
    bool is_whole;
    CUdeviceptr addresses[MAX_GPUS]; /* where each GPU sees the first byte, or 0 */
    uint64_t wanted_by, refused_by;  /* a bit for each GPU */
    struct error refusal;

    /* The thread's own, bar the share, which never changes. */
    struct import import;
    struct list node;
    uint64_t tried_by;
    uint64_t due; /* once revoked, the count of records after which it is unmapped */
};

struct ipc_peer {
    struct ipc_home *home;
    int socket, wake_fd;
    pid_t pid;
    bool is_connector;
    uint64_t token; /* by which a later connection names it; 0 for a peer that has none of that */
    _Atomic uint64_t records_done; /* of references, read from its connections */

    /* Under the home's lock. */
    struct list in_home;
    unsigned references;
    struct refusal *refusal; /* the connector's, while its plan lasts */

    pthread_mutex_t lock;
    bool is_started, is_reading, is_abandoned;
    struct error failure; /* once it is ending, why */
    unsigned connections;
    int64_t unconnected_since;
    uint64_t records_sent;
    uint64_t proven_gpus; /* of which a sample that is not all zeros has been sent */
    bool is_overdue;      /* it let a revocation time out, so later ones do not wait for it */
    struct map export_index, import_index;
    struct list exports_to_send, exports_sent, exports_revoked;
    struct imported *wanted_import; /* that a connection waits for */

    /* The thread's own. */
    struct list imports_to_map, imports_idle, imports_revoked;
    size_t import_count;
    struct writer outbox;
    bool is_blocked, has_hung_up, has_refused;
    int64_t sweep_due;
};

/* ---------------------------------------------------------------------------------- peer.c */

void home_init(struct ipc_home *home, struct devices *devices, unsigned transport_index);
/* Waits until all is unmapped here. */
void home_close(struct ipc_home *home);

/* Takes `socket`, even on failure, which gives NULL. */
struct ipc_peer *ipc_peer_open(struct ipc_home *home, int socket, pid_t pid, uint64_t token,
                               bool is_connector, struct error *error);
/* Holds the acceptor's peer with that token, or gives NULL. */
struct ipc_peer *ipc_peer_find(struct ipc_home *home, pid_t pid, uint64_t token);
/* Holds it, unless it is ending. */
bool ipc_peer_try_hold(struct ipc_peer *peer);
void ipc_peer_release(struct ipc_peer *peer);

/* A connection has passed its handshake. The first starts the thread, and with it the exports. */
pyxfer_status ipc_peer_add_connection(struct ipc_peer *peer, struct error *error);
void ipc_peer_remove_connection(struct ipc_peer *peer);
/* Unmaps all. A reason of the kind DEVICE is a refusal, which the other end is told. */
void ipc_peer_end(struct ipc_peer *peer, const struct error *why);
void ipc_peer_wake(struct ipc_peer *peer);

/* For the thread. The note waits its turn if the socket is full. */
void ipc_peer_post(struct ipc_peer *peer, const struct note *note);

/* ------------------------------------------------------------------------------- exports.c */

void exports_add_region(struct ipc_home *home, struct shared_region *region);
/* Asks every peer to unmap the region, and waits. Errors: STILL_MAPPED. */
pyxfer_status exports_remove_region(struct ipc_home *home, struct shared_region *region,
                                    int64_t patience, struct error *error);

/* These need the peer's lock. exports_want() starts an export if there is none, and moves it ahead
 * of those that nobody waits for. It gives NULL if there is no memory. */
struct exported *exports_find(const struct ipc_peer *peer, uint64_t region_id);
struct exported *exports_want(struct ipc_peer *peer, const struct shared_region *region,
                              bool is_urgent);
void exports_revoke(struct ipc_peer *peer, struct exported *exported);

/* For the thread. exports_step() gives PENDING if it has done something, and may have more to do.
 */
pyxfer_status exports_step(struct ipc_peer *peer, struct error *error);
pyxfer_status exports_take_back(struct ipc_peer *peer, uint64_t id, struct error *error);
/* Revokes all, and forgets them if the peer has hung up. */
void exports_end(struct ipc_peer *peer);

/* ------------------------------------------------------------------------------- imports.c */

/* Adds a user to the import, once `gpu` can read it. Until then it gives PENDING. */
pyxfer_status imports_use(struct ipc_peer *peer, uint64_t id, const struct gpu *gpu,
                          struct imported **imported, struct error *error);

/* For the thread. imports_step() returns whether it has done something. */
pyxfer_status imports_hear(struct ipc_peer *peer, const struct note *note, int fd,
                           struct error *error);
bool imports_step(struct ipc_peer *peer);
/* Revokes all. */
void imports_end(struct ipc_peer *peer);
