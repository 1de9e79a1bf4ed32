#include "transport/cuda_ipc/lender.h"

#include "base/clock.h"
#include "base/process.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <unistd.h>

/* Descriptors in a socket count against the sender's limit on open files, so let it hold few. */
#define SOCKET_BYTES (16 << 10)

struct loan {
    uint64_t id;
    struct list link;
    uint64_t unsent; /* the bytes of chunks still to go */
    bool delivered, recalled;
};

/* Sends what it can of the outbox, after adding `note` if there is one. Needs the lock. */
static void post_locked(struct account *account, const struct note *note)
{
    struct writer *outbox = &account->outbox;
    if (note)
        put_raw(outbox, note, sizeof *note);
    size_t sent = 0;
    while (sent < outbox->length && note_send(account->socket, outbox->data + sent, -1))
        sent += sizeof *note;
    if (sent)
        memmove(outbox->data, outbox->data + sent, outbox->length -= sent);
}

pyxfer_status account_post(struct account *account, const struct note *note, struct error *error)
{
    pthread_mutex_lock(&account->lender->lock);
    post_locked(account, note);
    bool failed = account->outbox.failed;
    account->blocked = account->outbox.length;
    pthread_mutex_unlock(&account->lender->lock);
    return failed ? error_no_memory(error) : PYXFER_OK;
}

static struct loan *find_loan(const struct account *account, uint64_t id)
{
    return MAP_FIND(&account->loan_index, id, struct loan, id);
}

/* Needs the lock. */
static void end_loan(struct account *account, struct loan *loan)
{
    map_remove(&account->loan_index, &loan->id);
    list_remove(&loan->link);
    free(loan);
    account->overdue = false;
}

struct account *account_open(struct lender *lender, int socket, pid_t pid, struct error *error)
{
    struct account *account = malloc(sizeof *account);
    if (!account) {
        socket_close(socket);
        error_no_memory(error);
        return NULL;
    }
    setsockopt(socket, SOL_SOCKET, SO_SNDBUF, &(int){SOCKET_BYTES}, sizeof(int));
    *account = (struct account){.lender = lender, .socket = socket, .pid = pid};
    list_init(&account->loans);
    pthread_mutex_lock(&lender->lock);
    list_append(&lender->accounts, &account->in_lender);
    pthread_mutex_unlock(&lender->lock);
    return account;
}

/* Needs the lock. */
static void free_account(struct account *account)
{
    LIST_EACH (loan, &account->loans, struct loan, link)
        end_loan(account, loan);
    list_remove(&account->in_lender);
    if (account->orphaned)
        epoll_ctl(account->lender->orphans, EPOLL_CTL_DEL, account->socket, NULL);
    socket_close(account->socket);
    writer_free(&account->outbox);
    free(account);
}

void account_close(struct account *account)
{
    shutdown(account->socket, SHUT_WR);

    struct lender *lender = account->lender;
    pthread_mutex_lock(&lender->lock);
    account->orphaned = !list_empty(&account->loans);
    if (account->orphaned) /* should this fail, the next recall reaps it */
        epoll_ctl(lender->orphans, EPOLL_CTL_ADD, account->socket,
                  &(struct epoll_event){.events = EPOLLIN});
    else
        free_account(account);
    pthread_mutex_unlock(&lender->lock);
}

static struct loan *start_loan(struct account *account, const struct lendable *lendable,
                               struct error *error)
{
    struct note note = {.kind = NOTE_LEND, .id = lendable->id, .number = account->records_sent};
    note.share = lendable->share;
    if (account->pid == getpid())
        note.share.sharing = SHARED_BY_ADDRESS;
    struct loan *loan = malloc(sizeof *loan);
    pthread_mutex_lock(&account->lender->lock);
    if (loan)
        *loan =
            (struct loan){.id = lendable->id,
                          .unsent = note.share.sharing == SHARED_BY_CHUNKS ? note.share.span : 0};
    bool added = loan && map_add(&account->loan_index, &loan->id);
    if (added) {
        list_append(&account->loans, &loan->link);
        post_locked(account, &note);
    }
    pthread_mutex_unlock(&account->lender->lock);
    if (added)
        return loan;
    free(loan);
    error_no_memory(error);
    return NULL;
}

