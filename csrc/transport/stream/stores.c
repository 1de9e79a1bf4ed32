#include "transport/stream/stores.h"

#define ROUND_STEPS 1024
#define SAMPLE_STEPS 8
/* After a change, the ring must go round before the reader's times show its effect. */
#define SETTLE_STEPS 16

/* A round samples the way in use, then the other, and keeps the better for the rest. */
void store_choice_note(struct store_choice *choice, int64_t duration)
{
    unsigned step = choice->step++ % ROUND_STEPS;
    int64_t *quickest = &choice->quickest[choice->streams];
    if (step == 0 || step == SAMPLE_STEPS + SETTLE_STEPS)
        *quickest = duration;
    *quickest = MIN(*quickest, duration); /* the least, as any step may have been preempted */
    if (step == SAMPLE_STEPS - 1)
        choice->streams = !choice->streams;
    else if (step == 2 * SAMPLE_STEPS + SETTLE_STEPS - 1)
        choice->streams = choice->quickest[true] < choice->quickest[false];
}
