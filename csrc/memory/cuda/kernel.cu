/* The gather/scatter kernel. `make ptx` compiles it into kernel_ptx.h.
 * It is also plain C, because the tests' driver double runs it on the CPU. */
#include "move.h"

/* Each thread has this many loads under way at a time, which hides the latency of PCIe and NVLink.
 * One that would be past the end loads the last word instead, so that no branch parts the loads. */
#define DEPTH 4
#define ROLLED _Pragma("unroll 1")
#define UNROLLED _Pragma("unroll")

/* Copies `words` words, of which word `at` is word `place` of both `destination` and `source`. */
#define COPY_WORDS(word, words, destination, source, place)                                        \
    ROLLED for (uint32_t first = lane; first < words; first += DEPTH * WARP_THREADS)               \
    {                                                                                              \
        uint64_t out[DEPTH], in[DEPTH];                                                            \
        uint32_t places[DEPTH];                                                                    \
        word loaded[DEPTH];                                                                        \
        UNROLLED for (uint32_t k = 0; k < DEPTH; k++)                                              \
        {                                                                                          \
            uint32_t at = first + k * WARP_THREADS < words ? first + k * WARP_THREADS : words - 1; \
            out[k] = destination;                                                                  \
            in[k] = source;                                                                        \
            places[k] = place;                                                                     \
        }                                                                                          \
        UNROLLED for (uint32_t k = 0; k < DEPTH; k++)                                              \
        {                                                                                          \
            loaded[k] = ((const word *)in[k])[places[k]];                                          \
        }                                                                                          \
        UNROLLED for (uint32_t k = 0; k < DEPTH; k++)                                              \
        {                                                                                          \
            if (first + k * WARP_THREADS < words)                                                  \
                ((word *)out[k])[places[k]] = loaded[k];                                           \
        }                                                                                          \
    }

/* Copies what whole words it can, and the bytes before and after them. */
#define COPY_PIECE(word)                                                                           \
    do {                                                                                           \
        uint32_t head = (uint32_t)(-move.to % sizeof(word));                                       \
        head = head < move.bytes ? head : move.bytes;                                              \
        uint32_t words = (move.bytes - head) / sizeof(word), tail = head + words * sizeof(word);   \
        if (lane < head)                                                                           \
            to[lane] = from[lane];                                                                 \
        if (tail + lane < move.bytes)                                                              \
            to[tail + lane] = from[tail + lane];                                                   \
        COPY_WORDS(word, words, move.to + head, move.from + head, at)                              \
    } while (0)

static __device__ void copy_piece(struct move move, uint32_t lane)
{
    char *to = (char *)move.to;
    const char *from = (const char *)move.from;
    /* The widest word to which both ends can be aligned at once. */
    uint64_t skew = move.to ^ move.from;
    if (skew % sizeof(uint4) == 0)
        COPY_PIECE(uint4);
    else if (skew % sizeof(uint32_t) == 0)
        COPY_PIECE(uint32_t);
    else
        COPY_PIECE(uint8_t);
}

static __device__ uint64_t piece_address(uint64_t side, uint32_t is_listed, uint32_t piece,
                                         uint32_t bytes)
{
    return is_listed ? ((const uint64_t *)side)[piece] : side + piece * bytes;
}

/* The warp takes the pieces' words as one row, so that no thread idles however small they are. */
#define COPY_PIECES(word)                                                                          \
    do {                                                                                           \
        uint32_t each = move.bytes / sizeof(word), words = each * move.count;                      \
        COPY_WORDS(word, words, piece_address(move.to, to_is_listed, at / each, move.bytes),       \
                   piece_address(move.from, from_is_listed, at / each, move.bytes), at % each)     \
    } while (0)

static __device__ void copy_pieces(struct move move, uint32_t lane)
{
    uint32_t to_is_listed = move.listed & TO_IS_LISTED,
             from_is_listed = move.listed & FROM_IS_LISTED;
    if (move.word == sizeof(uint4))
        COPY_PIECES(uint4);
    else if (move.word == sizeof(uint32_t))
        COPY_PIECES(uint32_t);
    else
        COPY_PIECES(uint8_t);
}

#ifdef __cplusplus
extern "C"
#endif
    __global__ void
    __launch_bounds__(BLOCK_THREADS)
        pyxfer_copy(const struct move *moves, uint32_t count, volatile struct launch_flags *flags)
{
    uint32_t warps = gridDim.x * (BLOCK_THREADS / WARP_THREADS);
    uint32_t index = (blockIdx.x * BLOCK_THREADS + threadIdx.x) / WARP_THREADS;
    if (index >= count)
        return;
    /* The table is in host memory, so fetch each entry while the one before it is copied. */
    struct move next = moves[index];
    flags->has_started = 1;
    __threadfence_system();
    if (flags->is_cancelled)
        return;
    while (index < count) {
        struct move move = next;
        index += warps;
        if (index < count)
            next = moves[index];
        if (move.listed)
            copy_pieces(move, threadIdx.x % WARP_THREADS);
        else
            copy_piece(move, threadIdx.x % WARP_THREADS);
    }
}
