#include "transport/cuda_ipc/ledger.h"

#include "base/text.h"

#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

struct debt {
    uint64_t id;
    struct list link;
    uint64_t due; /* once recalled, the count of records after which it goes back */
    struct import import;
};

static struct debt *find_debt(const struct ledger *ledger, uint64_t id)
{
    return MAP_FIND(&ledger->debt_index, id, struct debt, id);
}

static void end_debt(struct ledger *ledger, struct debt *debt)
{
    import_close(&debt->import);
    map_remove(&ledger->debt_index, &debt->id);
    list_remove(&debt->link);
    ledger->debt_count--;
    free(debt);
}

pyxfer_status ledger_open(struct ledger *ledger, struct lender *lender, int socket, pid_t pid,
                          struct error *error)
{
    *ledger = (struct ledger){.account = account_open(lender, socket, pid, error)};
    list_init(&ledger->debts);
    list_init(&ledger->recalled_debts);
    return ledger->account ? PYXFER_OK : error->status;
}

void ledger_close(struct ledger *ledger, const struct error *failure)
{
    LIST_EACH (debt, &ledger->debts, struct debt, link)
        end_debt(ledger, debt);
    LIST_EACH (debt, &ledger->recalled_debts, struct debt, link)
        end_debt(ledger, debt);
    if (failure->status == PYXFER_DEVICE_ERROR) {
        struct note note = {.kind = NOTE_REFUSAL};
        text_copy(note.reason, sizeof note.reason, failure->message);
        note_send(ledger->account->socket, &note, -1);
    }
    account_close(ledger->account);
}

pyxfer_status ledger_check_open(const struct ledger *ledger, struct error *error)
{
    return ledger->ended ? error_set(error, PYXFER_PEER_LOST, "the peer closed the connection")
                         : PYXFER_OK;
}

static pyxfer_status borrow(struct ledger *ledger, const struct note *note, struct error *error)
{
    if (ledger->debt_count == PYXFER_MAX_REGIONS)
        return ipc_violation(error, "too many regions");
    if (note->share.sharing == SHARED_BY_ADDRESS && ledger->account->pid != getpid())
        return ipc_violation(error, "an address in another process");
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
    struct debt *debt = find_debt(ledger, note->id);
    if (note->kind == NOTE_LEND && !debt)
        return borrow(ledger, note, error);
    if (note->kind == NOTE_CHUNK && debt)
        return fd < 0 ? error_set(error, PYXFER_DEVICE_ERROR,
                                  "cannot take the peer's GPU memory: raise `ulimit -n`")
                      : import_chunk(&debt->import, fd, note->number, error);
    if (note->kind == NOTE_RECALL && debt) {
        debt->due = note->number;
        list_move(&ledger->recalled_debts, &debt->link);
        return PYXFER_OK;
    }
    if (note->kind == NOTE_RETURN)
        return account_take_back(ledger->account, note->id, error);
    if (note->kind == NOTE_REFUSAL)
        return error_set(error, PYXFER_DEVICE_ERROR, "the peer says: %.*s",
                         (int)sizeof note->reason, note->reason);
    return ipc_violation(error, "an unexpected note");
}

pyxfer_status ledger_exchange(struct ledger *ledger, struct error *error)
{
    if (account_post(ledger->account, NULL, error))
        return error->status;
    for (unsigned count = 0; count < NOTES_AT_A_TIME; count++) {
        struct note note;
        int fd = -1;
        ssize_t size = note_receive(ledger->account->socket, &note, &fd);
        if (size < 0 && errno != EAGAIN)
            return error_from_errno(error, "cannot hear from the peer");
        ledger->ended |= size == 0;
        pyxfer_status status = PYXFER_OK;
        if (size > 0)
            status = size == sizeof note ? act_on(ledger, &note, fd, error)
                                         : ipc_violation(error, "a short note");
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
    pyxfer_status status = ledger_check_open(ledger, error);
    for (bool exchanged = false; !status || status == PYXFER_PENDING; exchanged = true) {
        struct debt *debt = find_debt(ledger, id);
        if (debt && import_is_whole(&debt->import)) {
            *import = &debt->import;
            return PYXFER_OK;
        }
        if (exchanged)
            return status ? status
                          : ipc_violation(error, "a reference to memory that it has not lent");
        status = ledger_exchange(ledger, error);
    }
    return status;
}

pyxfer_status ledger_settle(struct ledger *ledger, uint64_t records_done, struct error *error)
{
    LIST_EACH (debt, &ledger->recalled_debts, struct debt, link) {
        if (debt->due > records_done)
            break;
        struct note note = {.kind = NOTE_RETURN, .id = debt->id};
        end_debt(ledger, debt);
        if (account_post(ledger->account, &note, error))
            return error->status;
    }
    return PYXFER_OK;
}
