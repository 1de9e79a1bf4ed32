#include "core/chain.h"

#include <inttypes.h>
#include <stdlib.h>

struct broken_chain {
    struct list node;
    uint64_t request;
    int64_t expires;
};

static void doom(struct transfer *transfer)
{
    struct error why;
    error_set(&why, PYXFER_SENDER_FAILED,
              "an earlier transfer of request %" PRIu64 " failed; start again with a new id",
              transfer->request);
    if (!transfer->handle.error.status)
        transfer_doom(transfer, &why);
}

static void forget(struct pyxfer_peer *peer, struct broken_chain *chain)
{
    map_remove(&peer->broken_by_request, &chain->request);
    list_remove(&chain->node);
    free(chain);
}

static struct broken_chain *find(const struct pyxfer_peer *peer, uint64_t request)
{
    return MAP_FIND(&peer->broken_by_request, request, struct broken_chain, request);
}

static void remember(struct pyxfer_peer *peer, uint64_t request)
{
    int64_t now = clock_now(), expires = now + peer->engine->settings.timeout;
    chains_forget(peer, now);
    if (find(peer, request))
        return;
    struct broken_chain *chain = malloc(sizeof *chain);
    if (chain)
        *chain = (struct broken_chain){.request = request, .expires = expires};
    if (chain && map_add(&peer->broken_by_request, &chain->request)) {
        list_append(&peer->broken_chains, &chain->node);
    } else {
        free(chain);
        peer->all_broken_until = expires;
    }
}

bool chain_join(struct transfer *transfer)
{
    if (!(transfer->flags & PYXFER_HAS_REQUEST))
        return true;
    struct pyxfer_peer *peer = transfer->peer;
    if (!group_join(&peer->chains, &transfer->chain, transfer->request))
        return false;
    chains_forget(peer, transfer->handle.submitted);
    struct broken_chain *chain = find(peer, transfer->request);
    if (chain || transfer->handle.submitted < peer->all_broken_until)
        doom(transfer);
    if (chain)
        forget(peer, chain);
    return true;
}

void chain_leave(struct transfer *transfer)
{
    struct pyxfer_peer *peer = transfer->peer;
    if (transfer->handle.error.status && transfer->flags & PYXFER_MORE) {
        struct member *next = group_next(&peer->chains, &transfer->chain);
        if (next)
            doom(CONTAINER_OF(next, struct transfer, chain));
        else
            remember(peer, transfer->request);
    }
    group_leave(&peer->chains, &transfer->chain);
}

void chains_forget(struct pyxfer_peer *peer, int64_t now)
{
    LIST_EACH (chain, &peer->broken_chains, struct broken_chain, node) {
        if (chain->expires > now)
            break;
        forget(peer, chain);
    }
}
