#include "memory/file/inode.h"

#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

static struct inode *add(struct inodes *table, uint64_t key)
{
    struct inode *inode = malloc(sizeof *inode);
    if (!inode)
        return NULL;
    *inode = (struct inode){.table = table,
                            .key = key,
                            .turnstile = PTHREAD_MUTEX_INITIALIZER,
                            .lock = PTHREAD_MUTEX_INITIALIZER,
                            .emptied = PTHREAD_COND_INITIALIZER,
                            .syncing = PTHREAD_MUTEX_INITIALIZER};
    if (map_add(&table->by_key, &inode->key))
        return inode;
    free(inode);
    return NULL;
}

struct inode *inode_hold(struct inodes *table, uint64_t device, uint64_t number)
{
    /* Two files with one key would only take turns, and share a failed sync. */
    uint64_t key = device * UINT64_C(0x9E3779B97F4A7C15) + number;
    pthread_mutex_lock(&table->lock);
    struct inode *inode = MAP_FIND(&table->by_key, key, struct inode, key);
    if (inode || (inode = add(table, key)))
        inode->regions++;
    pthread_mutex_unlock(&table->lock);
    return inode;
}

void inode_release(struct inode *inode)
{
    if (!inode)
        return;
    struct inodes *table = inode->table;
    pthread_mutex_lock(&table->lock);
    if (!--inode->regions) {
        map_remove(&table->by_key, &inode->key);
        free(inode);
    }
    pthread_mutex_unlock(&table->lock);
}

void inode_enter(struct inode *inode, enum inode_use use)
{
    pthread_mutex_lock(&inode->turnstile);
    pthread_mutex_lock(&inode->lock);
    while (inode->users && inode->use != use)
        pthread_cond_wait(&inode->emptied, &inode->lock);
    inode->use = use;
    inode->users++;
    pthread_mutex_unlock(&inode->lock);
    pthread_mutex_unlock(&inode->turnstile);
}

void inode_leave(struct inode *inode)
{
    pthread_mutex_lock(&inode->lock);
    if (!--inode->users)
        pthread_cond_signal(&inode->emptied);
    pthread_mutex_unlock(&inode->lock);
}

/* The kernel tells only one user of a descriptor and its duplicates that it has dropped dirty
 * pages, and they may be another's. So callers take turns, and a failure stands. */
int inode_sync(struct inode *inode, int fd)
{
    pthread_mutex_lock(&inode->syncing);
    if (!inode->sync_failure && fdatasync(fd))
        inode->sync_failure = errno;
    int failure = inode->sync_failure;
    pthread_mutex_unlock(&inode->syncing);
    return failure;
}
