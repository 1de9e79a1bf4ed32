/* The regions that an engine has lent to its peers. A region is lent just before the first
 * reference to it. The borrower keeps it mapped until it is recalled or the pipe closes, and the
 * end of the socket says that all is unmapped. */
#pragma once

#include "base/codec.h"
#include "base/map.h"
#include "transport/cuda_ipc/note.h"

/* A region that can be lent. */
struct lendable {
    uint64_t id;
    struct share share;
};

struct lender {
    pthread_mutex_t lock;
    struct list accounts;
    /* An epoll set of accounts that outlive their pipes, as the peer has yet to unmap something. */
    int orphans;
};

pyxfer_status lender_open(struct lender *lender, struct error *error);
void lender_close(struct lender *lender);

/* Call it when `orphans` is readable. */
void lender_reap(struct lender *lender);

/* Asks every borrower to unmap a region, and waits. Errors: STILL_MAPPED. */
pyxfer_status lender_recall(struct lender *lender, uint64_t id, int64_t patience,
                            struct error *error);

/* What was lent through one pipe. Only that pipe's thread makes the calls below. */
struct account {
    struct lender *lender;
    struct list in_lender;
    int socket;
    pid_t pid;    /* the peer's */
    bool blocked; /* a loan waits for room in the socket */
    _Atomic uint64_t records_sent;

    /* The lender's lock guards these. Only the pipe's thread adds or removes loans, so it may look
     * them up without the lock. */
    struct map loan_index;
    struct list loans;
    struct writer outbox;
    bool orphaned;
    bool overdue; /* it let a recall time out, so later ones do not wait for it */
};

/* Takes `socket`, even on failure. */
struct account *account_open(struct lender *lender, int socket, pid_t pid, struct error *error);
void account_close(struct account *account);

/* Sends the notes that had to wait, and then `note` if there is one. Errors: NO_MEMORY. */
pyxfer_status account_post(struct account *account, const struct note *note, struct error *error);

/* Gives OK when a record of references to the region may be sent, and counts that record.
 * PENDING asks for another call: at once unless the account is blocked. */
pyxfer_status account_lend(struct account *account, const struct lendable *lendable,
                           struct error *error);
bool account_has_lent(const struct account *account, uint64_t id);

/* The peer has unmapped a region. */
pyxfer_status account_take_back(struct account *account, uint64_t id, struct error *error);
