#include "memory/file/disk.h"

#include "base/process.h"
#include "memory/expiry.h"
#include "memory/file/detour.h"
#include "memory/file/io.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

#define MAX_DISK_THREADS 64
/* So that a device that hangs leaves threads for the others. */
#define THREADS_FOR_A_DEVICE 32
/* What a thread takes at once where it would do in turn what more threads could do side by side. */
#define SMALL_TAKE (256 * KIB)

struct disk_thread {
    struct disk *disk;
    pthread_t thread;
    struct uring *ring; /* from its first need */
    bool has_tried_ring;
    void *stage_mapping; /* the same. Twice the stage, so that it holds a whole huge page */
    /* Under the lock. */
    struct take take; /* its `job` is NULL while it has none */
    struct list in_idle;
    pthread_cond_t woken;
};

struct disk {
    const struct settings *settings;
    struct log *log;
    pthread_mutex_t lock; /* a leaf */
    struct list jobs;     /* that have calls left to take, in the order of their turns */
    struct list idle;     /* threads, the last to have worked at the back */
    unsigned thread_count;
    bool is_waking; /* a thread is on its way to the jobs, and will call for another if need be */
    bool is_closing, has_rings;
    char reason[160]; /* why it has none */
    uint64_t bytes_read, bytes_written, direct_bytes, staged_bytes;
    struct detours detours;
    struct disk_thread threads[MAX_DISK_THREADS];
};

struct disk *disk_open(const struct settings *settings, struct log *log)
{
    struct disk *disk = calloc(1, sizeof *disk);
    if (disk) {
        disk->settings = settings;
        disk->log = log;
        disk->lock = (pthread_mutex_t)PTHREAD_ADAPTIVE_MUTEX_INITIALIZER_NP;
        list_init(&disk->jobs);
        list_init(&disk->idle);
    }
    return disk;
}

/* The kernel lets one thread at a time write to a file's cached pages. Others would only spin. */
static bool writes_alone(const struct file_op *op)
{
    return !op->is_direct && !op->is_durable;
}

/* Whether a write has to wait for a take. Its sender may have given up on one that the disk still
 * has, and have sent newer bytes, which must be the last to land. */
static bool holds_up(const struct take *take, const struct file_op *write)
{
    const struct disk_job *job = take->job;
    return job->writes && take->ops->inode == write->inode &&
           ((writes_alone(take->ops) && writes_alone(write)) || job->is_cancelled ||
            slice_has_expired(job->expires));
}

/* Of the job's next take. NULL if that has no choice. */
static struct detour *detour_for(struct disk *disk, const struct disk_job *job)
{
    const struct file_op *op = &job_ops(job)[job->next_op];
    return op->is_direct && !op->needs_staging && op->bytes >= LEAST_DETOUR_BYTES
               ? detour_find(&disk->detours, op->device, job->writes)
               : NULL;
}

static bool has_room(struct disk *disk, const struct disk_job *job)
{
    const struct file_op *op = &job_ops(job)[job->next_op];
    const struct detour *detour = detour_for(disk, job);
    if (detour && detour->users && detour_is_on_trial(detour))
        return false;
    unsigned busy = 0;
    for (const struct disk_thread *at = disk->threads; at < disk->threads + disk->thread_count;
         at++) {
        if (at->take.job && job->writes && holds_up(&at->take, op))
            return false;
        busy += at->take.job && at->take.ops->device == op->device;
    }
    return busy < THREADS_FOR_A_DEVICE;
}

static struct disk_job *next_job(struct disk *disk)
{
    LIST_EACH (job, &disk->jobs, struct disk_job, node)
        if (has_room(disk, job))
            return job;
    return NULL;
}

