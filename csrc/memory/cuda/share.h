/* GPU memory in two processes at once: one exports it, and the other imports it. */
#pragma once

#include "memory/cuda/copy.h"

enum sharing {
    SHARED_BY_HANDLE,  /* cudaMalloc's memory: one IPC handle names the whole allocation */
    SHARED_BY_CHUNKS,  /* the virtual-memory API's: a file descriptor for each mapping */
    SHARED_BY_ADDRESS, /* the importer is the same process, which cannot open its own exports */
};

/* Some bytes of the memory, as their own GPU reads them. A wrong IOMMU or ACS setting can make
 * another GPU read other bytes, with no error from the driver. */
struct sample {
    uint64_t offset, length;
    uint8_t uuid[16], bytes[64];
};

/* What an importer is told. The memory is `length` bytes at `offset` in a span that starts at
 * `base` in its owner: the allocation, or the chunks that it touches. */
struct share {
    uint64_t sharing;
    uint64_t base, span, offset, length;
    CUipcMemHandle handle;
    struct sample sample;
};

/* Finds out by trying how memory can be shared. Errors: DEVICE, with the reason. */
pyxfer_status share_export(struct gpu *gpu, CUdeviceptr start, uint64_t length, struct share *share,
                           struct error *error);

/* Exports the chunk that starts `at` bytes into the span, as a descriptor to close(). */
pyxfer_status share_export_chunk(const struct share *share, uint64_t at, int *fd, uint64_t *bytes,
                                 struct error *error);

/* Another process's memory in this one. Fill in `share`, which is untrusted, and zero the rest. */
struct import {
    struct share share;
    uint64_t sampled_for; /* the record whose first bytes the sample holds */
    CUdeviceptr reservation;
    uint64_t mapped;             /* the bytes of the chunks so far */
    CUdeviceptr spans[MAX_GPUS]; /* where each GPU sees the span, or 0 */
};

/* Maps the next chunk. The caller keeps `fd`. */
pyxfer_status import_chunk(struct import *import, int fd, uint64_t bytes, struct error *error);
bool import_is_whole(const struct import *import);

/* Maps it for `gpu`, and gives the address at which that can read all `share.length` bytes. */
pyxfer_status import_address(struct import *import, struct gpu *gpu, CUdeviceptr *address,
                             struct error *error);

/* No copy may be using it. */
void import_close(struct import *import);
