#include "injection.h"

#include "check.h"

#include "base/util.h"

#include <dirent.h>
#include <errno.h>
#include <ifaddrs.h>
#include <locale.h>
#include <netdb.h>
#include <pthread.h>
#include <sanitizer/common_interface_defs.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>

#define DEPTH 7

static struct site {
    uint64_t hash;
    unsigned run, calls, failed; /* calls in that run, and how many have had their turn */
} sites[1 << 14];

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static unsigned run, most_repeats;
static bool is_on, is_persistent;
static const char *victim;
static void *victim_stack[DEPTH];

void injection_reset(unsigned repeats, bool persists)
{
    memset(sites, 0, sizeof sites);
    most_repeats = repeats;
    is_persistent = persists;
}

void injection_start(void)
{
    run++;
    victim = NULL;
    is_on = true;
}

void injection_stop(void)
{
    pthread_mutex_lock(&lock);
    is_on = false;
    pthread_mutex_unlock(&lock);
}

const char *injection_victim(void)
{
    pthread_mutex_lock(&lock);
    const char *name = victim;
    pthread_mutex_unlock(&lock);
    return name;
}

void injection_report(void)
{
    fprintf(stderr, "after failing %s%s\n", victim ? victim : "nothing",
            is_persistent ? " for good" : "");
    for (int i = 0; victim && i < DEPTH && victim_stack[i]; i++) {
        char place[512];
        __sanitizer_symbolize_pc(victim_stack[i], "%f %L", place, sizeof place);
        fprintf(stderr, "    %s\n", place);
    }
}

/* Follows frame pointers for as long as they stay near, which they do in our own code. */
__attribute__((no_sanitize("address"))) static uint64_t walk(void **frame, void **stack)
{
    uint64_t hash = 1;
    for (int i = 0; i < DEPTH; i++) {
        stack[i] = frame[1];
        hash = (hash ^ (uintptr_t)stack[i]) * 0x9e3779b97f4a7c15U;
        if ((uintptr_t)frame[0] - (uintptr_t)frame - 1 > MIB)
            break;
        frame = frame[0];
    }
    return hash;
}

static bool is_its_turn(const char *name, void *frame)
{
    void *stack[DEPTH] = {0};
    uint64_t hash = walk(frame, stack);
    size_t at = hash >> 50;
    for (size_t tries = 0; sites[at].hash && sites[at].hash != hash; tries++) {
        CHECK(tries < LENGTH(sites));
        at = (at + 1) % LENGTH(sites);
    }
    struct site *site = &sites[at];
    *site = (struct site){hash, run, site->run == run ? site->calls + 1 : 1, site->failed};
    if (site->calls <= site->failed || site->failed == most_repeats)
        return false;
    site->failed++;
    victim = name;
    memcpy(victim_stack, stack, sizeof stack);
    return true;
}

static bool fails(const char *name, void *frame)
{
    pthread_mutex_lock(&lock);
    bool result = is_on && (victim ? is_persistent && victim == name : is_its_turn(name, frame));
    pthread_mutex_unlock(&lock);
    return result;
}

