#include "initiator/path.h"

#include "base/text.h"
#include "session/connect_info.h"
#include "session/liveness.h"
#include "transport/stream/socket.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>

#define FIRST_BACKOFF (100 * MILLISECOND)
/* A rail that lasts this long clears its path's record. */
#define STEADY_TIME (10 * SECOND)
#define SPARE_TICKS 120
/* An optional path is first tried once its session has been at work for this long. */
#define OPTIONAL_DELAY (2 * SECOND)
#define LONGEST_BACKOFF (600 * SECOND)
#define IDLE_RECHECKS 3

static int64_t doubled(int64_t time, unsigned times, int64_t most)
{
    return MIN(time << MIN(times, 20), most);
}

/* Each probe costs both ends some work, and on many fabrics most pairs can never work. */
static int64_t backoff_of(const struct candidate *candidate)
{
    unsigned failures = candidate->failures;
    if (candidate->has_worked || candidate->transport == CONTROL_TRANSPORT)
        return doubled(FIRST_BACKOFF, failures, 2 * SECOND);
    if (candidate->is_optional)
        return doubled(OPTIONAL_DELAY, 2 * failures, LONGEST_BACKOFF);
    return doubled(FIRST_BACKOFF, failures,
                   candidate->is_likely && failures < 32 ? 5 * SECOND : 60 * SECOND);
}

/* After so many failures, a path is probed again only while transfers come. */
static unsigned idle_probes(const struct path_set *paths, const struct candidate *candidate)
{
    if (!path_is_costly(candidate))
        return UINT_MAX;
    if (candidate->has_worked)
        return 32;
    if (candidate->is_optional && !paths->session->context->settings.probe_all)
        return 0;
    return candidate->is_likely ? 8 : 2;
}

static void release_budget(struct path_set *paths, struct candidate *candidate)
{
    paths->budget->probes -= candidate->uses_budget;
    candidate->uses_budget = false;
}

static void set_waiting(struct path_set *paths, bool waits)
{
    paths->budget->waiting_sessions += waits - paths->waits_for_budget;
    paths->waits_for_budget = waits;
}

