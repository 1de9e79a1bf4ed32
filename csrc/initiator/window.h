/* How much a rail may have in flight, and how fast it has lately been. */
#pragma once

#include "base/clock.h"
#include "base/util.h"

#define SLICES_PER_WINDOW 4
#define SMALLEST_SLICE (4 * KIB)
#define REMEMBERED_SLICES 6

struct window {
    uint64_t bytes, widest;
    bool has_found_limit; /* it has shrunk, or reached its widest */
    /* Of the last few slices, the newest first. The best counts, as busy cores delay many. */
    int64_t latencies[REMEMBERED_SLICES];
    double rates[REMEMBERED_SLICES]; /* bytes in a nanosecond */
    int64_t best_latency;            /* 0 until there have been that many */
    int64_t mean_latency;
    double best_rate, mean_rate;
    /* The latency that is left at the smallest window, if that is long: from a far peer, or a queue
     * that others have filled. */
    int64_t base_latency;
    unsigned stuck_slices; /* in a row that were late, though the window was at its smallest */
    int64_t measured;
    int64_t rest;    /* how long it is passed over for being slow, before it is tried again */
    int64_t rest_at; /* `measured`, as of when that was set */
};

/* One slice that was acknowledged. */
struct delivery {
    uint64_t bytes;
    uint64_t in_flight; /* on its rail when it was assigned, itself included */
    int64_t latency, time;
};

/* Off the network there is no link to follow, and the window stays at its widest. */
void window_init(struct window *window, uint64_t slice_bytes, bool follows_link, bool is_nic);
void window_measure(struct window *window, const struct delivery *delivery);
/* `target` is the latency that it should keep to. */
void window_adapt(struct window *window, const struct delivery *delivery, int64_t target);

/* Whether shrinking has not brought the latency down. window_rebase() then accepts that one. */
static inline bool window_is_stuck(const struct window *window)
{
    return window->stuck_slices >= REMEMBERED_SLICES;
}

void window_rebase(struct window *window, int64_t latency);

static inline int64_t window_latest_latency(const struct window *window)
{
    return MAX(window->latencies[0], window->latencies[1]);
}

bool window_is_slow(const struct window *window, const struct window *fastest);
/* Whether the `fastest` rail would move all `bytes_left` before a slice on this one could be sure
 * to have arrived. Now and then it says no regardless, so that the rail is measured again. */
bool window_would_delay(struct window *window, const struct window *fastest, uint64_t bytes_left,
                        int64_t now);
