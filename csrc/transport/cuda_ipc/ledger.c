#include "transport/cuda_ipc/ledger.h"

#include "base/clock.h"
#include "base/codec.h"
#include "base/map.h"
#include "base/process.h"
#include "base/text.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <unistd.h>

/* A large region is thousands of chunks, each with its driver calls, and other peers must not wait
 * for them all. */
#define NOTES_AT_A_TIME 16
/* Descriptors in a socket count against the sender's limit on open files, so let it hold few. */
#define SOCKET_BYTES (16 << 10)

enum note_kind {
    NOTE_LEND,    /* with `share`; `number` records of references were sent before it */
    NOTE_CHUNK,   /* with a descriptor, and its bytes in `number` */
    NOTE_RECALL,  /* with the same kind of `number` */
    NOTE_RETURN,  /* it is unmapped */
    NOTE_REFUSAL, /* the pipe is closing, and `reason` says what the driver refused */
};

struct note {
    uint64_t kind, id, number;
    union {
        char reason[200];
        struct share share;
    };
};

struct loan {
    uint64_t id;
    struct list link;
    uint64_t unsent; /* the bytes of chunks still to go */
    bool delivered, recalled;
};

struct debt {
    uint64_t id;
    struct list link;
    uint64_t due; /* once recalled, the count of records after which it goes back */
    struct import import;
};

struct ledger {
    struct lender *lender;
    struct list in_lender;
    int fd;
    pid_t pid;
    bool blocked, ended;
    _Atomic uint64_t records_sent;

    /* The lender's lock guards these. Only the pipe's thread adds or removes loans, so it may look
     * them up without the lock. */
    struct map loan_index;
    struct list loans;
    struct writer outbox;
    bool orphaned;
    bool overdue; /* it let a recall time out, so later ones do not wait for it */

    struct map debt_index;
    struct list debts, recalled_debts;
    size_t debt_count;
};

union one_descriptor {
    struct cmsghdr header;
    char space[CMSG_SPACE(sizeof(int))];
};

static bool send_note(const struct ledger *ledger, const void *note, int fd)
{
    union one_descriptor control = {.space = {0}};
    control.header.cmsg_len = CMSG_LEN(sizeof fd);
    control.header.cmsg_level = SOL_SOCKET;
    control.header.cmsg_type = SCM_RIGHTS;
    memcpy(CMSG_DATA(&control.header), &fd, sizeof fd);
    struct msghdr message = {.msg_iov = &(struct iovec){(void *)note, sizeof(struct note)},
                             .msg_iovlen = 1,
                             .msg_control = &control,
                             .msg_controllen = fd < 0 ? 0 : sizeof control};
    return sendmsg(ledger->fd, &message, MSG_NOSIGNAL | MSG_DONTWAIT) > 0;
}

