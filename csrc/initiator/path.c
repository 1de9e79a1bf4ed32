#include "initiator/path.h"

#include "base/text.h"
#include "session/liveness.h"
#include "transport/stream/socket.h"

#include <stdlib.h>

#define FIRST_BACKOFF (100 * MILLISECOND)
/* A rail that lasts this long clears its path's record. */
#define STEADY_TIME (10 * SECOND)
#define SPARE_TICKS 120

/* Each probe costs both ends some work, and on many fabrics most pairs can never work. */
static int64_t longest_backoff(const struct path_set *paths, const struct candidate *candidate)
{
    const struct path *path = path_of(paths, candidate);
    if (candidate->has_worked || !path)
        return 2 * SECOND;
    const struct path *likelier = paths->plans[candidate->transport]->paths;
    while (likelier->local_end != path->local_end)
        likelier++;
    return likelier->remote_end == path->remote_end ? 5 * SECOND : 60 * SECOND;
}

static void back_off(const struct path_set *paths, struct candidate *candidate)
{
    candidate->state = PATH_FAILED;
    candidate->retry_due = clock_now() + MIN(FIRST_BACKOFF << MIN(candidate->failures, 10),
                                             longest_backoff(paths, candidate));
    candidate->failures++;
}

static bool start_rail(struct path_set *paths, struct candidate *candidate)
{
    struct outgoing_rail *rail = calloc(1, sizeof *rail);
    if (!rail) {
        text_copy(candidate->reason, sizeof candidate->reason, "out of memory");
        back_off(paths, candidate);
        return false;
    }
    struct session *session = paths->session;
    const struct path *path = path_of(paths, candidate);
    rail->rail.is_initiator = rail->rail.task.expects_nothing = true;
    rail->rail.transport = candidate->transport;
    rail->rail.lane = path ? path->lane : 0;
    rail->rail.needs_probe = session->has_lost_rail;
    rail->member.rail = &rail->rail;
    rail->path = (size_t)(candidate - paths->candidates);
    list_init(&rail->load.queued);
    list_init(&rail->load.streamed);
    list_init(&rail->load.posted);
    candidate->rail = rail;
    candidate->rail_id = ++session->context->last_serial;
    candidate->state = PATH_PROBING;
    session_add_rail(session, &rail->member, candidate->rail_id);
    rail_start(&rail->rail, paths->rail_ops, session->context, session->domain);
    return true;
}

pyxfer_status path_open_pipe(struct path_set *paths, struct outgoing_rail *rail,
                             struct error *error)
{
    unsigned which = rail->rail.transport;
    bool is_control = which == CONTROL_TRANSPORT;
    domain_lock(paths->session->domain);
    size_t index = paths->candidates[rail->path].index;
    unsigned choice = paths->candidates[rail->path].choice;
    struct sockaddr_storage address = paths->resolved.addresses[is_control ? choice : 0];
    domain_unlock(paths->session->domain);
    if (is_control)
        return socket_dial(&address, NULL, &rail->rail.pipe, error);
    struct transport *transport = paths->session->context->transports[which];
    return transport->ops->dial(transport, paths->plans[which], index, choice, &rail->rail.pipe,
                                error);
}

void path_want(struct path_set *paths, struct candidate *candidate, int64_t now)
{
    candidate->is_wanted = true;
    if (candidate->state == PATH_UNUSED ||
        (candidate->state == PATH_FAILED && candidate->retry_due <= now)) {
        candidate->since = now;
        candidate->choices_tried = 0;
        start_rail(paths, candidate);
    }
    if (candidate->state == PATH_FAILED)
        timer_set_by(paths->session->domain, &paths->timer, candidate->retry_due);
}

pyxfer_status paths_connect_control(struct path_set *paths, struct error *error)
{
    paths->candidates = malloc(sizeof *paths->candidates);
    if (!paths->candidates)
        return error_no_memory(error);
    paths->count = 1;
    *paths->candidates = (struct candidate){.transport = CONTROL_TRANSPORT,
                                            .choice_count = (unsigned)paths->resolved.count,
                                            .since = clock_now()};
    return start_rail(paths, paths->candidates) ? PYXFER_OK : error_no_memory(error);
}

static pyxfer_status make_plan(struct path_set *paths, unsigned which, struct bytes offer,
                               struct error *error)
{
    struct context *context = paths->session->context;
    struct transport *transport = context->transports[which];
    if (!transport)
        *error = context->absences[which];
    else if (!offer.data)
        error_set(error, PYXFER_NO_PATH, "the peer does not offer it");
    else if (!transport->ops->plan(transport, offer, paths->resolved.addresses,
                                   &paths->plans[which], error))
        return PYXFER_OK;
    paths->plans[which] = NULL;
    text_copy(paths->absences[which], sizeof paths->absences[which], error->message);
    return error->status == PYXFER_NO_MEMORY ? error->status : PYXFER_OK;
}

