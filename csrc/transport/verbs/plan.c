/* Which NIC pairs and GIDs to try towards a peer, in what order, and at what cost. */
#include "transport/verbs/connection.h"

#include "base/text.h"

#include <stdlib.h>
#include <string.h>

#define MAX_CHOICES 6
#define MAX_LANES 16

/* A NIC as its offer describes it. */
struct end {
    char name[MAX_END_NAME];
    enum link_layer link_layer;
    unsigned lanes;
    size_t gid_count;
    struct gid gids[MAX_CANDIDATES];
};

struct verbs_plan {
    struct plan plan;
    size_t end_count;
    struct end ends[]; /* the peer's */
};

struct gid_pair {
    unsigned order;
    const struct gid *local, *remote;
};

struct nic_pair {
    unsigned order, local, remote, lanes, choices;
};

static void describe(struct verbs *verbs, size_t adapter, struct end *end)
{
    const struct nic *nic = verbs->adapters[adapter].nic;
    text_copy(end->name, sizeof end->name, nic->name);
    end->link_layer = nic->link_layer;
    end->gid_count = adapter_gids(verbs, &verbs->adapters[adapter], end->gids);
    pthread_mutex_lock(&verbs->lock);
    end->lanes = nic_lanes(&verbs->topology, nic);
    pthread_mutex_unlock(&verbs->lock);
}

void plan_offer(struct transport *transport, struct writer *offer)
{
    struct verbs *verbs = verbs_of(transport);
    put_u8(offer, (uint8_t)verbs->adapter_count);
    for (size_t i = 0; i < verbs->adapter_count; i++) {
        struct end end;
        describe(verbs, i, &end);
        put_text(offer, end.name);
        put_u8(offer, (uint8_t)end.link_layer);
        put_u8(offer, (uint8_t)end.lanes);
        put_u8(offer, (uint8_t)end.gid_count);
        for (size_t k = 0; k < end.gid_count; k++)
            put_gid(offer, &end.gids[k]);
    }
}

static void read_end(struct reader *offer, struct end *end)
{
    get_text(offer, end->name, sizeof end->name);
    end->link_layer = get_u8(offer);
    end->lanes = get_u8(offer);
    end->gid_count = get_u8(offer);
    offer->failed |= end->gid_count > MAX_CANDIDATES || end->lanes > MAX_LANES;
    for (size_t i = 0; !offer->failed && i < end->gid_count; i++)
        end->gids[i] = get_gid(offer);
}

/* For structs that start with `order`. */
static int by_order(const void *first, const void *second)
{
    unsigned a = *(const unsigned *)first, b = *(const unsigned *)second;
    return (a > b) - (a < b);
}

/* Lists the GIDs that could talk, likeliest first, and returns how many are worth trying. */
static unsigned pair_gids(const struct end *local, const struct end *remote,
                          struct gid_pair pairs[MAX_CANDIDATES * MAX_CANDIDATES])
{
    unsigned count = 0;
    for (const struct gid *a = local->gids; a < local->gids + local->gid_count; a++)
        for (const struct gid *b = remote->gids; b < remote->gids + remote->gid_count; b++)
            if (gid_compatible(a, b)) {
                unsigned rank = MAX(gid_rank(a), gid_rank(b)) * 2 + !gid_same_subnet(a, b);
                pairs[count] = (struct gid_pair){rank << 8 | count, a, b};
                count++;
            }
    qsort(pairs, count, sizeof *pairs, by_order);
    return MIN(count, MAX_CHOICES);
}

/* On a fabric of separate rails, a NIC's partner is on its subnet, or has its name or its place. */
static size_t pair_nics(struct verbs *verbs, const struct verbs_plan *plan, struct nic_pair *pairs)
{
    size_t count = 0;
    unsigned around = (unsigned)MAX(verbs->adapter_count, plan->end_count);
    for (unsigned i = 0; i < verbs->adapter_count; i++) {
        struct end local;
        describe(verbs, i, &local);
        struct pkey pkeys[MAX_PKEYS];
        size_t pkey_count = adapter_pkeys(verbs, &verbs->adapters[i], pkeys);
        for (unsigned k = 0; k < plan->end_count; k++) {
            const struct end *remote = &plan->ends[k];
            if (remote->link_layer != local.link_layer)
                continue;
            struct gid_pair gids[MAX_CANDIDATES * MAX_CANDIDATES];
            unsigned choices = pair_gids(&local, remote, gids);
            unsigned rank = choices ? !gid_same_subnet(gids[0].local, gids[0].remote) : 2;
            unsigned renamed = strcmp(local.name, remote->name) != 0;
            pairs[count++] = (struct nic_pair){
                .order = rank << 24 | renamed << 16 | (k + around - i) % around << 8 | i,
                .local = i,
                .remote = k,
                .lanes = MAX(local.lanes, remote->lanes),
                .choices = choices * (unsigned)pkey_count + 1, /* see plan_connect() */
            };
        }
    }
    qsort(pairs, count, sizeof *pairs, by_order);
    return count;
}

