/* A sender's transfers for one request make a chain, in which all but the last promise more.
 *
 * If one fails before the receiver expects the request, the receiver keeps no trace of it, and the
 * rest would make an arrival with bytes missing. So the sender fails the rest of the chain itself.
 */
#pragma once

#include "core/transfer.h"

/* For a new transfer: dooms it if its chain is broken. Returns false if there is no memory. */
bool chain_join(struct transfer *transfer);
/* For one that is ending. If it failed, this dooms the next, now or when that is submitted. */
void chain_leave(struct transfer *transfer);
/* Forgets the broken chains that nothing has followed by then. */
void chains_forget(struct pyxfer_peer *peer, int64_t now);
