/* A copy, as its user sees it. */
#include "memory/cuda/copier.h"

#include <time.h>

/* A copy engine needs a driver call for each run, which takes as long as the kernel does to move
 * about this much: over PCIe, and between GPUs. */
#define LARGE_STAGED_RUN (256 * KIB)
#define LARGE_RUN (2 * MIB)

#define LEAST_MOVE_BYTES (2 * KIB) /* what a warp has under way at a time */
#define FEWEST_MOVES 64            /* for a run, if they can be that large */

/* Needs the lock. */
static void leave_line(struct copier *copier, struct copy_user *user)
{
    if (!user->awaited)
        return;
    list_remove(&user->in_line);
    copier->line_length--;
    user->awaited = NULL;
}

void copy_leave_line(struct copy_user *user)
{
    struct copier *copier = user->awaited;
    if (!copier)
        return;
    pthread_mutex_lock(&copier->lock);
    leave_line(copier, user);
    pthread_mutex_unlock(&copier->lock);
}

/* Needs the lock. One that has a copy already leaves some for those who may come. */
static bool may_take(const struct copier *copier, const struct copy_user *user)
{
    if (user->held)
        return copier->idle_count > copier->line_length + copier->count / 8;
    size_t ahead = 0;
    for (const struct list *node = copier->line.next;
         node != &copier->line && node != &user->in_line; node = node->next)
        ahead++;
    return copier->idle_count > ahead;
}

pyxfer_status copy_take(struct devices *devices, const struct location *location,
                        struct copy_user *user, struct copy **copy, struct error *error)
{
    struct copier *copier = device_copier(devices, location, error);
    if (!copier)
        return error->status;
    if (user->awaited != copier)
        copy_leave_line(user);
    pyxfer_status status = PYXFER_PENDING;
    pthread_mutex_lock(&copier->lock);
    if (copier->state == COPIER_FAILED) {
        *error = copier->failure;
        status = error->status;
        leave_line(copier, user);
    } else if (may_take(copier, user)) {
        *copy = CONTAINER_OF(list_pop(&copier->idle), struct copy, in_idle);
        copier->idle_count--;
        (*copy)->user = user;
        user->held++;
        status = PYXFER_OK;
        leave_line(copier, user);
    } else if (!user->held && !user->awaited) {
        list_append(&copier->line, &user->in_line);
        copier->line_length++;
        user->awaited = copier;
    }
    pthread_mutex_unlock(&copier->lock);
    return status;
}

static void let_go(struct copy *copy)
{
    const struct page_use *uses = (struct page_use *)copy->page_uses.data;
    struct page_map *last = NULL;
    for (size_t i = 0; i < copy->page_uses.length / sizeof *uses; i++)
        if (uses[i].map != last)
            pages_release(last = uses[i].map);
    atomic_uint **counters = (atomic_uint **)copy->counters.data;
    for (size_t i = 0; i < copy->counters.length / sizeof *counters; i++)
        --*counters[i];
    copy->page_uses.length = copy->counters.length = 0;
}

void copy_clear(struct copy *copy)
{
    let_go(copy);
    copy->pieces = copy->move_count = copy->address_count = copy->bytes = 0;
    copy->large_runs.length = 0;
    copy->large_runs.failed = copy->page_uses.failed = copy->counters.failed = false;
    copy->has_large_runs = copy->needs_flush = false;
    copy->failure.status = PYXFER_OK;
    copy->pinned->flags.has_started = copy->pinned->flags.is_cancelled = 0;
    copy->state = COPY_LISTING;
}

/* Needs the lock. The last one used is taken first, as its table is in the cache. */
static void recycle(struct copy *copy)
{
    copy_clear(copy);
    list_append(copy->copier->idle.next, &copy->in_idle);
    copy->copier->idle_count++;
}

void copy_finish(struct copy *copy)
{
    let_go(copy);
    pthread_mutex_lock(&copy->copier->lock);
    copy->state = COPY_ENDED;
    if (!copy->user)
        recycle(copy);
    pthread_mutex_unlock(&copy->copier->lock);
}

void copy_release(struct copy *copy)
{
    if (!copy)
        return;
    pthread_mutex_lock(&copy->copier->lock);
    copy->user->held--;
    copy->user = NULL;
    if (copy->state == COPY_LISTING || copy->state == COPY_ENDED)
        recycle(copy);
    pthread_mutex_unlock(&copy->copier->lock);
}

bool copy_is_wanted(const struct copy *copy)
{
    return copy->copier->line_length;
}

char *copy_buffer(const struct copy *copy)
{
    return copy->pinned->buffer;
}

const struct gpu *copy_gpu(const struct copy *copy)
{
    return copy->copier->gpu;
}

size_t copy_pieces_left(const struct copy *copy)
{
    return COPY_MAX_PIECES - copy->pieces;
}

uint64_t copy_bytes_left(const struct copy *copy)
{
    return COPY_MAX_BYTES - copy->bytes;
}

void copy_count_in(struct copy *copy, atomic_uint *users)
{
    atomic_uint **counter = writer_extend(&copy->counters, sizeof users);
    if (counter)
        ++*(*counter = users);
}

static void note_use(struct copy *copy, struct page_use use)
{
    if (!use.map)
        return;
    struct writer *uses = &copy->page_uses;
    bool is_held =
        uses->length && ((struct page_use *)(uses->data + uses->length))[-1].map == use.map;
    /* An allocation that cannot be remapped is there as a whole, or not at all. */
    if (is_held && !use.map->is_remappable)
        return;
    if (!use.map->is_remappable)
        use = (struct page_use){use.map, NULL, use.map->start, 1, 1};
    put_raw(uses, &use, sizeof use);
    if (!is_held && !uses->failed)
        pages_hold(use.map);
}

