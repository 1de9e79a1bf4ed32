/* The names that were disconnected while a handshake was under way. Only its end shows whom it is
 * with, and what began before a disconnect must not go on after it. */
#pragma once

#include "context/context.h"

/* `disconnects` is a list that only these use. Returns false if there is no memory. */
bool disconnects_add(struct list *disconnects, const char *name);
/* When that name was last disconnected, or 0. */
int64_t disconnects_find(const struct list *disconnects, const char *name);
void disconnects_forget_before(struct list *disconnects, int64_t time);
