/* Writes JSON. `key` is the member's name inside an object, and NULL elsewhere. */
#pragma once

#include "base/codec.h"

struct json {
    struct writer text;
    bool needs_comma;
};

void json_begin_object(struct json *json, const char *key);
void json_end_object(struct json *json);
void json_begin_array(struct json *json, const char *key);
void json_end_array(struct json *json);
void json_text(struct json *json, const char *key, const char *value); /* NULL gives null */
void json_int(struct json *json, const char *key, int64_t value);
void json_uint(struct json *json, const char *key, uint64_t value);
void json_seconds(struct json *json, const char *key, int64_t nanoseconds);
void json_bool(struct json *json, const char *key, bool value);

/* Hands over the text, for free(); NULL if memory ran out at any point. */
char *json_finish(struct json *json);
