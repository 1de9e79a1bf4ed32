/* A stream with its pinned memory: all that one thread needs to copy a batch on one GPU. */
#pragma once

#include "base/log.h"
#include "base/settings.h"
#include "memory/cuda/gpu.h"
#include "memory/cuda/move.h"

/* The kernel is fastest where both ends of a copy agree modulo this. The buffer has room to start
 * its bytes so. */
#define COPIER_ALIGNMENT 128
#define COPIER_BUFFER_BYTES (4 * MIB + COPIER_ALIGNMENT)

struct copier {
    struct copier_pool *pool;
    struct gpu *gpu;
    char *buffer; /* pinned, and at the same address for the GPU */
    /* Differs after anyone else has taken the copier, and so says whose bytes the buffer holds. */
    uint64_t ticket;

    struct list in_pool;
    CUstreamCaptureMode mode;
    CUresult result; /* the first failure since it was taken */
    CUstream stream;
    CUevent mark;
    struct move *moves; /* pinned */
    uint32_t launched, listed;
    bool running;
};

/* The copiers of one engine on one GPU. */
pyxfer_status copier_pool_open(struct gpu *gpu, const struct settings *settings, struct log *log,
                               struct copier_pool **pool, struct error *error);
void copier_pool_close(struct copier_pool *pool);

/* Takes a copier and enters its GPU. If `ticket` is still a copier's, it takes that one, with the
 * buffer as it was left. It may wait for one, so never hold a copier while waiting for a peer.
 * NULL on failure. */
struct copier *copier_take(struct copier_pool *pool, uint64_t ticket, struct error *error);

/* Waits for all copies and gives the copier back. With `keep`, others take it only when they find
 * no other. Errors: DEVICE, if any copy failed. */
pyxfer_status copier_return(struct copier *copier, bool keep, struct error *error);

/* Lists a copy between addresses that were checked: a bad one breaks CUDA for the whole process.
 * Copies run in any order, from any time after this. */
void copier_add(struct copier *copier, CUdeviceptr to, CUdeviceptr from, size_t bytes);

/* Starts what was listed, without waiting. */
void copier_launch(struct copier *copier);

/* Whether copies that were started are still under way. */
bool copier_is_busy(const struct copier *copier);

/* copier_reach_mark() waits for what was listed before copier_mark(), and copier_finish() for all.
 * Both return false if a copy has failed. */
void copier_mark(struct copier *copier);
bool copier_reach_mark(struct copier *copier);
bool copier_finish(struct copier *copier);

/* copier_take() from an engine's pool for the GPU at `place`. */
struct devices;
struct copier *device_take_copier(struct devices *devices, const struct place *place,
                                  uint64_t ticket, struct error *error);
