#include "engine/address.h"

#include "base/text.h"
#include "transport/stream/socket.h"

static pyxfer_status bind_first(const struct endpoint *endpoint, struct sockaddr_storage *bound,
                                int *fd, struct error *error)
{
    struct resolved resolved;
    if (endpoint_resolve(endpoint, &resolved, error))
        return error_set(error, error->status == PYXFER_REFUSED ? PYXFER_INVALID : error->status,
                         "cannot listen: %s", error->message);
    for (size_t i = 0; i < resolved.count; i++) {
        *bound = resolved.addresses[i];
        if (!socket_listen(bound, fd, error))
            return PYXFER_OK;
    }
    return error->status;
}

static pyxfer_status choose_address(struct context *context, const struct sockaddr_storage *bound,
                                    struct error *error)
{
    struct endpoint listening = address_endpoint(bound), told = listening;
    struct interface outward;
    if (*context->settings.advertise) {
        if (endpoint_parse(context->settings.advertise, false, &told, error))
            return error->status;
    } else if (address_is_wildcard(bound)) {
        if (interface_outward(bound->ss_family, &outward, error))
            return error->status;
        told = address_endpoint(&outward.address);
    }
    told.port = told.port ? told.port : listening.port;
    endpoint_format(&told, context->address);
    if (address_is_wildcard(bound))
        text_copy(listening.host, sizeof listening.host,
                  bound->ss_family == AF_INET ? "127.0.0.1" : "::1");
    endpoint_format(&listening, context->local_address);
    return PYXFER_OK;
}

pyxfer_status address_listen(struct context *context, int *fd, struct error *error)
{
    struct endpoint endpoint;
    struct sockaddr_storage bound = {0};
    if (endpoint_parse(context->settings.listen, false, &endpoint, error) ||
        bind_first(&endpoint, &bound, fd, error) || choose_address(context, &bound, error))
        return error->status;
    if (!context->secret.key && (!address_is_loopback(&bound) || *context->settings.interfaces))
        log_write(&context->log, LOG_WARNING,
                  "listening beyond loopback, at %s, with no secret: anyone who can reach it can "
                  "read and write the registered memory. Set PYXFER_SECRET or PYXFER_SECRET_FILE",
                  context->address);
    return PYXFER_OK;
}