#define FAILS(name, type, failure, number, parameters, ...)                                        \
    type __real_##name parameters;                                                                 \
    type __wrap_##name parameters                                                                  \
    {                                                                                              \
        if (!fails(#name, __builtin_frame_address(0)))                                             \
            return __real_##name(__VA_ARGS__);                                                     \
        errno = number;                                                                            \
        return failure;                                                                            \
    }

/* Left out are calls that cannot fail on a valid descriptor: close, munmap, epoll_wait (no signal
 * reaches its thread), timerfd_settime, and reading and writing an eventfd. */
/* clang-format off */
FAILS(malloc, void *, NULL, ENOMEM, (size_t a), a)
FAILS(calloc, void *, NULL, ENOMEM, (size_t a, size_t b), a, b)
FAILS(realloc, void *, NULL, ENOMEM, (void *a, size_t b), a, b)
FAILS(reallocarray, void *, NULL, ENOMEM, (void *a, size_t b, size_t c), a, b, c)
FAILS(aligned_alloc, void *, NULL, ENOMEM, (size_t a, size_t b), a, b)
FAILS(strdup, char *, NULL, ENOMEM, (const char *a), a)
FAILS(strndup, char *, NULL, ENOMEM, (const char *a, size_t b), a, b)
FAILS(tsearch, void *, NULL, ENOMEM, (void *a, void *b, void *c), a, b, c)
FAILS(newlocale, locale_t, NULL, ENOMEM, (int a, const char *b, locale_t c), a, b, c)
FAILS(dlopen, void *, NULL, ENOMEM, (const char *a, int b), a, b)
FAILS(pthread_create, int, EAGAIN, 0, (void *a, void *b, void *c, void *d), a, b, c, d)
FAILS(getaddrinfo, int, EAI_MEMORY, 0, (void *a, void *b, void *c, void *d), a, b, c, d)
FAILS(getifaddrs, int, -1, ENOMEM, (void *a), a)
FAILS(getrandom, ssize_t, -1, ENOSYS, (void *a, size_t b, unsigned c), a, b, c)
FAILS(sched_getaffinity, int, -1, EINVAL, (pid_t a, size_t b, void *c), a, b, c)
FAILS(open, int, -1, EMFILE, (const char *a, int b), a, b)
FAILS(fopen, FILE *, NULL, EMFILE, (const char *a, const char *b), a, b)
FAILS(read, ssize_t, -1, EIO, (int a, void *b, size_t c), a, b, c)
FAILS(scandir, int, -1, ENOMEM, (const char *a, void *b, void *c, void *d), a, b, c, d)
FAILS(realpath, char *, NULL, ENOMEM, (const char *a, char *b), a, b)
FAILS(memfd_create, int, -1, EMFILE, (const char *a, unsigned b), a, b)
FAILS(ftruncate, int, -1, EFBIG, (int a, off_t b), a, b)
FAILS(fcntl, int, -1, EINVAL, (int a, int b, long c), a, b, c)
FAILS(fstat, int, -1, ENOMEM, (int a, struct stat *b), a, b)
FAILS(mmap, void *, MAP_FAILED, ENOMEM, (void *a, size_t b, int c, int d, int e, off_t f), a, b, c, d, e, f)
FAILS(madvise, int, -1, EAGAIN, (void *a, size_t b, int c), a, b, c)
FAILS(msync, int, -1, ENOMEM, (void *a, size_t b, int c), a, b, c)
FAILS(eventfd, int, -1, EMFILE, (unsigned a, int b), a, b)
FAILS(timerfd_create, int, -1, EMFILE, (int a, int b), a, b)
FAILS(epoll_create1, int, -1, EMFILE, (int a), a)
FAILS(socket, int, -1, EMFILE, (int a, int b, int c), a, b, c)
FAILS(bind, int, -1, EADDRINUSE, (int a, void *b, socklen_t c), a, b, c)
FAILS(listen, int, -1, EADDRINUSE, (int a, int b), a, b)
FAILS(accept4, int, -1, EMFILE, (int a, void *b, void *c, int d), a, b, c, d)
FAILS(connect, int, -1, EADDRNOTAVAIL, (int a, void *b, socklen_t c), a, b, c)
FAILS(getsockname, int, -1, ENOBUFS, (int a, void *b, void *c), a, b, c)
FAILS(getpeername, int, -1, ENOBUFS, (int a, void *b, void *c), a, b, c)
FAILS(getsockopt, int, -1, EINVAL, (int a, int b, int c, void *d, void *e), a, b, c, d, e)
FAILS(setsockopt, int, -1, ENOMEM, (int a, int b, int c, void *d, socklen_t e), a, b, c, d, e)
FAILS(send, ssize_t, -1, ENOBUFS, (int a, void *b, size_t c, int d), a, b, c, d)
FAILS(sendmsg, ssize_t, -1, ENOBUFS, (int a, void *b, int c), a, b, c)
FAILS(recv, ssize_t, -1, ECONNRESET, (int a, void *b, size_t c, int d), a, b, c, d)
FAILS(recvmsg, ssize_t, -1, ECONNRESET, (int a, void *b, int c), a, b, c)
/* clang-format on */

int __real_epoll_ctl(int epoll_fd, int operation, int fd, struct epoll_event *event);
int __wrap_epoll_ctl(int epoll_fd, int operation, int fd, struct epoll_event *event)
{
    /* Only adding needs memory. */
    if (operation != EPOLL_CTL_ADD || !fails("epoll_ctl", __builtin_frame_address(0)))
        return __real_epoll_ctl(epoll_fd, operation, fd, event);
    errno = ENOSPC;
    return -1;
}
