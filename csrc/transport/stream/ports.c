#include "transport/stream/ports.h"

#include "base/process.h"
#include "transport/stream/socket.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

static bool parse_range(const char *text, unsigned long *least, unsigned long *most)
{
    char *end = NULL;
    *least = *most = strtoul(text, &end, 10);
    end += strspn(end, " \t");
    if (*end == '-')
        *most = strtoul(end + 1, &end, 10);
    return !*end && *least && *least <= *most && *most <= UINT16_MAX;
}

pyxfer_status listen_within(const char *ports, struct sockaddr_storage *address, int *fd,
                            struct error *error)
{
    unsigned long least = 0, most = 0;
    if (*ports && !parse_range(ports, &least, &most))
        return error_set(error, PYXFER_INVALID,
                         "`ports` is '%.40s', but must be one range within 1-65535, such as "
                         "15000-17000",
                         ports);
    if (!*ports || address_endpoint(address).port)
        return socket_listen(address, fd, error);
    /* From a random one, so that a restart seldom takes the port of an engine that has died. */
    uint32_t start = 0;
    if (random_fill(&start, sizeof start, error))
        return error->status;
    unsigned long count = most - least + 1;
    for (unsigned long i = 0; i < count; i++) {
        address_set_port(address, (uint16_t)(least + (start + i) % count));
        if (!socket_listen(address, fd, error))
            return PYXFER_OK;
        if (errno != EADDRINUSE && errno != EACCES)
            return error->status;
    }
    return error_set(error, error->status, "none of the `ports` %lu-%lu is free: %s", least, most,
                     error->message);
}
