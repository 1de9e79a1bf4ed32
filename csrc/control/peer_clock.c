#include "control/peer_clock.h"

#include "base/clock.h"
#include "base/util.h"

/* Two clocks drift apart by less than one part in this many. */
#define DRIFT 1000

void put_stamp(struct writer *out)
{
    put_u64(out, (uint64_t)clock_now());
}

static int64_t offset_at(const struct peer_clock *clock, int64_t time)
{
    return clock->offset - (time - clock->noted) / DRIFT;
}

static int64_t get_time(struct reader *in)
{
    return (int64_t)(get_u64(in) % (UINT64_C(1) << 62));
}

void peer_clock_read_stamp(struct peer_clock *clock, struct reader *in)
{
    int64_t now = clock_now(), offset = get_time(in) - now;
    /* The largest offset is that of the stamp that was delayed least. */
    if (!in->failed)
        *clock =
            (struct peer_clock){clock->noted ? MAX(offset, offset_at(clock, now)) : offset, now};
}

int64_t peer_clock_convert(const struct peer_clock *clock, int64_t time)
{
    return time + offset_at(clock, time);
}

int64_t peer_clock_read_past(const struct peer_clock *clock, struct reader *in, int64_t asked)
{
    int64_t stamp = clock->noted + clock->offset, time = get_time(in);
    time = MIN(time, stamp);
    /* On one host it is our own clock, and the stamp's delay need not be added. */
    if (asked <= stamp && stamp <= clock->noted)
        return time;
    return clock->noted - (stamp - time) + (stamp - time) / DRIFT;
}
