/* An io_uring for one thread, which gives it several requests and waits for them all. */
#pragma once

#include "memory/memory.h"

#define URING_DEPTH 64

struct uring;

struct uring_request {
    int fd;
    uint64_t offset;
    const struct spans *spans;
    ssize_t result; /* the bytes, or minus an errno. -EAGAIN if the kernel did not take it */
};

struct uring *uring_open(void);       /* NULL with errno set */
void uring_close(struct uring *ring); /* accepts NULL */
void uring_run(struct uring *ring, bool writes, struct uring_request *requests, unsigned count);
