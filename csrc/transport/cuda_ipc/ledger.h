/* One end of a pipe's notes: it keeps what this end has borrowed, and passes word of what it has
 * lent to its account. Only the pipe's thread uses a ledger. */
#pragma once

#include "transport/cuda_ipc/lender.h"

struct ledger {
    struct account *account; /* NULL until it is open */
    bool ended;              /* the peer has closed its end */
    struct map debt_index;
    struct list debts, recalled_debts;
    size_t debt_count;
};

/* Takes `socket`, even on failure. `pid` is the peer's. */
pyxfer_status ledger_open(struct ledger *ledger, struct lender *lender, int socket, pid_t pid,
                          struct error *error);
/* Unmaps all that was borrowed. A `failure` of the kind DEVICE is passed on to the peer. */
void ledger_close(struct ledger *ledger, const struct error *failure);

/* Errors: PEER_LOST once the peer has closed its end, after which it may free its memory. */
pyxfer_status ledger_check_open(const struct ledger *ledger, struct error *error);

/* Reads the peer's notes, and sends ours. Gives PENDING if more are waiting. */
pyxfer_status ledger_exchange(struct ledger *ledger, struct error *error);

/* Finds a borrowed region, which stays until ledger_settle(). PENDING asks for another call. */
pyxfer_status ledger_find(struct ledger *ledger, uint64_t id, struct import **import,
                          struct error *error);

/* Unmaps recalled regions that no record after the first `records_done` refers to. */
pyxfer_status ledger_settle(struct ledger *ledger, uint64_t records_done, struct error *error);
