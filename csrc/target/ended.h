/* Requests that have ended, remembered so that a sender who comes late hears of it at once. */
#pragma once

#include "base/error.h"
#include "control/request_id.h"

struct ended_request {
    struct request_member by_id;
    struct list node;
    uint64_t sender; /* the generation of the one engine that it concerns, or 0 for all */
    int64_t forget_at;
    bool was_expected;
    pyxfer_status status;
    char message[]; /* then the id's text */
};

/* It holds the last PYXFER_MAX_ENDED_REQUESTS. */
struct ended_table {
    struct map by_id;
    struct list oldest_first;
    size_t count;
};

void ended_init(struct ended_table *table);
void ended_clear(struct ended_table *table);

/* NULL if there is no memory: a late sender then waits for its deadline. */
struct ended_request *ended_add(struct ended_table *table, struct request_id id, uint64_t sender,
                                const struct error *outcome, int64_t forget_at);
struct ended_request *ended_find(struct ended_table *table, struct request_id id, uint64_t sender);
void ended_remove(struct ended_table *table, struct ended_request *ended);
/* For all senders. */
void ended_forget(struct ended_table *table, struct request_id id);
