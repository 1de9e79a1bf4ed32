/* The RDMA transport's state, and what its files ask of each other. */
#pragma once

#include "base/list.h"
#include "topology/topology.h"
#include "transport/transport.h"
#include "transport/verbs/library.h"

#include <stdatomic.h>

_Static_assert(MAX_USED_NICS <= MAX_ENDS, "each NIC is an end");
_Static_assert(MAX_USED_NICS <= MAX_LISTENERS, "each NIC has events");

#define MAX_CANDIDATES 8 /* GIDs of one NIC that are offered and tried */

/* An open NIC. Peers know it by its position in `adapters`. */
struct adapter {
    struct nic *nic;
    struct ibv_context *context;
    struct ibv_pd *pd;
    struct ibv_device_attr limits;
    struct place proven_gpu; /* the last that it was seen to reach */
    struct list node;        /* fork.c's */
    char *file;              /* the device's, under /dev; NULL if unknown */
};

struct verbs {
    struct transport transport;
    struct library ibv;
    struct topology topology;
    struct adapter adapters[MAX_USED_NICS];
    size_t adapter_count;
    pthread_mutex_t lock; /* the NICs' ports and `proven_gpu`; never held over a system call */

    pthread_mutex_t rails_lock; /* the list, and each rail's stage */
    struct list rails;
    atomic_long references; /* the core's, and one for each rail */
    atomic_bool warned[2];  /* of staging, for each kind of memory */
};

static inline struct verbs *verbs_of(struct transport *transport)
{
    return CONTAINER_OF(transport, struct verbs, transport);
}

/* verbs.c. A rail that is still connecting may outlive the engine, and so keeps the NICs open. */
void verbs_release(struct verbs *verbs);

/* adapter.c */

/* Opens the NICs that are used. One that does not open becomes unused, with the reason. */
void adapters_open(struct verbs *verbs);
void adapters_close(struct verbs *verbs);
pyxfer_status adapter_attend(struct transport *transport, int fd, struct pipe **pipe,
                             struct error *error);
/* Copies the GIDs that may be tried now, best first, and returns how many. */
size_t adapter_gids(struct verbs *verbs, const struct adapter *adapter,
                    struct gid gids[MAX_CANDIDATES]);
enum distance adapter_distance(const struct verbs *verbs, const struct adapter *adapter,
                               const struct place *place);

/* fork.c. Between these two calls, a forked child does not inherit the open device. */

void fork_withhold(struct adapter *adapter);
void fork_forget(struct adapter *adapter);

/* memlock.c */

void memlock_report(struct json *json);
/* Gives LIMIT, with `need` and the remedy, if the limit may be behind this errno. */
pyxfer_status memlock_blame(int number, const char *need, struct error *error);

/* plan.c */

void put_gid(struct writer *writer, const struct gid *gid);
struct gid get_gid(struct reader *reader);
void plan_offer(struct transport *transport, struct writer *offer);
pyxfer_status plan_make(struct transport *transport, struct bytes offer,
                        const struct sockaddr_storage *dialled, struct plan **plan,
                        struct error *error);
void plan_forget(struct plan *plan);
unsigned plan_cost(struct transport *transport, const struct plan *plan, size_t path,
                   const struct memory *local, const struct remote_memory *remote);
pyxfer_status plan_dial(struct transport *transport, const struct plan *plan, size_t path,
                        unsigned variant, struct pipe **pipe, struct error *error);

/* region.c */

#define MAX_KEYS 8192 /* of one region, on all NICs */
#define UNSPLIT 63    /* the shift of a region in one chunk */

static inline size_t count_chunks(uint64_t length, unsigned shift)
{
    return length ? ((length - 1) >> shift) + 1 : 1;
}

/* A region is registered in chunks of 2 to the power `shift` bytes. */
struct attachment {
    unsigned shift;
    size_t chunk_count;
    bool needs_flush;
    bool is_direct; /* on some NIC */
    char *route;
    struct ibv_mr *mrs[]; /* for each adapter, its chunks: all, or if it was refused, none */
};

/* The chunks of local memory on one adapter; NULL if that has none. */
static inline struct ibv_mr *const *region_mrs(const struct verbs *verbs,
                                               const struct memory *memory, size_t adapter)
{
    const struct attachment *attachment = memory->attachments[verbs->transport.context.slot];
    struct ibv_mr *const *mrs =
        attachment ? attachment->mrs + adapter * attachment->chunk_count : NULL;
    return mrs && *mrs ? mrs : NULL;
}

pyxfer_status region_attach(struct transport *transport, struct memory *memory,
                            struct error *error);
pyxfer_status region_detach(struct transport *transport, struct memory *memory,
                            struct error *error);
const char *region_explain(struct transport *transport, const struct memory *memory);

/* keys.c */

/* What a peer's region is to one of that peer's NICs. */
struct remote_keys {
    enum distance distance;
    unsigned shift;
    bool needs_flush;
    bool is_direct;       /* on some NIC */
    const uint8_t *rkeys; /* a little-endian key for each chunk; NULL if the NIC has none */
};

void keys_publish(struct transport *transport, const struct memory *memory, struct writer *keys);
/* Keys that are absent or malformed read as a region that no NIC has registered. */
struct remote_keys keys_read(struct bytes keys, uint64_t length, size_t adapter);
