#include "base/openssl.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

/* Calls share it. exit() and fork() take it, so that neither finds a thread inside OpenSSL. */
static pthread_rwlock_t in_use = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;
static atomic_bool is_exiting;

bool openssl_enter(void)
{
    pthread_rwlock_rdlock(&in_use);
    if (!is_exiting)
        return true;
    openssl_leave();
    return false;
}

void openssl_leave(void)
{
    pthread_rwlock_unlock(&in_use);
}

static void before_exit(void)
{
    is_exiting = true;
    /* Not for ever: a signal handler may be exiting from inside a call. */
    if (!pthread_rwlock_timedwrlock(&in_use, &(struct timespec){.tv_sec = time(NULL) + 2}))
        openssl_leave();
}

static void before_fork(void)
{
    pthread_rwlock_wrlock(&in_use);
}

static void after_fork_in_child(void)
{
    in_use = (pthread_rwlock_t)PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;
}

static void watch_process(void)
{
    atexit(before_exit);
    pthread_atfork(before_fork, openssl_leave, after_fork_in_child);
}

void openssl_watch_process(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_process);
}
