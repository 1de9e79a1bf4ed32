/* Notes say who maps whose GPU memory. They go over a socket beside each pipe, because they carry
 * descriptors, and because any thread may recall a loan. */
#pragma once

#include "memory/cuda/share.h"

/* A large region is thousands of chunks, each with its driver calls, and other peers must not wait
 * for them all. */
#define NOTES_AT_A_TIME 16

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

/* Neither blocks. `fd` goes along unless it is -1. On false, see errno. */
bool note_send(int socket, const void *note, int fd);
/* Returns as recv() does. `fd` becomes -1 if the note has none. */
ssize_t note_receive(int socket, struct note *note, int *fd);

pyxfer_status ipc_violation(struct error *error, const char *what);
