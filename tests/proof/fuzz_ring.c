/* The counters in a shared ring, which the peer can set to anything at any time.
 *
 * The input is a script for the two ends of a real ring connection. Until it scribbles, the stream
 * must be whole. Afterwards an end may fail, but must stay inside the rings and the caller's spans.
 */
#include "check.h"
#include "input.h"

/* For the layout of the shared memory, which is private to it. */
#include "transport/stream/ring.c"

struct end {
    struct ring_connection ring;
    size_t sent, received;
    bool has_failed;
};

static void move(struct end *end, bool sending, bool is_honest, struct reader *in)
{
    size_t *total = sending ? &end->sent : &end->received;
    size_t length = (size_t)(1 + choose(in, 256)) << choose(in, 12);
    if (*total + length > MOST_PATTERN_BYTES)
        return;
    const uint8_t *stream = pattern(0) + *total;
    uint8_t *bytes = malloc(length);
    if (sending)
        memcpy(bytes, stream, length);
    size_t first = 1 + choose(in, 256) * (length - 1) / 255;
    struct iovec parts[] = {{bytes, first}, {bytes + first, length - first}};
    struct spans spans = {
        .next = parts, .count = 1 + (first < length), .bytes = length, .streaming = choose(in, 2)};
    ssize_t moved = (sending ? ring_send : ring_receive)(&end->ring.connection, &spans);
    end->has_failed = moved < 0;
    CHECK(moved < 0 ? !is_honest && end->ring.connection.error.status
                    : (size_t)moved == length - spans.bytes);
    if (moved > 0 && is_honest)
        CHECK(!memcmp(bytes, stream, (size_t)moved));
    *total += (size_t)MAX(moved, 0);
    free(bytes);
}

static void scribble(struct side *side, struct reader *in)
{
    unsigned how = choose(in, 6);
    _Atomic uint64_t *counter = how & 1 ? &side->sent : &side->received;
    if (how == 4)
        side->sleep = get_u32(in);
    else if (how == 5)
        side->step_time = (int64_t)get_u64(in);
    else
        *counter = how & 2 ? get_u64(in) : *counter + (uint64_t)((int32_t)get_u32(in) >> 10);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static struct shared shared;
    struct side *sides[] = {&shared.connector, &shared.acceptor};
    struct end ends[2];
    for (int i = 0; i < 2; i++) {
        memset(sides[i], 0, offsetof(struct side, ring));
        ends[i] = (struct end){
            .ring = {
                .connection.fd = -1, .shared = &shared, .ours = sides[i], .theirs = sides[!i]}};
    }
    struct reader in = reader_of((struct bytes){data, MIN(size, 256)});
    for (bool is_honest = true; in.rest.length && !in.failed;) {
        unsigned code = choose(&in, 12), action = code / 2;
        struct end *end = &ends[code % 2], *other = &ends[!(code % 2)];
        if (end->has_failed)
            continue;
        if (action < 2) {
            move(end, action, is_honest, &in);
        } else if (action == 2) {
            ring_flush(&end->ring.connection);
        } else if (action == 3) {
            /* To sleep on bytes that have been flushed would be a lost wake-up. */
            bool sleeps = ring_sleep(&end->ring.connection, choose(&in, 2));
            CHECK(!sleeps || !is_honest || other->ring.shown_sent == end->received);
        } else if (action == 4) {
            ring_wake(&end->ring.connection, false);
        } else {
            scribble(end->ring.ours, &in);
            is_honest = false;
        }
    }
    return 0;
}
