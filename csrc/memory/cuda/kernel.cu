/* The gather/scatter kernel. `make ptx` compiles it into kernel_ptx.h.
 * It is also plain C, because the tests' driver double runs it on the CPU. */
#include "move.h"

#define ROLLED _Pragma("unroll 1")

/* Copies what whole words it can, and the bytes before and after them. Each thread has four loads
 * under way at a time, which hides the latency of PCIe and NVLink. */
#define COPY_IN_WORDS(word)                                                                        \
    do {                                                                                           \
        uint32_t head = (uint32_t)(-move.to % sizeof(word));                                       \
        head = head < bytes ? head : bytes;                                                        \
        uint32_t words = (bytes - head) / sizeof(word), tail = head + words * sizeof(word);        \
        if (lane < head)                                                                           \
            to[lane] = from[lane];                                                                 \
        if (tail + lane < bytes)                                                                   \
            to[tail + lane] = from[tail + lane];                                                   \
        uint32_t at = lane;                                                                        \
        ROLLED for (; at + 3 * WARP_THREADS < words; at += 4 * WARP_THREADS)                       \
        {                                                                                          \
            const word *in = (const word *)(from + head) + at;                                     \
            word *out = (word *)(to + head) + at;                                                  \
            word a = in[0], b = in[WARP_THREADS], c = in[2 * WARP_THREADS],                        \
                 d = in[3 * WARP_THREADS];                                                         \
            out[0] = a;                                                                            \
            out[WARP_THREADS] = b;                                                                 \
            out[2 * WARP_THREADS] = c;                                                             \
            out[3 * WARP_THREADS] = d;                                                             \
        }                                                                                          \
        ROLLED for (; at < words; at += WARP_THREADS)((word *)(to + head))[at] =                   \
            ((const word *)(from + head))[at];                                                     \
    } while (0)

static __device__ void copy_move(struct move move, uint32_t lane)
{
    char *to = (char *)move.to;
    const char *from = (const char *)move.from;
    uint32_t bytes = (uint32_t)move.bytes;
    /* The widest word to which both ends can be aligned at once. */
    uint64_t skew = move.to ^ move.from;
    if (skew % sizeof(uint4) == 0)
        COPY_IN_WORDS(uint4);
    else if (skew % sizeof(uint32_t) == 0)
        COPY_IN_WORDS(uint32_t);
    else
        COPY_IN_WORDS(uint8_t);
}

#ifdef __cplusplus
extern "C"
#endif
    __global__ void
    __launch_bounds__(BLOCK_THREADS) pyxfer_copy(const struct move *moves, uint32_t count)
{
    uint32_t warps = gridDim.x * (BLOCK_THREADS / WARP_THREADS);
    uint32_t index = (blockIdx.x * BLOCK_THREADS + threadIdx.x) / WARP_THREADS;
    if (index >= count)
        return;
    /* The table is in host memory, so fetch each entry while the one before it is copied. */
    struct move next = moves[index];
    while (index < count) {
        struct move move = next;
        index += warps;
        if (index < count)
            next = moves[index];
        copy_move(move, threadIdx.x % WARP_THREADS);
    }
}
