#include "context/context.h"

#include "base/openssl.h"
#include "base/text.h"
#include "transport/stream/tls.h"

#include <string.h>

pyxfer_status context_load_secret(struct context *context, struct error *error)
{
    struct encryption *encryption = &context->encryption;
    if (secret_load(&context->secret, &context->settings, error))
        return error->status;
    encryption->is_required = context->settings.encrypt;
    struct error *absence = &encryption->absence;
    if (context->secret.key) {
        tls_prepare(absence);
        openssl_watch_process();
    } else {
        error_set(
            absence, PYXFER_INVALID,
            "it needs a secret; set PYXFER_SECRET or PYXFER_SECRET_FILE, alike on all engines");
    }
    return absence->status && encryption->is_required
               ? error_set(error, absence->status, "the setting `encrypt` cannot be obeyed: %s",
                           absence->message)
               : PYXFER_OK;
}

pyxfer_status context_check_transport(const struct context *context, unsigned index,
                                      struct error *absence)
{
    const char *allowed = context->settings.transports;
    char first[2];
    if (text_position(allowed, transport_name(index)) >= 0)
        return PYXFER_OK;
    if (text_next_item(&allowed, first, sizeof first))
        return error_set(absence, PYXFER_DENIED, "left out by the setting `transports`");
    if (context->settings.encrypt && transport_table[index]->one_sided)
        return error_set(absence, PYXFER_DENIED,
                         "left out by the setting `encrypt`, as it sends payloads in the clear; "
                         "to allow that, name it in `transports`");
    return PYXFER_OK;
}

struct region *context_find_region(void *argument, const struct region_query *query)
{
    struct context *context = argument;
    pthread_rwlock_rdlock(&context->regions_lock);
    struct region *region = table_hold(&context->regions, query);
    pthread_rwlock_unlock(&context->regions_lock);
    return region;
}

struct region *context_next_region(struct context *context, struct region_cursor cursor)
{
    pthread_rwlock_rdlock(&context->regions_lock);
    struct region *region = region_hold(table_next(&context->regions, cursor));
    pthread_rwlock_unlock(&context->regions_lock);
    return region;
}

const char *transport_name(unsigned index)
{
    return index < MAX_TRANSPORTS ? transport_table[index]->name : "control";
}

unsigned get_transport(struct reader *in)
{
    char name[32];
    get_text(in, name, sizeof name);
    unsigned index = 0;
    while (index <= CONTROL_TRANSPORT && strcmp(name, transport_name(index)) != 0)
        index++;
    return index;
}
