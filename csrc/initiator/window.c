#include "initiator/window.h"

#define FIRST_WINDOW (64 * KIB)
#define SMALLEST_WINDOW (SLICES_PER_WINDOW * SMALLEST_SLICE)
/* Senders that overfill a link would otherwise outbid each other without end. */
#define LONGEST_BASE_LATENCY (100 * MILLISECOND)
/* Waking a thread can take this long on any rail. */
#define LATENCY_NOISE (500 * MICROSECOND)
#define SHORTEST_REST (20 * MILLISECOND)
#define LONGEST_REST (30 * SECOND)

void window_init(struct window *window, uint64_t slice_bytes, bool follows_link, bool is_nic)
{
    uint64_t widest = SLICES_PER_WINDOW * slice_bytes;
    /* A slow link delays a transfer by its first window, and a NIC doubles one in microseconds. */
    uint64_t first = is_nic ? SMALLEST_WINDOW : FIRST_WINDOW;
    *window = (struct window){.bytes = follows_link ? MIN(first, widest) : widest,
                              .widest = widest,
                              .has_found_limit = !follows_link};
}

void window_measure(struct window *window, const struct delivery *delivery)
{
    window->measured = delivery->time;
    window->base_latency = MIN(window->base_latency, delivery->latency);
    window->best_latency = delivery->latency;
    double rate = window->best_rate = (double)delivery->in_flight / (double)delivery->latency;
    double bytes = (double)delivery->in_flight;
    int64_t time = delivery->latency;
    for (size_t i = REMEMBERED_SLICES - 1; i; i--) {
        window->latencies[i] = window->latencies[i - 1];
        window->rates[i] = window->rates[i - 1];
        window->best_latency = MIN(window->best_latency, window->latencies[i]);
        window->best_rate = MAX(window->best_rate, window->rates[i]);
        bytes += window->rates[i] * (double)window->latencies[i];
        time += window->latencies[i];
    }
    window->mean_latency = time / REMEMBERED_SLICES;
    window->mean_rate = bytes / (double)time;
    window->latencies[0] = delivery->latency;
    window->rates[0] = rate;
}

/* Far below the target it doubles in each round trip. Near it, it grows by a fixed step and shrinks
 * by a share, so that rails behind one bottleneck come to equal windows. */
void window_adapt(struct window *window, const struct delivery *delivery, int64_t target)
{
    uint64_t bytes = window->bytes;
    bool is_stuck = delivery->latency > target && bytes == SMALLEST_WINDOW &&
                    delivery->in_flight <= SMALLEST_WINDOW + SMALLEST_SLICE;
    window->stuck_slices = is_stuck ? window->stuck_slices + 1 : 0;
    if (delivery->latency > target)
        bytes -= bytes / (delivery->latency > 4 * target ? 2 : 4);
    else if (2 * delivery->in_flight < bytes)
        return; /* it was not full, so nothing shows that the link takes more */
    else if (4 * delivery->latency < target || !window->has_found_limit)
        bytes += MIN(delivery->bytes, bytes);
    else
        bytes += MIN(window->widest / 64, bytes / 4);
    window->has_found_limit |= bytes < window->bytes || bytes >= window->widest;
    window->bytes = MIN(MAX(bytes, SMALLEST_WINDOW), window->widest);
}

void window_rebase(struct window *window, int64_t latency)
{
    window->base_latency = MIN(latency, LONGEST_BASE_LATENCY);
    window->stuck_slices = 0;
    window->has_found_limit = false;
}

/* Both must show it: a full window makes a fast rail's latency long, and a small slice makes its
 * rate low. A far slower rail need not have the longer latency, as both windows keep to one.
 * Its best is held against the other's average, or one lucky slice there would condemn it. */
bool window_is_slow(const struct window *window, const struct window *fastest)
{
    if (window->best_latency > 4 * LATENCY_NOISE && 16 * window->best_rate < fastest->mean_rate)
        return true;
    return window->best_latency > 4 * fastest->mean_latency + LATENCY_NOISE &&
           4 * window->best_rate < fastest->mean_rate;
}

bool window_would_delay(struct window *window, const struct window *fastest, uint64_t bytes_left,
                        int64_t now)
{
    if (!window_is_slow(window, fastest))
        return false;
    int64_t latency = window_latest_latency(window);
    if ((double)bytes_left > 2 * (double)latency * fastest->mean_rate)
        return false;
    /* A try may delay one transfer by a slice's time, so tries must be far rarer than that, and
     * grow rarer while each soon shows the same. */
    if (window->measured - window->rest_at > window->rest) {
        bool recurs = window->measured - window->rest_at < 2 * window->rest + SECOND;
        window->rest =
            MIN(MAX(recurs ? 2 * window->rest : 0, SHORTEST_REST + 16 * latency), LONGEST_REST);
        window->rest_at = window->measured;
    }
    return now - window->measured < window->rest;
}