static pyxfer_status list_paths(struct verbs *verbs, struct verbs_plan *plan, struct error *error)
{
    struct nic_pair *pairs = calloc(verbs->adapter_count * plan->end_count, sizeof *pairs);
    if (!pairs)
        return error_no_memory(error);
    size_t pair_count = pair_nics(verbs, plan, pairs), count = 0;
    for (size_t i = 0; i < pair_count; i++)
        count += pairs[i].lanes;
    count = MIN(count, MAX_PATHS);
    struct path *paths = plan->plan.paths = count ? calloc(count, sizeof *paths) : NULL;
    for (const struct nic_pair *pair = pairs; paths && pair < pairs + pair_count; pair++)
        for (unsigned lane = 0; lane < pair->lanes && plan->plan.count < count; lane++) {
            struct path *path = &paths[plan->plan.count++];
            *path = (struct path){pair->local, pair->remote, lane, pair->choices, "", ""};
            text_copy(path->local_name, MAX_END_NAME, verbs->adapters[pair->local].nic->name);
            text_copy(path->remote_name, MAX_END_NAME, plan->ends[pair->remote].name);
        }
    free(pairs);
    if (!count)
        return error_set(error, PYXFER_NO_PATH,
                         "one host has only InfiniBand NICs, and the other only RoCE NICs");
    return paths ? PYXFER_OK : error_no_memory(error);
}

pyxfer_status plan_make(struct transport *transport, struct bytes offer,
                        const struct sockaddr_storage *reached, struct plan **made,
                        struct error *error)
{
    (void)reached;
    struct reader reader = reader_of(offer);
    size_t count = get_u8(&reader);
    struct verbs_plan *plan = calloc(1, sizeof *plan + count * sizeof *plan->ends);
    if (!plan)
        return error_no_memory(error);
    plan->end_count = count;
    for (size_t i = 0; i < count; i++)
        read_end(&reader, &plan->ends[i]);
    pyxfer_status status =
        reader.failed || !count || count > MAX_ENDS
            ? error_set(error, PYXFER_NO_PATH, "the peer's list of RDMA NICs is malformed")
            : list_paths(verbs_of(transport), plan, error);
    if (status)
        plan_free(&plan->plan);
    else
        *made = &plan->plan;
    return status;
}

void plan_free(struct plan *plan)
{
    free(plan->paths);
    free(CONTAINER_OF(plan, struct verbs_plan, plan));
}

unsigned plan_cost(struct transport *transport, const struct plan *plan, size_t index,
                   const struct memory *local, const struct remote_memory *remote)
{
    struct verbs *verbs = verbs_of(transport);
    const struct path *path = &plan->paths[index];
    enum distance here =
        adapter_distance(verbs, &verbs->adapters[path->local_end], &local->location);
    struct remote_keys there = keys_read(remote->keys[transport->context.transport_index],
                                         remote->length, path->remote_end);
    if (here == DISTANCE_NEVER || there.distance == DISTANCE_NEVER)
        return COST_IMPOSSIBLE;
    /* Host memory that no NIC has registered takes the ring on every rail alike. */
    const struct registration *registration =
        local->registrations[transport->context.transport_index];
    bool here_matters =
        local->location.kind != PYXFER_HOST_MEMORY || (registration && registration->adapters);
    bool there_matters = remote->location.kind != PYXFER_HOST_MEMORY || there.is_direct;
    bool staged = (here_matters && !region_chunks(verbs, local, path->local_end)) ||
                  (there_matters && !there.rkeys);
    /* The 1 leaves a tie to staging that needs no network. */
    return (staged ? COST_STAGED : COST_RDMA) + 10 * (1 + here + there.distance);
}

pyxfer_status plan_connect(struct transport *transport, const struct plan *plan, size_t index,
                           unsigned choice, struct connection **base, struct error *error)
{
    struct verbs *verbs = verbs_of(transport);
    const struct path *path = &plan->paths[index];
    const struct end *remote = &CONTAINER_OF(plan, struct verbs_plan, plan)->ends[path->remote_end];
    struct end local;
    describe(verbs, path->local_end, &local); /* afresh: its GIDs may have changed */
    struct gid_pair pairs[MAX_CANDIDATES * MAX_CANDIDATES];
    unsigned count = pair_gids(&local, remote, pairs);
    if (!count)
        return error_set(error, PYXFER_NO_PATH,
                         "%s (%s) and the peer's %s (%s) have no kind of GID in common: give both "
                         "an IPv4 address, and check the setting `gids` at both ends",
                         local.name, local.gid_count ? gid_kind_name(local.gids) : "no GID",
                         remote->name, remote->gid_count ? gid_kind_name(remote->gids) : "no GID");
    /* The last try is the best GIDs again, with packets that fit any Ethernet switch. */
    bool small = choice && choice + 1 == path->choices;
    struct pkey pkeys[MAX_PKEYS];
    size_t pkey_count = adapter_pkeys(verbs, &verbs->adapters[path->local_end], pkeys);
    choice = small ? 0 : choice;
    const struct gid_pair *pair = &pairs[choice / pkey_count % count];
    struct endpoint here = {.adapter = (uint8_t)path->local_end,
                            .gid = *pair->local,
                            .pkey = pkeys[choice % pkey_count],
                            .mtu = small ? IBV_MTU_1024 : IBV_MTU_4096,
                            .ring_bytes = FULL_RING_BYTES};
    struct endpoint there = {.adapter = (uint8_t)path->remote_end, .gid = *pair->remote};
    text_copy(there.name, sizeof there.name, remote->name);
    return connection_start(verbs, &here, &there, plan->peer_features & FEATURE_RDMA_EXTENSIONS,
                            base, error);
}
