/* The engine: opening and closing the parts, and the few calls that concern more than one. */
#pragma once

#include "initiator/initiator.h"
#include "memory/file/inode.h"
#include "target/target.h"

struct pyxfer_engine {
    struct context context;
    struct initiator *initiator;
    struct target *target;
    atomic_uint references; /* one for each handle that the application holds */
    unsigned epoch;
    int listening_fd;

    pthread_mutex_t closing;
    struct error still_mapped;       /* set by closing, if a peer has not let go of a region */
    atomic_uint unregistering;       /* regions whose fence is under way; a futex */
    _Atomic uint64_t file_addresses; /* how many have been given out */
    struct inodes inodes;
};

pyxfer_status engine_open(const char *const *settings, struct pyxfer_engine **opened,
                          struct error *error);
void engine_close(struct pyxfer_engine *engine);
void engine_release(struct pyxfer_engine *engine);

/* Returns once all sessions with engines of that name are gone. */
pyxfer_status engine_disconnect(struct pyxfer_engine *engine, const char *name,
                                struct error *error);