static void back_off(struct path_set *paths, struct candidate *candidate)
{
    release_budget(paths, candidate);
    candidate->state = PATH_FAILED;
    candidate->retry_due = clock_now() + backoff_of(candidate);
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
    rail->rail.is_initiator = true;
    rail->rail.task.expects_nothing = true;
    rail->rail.transport = candidate->transport;
    rail->rail.lane = path_lane(paths, candidate);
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

pyxfer_status path_open_connection(struct path_set *paths, struct outgoing_rail *rail,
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
        return socket_connect(&address, NULL, &rail->rail.connection, error);
    struct transport *transport = paths->session->context->transports[which];
    return transport->ops->connect(transport, paths->plans[which], index, choice,
                                   &rail->rail.connection, error);
}

static bool is_due(struct path_set *paths, struct candidate *candidate, int64_t now)
{
    if (candidate->state != PATH_UNUSED && candidate->state != PATH_FAILED)
        return false;
    bool needs_use = candidate->failures >= idle_probes(paths, candidate);
    if (needs_use) {
        /* Its backoff may date from when the route could not do without it. */
        candidate->since = candidate->since ? candidate->since : now;
        candidate->retry_due = MAX(candidate->retry_due, candidate->since + OPTIONAL_DELAY);
        paths->awaits_use |= paths->last_used < candidate->retry_due;
        return paths->last_used >= candidate->retry_due;
    }
    if (candidate->state == PATH_UNUSED || candidate->retry_due <= now)
        return true;
    timer_set_by(paths->session->domain, &paths->timer, candidate->retry_due);
    return false;
}

/* The time in which the engine is busy with others is not held against a peer's first tries. */
static void start_within_budget(struct path_set *paths, struct candidate *candidate, int64_t now)
{
    bool is_doubtful = paths->has_had_trouble && !path_is_on_first_try(candidate);
    is_doubtful |= paths->has_had_trouble && !candidate->is_likely;
    bool is_costly = path_is_costly(candidate);
    candidate->uses_budget = is_costly && probe_budget_take(paths->budget, is_doubtful);
    if (is_costly && (candidate->uses_budget || !is_doubtful))
        candidate->since = now + LONGEST_SET_UP;
    if (!is_costly || candidate->uses_budget) {
        start_rail(paths, candidate);
        return;
    }
    set_waiting(paths, true);
    timer_set_by(paths->session->domain, &paths->timer, now + probe_budget_pause(paths->budget));
}

void path_want(struct path_set *paths, struct candidate *candidate, int64_t now)
{
    candidate->is_wanted = true;
    if (is_due(paths, candidate, now)) {
        candidate->state = PATH_PROBING;
        candidate->since = now;
        candidate->choices_tried = 0;
    }
    if (candidate->state == PATH_PROBING && !candidate->rail)
        start_within_budget(paths, candidate, now);
    if (candidate->state == PATH_FAILED)
        is_due(paths, candidate, now); /* which sets the timer, if there was no memory for a rail */
    if (candidate->state == PATH_UP && candidate->is_outdated) {
        if (candidate->rail->load.slice_count)
            timer_set_by(paths->session->domain, &paths->timer, now + POLL_INTERVAL);
        else
            rail_fail(&candidate->rail->rail, &(struct error){PYXFER_CANCELLED, "replaced"});
    }
}

void paths_begin_choosing(struct path_set *paths)
{
    timer_cancel(paths->session->domain, &paths->timer);
    set_waiting(paths, false);
    paths->awaits_use = false;
    for (size_t i = 0; i < paths->count; i++)
        paths->candidates[i].is_wanted = false;
}

void paths_end_choosing(struct path_set *paths)
{
    for (size_t i = 0; i < paths->count; i++) {
        struct candidate *candidate = &paths->candidates[i];
        if (candidate->state == PATH_PROBING && !candidate->rail && !candidate->is_wanted)
            candidate->state = path_is_on_first_try(candidate) ? PATH_UNUSED : PATH_FAILED;
    }
}

void path_time_probe(struct path_set *paths, struct candidate *candidate, int64_t from)
{
    if (candidate->choices_tried || paths->session->state != SESSION_OPEN)
        return; /* the later choices get no patience of their own */
    candidate->since = from;
    timer_set_by(paths->session->domain, &paths->timer, from);
}

static void release_budgets(struct path_set *paths)
{
    for (size_t i = 0; paths->candidates && i < paths->count + EXTRA_CANDIDATES; i++)
        release_budget(paths, &paths->candidates[i]);
}

void paths_give_up(struct path_set *paths)
{
    set_waiting(paths, false);
    release_budgets(paths);
}

pyxfer_status paths_connect_control(struct path_set *paths, struct error *error)
{
    paths->candidates = calloc(1 + EXTRA_CANDIDATES, sizeof *paths->candidates);
    if (!paths->candidates)
        return error_no_memory(error);
    paths->count = 1;
    *paths->candidates = (struct candidate){.transport = CONTROL_TRANSPORT,
                                            .choice_count = (unsigned)paths->resolved.count,
                                            .since = clock_now()};
    return start_rail(paths, paths->candidates) ? PYXFER_OK : error_no_memory(error);
}

static pyxfer_status make_plan(struct path_set *paths, unsigned which, struct bytes offer,
                               uint32_t features, struct error *error)
{
    struct context *context = paths->session->context;
    struct transport *transport = context->transports[which];
    if (!transport)
        *error = context->absences[which];
    else if (!offer.data)
        error_set(error, PYXFER_NO_PATH, "the peer does not offer it%s",
                  features & FEATURE_ENCRYPTION && transport->ops->one_sided
                      ? "; with `encrypt`, its `transports` would have to name it"
                      : "");
    else if (!transport->ops->plan(transport, offer, paths->resolved.addresses,
                                   &paths->plans[which], error))
        return PYXFER_OK;
    paths->plans[which] = NULL;
    text_copy(paths->absences[which], sizeof paths->absences[which], error->message);
    return error->status == PYXFER_NO_MEMORY ? error->status : PYXFER_OK;
}

pyxfer_status paths_plan(struct path_set *paths, const struct bytes *offers, uint32_t features,
                         struct error *error)
{
    /* From here on, only the address that has worked counts. */
    struct candidate *control = paths->candidates;
    paths->resolved.addresses[0] = paths->resolved.addresses[control->choice];
    control->choice = 0;
    control->choice_count = control->choices_tried = 1;
    size_t count = 1;
    for (unsigned which = 0; which < MAX_TRANSPORTS; which++) {
        if (make_plan(paths, which, offers[which], features, error))
            return error->status;
        count += paths->plans[which] ? paths->plans[which]->count : 0;
    }
    struct candidate *candidates =
        realloc(paths->candidates, (count + EXTRA_CANDIDATES) * sizeof *candidates);
    if (!candidates)
        return error_no_memory(error);
    paths->candidates = candidates;
    for (unsigned which = 0; which < MAX_TRANSPORTS; which++) {
        struct plan *plan = paths->plans[which];
        if (!plan)
            continue;
        plan->peer_features = features;
        uint64_t locals = 0, remotes = 0;
        bool is_likely = false;
        for (size_t index = 0; index < plan->count; index++) {
            const struct path *path = &plan->paths[index];
            if (!path->lane)
                is_likely = !(locals >> path->local_end & 1) || !(remotes >> path->remote_end & 1);
            locals |= UINT64_C(1) << path->local_end;
            remotes |= UINT64_C(1) << path->remote_end;
            candidates[paths->count++] = (struct candidate){.transport = which,
                                                            .index = index,
                                                            .choice_count = path->choices,
                                                            .is_likely = is_likely};
        }
    }
    memset(&candidates[count], 0, EXTRA_CANDIDATES * sizeof *candidates);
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
    release_budget(paths, candidate);
    candidate->state = PATH_UP;
    candidate->retry_due = candidate->since = clock_now();
    if (candidate == &paths->candidates[paths->count]) {
        struct candidate *rechecked = &paths->candidates[paths->rechecked];
        rechecked->is_outdated = rechecked->state == PATH_UP;
        rechecked->choice = rechecked->is_outdated ? candidate->choice : rechecked->choice;
        rail_fail(&candidate->rail->rail, &(struct error){PYXFER_CANCELLED, "it was a trial"});
        return;
    }
    candidate->rechecks = candidate->choices_tried ? 0 : candidate->rechecks;
    log_path(paths, candidate, candidate->has_worked ? LOG_INFO : LOG_DEBUG, "is up");
    candidate->has_worked = true;
}

/* Connects by the next way there is to reach the other end. Returns false if none is left. */
static bool try_next_choice(struct path_set *paths, struct candidate *candidate)
{
    /* The way that has worked is the likeliest to work again, so others are seldom tried. */
    if (candidate->has_worked && candidate->failures % 8 != 7)
        return false;
    /* One try is enough for a pair that nobody is waiting for. */
    if (!idle_probes(paths, candidate) && !candidate->failures)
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
    paths->has_had_trouble |= path_is_costly(candidate);
    candidate->since = MIN(candidate->since, clock_now());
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
    if ((candidate->is_wanted && !candidate->is_outdated) || had_slices)
        text_copy(candidate->reason, sizeof candidate->reason, why->message);
    candidate->state = PATH_FENCING;
    candidate->status = why->status;
    candidate->failures = now - candidate->since > STEADY_TIME ? 0 : candidate->failures;
    candidate->since = now;
}

void path_fenced(struct path_set *paths, struct candidate *candidate)
{
    /* Only now is it plain that the rail failed, rather than the peer. */
    bool has_failed = candidate->is_wanted && !candidate->is_outdated;
    candidate->is_outdated = false;
    if (has_failed) {
        back_off(paths, candidate);
        log_path(paths, candidate, candidate->failures == 1 ? LOG_WARNING : LOG_INFO,
                 "failed, and its work has moved: ");
    }
    if (!has_failed || candidate->failures == 1)
        candidate->state = PATH_UNUSED; /* so that it is connected again at once, if it is wanted */
}

void path_count(struct path_set *paths, const struct outgoing_rail *rail,
                const struct traffic *more, int64_t latency)
{
    nic_count(rail->rail.nic, &paths->candidates[rail->path].traffic, more, latency);
}

/* The better choices may have failed by chance. They are tried beside the rail that works, which
 * is replaced only if one of them passes. */
static void recheck(struct path_set *paths, struct candidate *candidate, int64_t now)
{
    struct candidate *trial = &paths->candidates[paths->count];
    if (candidate->state != PATH_UP || !candidate->is_wanted || !candidate->choice ||
        candidate->is_outdated || !path_is_costly(candidate) ||
        (candidate->rechecks < IDLE_RECHECKS ? now : paths->last_used) < candidate->retry_due ||
        (trial->state != PATH_UNUSED && trial->state != PATH_FAILED) ||
        !probe_budget_take(paths->budget, true))
        return;
    candidate->retry_due =
        now + doubled(OPTIONAL_DELAY, 2 * candidate->rechecks++, LONGEST_BACKOFF);
    paths->rechecked = (size_t)(candidate - paths->candidates);
    *trial = (struct candidate){.transport = candidate->transport,
                                .index = candidate->index,
                                .choice_count = candidate->choice,
                                .uses_budget = true};
    start_rail(paths, trial);
}

static void close_if_spare(struct path_set *paths, struct candidate *candidate)
{
    bool is_spare = candidate->state == PATH_UP && !candidate->is_wanted &&
                    !candidate->rail->load.slice_count && paths->candidates->state == PATH_UP;
    candidate->idle_ticks = is_spare ? candidate->idle_ticks + 1 : 0;
    if (candidate->idle_ticks > SPARE_TICKS)
        rail_fail(&candidate->rail->rail, &(struct error){PYXFER_CANCELLED, "no longer needed"});
}

void paths_tick(struct path_set *paths)
{
    int64_t now = clock_now();
    if (paths->is_in_use && paths->awaits_use)
        timer_set_by(paths->session->domain, &paths->timer, now);
    paths->last_used = paths->is_in_use ? now : paths->last_used;
    paths->is_in_use = false;
    for (size_t i = 0; i < paths->count; i++) {
        recheck(paths, &paths->candidates[i], now);
        close_if_spare(paths, &paths->candidates[i]);
    }
    /* A peer that has stopped must not keep the budget from the others. */
    if (paths->session->silent_ticks > PING_TICKS + 2)
        release_budgets(paths);
    close_if_spare(paths, paths_small_lane(paths));
    paths_small_lane(paths)->is_wanted = false; /* until it is used again */
}
