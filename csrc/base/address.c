#include "base/address.h"

#include "base/process.h"
#include "base/text.h"

#include <netdb.h>
#include <netinet/in.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Splits `text` in place. On failure the message says what is wrong with it. */
static pyxfer_status split(char *text, bool needs_port, struct endpoint *endpoint,
                           struct error *error)
{
    char *host = text, *colon = strrchr(text, ':');
    if (*host == '[') {
        char *bracket = strchr(++host, ']');
        if (!bracket || (bracket[1] && bracket + 1 != colon))
            return error_set(error, PYXFER_INVALID, "its brackets must hold the whole host");
        colon = bracket[1] ? colon : NULL;
        *bracket = '\0';
    } else if (!needs_port && colon != strchr(text, ':')) {
        colon = NULL;
    }
    unsigned long port = 0;
    if (colon) {
        char *end = NULL;
        *colon = '\0';
        port = strtoul(colon + 1, &end, 10);
        if (end == colon + 1 || *end || port > UINT16_MAX)
            return error_set(error, PYXFER_INVALID, "its port must be a number up to 65535");
    }
    if (needs_port && !port)
        return error_set(error, PYXFER_INVALID, "it needs a port, as in host:port");
    if (!*host || strlen(host) >= MAX_HOST || strpbrk(host, " \t\r\n/[]"))
        return error_set(error, PYXFER_INVALID, "it needs a host name or an IP address");
    /* getaddrinfo() would read a port as an address, and 0 as every interface. */
    if (!host[strspn(host, "0123456789")])
        return error_set(error, PYXFER_INVALID, "a number alone is no host; write host:port");
    text_copy(endpoint->host, MAX_HOST, host);
    endpoint->port = (uint16_t)port;
    return PYXFER_OK;
}

pyxfer_status endpoint_parse(const char *text, bool needs_port, struct endpoint *endpoint,
                             struct error *error)
{
    char *copy = text_trimmed(text);
    if (!copy)
        return error_no_memory(error);
    pyxfer_status status = split(copy, needs_port, endpoint, error);
    free(copy);
    if (status)
        error_set(error, status, "'%.80s' is not an address: %s", text, error->message);
    return status;
}

void endpoint_format(const struct endpoint *endpoint, char text[MAX_ADDRESS_TEXT])
{
    snprintf(text, MAX_ADDRESS_TEXT, strchr(endpoint->host, ':') ? "[%s]:%hu" : "%s:%hu",
             endpoint->host, endpoint->port);
}

static pyxfer_status resolve(const struct endpoint *endpoint, int flags, struct resolved *resolved,
                             struct error *error)
{
    struct addrinfo hints = {.ai_flags = flags, .ai_socktype = SOCK_STREAM}, *all = NULL;
    int failure = getaddrinfo(endpoint->host, NULL, &hints, &all);
    if (failure)
        return error_set(error, failure == EAI_MEMORY ? PYXFER_NO_MEMORY : PYXFER_REFUSED,
                         "cannot resolve '%s': %s", endpoint->host, gai_strerror(failure));
    *resolved = (struct resolved){0};
    for (struct addrinfo *one = all; one && resolved->count < MAX_RESOLVED; one = one->ai_next) {
        struct sockaddr_storage *address = &resolved->addresses[resolved->count++];
        memcpy(address, one->ai_addr, one->ai_addrlen);
        address_set_port(address, endpoint->port);
    }
    freeaddrinfo(all);
    return PYXFER_OK;
}

pyxfer_status endpoint_resolve(const struct endpoint *endpoint, struct resolved *resolved,
                               struct error *error)
{
    return resolve(endpoint, 0, resolved, error);
}

struct lookup {
    atomic_uint references;
    _Atomic pyxfer_status status;
    struct endpoint endpoint;
    struct resolved resolved;
    struct error error;
};

