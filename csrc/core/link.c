/* Dialling, losing and dialling again the paths to a peer. */
#include "base/text.h"
#include "core/route.h"
#include "core/schedule.h"
#include "core/timer.h"

#include <stdlib.h>

#define FIRST_BACKOFF (100 * MILLISECOND)

/* A rail that lasts this long clears its link's record. */
#define STEADY_TIME (10 * SECOND)
#define SPARE_TICKS 120

const struct path *link_path(const struct session *session, const struct link *link)
{
    return link->slot == CONTROL_SLOT ? NULL : &session->plans[link->slot]->paths[link->path];
}

/* Each probe costs both ends some work, and on many fabrics most pairs can never work. */
static int64_t longest_backoff(const struct session *session, const struct link *link)
{
    const struct path *path = link_path(session, link);
    if (link->has_worked || !path)
        return 2 * SECOND;
    const struct path *likelier = session->plans[link->slot]->paths;
    while (likelier->local_end != path->local_end)
        likelier++;
    return likelier->remote_end == path->remote_end ? 5 * SECOND : 60 * SECOND;
}

static void back_off(const struct session *session, struct link *link, int64_t now)
{
    link->state = LINK_FAILED;
    link->retry_due =
        now + MIN(FIRST_BACKOFF << MIN(link->failures, 10), longest_backoff(session, link));
    link->failures++;
}

static bool dial(struct session *session, struct link *link)
{
    struct rail *rail = rail_new(session->engine, session, link->slot, NULL);
    if (!rail) {
        text_copy(link->reason, sizeof link->reason, "out of memory");
        back_off(session, link, clock_now());
        return false;
    }
    const struct path *path = link_path(session, link);
    rail->id = link->rail_id = ++session->engine->last_serial;
    rail->link = (size_t)(link - session->links);
    rail->lane = path ? path->lane : 0;
    link->rail = rail;
    link->state = LINK_PROBING;
    return true;
}

void link_want(struct session *session, struct link *link, int64_t now)
{
    link->is_wanted = true;
    if (link->state == LINK_UNUSED || (link->state == LINK_FAILED && link->retry_due <= now)) {
        link->since = now;
        link->variants_tried = 0;
        dial(session, link);
    }
    if (link->state == LINK_FAILED)
        timer_set(session->engine,
                  session->reroute_due = MIN(session->reroute_due, link->retry_due));
}

pyxfer_status links_start(struct session *session, struct error *error)
{
    session->links = malloc(sizeof *session->links);
    if (!session->links)
        return error_no_memory(error);
    session->link_count = 1;
    *session->links = (struct link){
        .slot = CONTROL_SLOT, .variants = (unsigned)session->resolved.count, .since = clock_now()};
    return dial(session, session->links) ? PYXFER_OK : error_no_memory(error);
}

static pyxfer_status make_plan(struct session *session, unsigned slot, struct bytes offer,
                               struct error *error)
{
    struct transport *transport = session->engine->transports[slot];
    if (!transport)
        *error = session->engine->absences[slot];
    else if (!offer.data)
        error_set(error, PYXFER_NO_PATH, "the peer does not offer it");
    else if (!transport->ops->plan(transport, offer, session->resolved.addresses,
                                   &session->plans[slot], error))
        return PYXFER_OK;
    session->plans[slot] = NULL;
    text_copy(session->absences[slot], sizeof session->absences[slot], error->message);
    return error->status == PYXFER_NO_MEMORY ? error->status : PYXFER_OK;
}

pyxfer_status links_plan(struct session *session, const struct bytes *offers, struct error *error)
{
    /* From here on, only the address that has worked counts. */
    session->resolved.addresses[0] = session->resolved.addresses[session->links->variant];
    session->links->variant = 0;
    session->links->variants = session->links->variants_tried = 1;
    size_t count = 1;
    for (unsigned slot = 0; slot < MAX_TRANSPORTS; slot++) {
        if (make_plan(session, slot, offers[slot], error))
            return error->status;
        count += session->plans[slot] ? session->plans[slot]->count : 0;
    }
    struct link *links = realloc(session->links, count * sizeof *links);
    if (!links)
        return error_no_memory(error);
    session->links = links;
    for (unsigned slot = 0; slot < MAX_TRANSPORTS; slot++)
        for (size_t path = 0; session->plans[slot] && path < session->plans[slot]->count; path++)
            links[session->link_count++] = (struct link){
                .slot = slot, .path = path, .variants = session->plans[slot]->paths[path].variants};
    return PYXFER_OK;
}

void links_free(struct session *session)
{
    LIST_EACH (route, &session->routes, struct route, node)
        free(route);
    for (unsigned slot = 0; slot < MAX_TRANSPORTS; slot++)
        if (session->plans[slot])
            transport_table[slot]->forget(session->plans[slot]);
    free(session->links);
}