pyxfer_status paths_plan(struct path_set *paths, const struct bytes *offers, struct error *error)
{
    /* From here on, only the address that has worked counts. */
    struct candidate *control = paths->candidates;
    paths->resolved.addresses[0] = paths->resolved.addresses[control->choice];
    control->choice = 0;
    control->choice_count = control->choices_tried = 1;
    size_t count = 1;
    for (unsigned which = 0; which < MAX_TRANSPORTS; which++) {
        if (make_plan(paths, which, offers[which], error))
            return error->status;
        count += paths->plans[which] ? paths->plans[which]->count : 0;
    }
    struct candidate *candidates = realloc(paths->candidates, count * sizeof *candidates);
    if (!candidates)
        return error_no_memory(error);
    paths->candidates = candidates;
    for (unsigned which = 0; which < MAX_TRANSPORTS; which++) {
        const struct plan *plan = paths->plans[which];
        for (size_t index = 0; plan && index < plan->count; index++)
            candidates[paths->count++] = (struct candidate){
                .transport = which, .index = index, .choice_count = plan->paths[index].variants};
    }
    return PYXFER_OK;
}

void paths_free(struct path_set *paths)
{
    for (unsigned which = 0; which < MAX_TRANSPORTS; which++)
        if (paths->plans[which])
            transport_table[which]->forget(paths->plans[which]);
    free(paths->candidates);
}

static void log_path(const struct path_set *paths, const struct candidate *candidate,
                     enum log_level level, const char *news)
{
    const struct path *path = path_of(paths, candidate);
    log_write(&paths->session->context->log, level, "the %s rail %s%s%s to '%s' %s%s",
              transport_name(candidate->transport), path ? path->local_name : "", path ? "->" : "",
              path ? path->remote_name : "", paths->session->identity.name, news,
              candidate->state == PATH_UP ? "" : candidate->reason);
}

void path_came_up(struct path_set *paths, struct candidate *candidate)
{
    candidate->state = PATH_UP;
    candidate->since = clock_now();
    log_path(paths, candidate, candidate->has_worked ? LOG_INFO : LOG_DEBUG, "is up");
    candidate->has_worked = true;
}

/* Connects by the next way there is to reach the other end. Returns false if none is left. */
static bool try_next_choice(struct path_set *paths, struct candidate *candidate)
{
    /* The way that has worked is the likeliest to work again, so others are seldom tried. */
    if (candidate->has_worked && candidate->failures % 8 != 7)
        return false;
    candidate->choice = (candidate->choice + 1) % candidate->choice_count;
    return ++candidate->choices_tried < candidate->choice_count && start_rail(paths, candidate);
}

static void fail_to_open(struct path_set *paths, struct candidate *control, const struct error *why)
{
    /* The target drops a slow handshake, which ours is if this process was stopped in it. */
    if (why->status != PYXFER_UNAUTHENTICATED && paths->session->silent_ticks < 2 &&
        clock_now() - control->since > HANDSHAKE_TIME)
        session_end(paths->session, &(struct error){PYXFER_TIMED_OUT, "no answer"});
    else if (why->status == PYXFER_UNAUTHENTICATED || !try_next_choice(paths, control))
        session_end(paths->session, why);
}

void path_probe_failed(struct path_set *paths, struct candidate *candidate, const struct error *why)
{
    if (paths->session->state == SESSION_OPENING) {
        fail_to_open(paths, candidate, why);
        return;
    }
    /* The likeliest way says the most. */
    if (candidate->is_wanted && !candidate->choices_tried)
        text_copy(candidate->reason, sizeof candidate->reason, why->message);
    if (!try_next_choice(paths, candidate)) {
        back_off(paths, candidate);
        log_path(paths, candidate, candidate->failures == 1 ? LOG_INFO : LOG_DEBUG,
                 "does not work: ");
    }
}

void path_went_down(struct candidate *candidate, const struct error *why, bool had_slices)
{
    int64_t now = clock_now();
    if (candidate->is_wanted || had_slices)
        text_copy(candidate->reason, sizeof candidate->reason, why->message);
    candidate->state = PATH_FENCING;
    candidate->status = why->status;
    candidate->failures = now - candidate->since > STEADY_TIME ? 0 : candidate->failures;
    candidate->since = now;
}

void path_fenced(struct path_set *paths, struct candidate *candidate)
{
    /* Only now is it plain that the rail failed, rather than the peer. */
    if (candidate->is_wanted) {
        back_off(paths, candidate);
        log_path(paths, candidate, candidate->failures == 1 ? LOG_WARNING : LOG_INFO,
                 "failed, and its work has moved: ");
    }
    if (!candidate->is_wanted || candidate->failures == 1)
        candidate->state = PATH_UNUSED; /* so that it is connected again at once, if it is wanted */
}

void path_count(struct path_set *paths, const struct outgoing_rail *rail,
                const struct traffic *more, int64_t latency)
{
    nic_count(rail->rail.nic, &paths->candidates[rail->path].traffic, more, latency);
}

void paths_tick(struct path_set *paths)
{
    for (size_t i = 0; i < paths->count; i++) {
        struct candidate *candidate = &paths->candidates[i];
        bool is_spare = candidate->state == PATH_UP && !candidate->is_wanted &&
                        !candidate->rail->load.slice_count && paths->candidates->state == PATH_UP;
        candidate->idle_ticks = is_spare ? candidate->idle_ticks + 1 : 0;
        if (candidate->idle_ticks > SPARE_TICKS)
            rail_fail(&candidate->rail->rail,
                      &(struct error){PYXFER_CANCELLED, "no longer needed"});
    }
}
