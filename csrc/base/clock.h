/* Monotonic time, in nanoseconds. */
#pragma once

#include <stdint.h>
#include <time.h>

#define MICROSECOND INT64_C(1000)
#define MILLISECOND INT64_C(1000000)
#define SECOND INT64_C(1000000000)
#define NEVER INT64_MAX

static inline int64_t clock_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * SECOND + now.tv_nsec;
}

/* NEVER for a negative wait, and for one of more than a century. */
static inline int64_t clock_after(int64_t start, double seconds)
{
    return seconds >= 0 && seconds < 4e9 ? start + (int64_t)(seconds * 1e9) : NEVER;
}

static inline struct timespec clock_timespec(int64_t time)
{
    return (struct timespec){time / SECOND, time % SECOND};
}

static inline double clock_seconds(int64_t duration)
{
    return (double)duration / 1e9;
}