static void log_link(const struct session *session, const struct link *link, enum log_level level,
                     const char *news)
{
    const struct path *path = link_path(session, link);
    log_write(&session->engine->log, level, "the %s rail %s%s%s to '%s' %s%s",
              slot_name(link->slot), path ? path->local_name : "", path ? "->" : "",
              path ? path->remote_name : "", session->identity.name, news,
              link->state == LINK_UP ? "" : link->reason);
}

void link_gain_rail(struct rail *rail)
{
    struct session *session = rail->session;
    struct link *link = &session->links[rail->link];
    link->state = LINK_UP;
    link->since = clock_now();
    log_link(session, link, link->has_worked ? LOG_INFO : LOG_DEBUG, "is up");
    link->has_worked = true;
    routes_update(session);
}

/* Dials the next way there is to reach the other end. Returns false if none is left. */
static bool try_next_variant(struct session *session, struct link *link)
{
    /* The way that has worked is the likeliest to work again, so others are seldom tried. */
    if (link->has_worked && link->failures % 8 != 7)
        return false;
    link->variant = (link->variant + 1) % link->variants;
    return ++link->variants_tried < link->variants && dial(session, link);
}

static void fail_to_open(struct session *session, struct link *link, const struct error *why)
{
    /* The target drops a slow handshake, which ours is if this process was stopped in it. */
    if (why->status != PYXFER_UNAUTHENTICATED && session->silence < 2 &&
        clock_now() - link->since > HANDSHAKE_TIME)
        session_start_over(session);
    else if (why->status == PYXFER_UNAUTHENTICATED || !try_next_variant(session, link))
        session_end(session, why);
}

static void release_quarantine(struct session *session, struct link *link)
{
    struct error failure;
    error_set(&failure, link->status, "%s", link->reason);
    LIST_EACH (slice, &session->quarantine, struct slice, node)
        if (slice->rail_id == link->rail_id)
            schedule_retry(session, slice, &failure);
    int64_t now = clock_now();
    /* Only now is it plain that the rail failed, rather than the peer. */
    if (link->is_wanted) {
        back_off(session, link, now);
        log_link(session, link, link->failures == 1 ? LOG_WARNING : LOG_INFO,
                 "failed, and its work has moved: ");
    }
    if (!link->is_wanted || link->failures == 1)
        link->state = LINK_UNUSED; /* so that it is dialled again at once, if it is wanted */
}

void link_lose_rail(struct rail *rail)
{
    bool had_slices = rail->slice_count;
    schedule_recall(rail);
    struct session *session = rail->session;
    struct link *link = &session->links[rail->link];
    link->rail = NULL;
    if (session->state == SESSION_OPENING)
        fail_to_open(session, link, &rail->failure);
    if (session->state != SESSION_OPEN)
        return;
    if (link->is_wanted || had_slices) {
        rail_count(rail, &(struct traffic){.errors = 1});
        if (rail->is_up || !link->variants_tried) /* the likeliest way says the most */
            text_copy(link->reason, sizeof link->reason, rail->failure.message);
    }
    if (!rail->fenced)
        session_send_number(session, MESSAGE_FENCE, rail->id);
    int64_t now = clock_now();
    if (rail->is_up) {
        link->state = LINK_FENCING;
        link->status = rail->failure.status;
        link->failures = now - link->since > STEADY_TIME ? 0 : link->failures;
        link->since = now;
        if (rail->fenced)
            release_quarantine(session, link);
    } else if (!try_next_variant(session, link)) {
        back_off(session, link, now);
        log_link(session, link, link->failures == 1 ? LOG_INFO : LOG_DEBUG, "does not work: ");
    }
    routes_update(session);
}

void link_fenced(struct session *session, uint64_t rail_id, const struct error *why)
{
    struct error told;
    error_set(&told, PYXFER_PEER_LOST, "the peer closed its end: %s", why->message);
    /* We may have seen the pipe close before hearing why. */
    bool says_more = why->status != PYXFER_PEER_LOST;
    for (struct link *link = session->links; link < session->links + session->link_count; link++) {
        if (link->rail_id != rail_id)
            continue;
        if (link->rail) {
            link->rail->fenced = true;
            rail_fail(link->rail, &told);
            if (says_more && link->rail->failure.status == PYXFER_PEER_LOST)
                link->rail->failure = told;
        } else if (link->state == LINK_FENCING) {
            if (says_more && link->status == PYXFER_PEER_LOST)
                text_copy(link->reason, sizeof link->reason, told.message);
            release_quarantine(session, link);
            routes_update(session);
        }
    }
}

void links_tick(struct session *session)
{
    for (struct link *link = session->links; link < session->links + session->link_count; link++) {
        bool is_spare = link->state == LINK_UP && !link->is_wanted && !link->rail->slice_count &&
                        session->links->state == LINK_UP;
        link->idle_ticks = is_spare ? link->idle_ticks + 1 : 0;
        if (link->idle_ticks > SPARE_TICKS) {
            struct error why;
            error_set(&why, PYXFER_CANCELLED, "no longer needed");
            rail_fail(link->rail, &why);
        }
    }
}