static struct take take_from(struct disk *disk, struct disk_job *job)
{
    const struct file_op *first = &job_ops(job)[job->next_op];
    bool rings = disk->has_rings && io_suits_ring(job, first);
    bool is_large = rings || (job->writes && (first->is_durable || !first->is_direct));
    size_t most = first->is_direct && !is_large ? 1 : URING_DEPTH;
    most = MIN(most, job_op_count(job) - job->next_op);
    uint64_t most_bytes = is_large ? MAX_TAKE_BYTES : MAX(SMALL_TAKE, first->bytes);
    struct take take = {.job = job, .ops = first};
    for (const struct file_op *op = first;
         take.count < most && take.bytes + op->bytes <= most_bytes && op->file == first->file &&
         op->is_direct == first->is_direct;
         op++, take.count++) {
        take.bytes += op->bytes;
        take.is_staged |= op->needs_staging;
    }
    job->takers++;
    if ((job->next_op += take.count) == job_op_count(job))
        list_remove(&job->node);
    else
        list_move(&disk->jobs, &job->node);
    return take;
}

static struct uring *ring_for(struct disk_thread *self)
{
    const struct take *take = &self->take;
    if (!self->disk->has_rings || take->count < 2 || !io_suits_ring(take->job, take->ops))
        return NULL;
    if (!self->has_tried_ring)
        self->ring = uring_open();
    self->has_tried_ring = true;
    return self->ring;
}

/* NULL if there is no memory: what direct I/O then refuses goes through the page cache. */
static char *stage_of(struct disk_thread *self)
{
    if (!self->stage_mapping) {
        size_t length = 2 * MAX_TAKE_BYTES;
        void *start =
            mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (start == MAP_FAILED)
            return NULL;
        madvise(start, length, MADV_HUGEPAGE);
        madvise(start, length, MADV_DONTFORK);
        self->stage_mapping = start;
    }
    return (char *)self->stage_mapping + -(uintptr_t)self->stage_mapping % MAX_TAKE_BYTES;
}

/* Unlocked. */
static pyxfer_status run_take(struct disk_thread *self, char *stage, uint64_t *direct_bytes,
                              struct error *error)
{
    const struct disk_job *job = self->take.job;
    if (slice_has_expired(job->expires))
        return error_expired(error);
    if (!use_counts_acquire(job->use_counts, job->use_count_count))
        return error_revoked(error);
    pyxfer_status status = io_run(&self->take, ring_for(self), stage, direct_bytes, error);
    use_counts_release(job->use_counts, job->use_count_count);
    return status;
}

static void drop_rest(struct disk_job *job, const struct error *why)
{
    if (!job->outcome.status)
        job->outcome = *why;
    list_remove(&job->node);
}

static void *run_thread(void *argument);

static pyxfer_status add_thread(struct disk *disk, struct error *error)
{
    struct disk_thread *added = &disk->threads[disk->thread_count];
    *added = (struct disk_thread){.disk = disk, .woken = PTHREAD_COND_INITIALIZER};
    list_init(&added->in_idle);
    if (thread_start(&added->thread, "pyxfer-disk", run_thread, added, error))
        return error->status;
    disk->thread_count++;
    disk->is_waking = true;
    return PYXFER_OK;
}

/* Unlocks, having called for a thread if there is work. Failing that, a busy one will get to it. */
static void unlock_and_wake(struct disk *disk)
{
    struct disk_thread *woken = NULL;
    if (!disk->is_waking && next_job(disk)) {
        if (!list_empty(&disk->idle)) {
            woken = CONTAINER_OF(disk->idle.previous, struct disk_thread, in_idle);
            list_remove(&woken->in_idle);
            disk->is_waking = true;
        } else if (disk->thread_count < MAX_DISK_THREADS) {
            add_thread(disk, &(struct error){0});
        }
    }
    pthread_mutex_unlock(&disk->lock);
    if (woken)
        pthread_cond_signal(&woken->woken);
}

static void work_on(struct disk_thread *self, struct disk_job *job)
{
    struct disk *disk = self->disk;
    struct detour *detour = detour_for(disk, job);
    bool is_trial = detour && detour_is_on_trial(detour);
    self->take = take_from(disk, job);
    if (detour) {
        self->take.is_staged |= detour_is_taken(detour);
        detour->users++;
    }
    unlock_and_wake(disk);
    char *stage = self->take.is_staged ? stage_of(self) : NULL;
    struct error error;
    uint64_t bytes = self->take.bytes, direct_bytes = 0;
    int64_t began = clock_now();
    pyxfer_status status = run_take(self, stage, &direct_bytes, &error);
    int64_t time = clock_now() - began;
    pthread_mutex_lock(&disk->lock);
    self->take.job = NULL;
    if (detour)
        detour->users--;
    if (status) {
        drop_rest(job, &error);
    } else {
        *(job->writes ? &disk->bytes_written : &disk->bytes_read) += bytes;
        disk->direct_bytes += direct_bytes;
        disk->staged_bytes += stage ? direct_bytes : 0;
        if (is_trial)
            detour_note_trial(detour, stage, bytes, time);
        else if (detour)
            detour_note_use(detour, bytes);
    }
    if (--job->takers || !list_empty(&job->node))
        return;
    pthread_mutex_unlock(&disk->lock);
    job->done(job);
    pthread_mutex_lock(&disk->lock);
}

