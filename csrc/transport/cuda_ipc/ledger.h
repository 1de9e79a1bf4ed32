/* Who maps whose GPU memory, between the two ends of one pipe.
 *
 * Notes about it go over a socket of their own, because they carry descriptors, and because any
 * thread may recall a loan. A region is lent just before the first reference to it. The borrower
 * keeps it mapped until it is recalled or the pipe closes, and the end of the socket says that all
 * is unmapped. Only the pipe's thread uses a ledger.
 */
#pragma once

#include "base/log.h"
#include "memory/cuda/share.h"

/* A region that can be lent. */
struct lendable {
    uint64_t id;
    struct share share;
};

/* All the ledgers of one engine. */
struct lender {
    pthread_mutex_t lock;
    struct list ledgers;
    /* An epoll set of ledgers that outlive their pipes, as the peer has yet to unmap something. */
    int orphans;
};

pyxfer_status lender_open(struct lender *lender, struct error *error);
void lender_close(struct lender *lender);

/* Call it when `orphans` is readable. */
void lender_reap(struct lender *lender);

/* Asks every borrower to unmap a region, and waits. Errors: STILL_MAPPED. */
pyxfer_status lender_recall(struct lender *lender, uint64_t id, int64_t patience,
                            struct error *error);

struct ledger;

/* Takes `fd`, even on failure. `pid` is the peer's. */
struct ledger *ledger_open(struct lender *lender, int fd, pid_t pid, struct error *error);
/* Unmaps all that was borrowed. A `failure` of the kind DEVICE is passed on to the peer. */
void ledger_close(struct ledger *ledger, const struct error *failure);

/* Gives OK when a record of references to the region may be sent, and counts that record.
 * PENDING asks for another call: at once unless ledger_is_blocked(). */
pyxfer_status ledger_lend(struct ledger *ledger, const struct lendable *lendable,
                          struct error *error);
bool ledger_has_lent(const struct ledger *ledger, uint64_t id);
bool ledger_is_blocked(const struct ledger *ledger);

/* Reads the peer's notes, and sends ours. Gives PENDING if more are waiting. */
pyxfer_status ledger_exchange(struct ledger *ledger, struct error *error);

/* Finds a borrowed region, which stays until ledger_settle(). PENDING asks for another call. */
pyxfer_status ledger_find(struct ledger *ledger, uint64_t id, struct import **import,
                          struct error *error);

/* Unmaps recalled regions that no record after the first `records_done` refers to. */
pyxfer_status ledger_settle(struct ledger *ledger, uint64_t records_done, struct error *error);
