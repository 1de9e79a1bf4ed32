/* Notes say who maps whose GPU memory. They go over a socket, because they carry descriptors. */
#pragma once

#include "memory/cuda/share.h"

enum note_kind {
    NOTE_EXPORT, /* with `share`; `number` records of references were sent before it */
    NOTE_CHUNK,  /* with a descriptor, and its bytes in `number` */
    NOTE_REVOKE, /* with the same kind of `number` */
    NOTE_UNMAPPED,
    NOTE_REFUSAL, /* the socket is closing, and `reason` says what the driver refused */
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
