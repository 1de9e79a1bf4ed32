#include "base/settings.h"

#include "base/clock.h"
#include "base/text.h"

#include <inttypes.h>
#include <locale.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#define MAX_VALUE (64 * KIB)
#define MAX_SECONDS 1e9

enum type { TYPE_TEXT, TYPE_HIDDEN, TYPE_CHOICE, TYPE_NUMBER, TYPE_SECONDS, TYPE_SWITCH };

static const struct setting {
    const char *name;
    size_t offset;
    enum type type;
    const char *preset, *help, *choices;
    int64_t least, most;
} table[] = {
#define ROW(name, type, ...) {#name, offsetof(struct settings, name), type, __VA_ARGS__},
#define TEXT(name, preset, help) ROW(name, TYPE_TEXT, preset, help, NULL, 0, 0)
#define HIDDEN(name, preset, help) ROW(name, TYPE_HIDDEN, preset, help, NULL, 0, 0)
#define CHOICE(name, preset, choices, help) ROW(name, TYPE_CHOICE, preset, help, choices, 0, 0)
#define NUMBER(name, preset, least, most, help)                                                    \
    ROW(name, TYPE_NUMBER, preset, help, NULL, least, most)
#define SECONDS(name, preset, help) ROW(name, TYPE_SECONDS, preset, help, NULL, 1, 0)
#define SECONDS_OR_0(name, preset, help) ROW(name, TYPE_SECONDS, preset, help, NULL, 0, 0)
#define SWITCH(name, preset, help)                                                                 \
    ROW(name, TYPE_SWITCH, preset, help, "no,yes,0,1,false,true,off,on", 0, 0)
#include "base/settings.def"
};

static void *slot(const struct settings *settings, const struct setting *setting)
{
    return (char *)settings + setting->offset;
}

static bool holds_text(const struct setting *setting)
{
    return setting->type == TYPE_TEXT || setting->type == TYPE_HIDDEN;
}

static pyxfer_status parse_seconds(const char *text, bool allows_0, int64_t *value,
                                   struct error *error)
{
    locale_t plain = newlocale(LC_ALL_MASK, "C", (locale_t)0);
    if (!plain)
        return error_no_memory(error);
    char *end = NULL;
    double seconds = strtod_l(text, &end, plain);
    freelocale(plain);
    if (*end || !((allows_0 ? seconds >= 0 : seconds > 0) && seconds <= MAX_SECONDS))
        return error_set(error, PYXFER_INVALID, "%sa positive number of seconds",
                         allows_0 ? "0 or " : "");
    *value = MAX(clock_after(0, seconds), seconds > 0);
    return PYXFER_OK;
}

/* On failure the message is what the value should have been. */
static pyxfer_status parse(const struct setting *setting, const char *text, int64_t *value,
                           struct error *error)
{
    if (setting->type == TYPE_SECONDS)
        return parse_seconds(text, !setting->least, value, error);
    if (setting->type == TYPE_NUMBER) {
        char *end = NULL;
        *value = strtoll(text, &end, strncasecmp(text, "0x", 2) ? 10 : 16);
        if (*end || *value < setting->least || *value > setting->most)
            return error_set(error, PYXFER_INVALID, "a whole number from %" PRId64 " to %" PRId64,
                             setting->least, setting->most);
        return PYXFER_OK;
    }
    *value = text_position(setting->choices, text);
    if (*value < 0)
        return error_set(error, PYXFER_INVALID, "one of %s", setting->choices);
    if (setting->type == TYPE_SWITCH)
        *value %= 2;
    return PYXFER_OK;
}

static pyxfer_status load(struct settings *settings, const struct setting *setting,
                          const char *const *pairs, struct error *error)
{
    char variable[64];
    snprintf(variable, sizeof variable, "PYXFER_%s", setting->name);
    for (char *at = variable; *at; at++)
        *at = (char)(*at >= 'a' && *at <= 'z' ? *at - 'a' + 'A' : *at);
    const char *given = getenv(variable), *source = variable;
    for (; pairs && pairs[0]; pairs += 2)
        if (!strcasecmp(pairs[0], setting->name)) {
            given = pairs[1];
            source = setting->name;
        }
    if (given && strlen(given) > MAX_VALUE)
        return error_set(error, PYXFER_LIMIT, "%s is longer than %zu bytes", source, MAX_VALUE);
    char *text = text_trimmed(given && !text_is_blank(given) ? given : setting->preset);
    if (!text)
        return error_no_memory(error);
    if (holds_text(setting)) {
        *(char **)slot(settings, setting) = text;
        return PYXFER_OK;
    }
    pyxfer_status status = parse(setting, text, slot(settings, setting), error);
    if (status == PYXFER_INVALID)
        error_set(error, status, "%s is '%.64s', but must be %s", source, text, error->message);
    free(text);
    return status;
}

static pyxfer_status check_name(const char *name, struct error *error)
{
    char known[sizeof error->message] = "";
    for (size_t i = 0; i < LENGTH(table); i++) {
        if (!strcasecmp(name, table[i].name))
            return PYXFER_OK;
        text_append(known, sizeof known, ", ", table[i].name);
    }
    return error_set(error, PYXFER_INVALID, "no setting is called '%.40s'; there are: %s", name,
                     known);
}

pyxfer_status settings_load(struct settings *settings, const char *const *pairs,
                            struct error *error)
{
    *settings = (struct settings){0};
    for (const char *const *pair = pairs; pair && pair[0]; pair += 2) {
        if (!pair[1])
            return error_set(error, PYXFER_INVALID, "the setting '%.40s' has no value", pair[0]);
        if (check_name(pair[0], error))
            return error->status;
    }
    for (size_t i = 0; i < LENGTH(table); i++)
        if (load(settings, &table[i], pairs, error))
            return error->status;
    return PYXFER_OK;
}

void settings_free(struct settings *settings)
{
    for (size_t i = 0; i < LENGTH(table); i++) {
        char *text = holds_text(&table[i]) ? *(char **)slot(settings, &table[i]) : NULL;
        if (text)
            explicit_bzero(text, strlen(text));
        free(text);
    }
    *settings = (struct settings){0};
}

static void report_value(const struct setting *setting, const void *value, struct json *json)
{
    if (holds_text(setting)) {
        const char *text = *(char *const *)value;
        json_text(json, "value", setting->type == TYPE_HIDDEN && *text ? "(hidden)" : text);
        return;
    }
    int64_t number = *(const int64_t *)value;
    if (setting->type == TYPE_CHOICE) {
        char choice[32];
        const char *rest = setting->choices;
        while (text_next_item(&rest, choice, sizeof choice) && number--)
            continue;
        json_text(json, "value", choice);
        json_text(json, "choices", setting->choices);
    } else if (setting->type == TYPE_SECONDS) {
        json_seconds(json, "value", number);
    } else if (setting->type == TYPE_SWITCH) {
        json_bool(json, "value", number);
    } else {
        json_int(json, "value", number);
    }
}

void settings_report(const struct settings *settings, struct json *json)
{
    static const char *const types[] = {"text", "text", "choice", "number", "seconds", "switch"};
    json_begin_array(json, "settings");
    for (size_t i = 0; i < LENGTH(table); i++) {
        json_begin_object(json, NULL);
        json_text(json, "name", table[i].name);
        json_text(json, "type", types[table[i].type]);
        json_text(json, "default", table[i].preset);
        report_value(&table[i], slot(settings, &table[i]), json);
        json_text(json, "help", table[i].help);
        json_end_object(json);
    }
    json_end_array(json);
}
