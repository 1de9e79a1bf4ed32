/* Settings, from arguments first and the environment second. No other file reads either. */
#pragma once

#include "base/error.h"
#include "base/json.h"

struct settings {
#define TEXT(name, ...) char *name;
#define HIDDEN(name, ...) char *name;
#define CHOICE(name, ...) int64_t name;
#define NUMBER(name, ...) int64_t name;
#define SECONDS(name, ...) int64_t name;
#define SECONDS_OR_0(name, ...) int64_t name;
#define SWITCH(name, ...) int64_t name;
#include "base/settings.def"
#undef TEXT
#undef HIDDEN
#undef CHOICE
#undef NUMBER
#undef SECONDS
#undef SECONDS_OR_0
#undef SWITCH
};

/* `pairs` is NULL, or names and values that end with NULL. Text is trimmed and never NULL.
 * Call settings_free() whatever the result. */
pyxfer_status settings_load(struct settings *settings, const char *const *pairs,
                            struct error *error);
void settings_free(struct settings *settings);

/* Writes the array "settings": each one's name, type, default, value and help. */
void settings_report(const struct settings *settings, struct json *json);