static void *run_lookup(void *argument)
{
    struct lookup *lookup = argument;
    lookup->status = endpoint_resolve(&lookup->endpoint, &lookup->resolved, &lookup->error);
    lookup_free(lookup);
    return NULL;
}

pyxfer_status lookup_start(const struct endpoint *endpoint, struct lookup **started,
                           struct error *error)
{
    struct lookup *lookup = malloc(sizeof *lookup);
    if (!lookup)
        return error_no_memory(error);
    *lookup = (struct lookup){.references = 1, .endpoint = *endpoint};
    if (resolve(endpoint, AI_NUMERICHOST, &lookup->resolved, &lookup->error)) {
        pthread_t thread;
        lookup->references = 2;
        lookup->status = PYXFER_PENDING;
        if (thread_start(&thread, "pyxfer-lookup", run_lookup, lookup, error)) {
            free(lookup);
            return error->status;
        }
        pthread_detach(thread);
    }
    *started = lookup;
    return PYXFER_OK;
}

pyxfer_status lookup_poll(struct lookup *lookup, struct resolved *resolved, struct error *error)
{
    pyxfer_status status = lookup->status;
    if (status == PYXFER_OK)
        *resolved = lookup->resolved;
    else if (status != PYXFER_PENDING)
        *error = lookup->error;
    return status;
}

void lookup_free(struct lookup *lookup)
{
    if (lookup && !--lookup->references)
        free(lookup);
}

bool address_of_numeric(const struct endpoint *endpoint, struct sockaddr_storage *address)
{
    struct resolved resolved;
    struct error error;
    if (resolve(endpoint, AI_NUMERICHOST, &resolved, &error))
        return false;
    *address = resolved.addresses[0];
    return true;
}

bool endpoint_means_loopback(const struct endpoint *endpoint)
{
    struct sockaddr_storage address;
    return address_of_numeric(endpoint, &address)
               ? address_is_loopback(&address)
               : strcasestr(endpoint->host, "localhost") || strcasestr(endpoint->host, "loopback");
}

#define V4(address) ((struct sockaddr_in *)(address))
#define V6(address) ((struct sockaddr_in6 *)(address))

socklen_t address_size(const struct sockaddr_storage *address)
{
    return address->ss_family == AF_INET ? sizeof *V4(address) : sizeof *V6(address);
}

struct endpoint address_endpoint(const struct sockaddr_storage *address)
{
    struct endpoint endpoint = {
        .port =
            ntohs(address->ss_family == AF_INET ? V4(address)->sin_port : V6(address)->sin6_port),
    };
    getnameinfo((const struct sockaddr *)address, address_size(address), endpoint.host, MAX_HOST,
                NULL, 0, NI_NUMERICHOST);
    return endpoint;
}

void address_set_port(struct sockaddr_storage *address, uint16_t port)
{
    if (address->ss_family == AF_INET)
        V4(address)->sin_port = htons(port);
    else
        V6(address)->sin6_port = htons(port);
}

bool address_is_loopback(const struct sockaddr_storage *address)
{
    if (address->ss_family == AF_INET)
        return ntohl(V4(address)->sin_addr.s_addr) >> 24 == IN_LOOPBACKNET;
    const struct in6_addr *host = &V6(address)->sin6_addr;
    return IN6_IS_ADDR_LOOPBACK(host) ||
           (IN6_IS_ADDR_V4MAPPED(host) && host->s6_addr[12] == IN_LOOPBACKNET);
}

bool address_is_link_local(const struct sockaddr_storage *address)
{
    return address->ss_family == AF_INET ? ntohl(V4(address)->sin_addr.s_addr) >> 16 == 0xa9fe
                                         : IN6_IS_ADDR_LINKLOCAL(&V6(address)->sin6_addr);
}

bool address_is_wildcard(const struct sockaddr_storage *address)
{
    return address->ss_family == AF_INET ? V4(address)->sin_addr.s_addr == htonl(INADDR_ANY)
                                         : IN6_IS_ADDR_UNSPECIFIED(&V6(address)->sin6_addr);
}
