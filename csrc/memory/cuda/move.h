/* What the copy kernel and its launcher agree on. */
#pragma once

#include <stdint.h>

#define WARP_THREADS 32
#define BLOCK_THREADS 512

enum { TO_IS_LISTED = 1, FROM_IS_LISTED = 2 };

/* The work of one warp: `count` pieces of `bytes` each. On a side that is listed, the address is
 * that of an array of the pieces' addresses. On any other, the pieces lie end to end. */
struct move {
    uint64_t to, from;
    uint32_t bytes;
    uint16_t count;
    uint8_t listed;
    uint8_t word; /* if any side is listed: 16, 4 or 1, which divides `bytes` and each address */
};

/* In pinned memory, so that the host can take back a launch that the GPU has not reached. Each side
 * sets its own flag, fences, and then reads the other's. So if the host sees no start, no thread
 * will copy anything. */
struct launch_flags {
    uint32_t has_started, is_cancelled;
};
