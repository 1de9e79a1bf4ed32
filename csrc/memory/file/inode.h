/* What an engine's regions of one file have in common. */
#pragma once

#include "base/map.h"

#include <pthread.h>

/* The kernel leaves it to us to keep these apart. A page that is cached during a direct write can
 * keep the old bytes, and if it is written to, put them back on the disk. */
enum inode_use { INODE_CACHED, INODE_DIRECT_WRITE };

struct inodes {
    pthread_mutex_t lock; /* a leaf */
    struct map by_key;
};

struct inode {
    struct inodes *table;
    uint64_t key;
    size_t regions; /* under the table's lock */

    pthread_mutex_t turnstile; /* held by the next in line, so that neither use starves */
    pthread_mutex_t lock;      /* for the next three */
    pthread_cond_t emptied;
    enum inode_use use;
    unsigned users;

    pthread_mutex_t syncing;
    int sync_failure; /* an errno, under that */
};

struct inode *inode_hold(struct inodes *table, uint64_t device,
                         uint64_t number); /* NULL: no memory */
void inode_release(struct inode *inode);   /* accepts NULL */

/* Waits until those of the other use have left. */
void inode_enter(struct inode *inode, enum inode_use use);
void inode_leave(struct inode *inode);

/* Gives 0 or an errno. */
int inode_sync(struct inode *inode, int fd);
