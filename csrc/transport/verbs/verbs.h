/* The RDMA transport's state, and what its files ask of each other. */
#pragma once

#include "base/list.h"
#include "topology/topology.h"
#include "transport/transport.h"
#include "transport/verbs/library.h"

#include <stdatomic.h>

_Static_assert(MAX_USED_NICS <= MAX_ENDS, "each NIC is an end");

#define MAX_CANDIDATES 8 /* GIDs of one NIC that are offered and tried */

enum trial_result { TRIAL_NOT_RUN, TRIAL_PASSED, TRIAL_FAILED, TRIAL_UNCLEAR };

struct gpu_trial {
    bool is_used;
    uint8_t uuid[16];
    enum trial_result results[2]; /* by peer memory, and by dma-buf */
};

/* An open NIC. Peers know it by its position in `adapters`. */
struct adapter {
    struct verbs *verbs;
    struct nic *nic;
    /* These change only while it has failed and has no connection, under `registering`. */
    struct ibv_context *context;
    struct ibv_pd *pd;
    struct ibv_device_attr limits;
    _Atomic(struct ibv_mr *)
        sink;             /* of the engine's `flush_bytes`; made for the first connection */
    uint32_t reopened_at; /* the engine's `reopenings` when it was last opened */

    atomic_bool has_failed;  /* changed under the lock of `setup` */
    size_t connection_count; /* under that lock */
    bool has_reopener;
    pthread_t reopener;
    struct gpu_trial trials[32];
    struct list node; /* fork.c's */
    char *file;       /* the device's, under /dev; NULL if unknown */
};

enum queue_kind { QUEUE_MAKING, QUEUE_CONNECTING, QUEUE_ENDING, QUEUE_KINDS };

struct setup {
    pthread_mutex_t lock;
    pthread_cond_t changed; /* a thread or a connection has ended, or the engine is closing */
    struct list connections;
    size_t count, large_count; /* those too that are being destroyed */
    struct step_queue {
        struct verbs *verbs;
        struct list waiting;
        unsigned threads;
    } queues[QUEUE_KINDS];
    bool is_closing;
    unsigned references; /* to `verbs`: the core's, and one for each of these threads */
};

struct verbs {
    struct transport transport;
    struct library ibv;
    struct topology topology;
    struct adapter adapters[MAX_USED_NICS];
    size_t adapter_count;
    /* In a page of their own, as on old kernels a forked child lacks registered pages. */
    struct flush_bytes {
        char source, sink; /* the ends of the reads that flush writes */
    } * flush_bytes;
    int events_fd; /* an epoll set, as a NIC that is opened again has another descriptor */
    /* The NICs' ports and trials, and `registrations`; never held over a system call. */
    pthread_mutex_t lock;
    struct list registrations;
    pthread_rwlock_t registering; /* shared by callers, and held alone to open a NIC again */
    _Atomic uint32_t reopenings;

    struct buffer_set *_Atomic buffer_sets; /* a list that only grows */
    pthread_mutex_t preparing;              /* held to add to it */

    struct setup setup;
    atomic_bool warned[2]; /* of staging, for each kind of memory */
};

static inline struct verbs *verbs_of(struct transport *transport)
{
    return CONTAINER_OF(transport, struct verbs, transport);
}

/* adapter.c */

/* A queue pair that is still connecting may outlive the engine, and so keeps the NICs
 * open. */
void verbs_release(struct verbs *verbs);
/* The same, for a caller that holds the lock of `setup`. */
void verbs_unlock_and_release(struct verbs *verbs);
/* Before the choice of NICs, which another pod's virtual functions must not sway. */
void adapters_mark_unlisted(struct verbs *verbs);
/* Opens the NICs that are used. One that does not open becomes unused, with the reason. */
void adapters_open(struct verbs *verbs);
/* Returns 0 or an errno. */
int adapter_make_sink(struct adapter *adapter);
/* Closes it, and tries to open it. */
bool adapter_reopen(struct verbs *verbs, struct adapter *adapter);
/* Copies the GIDs that may be tried now, best first, and returns how many. */
size_t adapter_gids(struct verbs *verbs, const struct adapter *adapter,
                    struct gid gids[MAX_CANDIDATES]);
size_t adapter_pkeys(struct verbs *verbs, const struct adapter *adapter,
                     struct pkey pkeys[MAX_PKEYS]);
enum distance adapter_distance(const struct verbs *verbs, const struct adapter *adapter,
                               const struct location *location);

/* buffers.c */

/* Gives the GPU of this registered memory its buffers, the first time, and the memory their byte to
 * flush by. It may wait for the GPU. */
void buffers_prepare(struct verbs *verbs, const struct memory *memory);
/* Once no queue pair is left. */
void buffers_close(struct verbs *verbs);
void buffers_report(const struct verbs *verbs, struct json *json);
/* A bit for each adapter that has registered the buffers at a location. */
uint64_t buffers_adapters(const struct verbs *verbs, const struct location *location);

/* events.c */

bool events_watch(struct verbs *verbs, struct adapter *adapter);
pyxfer_status events_handle(struct transport *transport, int fd, struct connection **base,
                            struct error *error);
/* Gives up on the NICs that have failed. */
void events_finish(struct verbs *verbs);

/* trial.c. A NIC is tried once for each GPU and method. */