/* Sends a few of those that are left. */
static pyxfer_status send_chunks(struct account *account, struct loan *loan,
                                 const struct share *share, struct error *error)
{
    for (unsigned count = 0; loan->unsent && !account->blocked && count < NOTES_AT_A_TIME;
         count++) {
        struct note note = {.kind = NOTE_CHUNK, .id = loan->id};
        int fd = -1;
        if (share_export_chunk(share, share->span - loan->unsent, &fd, &note.number, error))
            return error->status;
        bool sent = note_send(account->socket, &note, fd);
        account->blocked = !sent && errno == EAGAIN;
        if (sent)
            loan->unsent -= MIN(note.number, loan->unsent);
        else if (!account->blocked)
            error_from_errno(error, "cannot pass GPU memory to the peer");
        close(fd);
        if (!sent && !account->blocked)
            return error->status;
    }
    return PYXFER_OK;
}

pyxfer_status account_lend(struct account *account, const struct lendable *lendable,
                           struct error *error)
{
    if (account->blocked)
        return PYXFER_PENDING;
    struct loan *loan = find_loan(account, lendable->id);
    if (!loan && !(loan = start_loan(account, lendable, error)))
        return error->status;
    if (!loan->delivered) {
        /* The peer must find all notes about a region waiting when it meets the first reference. */
        if (account_post(account, NULL, error) ||
            send_chunks(account, loan, &lendable->share, error))
            return error->status;
        if (account->blocked || loan->unsent)
            return PYXFER_PENDING;
        loan->delivered = true;
    }
    account->records_sent++;
    return PYXFER_OK;
}

bool account_has_lent(const struct account *account, uint64_t id)
{
    return find_loan(account, id);
}

pyxfer_status account_take_back(struct account *account, uint64_t id, struct error *error)
{
    struct loan *loan = find_loan(account, id);
    if (!loan)
        return ipc_violation(error, "the return of what was not lent");
    pthread_mutex_lock(&account->lender->lock);
    end_loan(account, loan);
    pthread_mutex_unlock(&account->lender->lock);
    return PYXFER_OK;
}

pyxfer_status lender_open(struct lender *lender, struct error *error)
{
    lender->orphans = epoll_create1(EPOLL_CLOEXEC);
    if (lender->orphans < 0)
        return error_from_errno(error, "cannot make an epoll set");
    pthread_mutex_init(&lender->lock, NULL);
    list_init(&lender->accounts);
    return PYXFER_OK;
}

void lender_close(struct lender *lender)
{
    LIST_EACH (account, &lender->accounts, struct account, in_lender)
        free_account(account);
    close(lender->orphans);
    pthread_mutex_destroy(&lender->lock);
}

void lender_reap(struct lender *lender)
{
    pthread_mutex_lock(&lender->lock);
    LIST_EACH (account, &lender->accounts, struct account, in_lender) {
        char note = 0;
        ssize_t size = 1;
        for (unsigned count = 0; account->orphaned && size > 0 && count < NOTES_AT_A_TIME; count++)
            size = recv(account->socket, &note, 1, MSG_DONTWAIT);
        if (size == 0 || (size < 0 && errno != EAGAIN))
            free_account(account);
    }
    pthread_mutex_unlock(&lender->lock);
}

/* Returns an account that still has the region, one worth waiting for if any. Needs the lock. */
static struct account *remind_borrowers(struct lender *lender, uint64_t id, bool is_late)
{
    struct account *borrower = NULL;
    LIST_EACH (account, &lender->accounts, struct account, in_lender) {
        struct loan *loan = find_loan(account, id);
        if (!loan)
            continue;
        struct note note = {.kind = NOTE_RECALL, .id = id, .number = account->records_sent};
        if (!loan->recalled && !account->orphaned)
            post_locked(account, &note);
        loan->recalled = true;
        account->overdue |= is_late;
        if (!borrower || !account->overdue)
            borrower = account;
    }
    return borrower;
}

pyxfer_status lender_recall(struct lender *lender, uint64_t id, int64_t patience,
                            struct error *error)
{
    for (int64_t start = clock_now();;) {
        int64_t waited = clock_now() - start;
        lender_reap(lender);
        pthread_mutex_lock(&lender->lock);
        struct account *borrower = remind_borrowers(lender, id, waited >= patience);
        bool gives_up = borrower && borrower->overdue;
        pid_t pid = borrower ? borrower->pid : 0;
        pthread_mutex_unlock(&lender->lock);
        if (!borrower)
            return PYXFER_OK;
        if (gives_up)
            return error_set(error, PYXFER_STILL_MAPPED,
                             "the region is unregistered, but process %d has not confirmed "
                             "unmapping it: do not free the allocation until that process has "
                             "resumed or ended",
                             pid);
        struct timespec pause = clock_timespec(waited / 8 + 20 * MICROSECOND);
        nanosleep(&pause, NULL);
    }
}