static void *run_thread(void *argument)
{
    struct disk_thread *self = argument;
    struct disk *disk = self->disk;
    pthread_mutex_lock(&disk->lock);
    while (!disk->is_closing) {
        disk->is_waking = false;
        for (struct disk_job *job; (job = next_job(disk));)
            work_on(self, job);
        list_append(&disk->idle, &self->in_idle);
        while (!list_empty(&self->in_idle) && !disk->is_closing)
            pthread_cond_wait(&self->woken, &disk->lock);
    }
    pthread_mutex_unlock(&disk->lock);
    uring_close(self->ring);
    if (self->stage_mapping)
        munmap(self->stage_mapping, 2 * MAX_TAKE_BYTES);
    return NULL;
}

static void choose(struct disk *disk)
{
    if (!disk->settings->io_uring) {
        snprintf(disk->reason, sizeof disk->reason, "io_uring is left out by its setting");
        return;
    }
    struct uring *ring = uring_open();
    if (!(disk->has_rings = ring)) {
        snprintf(disk->reason, sizeof disk->reason, "io_uring is not available: %m");
        log_write(disk->log, LOG_INFO, "falling back to threads for files (%s)", disk->reason);
    }
    uring_close(ring);
}

pyxfer_status disk_prepare(struct disk *disk, struct error *error)
{
    pyxfer_status status = PYXFER_OK;
    pthread_mutex_lock(&disk->lock);
    if (!disk->thread_count) {
        choose(disk);
        status = add_thread(disk, error);
    }
    pthread_mutex_unlock(&disk->lock);
    return status;
}

void disk_start(struct disk *disk, struct disk_job *job)
{
    pthread_mutex_lock(&disk->lock);
    job->next_op = job->takers = 0;
    job->outcome.status = PYXFER_OK;
    job->is_cancelled = false;
    list_append(&disk->jobs, &job->node);
    unlock_and_wake(disk);
}

void disk_cancel(struct disk *disk, struct disk_job *job)
{
    pthread_mutex_lock(&disk->lock);
    bool was_queued = !list_empty(&job->node), is_done = was_queued && !job->takers;
    job->is_cancelled = true;
    if (was_queued)
        drop_rest(job, &(struct error){PYXFER_CANCELLED, "the slice was given up"});
    pthread_mutex_unlock(&disk->lock);
    if (is_done)
        job->done(job);
}

void disk_close(struct disk *disk)
{
    if (!disk)
        return;
    pthread_mutex_lock(&disk->lock);
    disk->is_closing = true;
    pthread_mutex_unlock(&disk->lock);
    for (unsigned i = 0; i < disk->thread_count; i++) {
        pthread_cond_signal(&disk->threads[i].woken);
        pthread_join(disk->threads[i].thread, NULL);
    }
    free(disk);
}

void disk_report(struct disk *disk, struct json *json)
{
    pthread_mutex_lock(&disk->lock);
    json_begin_object(json, "files");
    json_text(json, "io", !disk->thread_count ? "" : disk->has_rings ? "io_uring" : "threads");
    json_text(json, "reason", disk->reason);
    json_uint(json, "threads", disk->thread_count);
    json_uint(json, "bytes_read", disk->bytes_read);
    json_uint(json, "bytes_written", disk->bytes_written);
    json_uint(json, "direct_bytes", disk->direct_bytes);
    json_uint(json, "staged_bytes", disk->staged_bytes);
    json_end_object(json);
    pthread_mutex_unlock(&disk->lock);
}
