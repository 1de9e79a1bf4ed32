/* Being a good guest in someone else's process. */
#pragma once

#include "base/error.h"
#include "base/util.h"

#include <pthread.h>

/* Starts a named thread that takes no signals. */
pyxfer_status thread_start(pthread_t *thread, const char *name, void *(*run)(void *),
                           void *argument, struct error *error);

/* Keeps a thread to the cores of a NUMA node, if it is allowed any of them. */
void thread_pin(pthread_t thread, const char *sysfs, int node);

/* The cores that this process may use, by its affinity and its cgroup's quota. */
unsigned process_cores(void);

/* Changes in a forked child. */
unsigned process_epoch(void);

/* A forked child must not keep our connections open, or peers would miss the parent's death. So
 * pass each new socket through socket_own(), which returns it, and close it with socket_close().
 * Both accept -1. */
int socket_own(int fd);
void socket_close(int fd);

pyxfer_status random_fill(void *data, size_t length, struct error *error);
