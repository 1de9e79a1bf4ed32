#include "engine/address.h"

#include "base/interfaces.h"
#include "base/text.h"
#include "transport/stream/ports.h"

#include <stdio.h>

/* A host's own name often resolves to loopback as well as to an address that peers can reach. */
static pyxfer_status bind_best(const struct endpoint *endpoint, const char *ports,
                               struct sockaddr_storage *bound, int *fd, struct error *error)
{
    struct resolved resolved;
    if (endpoint_resolve(endpoint, &resolved, error))
        return error_set(error, error->status == PYXFER_REFUSED ? PYXFER_INVALID : error->status,
                         "cannot listen: %s", error->message);
    for (int is_last_resort = 0; is_last_resort <= 1; is_last_resort++)
        for (size_t i = 0; i < resolved.count; i++) {
            *bound = resolved.addresses[i];
            if ((address_is_loopback(bound) || address_is_link_local(bound)) == is_last_resort &&
                !listen_within(ports, bound, fd, error))
                return PYXFER_OK;
        }
    return error->status;
}

static pyxfer_status choose_outward(struct context *context, int family, struct endpoint *told,
                                    struct error *error)
{
    struct outward outward;
    if (interface_outward(family, &outward, error))
        return error->status;
    text_copy(told->host, sizeof told->host, address_endpoint(&outward.interface.address).host);
    snprintf(context->address_reason, sizeof context->address_reason, "%s %s",
             outward.interface.name, outward.reason);
    if (outward.is_doubtful)
        log_write(&context->log, LOG_WARNING,
                  "advertising %s, which other hosts may not reach: %s. Set PYXFER_ADVERTISE or "
                  "PYXFER_LISTEN to an address that they do",
                  told->host, context->address_reason);
    return PYXFER_OK;
}

static pyxfer_status choose_address(struct context *context, const struct sockaddr_storage *bound,
                                    struct endpoint *told, struct error *error)
{
    struct endpoint listening = address_endpoint(bound);
    const char *advertise = context->settings.advertise;
    *told = listening;
    if (*advertise && endpoint_parse(advertise, false, told, error))
        return error->status;
    text_copy(context->address_reason, sizeof context->address_reason,
              *advertise ? "the setting `advertise`" : "the setting `listen`");
    struct sockaddr_storage numeric;
    if (address_of_numeric(told, &numeric) && address_is_wildcard(&numeric)) {
        text_copy(told->host, sizeof told->host, listening.host);
        if (address_is_wildcard(bound) && choose_outward(context, bound->ss_family, told, error))
            return error->status;
    }
    told->port = told->port ? told->port : listening.port;
    endpoint_format(told, context->address);
    if (address_is_wildcard(bound))
        text_copy(listening.host, sizeof listening.host,
                  bound->ss_family == AF_INET ? "127.0.0.1" : "::1");
    endpoint_format(&listening, context->local_address);
    return PYXFER_OK;
}

/* Each can be right, as behind a proxy on this host, but is far more often a mistake. */
static void warn_if_unreachable(struct context *context, const struct endpoint *asked,
                                const struct sockaddr_storage *bound, const struct endpoint *told)
{
    bool is_on_loopback = address_is_loopback(bound);
    if (is_on_loopback && !endpoint_means_loopback(asked))
        log_write(&context->log, LOG_WARNING,
                  "'%s' resolves to loopback here, so other hosts cannot reach %s. Set "
                  "PYXFER_LISTEN or `listen` to an IP address or 0.0.0.0, or correct /etc/hosts",
                  asked->host, context->local_address);
    else if (is_on_loopback && !endpoint_means_loopback(told))
        log_write(&context->log, LOG_WARNING,
                  "advertising %s, but listening on loopback, which other hosts cannot reach. Set "
                  "PYXFER_LISTEN or `listen` as well",
                  context->address);
    else if (!asked->port && told->port != address_endpoint(bound).port)
        log_write(&context->log, LOG_WARNING,
                  "advertising %s, but listening on port %hu, which was chosen at random. Give "
                  "PYXFER_LISTEN the port that the advertised one leads to",
                  context->address, address_endpoint(bound).port);
}

pyxfer_status address_listen(struct context *context, int *fd, struct error *error)
{
    struct endpoint asked, told;
    struct sockaddr_storage bound = {0};
    if (endpoint_parse(context->settings.listen, false, &asked, error) ||
        bind_best(&asked, context->settings.ports, &bound, fd, error) ||
        choose_address(context, &bound, &told, error))
        return error->status;
    warn_if_unreachable(context, &asked, &bound, &told);
    if (!context->secret.key && (!address_is_loopback(&bound) || *context->settings.interfaces))
        log_write(&context->log, LOG_WARNING,
                  "listening beyond loopback, at %s, with no secret: anyone who can reach it can "
                  "read and write the registered memory. Set PYXFER_SECRET or PYXFER_SECRET_FILE",
                  context->address);
    return PYXFER_OK;
}
