#include "base/json.h"

#include "base/clock.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

static void put(struct json *json, const char *text)
{
    put_raw(&json->text, text, strlen(text));
}

static void put_quoted(struct json *json, const char *text)
{
    put(json, "\"");
    for (; *text; text++) {
        unsigned char byte = (unsigned char)*text;
        char escaped[8] = {*text};
        if (byte < ' ' || byte == '"' || byte == '\\')
            snprintf(escaped, sizeof escaped, "\\u%04x", byte);
        put(json, escaped);
    }
    put(json, "\"");
}

static void put_member(struct json *json, const char *key, const char *value)
{
    if (json->needs_comma)
        put(json, ",");
    if (key) {
        put_quoted(json, key);
        put(json, ":");
    }
    put(json, value);
    json->needs_comma = true;
}

void json_begin_object(struct json *json, const char *key)
{
    put_member(json, key, "{");
    json->needs_comma = false;
}

void json_end_object(struct json *json)
{
    put(json, "}");
    json->needs_comma = true;
}

void json_begin_array(struct json *json, const char *key)
{
    put_member(json, key, "[");
    json->needs_comma = false;
}

void json_end_array(struct json *json)
{
    put(json, "]");
    json->needs_comma = true;
}

void json_text(struct json *json, const char *key, const char *value)
{
    put_member(json, key, value ? "" : "null");
    if (value)
        put_quoted(json, value);
}

void json_int(struct json *json, const char *key, int64_t value)
{
    char number[24];
    snprintf(number, sizeof number, "%" PRId64, value);
    put_member(json, key, number);
}

void json_uint(struct json *json, const char *key, uint64_t value)
{
    char number[24];
    snprintf(number, sizeof number, "%" PRIu64, value);
    put_member(json, key, number);
}

void json_seconds(struct json *json, const char *key, int64_t nanoseconds)
{
    char number[32]; /* not %f, whose decimal point follows the locale */
    snprintf(number, sizeof number, "%" PRId64 ".%09" PRId64, nanoseconds / SECOND,
             nanoseconds % SECOND);
    put_member(json, key, number);
}

void json_bool(struct json *json, const char *key, bool value)
{
    put_member(json, key, value ? "true" : "false");
}

char *json_finish(struct json *json)
{
    put_u8(&json->text, 0);
    if (json->text.failed)
        writer_free(&json->text);
    return (char *)json->text.data;
}
