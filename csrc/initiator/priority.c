#include "initiator/priority.h"

#include "base/util.h"

/* What a lower priority keeps in flight, as a part of one window, on all its rails together. */
#define LOWER_SHARE 8
#define SHORTEST_HOLD (2 * MILLISECOND)
#define LONGEST_HOLD (200 * MILLISECOND)
#define QUEUE_TIME (10 * MILLISECOND)
/* After work of a higher priority, more of it is expected for this long. */
#define EXPECT_TIME (2 * SECOND)

void priority_note_progress(struct priorities *priorities, enum priority priority, int64_t latency,
                            int64_t now)
{
    /* Every worker reads this line, so write it seldom. */
    int64_t until = now + MIN(SHORTEST_HOLD + 2 * latency, LONGEST_HOLD);
    if (priority != PRIORITY_LOW && until - priorities->busy_until[priority] > SHORTEST_HOLD / 4)
        atomic_store_explicit(&priorities->busy_until[priority], until, memory_order_relaxed);
}

unsigned priority_divisor(const struct priorities *priorities, enum priority priority, int64_t now)
{
    for (enum priority higher = PRIORITY_HIGH; higher < priority; higher++)
        if (now < priorities->busy_until[higher]) {
            unsigned ours = priorities->busy_rails[priority],
                     theirs = priorities->busy_rails[higher];
            return LOWER_SHARE * MAX(ours / MAX(theirs, 1), 1);
        }
    return 1;
}

int64_t priority_queue_time(const struct priorities *priorities, enum priority priority,
                            int64_t now)
{
    int64_t time = priority == PRIORITY_LOW ? QUEUE_TIME / 4 : QUEUE_TIME;
    for (enum priority higher = PRIORITY_HIGH; higher < priority; higher++)
        if (now - priorities->busy_until[higher] < EXPECT_TIME)
            return time / 5;
    return time;
}
