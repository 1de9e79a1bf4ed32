/* Mooncake's priority matrix: {"cpu:0": [["preferred"], ["fallback"]], "cuda:1": ...}. */
#include "topology/topology.h"

#include <ctype.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#define MAX_PREFERENCES 16384

struct parser {
    struct topology *topology;
    const char *start, *at;
    struct error *error;
};

static bool expected(struct parser *parser, const char *what)
{
    unsigned line = 1;
    for (const char *at = parser->start; at < parser->at; at++)
        line += *at == '\n';
    error_set(parser->error, PYXFER_INVALID,
              "the setting `nic_matrix` needs %s on line %u, at '%.20s'; its form is "
              "{\"cpu:0\": [[\"mlx5_0\"], [\"mlx5_1\"]]}",
              what, line, parser->at);
    return false;
}

/* Consumes a character if it is the next but for white space. */
static bool take(struct parser *parser, char mark)
{
    parser->at += strspn(parser->at, " \t\r\n");
    if (*parser->at != mark)
        return false;
    parser->at += mark != '\0';
    return true;
}

static bool need(struct parser *parser, char mark)
{
    return take(parser, mark) || expected(parser, (char[]){'\'', mark, '\'', '\0'});
}

/* Of JSON's escapes, a device's name can need only those that stand for themselves. */
static bool parse_string(struct parser *parser, char text[NIC_NAME_SIZE])
{
    if (!need(parser, '"'))
        return false;
    parser->at += strspn(parser->at, " ");
    size_t length = 0;
    for (; *parser->at != '"'; parser->at++) {
        if (parser->at[0] == '\\' && parser->at[1] && strchr("\"\\/", parser->at[1]))
            parser->at++;
        if (!*parser->at || length == NIC_NAME_SIZE - 1)
            return expected(parser, "a closing quote");
        text[length++] = *parser->at;
    }
    parser->at++;
    while (length && text[length - 1] == ' ')
        length--;
    text[length] = '\0';
    return true;
}

static bool add_nics(struct parser *parser, const char *name, struct preference preference)
{
    struct topology *topology = parser->topology;
    size_t before = topology->preference_count;
    for (preference.nic = 0; preference.nic < topology->nic_count; preference.nic++) {
        if (!nic_is_called(&topology->nics[preference.nic], name))
            continue;
        if (topology->preference_count == MAX_PREFERENCES)
            return !error_set(parser->error, PYXFER_LIMIT,
                              "the setting `nic_matrix` has more than %d entries", MAX_PREFERENCES);
        topology->preferences[topology->preference_count++] = preference;
    }
    return topology->preference_count > before ||
           !topology_unknown_nic(topology, "nic_matrix", name, parser->error);
}

static bool parse_nics(struct parser *parser, struct preference preference)
{
    if (!need(parser, '['))
        return false;
    do {
        char name[NIC_NAME_SIZE];
        if (take(parser, ']'))
            return true;
        if (!parse_string(parser, name) || !add_nics(parser, name, preference))
            return false;
    } while (take(parser, ','));
    return need(parser, ']');
}

static bool parse_row(struct parser *parser)
{
    char key[NIC_NAME_SIZE] = "", *end = NULL;
    const char *start = parser->at;
    if (!parse_string(parser, key))
        return false;
    bool is_gpu = !strncasecmp(key, "cuda:", 5), is_node = !strncasecmp(key, "cpu:", 4);
    const char *digits = is_gpu ? key + 5 : is_node ? key + 4 : "";
    long number = strtol(digits, &end, 10);
    if (!isdigit((unsigned char)*digits) || *end || number > INT_MAX) {
        parser->at = start;
        return expected(parser, "cpu:N or cuda:N");
    }
    struct preference preferred = {.is_gpu = is_gpu, .number = (int)number}, fallback = preferred;
    fallback.fallback = true;
    if (!need(parser, ':') || !need(parser, '[') || !parse_nics(parser, preferred) ||
        !need(parser, ',') || !parse_nics(parser, fallback))
        return false;
    take(parser, ',');
    return need(parser, ']');
}

static bool parse_rows(struct parser *parser)
{
    if (!need(parser, '{'))
        return false;
    do {
        if (take(parser, '}'))
            return true;
        if (!parse_row(parser))
            return false;
    } while (take(parser, ','));
    return need(parser, '}');
}

pyxfer_status topology_parse_matrix(struct topology *topology, const char *text,
                                    struct error *error)
{
    free(topology->preferences);
    topology->preference_count = 0;
    topology->preferences = reallocarray(NULL, MAX_PREFERENCES, sizeof *topology->preferences);
    if (!topology->preferences)
        return error_no_memory(error);
    struct parser parser = {topology, text, text, error};
    if (!strncmp(text, "\xef\xbb\xbf", 3)) /* a byte-order mark */
        parser.at += 3;
    bool ok = parse_rows(&parser) && (take(&parser, '\0') || expected(&parser, "nothing more"));
    return ok ? PYXFER_OK : error->status;
}
