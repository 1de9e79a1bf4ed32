/* Makes the library's allocations and system calls fail, one at a time, through the linker's
 * --wrap.
 *
 * With threads, "the Nth call" differs from run to run. So a call is known by its call stack, and
 * by how often that stack has come up in this run. Each run fails the first call not yet failed. */
#pragma once

#include <stdbool.h>

/* Forgets what has been failed. `repeats` is how many calls from one stack get their turn.
 * If `persists`, the function that failed goes on failing until injection_stop(). */
void injection_reset(unsigned repeats, bool persists);

void injection_start(void);
void injection_stop(void);

/* The function that has failed in this run, or NULL. */
const char *injection_victim(void);
/* Prints where. */
void injection_report(void);
