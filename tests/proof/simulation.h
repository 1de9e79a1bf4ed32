/* Real engines with no threads, no sockets and no clock: the caller steps every rail, and a TCP
 * connection is two queues of bytes in memory. So the same calls always have the same result. */
#pragma once

#include "engine/engine.h"
#include "session/session.h"

#define MOST_CABLES 32

struct plug {
    struct connection connection;
    struct plug *other;
    struct writer unread;    /* what has been sent to this end */
    struct session *session; /* of its rail, while that is open and has one */
    bool is_closed, is_stuck;
};

struct simulation {
    pyxfer_engine *engines[2]; /* the first connects to the second */
    struct plug plugs[2 * MOST_CABLES];
    size_t plug_count;
    size_t capacity; /* of each queue */
    int64_t now;
    uint8_t last_random;
};

extern struct simulation simulation;

void simulation_open(size_t capacity, const char *workers);
void simulation_close(void);

/* Steps each of one engine's rails. Returns whether any had work. */
bool simulation_step(pyxfer_engine *engine);
/* Steps both engines, until neither has work or for that many rounds. */
void simulation_run(unsigned rounds);
void simulation_pass_time(int64_t duration);