enum trial_result trial_look_up(struct verbs *verbs, struct adapter *adapter,
                                const struct location *gpu, bool by_dmabuf);
/* Has the NIC fetch the memory's first byte by its local `key`, and waits for that. */
enum trial_result trial_run(struct verbs *verbs, struct adapter *adapter,
                            const struct memory *memory, uint32_t key, bool by_dmabuf);
/* Under the lock: the port has changed, so those may now be decided. */
void trials_reset_unclear(struct adapter *adapter);

/* fork.c. Between these two calls, a forked child does not inherit the open device. */

void fork_track(struct adapter *adapter);
void fork_untrack(struct adapter *adapter);

/* memlock.c */

void memlock_report(struct json *json);
/* Gives LIMIT, with `need` and the remedy, if the limit may be behind this errno. */
pyxfer_status memlock_explain(int number, const char *need, struct error *error);

/* plan.c */

void plan_offer(struct transport *transport, struct writer *offer);
pyxfer_status plan_make(struct transport *transport, struct bytes offer,
                        const struct sockaddr_storage *reached, struct plan **plan,
                        struct error *error);
void plan_free(struct plan *plan);
unsigned plan_cost(struct transport *transport, const struct plan *plan, size_t path,
                   const struct memory *local, const struct remote_memory *remote);
pyxfer_status plan_connect(struct transport *transport, const struct plan *plan, size_t path,
                           unsigned choice, struct connection **base, struct error *error);

/* region.c */

#define MAX_KEYS 8192 /* of one region, on all NICs */
#define UNSPLIT 63    /* the shift of a region in one chunk */

static inline size_t count_chunks(uint64_t length, unsigned shift)
{
    return length ? ((length - 1) >> shift) + 1 : 1;
}

struct chunk {
    struct ibv_mr *mr; /* for those who have a connection on its adapter, or `registering` */
    _Atomic uint32_t rkey, lkey; /* for anyone */
};

/* A region is registered in chunks of 2 to the power `shift` bytes. */
struct registration {
    struct list node;
    const struct memory *memory;
    unsigned shift;
    size_t chunk_count;
    bool needs_flush;
    _Atomic uint64_t adapters; /* a bit for each that has all its chunks; the others have none */
    /* If peers may write the region but not read it: what they read instead to flush their writes.
     */
    char *flush_source;
    const struct memory *gpu_flush_source; /* takes its place, as that is in host memory */
    char *description;
    struct chunk chunks[]; /* for each adapter, its chunks and then the flush source */
};

/* The chunks of local memory on one adapter; NULL if that has none. */
static inline const struct chunk *region_chunks(const struct verbs *verbs,
                                                const struct memory *memory, size_t adapter)
{
    const struct registration *registration =
        memory->registrations[verbs->transport.context.transport_index];
    return registration && registration->adapters >> adapter & 1
               ? registration->chunks + adapter * (registration->chunk_count + 1)
               : NULL;
}

pyxfer_status region_register(struct transport *transport, struct memory *memory,
                              struct error *error);
/* For the engine's own memory, which no NIC need take. */
pyxfer_status region_register_own(struct verbs *verbs, struct memory *memory, struct error *error);
bool region_is_to_be_staged(const struct verbs *verbs); /* on a GPU, by the settings */
pyxfer_status region_deregister(struct transport *transport, struct memory *memory,
                                struct error *error);
const char *region_explain(struct transport *transport, const struct memory *memory);
void region_release_pages(struct transport *transport, struct memory *memory);
/* Both are for every region on one adapter, with `registering` held alone. */
void regions_release(struct verbs *verbs, size_t adapter);
void regions_register_again(struct verbs *verbs, size_t adapter);

/* keys.c */

struct remote_address {
    uint64_t address; /* 0 for none */
    uint32_t rkey;
};

/* What a peer's region is to one of that peer's NICs. */
struct remote_keys {
    enum distance distance;
    unsigned shift;
    bool needs_flush, is_remappable;
    bool is_direct;       /* on some NIC */
    bool has_buffers;     /* its GPU has, on the NICs that it is likely to use */
    const uint8_t *rkeys; /* a little-endian key for each chunk; NULL if the NIC has none */
    struct remote_address flush_source;
    uint32_t reopenings; /* of the peer's NICs, when it told us of the region */
};

void keys_pack(struct transport *transport, const struct memory *memory, struct writer *keys);
/* Keys that are absent or malformed read as a region that no NIC has registered. */
struct remote_keys keys_read(struct bytes keys, uint64_t length, size_t adapter);

/* A region is announced once, but a NIC that is opened again gives it other keys. Those come with
 * each connection to that NIC. */
struct fresh_keys {
    uint32_t reopened_at; /* they are for the regions that were announced before that */
    struct writer table, regions;
};

void fresh_keys_write(struct verbs *verbs, size_t adapter, struct writer *blob);
pyxfer_status fresh_keys_read(struct reader *in, struct fresh_keys *fresh, struct error *error);
void fresh_keys_apply(const struct fresh_keys *fresh, const struct remote_memory *remote,
                      struct remote_keys *keys);

static inline void fresh_keys_free(struct fresh_keys *fresh)
{
    writer_free(&fresh->table);
    writer_free(&fresh->regions);
}
