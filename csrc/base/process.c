#include "base/process.h"

#include "base/text.h"

#include <errno.h>
#include <limits.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/random.h>
#include <unistd.h>

#define MAX_TRACKED_FD (1 << 20)

static _Atomic uint64_t owned_sockets[MAX_TRACKED_FD / 64];
static unsigned epoch;

pyxfer_status thread_start(pthread_t *thread, const char *name, void *(*run)(void *),
                           void *argument, struct error *error)
{
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int failure = pthread_create(thread, NULL, run, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (failure) {
        errno = failure;
        return error_from_errno(error, "cannot start a thread");
    }
    pthread_setname_np(*thread, name);
    return PYXFER_OK;
}

void thread_pin(pthread_t thread, const char *sysfs, int node)
{
    char path[PATH_MAX], list[1024], range[32];
    cpu_set_t allowed, near;
    CPU_ZERO(&near);
    snprintf(path, sizeof path, "%s/devices/system/node/node%d/cpulist", sysfs, node);
    if (!text_read_file(path, list, sizeof list) ||
        pthread_getaffinity_np(thread, sizeof allowed, &allowed))
        return;
    for (const char *rest = list; text_next_item(&rest, range, sizeof range);) {
        char *dash = NULL;
        unsigned long first = strtoul(range, &dash, 10);
        unsigned long last = *dash ? strtoul(dash + 1, NULL, 10) : first;
        for (unsigned long core = first; core <= last && core < CPU_SETSIZE; core++)
            if (CPU_ISSET(core, &allowed))
                CPU_SET(core, &near);
    }
    if (CPU_COUNT(&near))
        pthread_setaffinity_np(thread, sizeof near, &near);
}

unsigned process_cores(void)
{
    cpu_set_t allowed;
    long cores = sched_getaffinity(0, sizeof allowed, &allowed) ? sysconf(_SC_NPROCESSORS_ONLN)
                                                                : CPU_COUNT(&allowed);
    char limit[64];
    if (text_read_file("/sys/fs/cgroup/cpu.max", limit, sizeof limit)) {
        char *rest = NULL;
        long quota = strtol(limit, &rest, 10), period = strtol(rest, NULL, 10);
        if (quota > 0 && period > 0)
            cores = MIN(cores, (quota + period - 1) / period);
    }
    return (unsigned)MAX(cores, 1);
}

static void after_fork_in_child(void)
{
    epoch++;
    for (size_t word = 0; word < LENGTH(owned_sockets); word++)
        while (owned_sockets[word])
            socket_close((int)word * 64 + __builtin_ctzll(owned_sockets[word]));
}

static void watch_forks(void)
{
    pthread_atfork(NULL, NULL, after_fork_in_child);
}

unsigned process_epoch(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    return epoch;
}

int socket_own(int fd)
{
    if (fd >= 0 && fd < MAX_TRACKED_FD)
        owned_sockets[fd / 64] |= UINT64_C(1) << fd % 64;
    return fd;
}

void socket_close(int fd)
{
    if (fd < 0)
        return;
    if (fd < MAX_TRACKED_FD)
        owned_sockets[fd / 64] &= ~(UINT64_C(1) << fd % 64);
    close(fd);
}

pyxfer_status random_fill(void *data, size_t length, struct error *error)
{
    if (getrandom(data, length, 0) != (ssize_t)length)
        return error_from_errno(error, "cannot get random bytes");
    return PYXFER_OK;
}
