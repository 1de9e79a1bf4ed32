/* What the copy kernel and its launcher agree on. */
#pragma once

#include <stdint.h>

#define WARP_THREADS 32
#define BLOCK_THREADS 512

/* The work of one warp. */
struct move {
    uint64_t to, from, bytes;
};
