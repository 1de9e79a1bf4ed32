/* An open file or block device that is a region. It is never mapped, so no failure is a signal. */
#pragma once

#include "memory/file/inode.h"
#include "memory/memory.h"

#include <pthread.h>
#include <stdatomic.h>

#define MAX_FILE_BYTES (UINT64_C(1) << 56)

struct file {
    /* `direct_fd` is -1 without direct I/O. With it, the other is -1 until a piece needs it. */
    atomic_int buffered_fd;
    int direct_fd;
    int borrowed_fd; /* -1, or the one of those two that is not ours to close */
    uint32_t offset_alignment, address_alignment; /* of direct I/O */
    uint64_t device;
    bool is_durable, is_block_device;
    _Atomic uint64_t least_size; /* it has had this many bytes, so with fewer it has shrunk */
    atomic_bool may_have_holes;  /* where it has lost bytes */
    struct inode *inode;
    pthread_mutex_t opening; /* of `buffered_fd` */
    char label[96];          /* for messages, which peers see: never the path */
};

/* Sets the memory's `file`, `length` and `location`, and may add READ_ONLY to its `access`. */
pyxfer_status file_open(struct inodes *inodes, const pyxfer_file *given, struct memory *memory,
                        struct error *error);
void file_close(struct file *file); /* accepts NULL */

/* Both return -1 and set errno on failure. The first may wait for the disk. */
int file_buffered_fd(struct file *file);
int64_t file_size(const struct file *file);