/* Gives the side of a move for all the pieces, and adds to the bits that their addresses have. */
static uint64_t list_end(struct copy *copy, struct copy_end end, uint32_t count, uint32_t length,
                         uint64_t *bits)
{
    if (!end.run) {
        note_use(copy, (struct page_use){end.pages, NULL, end.address, 1, count * length});
        *bits |= end.address;
        return end.address;
    }
    copy->address_count += count;
    uint64_t *addresses =
        copy->pinned->addresses + LENGTH(copy->pinned->addresses) - copy->address_count;
    struct piece_run run = *end.run;
    run.count = count;
    *bits |= pieces_locate(&run, end.address, addresses);
    note_use(copy, (struct page_use){end.pages, addresses, 0, count, length});
    return (uintptr_t)addresses;
}

void copy_add_check(struct copy *copy, struct copy_end end, uint32_t count, uint32_t length)
{
    copy->pieces += count;
    list_end(copy, end, count, length, &(uint64_t){0});
}

static void add_small_pieces(struct copy *copy, struct copy_end to, struct copy_end from,
                             uint32_t count, uint32_t length)
{
    uint64_t bits = length;
    struct move move = {.bytes = length,
                        .listed = (to.run ? TO_IS_LISTED : 0) | (from.run ? FROM_IS_LISTED : 0)};
    move.to = list_end(copy, to, count, length, &bits);
    move.from = list_end(copy, from, count, length, &bits);
    move.word = bits % 16 == 0 ? 16 : bits % 4 == 0 ? 4 : 1;
    size_t bytes = MIN(MAX(count * length / FEWEST_MOVES, LEAST_MOVE_BYTES), MOVE_BYTES);
    uint32_t each = (uint32_t)MAX(bytes / length, 2);
    while (count) {
        move.count = (uint16_t)(count < each + 2 ? count : each);
        copy->pinned->moves[copy->move_count++] = move;
        move.to += move.count * (to.run ? sizeof(uint64_t) : length);
        move.from += move.count * (from.run ? sizeof(uint64_t) : length);
        count -= move.count;
    }
}

void copy_add_moves(struct copy *copy, struct move run)
{
    for (uint32_t at = 0; at < run.bytes; at += MOVE_BYTES)
        copy->pinned->moves[copy->move_count++] = (struct move){
            run.to + at, run.from + at, (uint32_t)MIN(run.bytes - at, MOVE_BYTES), .count = 1};
}

static CUdeviceptr locate(struct copy *copy, struct copy_end end, uint32_t piece, uint32_t length)
{
    CUdeviceptr address =
        end.address + (end.run ? piece_offset(end.run, piece) : (uint64_t)piece * length);
    note_use(copy, (struct page_use){end.pages, NULL, address, 1, length});
    return address;
}

void copy_add(struct copy *copy, struct copy_end to, struct copy_end from, uint32_t count,
              uint32_t length)
{
    copy->pieces += count;
    copy->bytes += (uint64_t)count * length;
    if (count > 1 && length <= MOVE_BYTES / 2 && (to.run || from.run)) {
        add_small_pieces(copy, to, from, count, length);
        return;
    }
    uintptr_t buffer = (uintptr_t)copy->pinned->buffer;
    bool is_staged = to.address - buffer < sizeof copy->pinned->buffer ||
                     from.address - buffer < sizeof copy->pinned->buffer;
    bool is_large = length >= (is_staged ? LARGE_STAGED_RUN : LARGE_RUN);
    copy->has_large_runs |= is_large;
    for (uint32_t piece = 0; piece < count; piece++) {
        struct move run = {.bytes = length, .count = 1};
        run.to = locate(copy, to, piece, length);
        run.from = locate(copy, from, piece, length);
        if (is_large)
            put_raw(&copy->large_runs, &run, sizeof run);
        else
            copy_add_moves(copy, run);
    }
}

void copy_flush_first(struct copy *copy)
{
    copy->needs_flush = copy->copier->gpu->needs_flush;
}

void copy_start(struct copy *copy)
{
    copy->state = COPY_QUEUED;
    copier_wake(copy->copier);
}

pyxfer_status copy_poll(const struct copy *copy, struct error *error)
{
    if (copy->state != COPY_ENDED)
        return PYXFER_PENDING;
    if (copy->pinned->flags.is_cancelled)
        return error_set(error, PYXFER_CANCELLED, "the copy was cancelled");
    if (copy->failure.status)
        *error = copy->failure;
    return copy->failure.status;
}

pyxfer_status copy_wait(const struct copy *copy, struct error *error)
{
    pyxfer_status status = PYXFER_PENDING;
    for (int64_t start = clock_now(); (status = copy_poll(copy, error)) == PYXFER_PENDING;) {
        struct timespec pause = clock_timespec(copy_pause(clock_now() - start));
        nanosleep(&pause, NULL);
    }
    return status;
}

bool copy_cancel(struct copy *copy)
{
    /* The thread sets the state before it reads this, as the kernel does with its own flag. */
    copy->pinned->flags.is_cancelled = 1;
    return copy->state != COPY_LAUNCHED ||
           (copy->copier->kernel && !copy->has_large_runs && !copy->pinned->flags.has_started);
}
