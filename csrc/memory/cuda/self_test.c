/* The driver compiles the kernel for each GPU anew, so it is trusted only once it has been seen to
 * work there. The pattern moves within pinned memory, which takes none of the GPU's own. */
#include "memory/cuda/copier.h"

#include <stdlib.h>
#include <string.h>
#include <time.h>

#define HALF (MIB / 2) /* the source, and then the destination */
#define PIECES 5
#define FILLERS 100 /* for each skew, so that every warp of a usual launch takes several moves */

struct trial {
    struct copy *copy;
    char *source, *expected;
    uint64_t used;
};

static void add(struct trial *trial, uint32_t count, uint32_t length, unsigned to_skew,
                unsigned from_skew, unsigned listed)
{
    static const uint64_t shuffled[PIECES] = {3, 0, 4, 1, 2};
    uint64_t stride = roundup(length, 16) + 16, to = trial->used + to_skew;
    uint64_t from = trial->used + from_skew;
    struct piece_run run = {.stride = stride, .indexes = shuffled};
    uintptr_t source = (uintptr_t)trial->source;
    copy_add(trial->copy,
             (struct copy_end){source + HALF + to, listed & TO_IS_LISTED ? &run : NULL, NULL},
             (struct copy_end){source + from, listed & FROM_IS_LISTED ? &run : NULL, NULL}, count,
             length);
    for (uint64_t i = 0; i < count; i++)
        memcpy(trial->expected + to + (listed & TO_IS_LISTED ? shuffled[i] * stride : i * length),
               trial->source + from + (listed & FROM_IS_LISTED ? shuffled[i] * stride : i * length),
               length);
    trial->used += count * stride + 16;
}

/* Each width of word, with and without bytes at either end, alone and in each kind of list. */
static void add_all(struct trial *trial)
{
    static const uint32_t lengths[] = {1, 20, 31, 256, 1152, 2052};
    static const unsigned skews[][2] = {{0, 0}, {4, 8}, {3, 3}, {1, 5}, {15, 2}};
    for (size_t skew = 0; skew < LENGTH(skews); skew++) {
        add(trial, 1, MOVE_BYTES + 17, skews[skew][0], skews[skew][1], 0);
        for (size_t length = 0; length < LENGTH(lengths); length++)
            for (unsigned listed = 0; listed <= (TO_IS_LISTED | FROM_IS_LISTED); listed++)
                add(trial, listed ? PIECES : 1, lengths[length], skews[skew][0], skews[skew][1],
                    listed);
        for (uint32_t filler = 0; filler < FILLERS; filler++)
            add(trial, 1, 1 + filler % 16, skews[skew][0], skews[skew][1], 0);
    }
}

pyxfer_status kernel_self_test(struct copy *copy, struct error *error)
{
    struct trial trial = {copy, copy->pinned->buffer, calloc(1, HALF), 0};
    if (!trial.expected)
        return error_no_memory(error);
    for (uint32_t at = 0; at < HALF; at++)
        trial.source[at] = (char)(1 + (at * 2654435761U >> 16) % 255);
    memset(trial.source + HALF, 0, HALF);
    add_all(&trial);
    int64_t start = clock_now();
    for (bool is_busy = copy_launch(copy); is_busy; is_busy = copy_query(copy)) {
        struct timespec pause = clock_timespec(copy_pause(clock_now() - start));
        nanosleep(&pause, NULL);
    }
    *error = copy->failure;
    if (!error->status && memcmp(trial.source + HALF, trial.expected, HALF) != 0)
        error_set(error, PYXFER_DEVICE_ERROR, "the copy kernel moved wrong bytes in its self-test");
    free(trial.expected);
    copy_clear(copy);
    return error->status;
}
