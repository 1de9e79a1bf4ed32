/* Chooses, by trying both, how a ring is filled.
 *
 * Between cores that share a cache, ordinary stores are the quicker. Between dies or sockets,
 * fetching each line from the other core's cache is two or three times slower than going through
 * memory with streaming stores. Threads and virtual CPUs move, so the trial is repeated.
 */
#pragma once

#include "base/util.h"

/* Zero it to start. */
struct store_choice {
    bool streams;
    unsigned step;
    int64_t quickest[2]; /* with ordinary stores, and with streaming ones */
};

/* Notes how long a step of the ring has taken at its slower end. */
void store_choice_note(struct store_choice *choice, int64_t duration);
