/* Keeps the NICs from forked children.
 *
 * The kernel destroys a process's queue pairs and regions when the last descriptor and the last
 * mapping of the device's file go. If a child kept either, the NIC would go on acknowledging writes
 * to a parent that had been killed, and its memory would stay pinned. */
#include "transport/verbs/verbs.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct list adapters = {&adapters, &adapters}; /* of all engines */

static void take_lock(void)
{
    pthread_mutex_lock(&lock);
}

static void give_lock(void)
{
    pthread_mutex_unlock(&lock);
}

static bool is_device_file(const char *path)
{
    LIST_EACH (adapter, &adapters, struct adapter, node)
        if (adapter->file && !strcmp(path, adapter->file))
            return true;
    return false;
}

/* Only the provider knows what it has mapped, so this may take another library's doorbells too,
 * which a child cannot use. Blank pages take their place, in case that library unmaps them. */
static void blank_mappings(void)
{
    FILE *maps = fopen("/proc/self/maps", "re");
    if (!maps)
        return;
    char *line = NULL;
    for (size_t capacity = 0; getline(&line, &capacity, maps) > 0;) {
        void *start = NULL, *end = NULL;
        line[strcspn(line, "\n")] = '\0';
        if (is_device_file(line + strcspn(line, "/")) && sscanf(line, "%p-%p", &start, &end) == 2)
            (void)mmap(start, (size_t)((char *)end - (char *)start), PROT_READ | PROT_WRITE,
                       MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    }
    free(line);
    fclose(maps);
}

static void after_fork_in_child(void)
{
    if (!list_empty(&adapters))
        blank_mappings();
    LIST_EACH (adapter, &adapters, struct adapter, node)
        close(adapter->context->cmd_fd);
    list_init(&adapters);
    give_lock();
}

static void watch_forks(void)
{
    pthread_atfork(take_lock, give_lock, after_fork_in_child);
}

void fork_track(struct adapter *adapter)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    char link[32];
    snprintf(link, sizeof link, "/proc/self/fd/%d", adapter->context->cmd_fd);
    adapter->file = realpath(link, NULL);
    take_lock();
    list_append(&adapters, &adapter->node);
    give_lock();
}

void fork_untrack(struct adapter *adapter)
{
    take_lock();
    list_remove(&adapter->node);
    give_lock();
    free(adapter->file);
}
