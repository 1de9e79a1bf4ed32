/* Reading sysfs. A file that is missing or unreadable counts as empty: containers hide many. */
#pragma once

#include "base/error.h"

#include <limits.h>

#define MAX_TEXT 256

/* Both return their first argument. */
const char *path_of(char path[PATH_MAX], const char *format, ...) PRINTF_LIKE(2);
const char *read_text(char text[MAX_TEXT], const char *directory, const char *name);
