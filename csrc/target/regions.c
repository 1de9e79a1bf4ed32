#include "target/regions.h"

#include "target/revocation.h"

#define REGIONS_AT_A_TIME 64

static void announce(struct session *session, const struct region *region)
{
    struct writer *out = session_begin(session, MESSAGE_REGION);
    put_u64(out, region->key);
    put_u64(out, region->address);
    put_u64(out, region->length);
    put_u32(out, region->access);
    put_raw(out, &region->local.location, sizeof region->local.location);
    put_text(out, region->name);
    for (unsigned index = 0; index < MAX_TRANSPORTS; index++) {
        struct transport *transport = session->context->transports[index];
        struct writer keys = {0};
        if (transport && transport->ops->pack_keys && !region->local.file)
            transport->ops->pack_keys(transport, &region->local, &keys);
        if (keys.length) {
            put_text(out, transport_name(index));
            put_bytes(out, writer_bytes(&keys));
        }
        out->failed |= keys.failed;
        writer_free(&keys);
    }
    session_send(session);
}

/* The first release would end the session over regions that overlap. */
static bool is_shown_to(const struct incoming_session *session, const struct region *region)
{
    return region_is_public(region) &&
           (!region->overlaps || session_has(&session->base, FEATURE_OVERLAPS));
}

static void warn_if_hidden(struct incoming_session *session, const struct region *region)
{
    if (session->misses_regions || !region_is_public(region) || is_shown_to(session, region))
        return;
    session->misses_regions = true;
    log_write(&session->base.context->log, LOG_WARNING,
              "'%s' runs a release without overlapping regions, and does not see the %s or any "
              "like it: upgrade pyxfer there",
              session->base.identity.name, region_label(region).text);
}

bool regions_announce_some(struct incoming_session *session)
{
    const struct region_table *table = &session->base.context->regions;
    for (unsigned count = 0; count < REGIONS_AT_A_TIME; count++) {
        const struct region *region = table_next(table, session->announced);
        session->announced = region ? region_cursor(region) : (struct region_cursor){UINT64_MAX, 0};
        if (!region)
            return true;
        warn_if_hidden(session, region);
        if (is_shown_to(session, region))
            announce(&session->base, region);
    }
    return false;
}

/* A region that regions_announce_some() has yet to reach is left to that. */
static bool is_news_to(const struct incoming_session *session, const struct region *region)
{
    return session->base.state == SESSION_OPEN && is_shown_to(session, region) &&
           !region_is_after(region, session->announced);
}

pyxfer_status target_add_region(struct target *target, struct region *region, struct error *error)
{
    struct context *context = target->context;
    region->key = ++context->last_serial;
    domain_lock(&target->domain);
    pthread_rwlock_wrlock(&context->regions_lock);
    pyxfer_status status = table_add(&context->regions, region, error);
    context->region_count = context->regions.count;
    pthread_rwlock_unlock(&context->regions_lock);
    EACH_INCOMING (session, target)
        if (!status && is_news_to(session, region))
            announce(&session->base, region);
        else if (!status && session->base.state == SESSION_OPEN)
            warn_if_hidden(session, region);
    domain_unlock(&target->domain);
    return status;
}

struct region *target_remove_region(struct target *target, uint64_t key, uint64_t *revocation)
{
    struct context *context = target->context;
    domain_lock(&target->domain);
    pthread_rwlock_wrlock(&context->regions_lock);
    struct region *region = table_find_key(&context->regions, key);
    if (region)
        table_remove(&context->regions, region);
    context->region_count = context->regions.count;
    pthread_rwlock_unlock(&context->regions_lock);
    *revocation = 0;
    EACH_INCOMING (session, target)
        if (region && is_news_to(session, region))
            *revocation = revocation_send(session, MESSAGE_REVOKE_REGION, key, NULL);
    domain_unlock(&target->domain);
    return region;
}

void target_renew_region(struct target *target, const struct region *region)
{
    domain_lock(&target->domain);
    EACH_INCOMING (session, target)
        if (table_find_key(&target->context->regions, region->key) == region &&
            is_news_to(session, region)) {
            session->remapped = revocation_send(session, MESSAGE_REVOKE_REGION, region->key, NULL);
            announce(&session->base, region);
        }
    domain_unlock(&target->domain);
}

static bool is_any_awaited(const struct target *target, uint64_t revocation)
{
    EACH_INCOMING (session, target)
        if (revocation_is_awaited(session, revocation))
            return true;
    return false;
}

/* The fence needs no answer. But an initiator that has answered cannot mistake the next region at
 * this address for this one, and has not lost its rails to a key that no longer works. */
void target_await_confirmations(struct target *target, uint64_t revocation)
{
    domain_lock(&target->domain);
    while (is_any_awaited(target, revocation))
        domain_wait(&target->domain, NEVER);
    domain_unlock(&target->domain);
}