/* Returns as recv() does. `fd` becomes -1 if the note has none. */
static ssize_t receive_note(const struct ledger *ledger, struct note *note, int *fd)
{
    union one_descriptor control = {.space = {0}};
    struct msghdr message = {.msg_iov = &(struct iovec){note, sizeof *note},
                             .msg_iovlen = 1,
                             .msg_control = &control,
                             .msg_controllen = CMSG_LEN(sizeof *fd)};
    ssize_t size = recvmsg(ledger->fd, &message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
    /* The peer left some of our notes unread, but its own are still there. */
    if (size < 0 && errno == ECONNRESET)
        size = recvmsg(ledger->fd, &message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
    *fd = -1;
    if (control.header.cmsg_level == SOL_SOCKET && control.header.cmsg_type == SCM_RIGHTS)
        memcpy(fd, CMSG_DATA(&control.header), sizeof *fd);
    return size;
}

/* Sends what it can of the outbox, after adding `note` if there is one. Needs the lock. */
static void post_locked(struct ledger *ledger, const struct note *note)
{
    struct writer *outbox = &ledger->outbox;
    if (note)
        put_raw(outbox, note, sizeof *note);
    size_t sent = 0;
    while (sent < outbox->length && send_note(ledger, outbox->data + sent, -1))
        sent += sizeof *note;
    if (sent)
        memmove(outbox->data, outbox->data + sent, outbox->length -= sent);
}

/* Gives PENDING while the outbox holds anything. */
static pyxfer_status post(struct ledger *ledger, const struct note *note, struct error *error)
{
    pthread_mutex_lock(&ledger->lender->lock);
    post_locked(ledger, note);
    struct writer outbox = ledger->outbox;
    pthread_mutex_unlock(&ledger->lender->lock);
    if (outbox.failed)
        return error_no_memory(error);
    return outbox.length ? PYXFER_PENDING : PYXFER_OK;
}

static bool is_failure(pyxfer_status status)
{
    return status != PYXFER_OK && status != PYXFER_PENDING;
}

static pyxfer_status violation(struct error *error, const char *what)
{
    return error_set(error, PYXFER_PEER_LOST, "the peer broke the CUDA IPC protocol: %s", what);
}

static struct loan *find_loan(const struct ledger *ledger, uint64_t id)
{
    return MAP_FIND(&ledger->loan_index, id, struct loan, id);
}

/* Needs the lock. */
static void end_loan(struct ledger *ledger, struct loan *loan)
{
    map_remove(&ledger->loan_index, &loan->id);
    list_remove(&loan->link);
    free(loan);
    ledger->overdue = false;
}

static void end_debt(struct ledger *ledger, struct debt *debt)
{
    import_close(&debt->import);
    map_remove(&ledger->debt_index, &debt->id);
    list_remove(&debt->link);
    ledger->debt_count--;
    free(debt);
}

struct ledger *ledger_open(struct lender *lender, int fd, pid_t pid, struct error *error)
{
    struct ledger *ledger = calloc(1, sizeof *ledger);
    if (!ledger) {
        socket_close(fd);
        error_no_memory(error);
        return NULL;
    }
    setsockopt(fd, SOL_SOCKET, SO_SNDBUF, &(int){SOCKET_BYTES}, sizeof(int));
    ledger->lender = lender;
    ledger->fd = fd;
    ledger->pid = pid;
    list_init(&ledger->loans);
    list_init(&ledger->debts);
    list_init(&ledger->recalled_debts);
    pthread_mutex_lock(&lender->lock);
    list_append(&lender->ledgers, &ledger->in_lender);
    pthread_mutex_unlock(&lender->lock);
    return ledger;
}

/* Needs the lock. */
static void free_ledger(struct ledger *ledger)
{
    LIST_EACH (loan, &ledger->loans, struct loan, link)
        end_loan(ledger, loan);
    list_remove(&ledger->in_lender);
    if (ledger->orphaned)
        epoll_ctl(ledger->lender->orphans, EPOLL_CTL_DEL, ledger->fd, NULL);
    socket_close(ledger->fd);
    writer_free(&ledger->outbox);
    free(ledger);
}

void ledger_close(struct ledger *ledger, const struct error *failure)
{
    LIST_EACH (debt, &ledger->debts, struct debt, link)
        end_debt(ledger, debt);
    LIST_EACH (debt, &ledger->recalled_debts, struct debt, link)
        end_debt(ledger, debt);
    if (failure->status == PYXFER_DEVICE) {
        struct note note = {.kind = NOTE_REFUSAL};
        text_copy(note.reason, sizeof note.reason, failure->message);
        send_note(ledger, &note, -1);
    }
    shutdown(ledger->fd, SHUT_WR);

    struct lender *lender = ledger->lender;
    pthread_mutex_lock(&lender->lock);
    ledger->orphaned = !list_empty(&ledger->loans);
    if (ledger->orphaned) /* should this fail, the next recall reaps it */
        epoll_ctl(lender->orphans, EPOLL_CTL_ADD, ledger->fd,
                  &(struct epoll_event){.events = EPOLLIN});
    else
        free_ledger(ledger);
    pthread_mutex_unlock(&lender->lock);
}

static struct loan *start_loan(struct ledger *ledger, const struct lendable *lendable,
                               struct error *error)
{
    struct note note = {.kind = NOTE_LEND, .id = lendable->id, .number = ledger->records_sent};
    note.share = lendable->share;
    if (ledger->pid == getpid())
        note.share.sharing = SHARED_BY_ADDRESS;
    struct loan *loan = malloc(sizeof *loan);
    pthread_mutex_lock(&ledger->lender->lock);
    if (loan)
        *loan =
            (struct loan){.id = lendable->id,
                          .unsent = note.share.sharing == SHARED_BY_CHUNKS ? note.share.span : 0};
    bool added = loan && map_add(&ledger->loan_index, &loan->id);
    if (added) {
        list_append(&ledger->loans, &loan->link);
        post_locked(ledger, &note);
    }
    pthread_mutex_unlock(&ledger->lender->lock);
    if (added)
        return loan;
    free(loan);
    error_no_memory(error);
    return NULL;
}

static pyxfer_status send_chunks(struct ledger *ledger, struct loan *loan,
                                 const struct share *share, struct error *error)
{
    for (unsigned count = 0; loan->unsent && !ledger->blocked && count < NOTES_AT_A_TIME; count++) {
        struct note note = {.kind = NOTE_CHUNK, .id = loan->id};
        int fd = -1;
        if (share_export_chunk(share, share->span - loan->unsent, &fd, &note.number, error))
            return error->status;
        bool sent = send_note(ledger, &note, fd);
        ledger->blocked = !sent && errno == EAGAIN;
        if (sent)
            loan->unsent -= MIN(note.number, loan->unsent);
        else if (!ledger->blocked)
            error_from_errno(error, "cannot pass GPU memory to the peer");
        close(fd);
        if (!sent && !ledger->blocked)
            return error->status;
    }
    return loan->unsent ? PYXFER_PENDING : PYXFER_OK;
}

pyxfer_status ledger_lend(struct ledger *ledger, const struct lendable *lendable,
                          struct error *error)
{
    if (ledger->ended)
        return error_set(error, PYXFER_PEER_LOST, "the peer closed the connection");
    if (ledger->blocked)
        return PYXFER_PENDING;
    struct loan *loan = find_loan(ledger, lendable->id);
    if (!loan || !loan->delivered) {
        if (!loan && !(loan = start_loan(ledger, lendable, error)))
            return error->status;
        /* The peer must find all notes about a region waiting when it meets the first reference. */
        pyxfer_status status = post(ledger, NULL, error);
        ledger->blocked = status == PYXFER_PENDING;
        if (status || (status = send_chunks(ledger, loan, &lendable->share, error)))
            return status;
        loan->delivered = true;
    }
    ledger->records_sent++;
    return PYXFER_OK;
}

bool ledger_has_lent(const struct ledger *ledger, uint64_t id)
{
    return find_loan(ledger, id);
}

bool ledger_is_blocked(const struct ledger *ledger)
{
    return ledger->blocked;
}

static pyxfer_status borrow(struct ledger *ledger, const struct note *note, struct error *error)
{
    if (ledger->debt_count == PYXFER_MAX_REGIONS)
        return violation(error, "too many regions");
    if (note->share.sharing == SHARED_BY_ADDRESS && ledger->pid != getpid())
        return violation(error, "an address in another process");
    struct debt *debt = malloc(sizeof *debt);
    if (debt)
        *debt = (struct debt){.id = note->id,
                              .import = {.share = note->share, .sampled_for = note->number}};
    if (!debt || !map_add(&ledger->debt_index, &debt->id)) {
        free(debt);
        return error_no_memory(error);
    }
    list_append(&ledger->debts, &debt->link);
    ledger->debt_count++;
    return PYXFER_OK;
}

static pyxfer_status act_on(struct ledger *ledger, const struct note *note, int fd,
                            struct error *error)
{
    struct debt *debt = MAP_FIND(&ledger->debt_index, note->id, struct debt, id);
    struct loan *loan = find_loan(ledger, note->id);
    if (note->kind == NOTE_LEND && !debt)
        return borrow(ledger, note, error);
    if (note->kind == NOTE_CHUNK && debt)
        return fd < 0 ? error_set(error, PYXFER_DEVICE,
                                  "cannot take the peer's GPU memory: raise `ulimit -n`")
                      : import_chunk(&debt->import, fd, note->number, error);
    if (note->kind == NOTE_RECALL && debt) {
        debt->due = note->number;
        list_move(&ledger->recalled_debts, &debt->link);
        return PYXFER_OK;
    }
    if (note->kind == NOTE_RETURN && loan) {
        pthread_mutex_lock(&ledger->lender->lock);
        end_loan(ledger, loan);
        pthread_mutex_unlock(&ledger->lender->lock);
        return PYXFER_OK;
    }
    if (note->kind == NOTE_REFUSAL)
        return error_set(error, PYXFER_DEVICE, "the peer says: %.*s", (int)sizeof note->reason,
                         note->reason);
    return violation(error, "an unexpected note");
}

pyxfer_status ledger_exchange(struct ledger *ledger, struct error *error)
{
    ledger->blocked = false;
    if (is_failure(post(ledger, NULL, error)))
        return error->status;
    for (unsigned count = 0; count < NOTES_AT_A_TIME; count++) {
        struct note note;
        int fd = -1;
        ssize_t size = receive_note(ledger, &note, &fd);
        if (size < 0 && errno != EAGAIN)
            return error_from_errno(error, "cannot hear from the peer");
        ledger->ended |= size == 0;
        pyxfer_status status = PYXFER_OK;
        if (size > 0)
            status = size == sizeof note ? act_on(ledger, &note, fd, error)
                                         : violation(error, "a short note");
        if (fd >= 0)
            close(fd);
        if (status || size <= 0)
            return status;
    }
    return PYXFER_PENDING;
}

pyxfer_status ledger_find(struct ledger *ledger, uint64_t id, struct import **import,
                          struct error *error)
{
    /* It may have freed the memory since. */
    if (ledger->ended)
        return error_set(error, PYXFER_PEER_LOST, "the peer closed the connection");
    pyxfer_status status = PYXFER_OK;
    for (bool exchanged = false;; exchanged = true) {
        struct debt *debt = MAP_FIND(&ledger->debt_index, id, struct debt, id);
        if (debt && import_is_whole(&debt->import)) {
            *import = &debt->import;
            return PYXFER_OK;
        }
        if (exchanged)
            return status ? status : violation(error, "a reference to memory that it has not lent");
        if (is_failure(status = ledger_exchange(ledger, error)))
            return status;
    }
}

pyxfer_status ledger_settle(struct ledger *ledger, uint64_t records_done, struct error *error)
{
    LIST_EACH (debt, &ledger->recalled_debts, struct debt, link) {
        if (debt->due > records_done)
            break;
        struct note note = {.kind = NOTE_RETURN, .id = debt->id};
        end_debt(ledger, debt);
        if (is_failure(post(ledger, &note, error)))
            return error->status;
    }
    return PYXFER_OK;
}

pyxfer_status lender_open(struct lender *lender, struct error *error)
{
    lender->orphans = epoll_create1(EPOLL_CLOEXEC);
    if (lender->orphans < 0)
        return error_from_errno(error, "cannot make an epoll set");
    pthread_mutex_init(&lender->lock, NULL);
    list_init(&lender->ledgers);
    return PYXFER_OK;
}

void lender_close(struct lender *lender)
{
    LIST_EACH (ledger, &lender->ledgers, struct ledger, in_lender)
        free_ledger(ledger);
    close(lender->orphans);
    pthread_mutex_destroy(&lender->lock);
}

void lender_reap(struct lender *lender)
{
    pthread_mutex_lock(&lender->lock);
    LIST_EACH (ledger, &lender->ledgers, struct ledger, in_lender) {
        char note = 0;
        ssize_t size = 1;
        for (unsigned count = 0; ledger->orphaned && size > 0 && count < NOTES_AT_A_TIME; count++)
            size = recv(ledger->fd, &note, 1, MSG_DONTWAIT);
        if (size == 0 || (size < 0 && errno != EAGAIN))
            free_ledger(ledger);
    }
    pthread_mutex_unlock(&lender->lock);
}

/* Returns a ledger that still has the region, preferring one worth waiting for. Needs the lock. */
static struct ledger *remind_borrowers(struct lender *lender, uint64_t id, bool is_late)
{
    struct ledger *borrower = NULL;
    LIST_EACH (ledger, &lender->ledgers, struct ledger, in_lender) {
        struct loan *loan = find_loan(ledger, id);
        if (!loan)
            continue;
        struct note note = {.kind = NOTE_RECALL, .id = id, .number = ledger->records_sent};
        if (!loan->recalled && !ledger->orphaned)
            post_locked(ledger, &note);
        loan->recalled = true;
        ledger->overdue |= is_late;
        if (!borrower || !ledger->overdue)
            borrower = ledger;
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
        struct ledger *borrower = remind_borrowers(lender, id, waited >= patience);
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
