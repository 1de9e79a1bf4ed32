/* Network addresses: as people write them, and as sockets want them. */
#pragma once

#include "base/error.h"
#include "base/util.h"

#include <sys/socket.h>

#define MAX_HOST 256
#define MAX_ADDRESS_TEXT (MAX_HOST + 8)
#define MAX_RESOLVED 8

struct endpoint {
    char host[MAX_HOST];
    uint16_t port;
};

struct resolved {
    size_t count;
    struct sockaddr_storage addresses[MAX_RESOLVED];
};

/* Takes host, host:port and [IPv6]:port. Where a port is needed, IPv6 may lack its brackets. */
pyxfer_status endpoint_parse(const char *text, bool needs_port, struct endpoint *endpoint,
                             struct error *error);
void endpoint_format(const struct endpoint *endpoint, char text[MAX_ADDRESS_TEXT]);
/* Whether it says so itself, as 127.0.0.1 and localhost do. This asks no name server. */
bool endpoint_means_loopback(const struct endpoint *endpoint);
/* May wait for a name server. */
pyxfer_status endpoint_resolve(const struct endpoint *endpoint, struct resolved *resolved,
                               struct error *error);

/* Resolves in the background, because a name server knows nothing of our deadlines. */
struct lookup;
pyxfer_status lookup_start(const struct endpoint *endpoint, struct lookup **lookup,
                           struct error *error);
pyxfer_status lookup_poll(struct lookup *lookup, struct resolved *resolved, struct error *error);
void lookup_free(struct lookup *lookup); /* never waits; accepts NULL */

/* False if the host is no IP address. */
bool address_of_numeric(const struct endpoint *endpoint, struct sockaddr_storage *address);
socklen_t address_size(const struct sockaddr_storage *address);
struct endpoint address_endpoint(const struct sockaddr_storage *address);
void address_set_port(struct sockaddr_storage *address, uint16_t port);
bool address_is_loopback(const struct sockaddr_storage *address);
bool address_is_link_local(const struct sockaddr_storage *address);
bool address_is_wildcard(const struct sockaddr_storage *address);
