/* When each name was last disconnected. Only the end of a handshake shows whom it is with, and what
 * began before a disconnect must not go on after it. */
#pragma once

#include "context/context.h"

struct disconnects {
    struct list names; /* the oldest first */
    unsigned count;
    int64_t forgotten; /* the latest time that has lost its name, for want of room */
};

void disconnects_init(struct disconnects *disconnects);
void disconnects_clear(struct disconnects *disconnects);
void disconnects_add(struct disconnects *disconnects, const char *name);
/* No earlier than that name was last disconnected. 0 means that it never was. */
int64_t disconnects_find(const struct disconnects *disconnects, const char *name);
