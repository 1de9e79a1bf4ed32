#include "memory/file/disk.h"
#include "rail/rail.h"

#include <string.h>
#include <sys/mman.h>

/* A rail's buffers: past the first it stops receiving, and past the second it keeps no spare. */
#define MOST_RECEIVED (32 * MIB)
#define MOST_KEPT (16 * MIB)

static void free_buffer(struct file_payload *file)
{
    if (!file->buffer.iov_len)
        return;
    munmap(file->buffer.iov_base, file->buffer.iov_len);
    file->rail->files.buffered -= file->buffer.iov_len;
    file->buffer.iov_len = 0;
}

/* In whole pages, which suits direct I/O. */
static bool take_buffer(struct file_payload *file, size_t bytes)
{
    if (file->buffer.iov_len >= bytes)
        return true;
    free_buffer(file);
    size_t length = roundup(bytes, 64 * KIB);
    void *start = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED)
        return false;
    madvise(start, length, MADV_DONTFORK); /* a fork in mid-read could give the child the bytes */
    file->buffer = (struct iovec){start, length};
    file->rail->files.buffered += length;
    return true;
}

/* On a disk thread. The rail does not close while a poke is owed. */
static void job_is_done(struct disk_job *job)
{
    struct file_payload *file = CONTAINER_OF(job, struct file_payload, job);
    struct rail *rail = file->rail;
    file->is_done = true;
    task_poke(&rail->task);
    rail->files.pokes--;
}

static void start_job(struct deferred_payload *payload, bool writes)
{
    struct file_payload *file = &payload->file;
    if (payload->outcome.status)
        return;
    file->job.writes = writes;
    file->job.expires = payload->expires;
    file->job.use_counts = payload->use_counts;
    file->job.use_count_count = payload->use_count_count;
    file->job.done = job_is_done;
    file->is_done = false;
    file->is_running = true;
    file->rail->files.pokes++;
    disk_start(file->rail->context->disk, &file->job);
}

/* Lists the calls between the pieces and a buffer, unless the payload has failed or does so now. */
static void list_through_buffer(struct deferred_payload *payload)
{
    struct file_payload *file = &payload->file;
    if (payload->bytes > MAX_FILE_SLICE)
        error_set(&payload->outcome, PYXFER_LIMIT, "a slice of a file has at most 16 MiB");
    else if (!take_buffer(file, payload->bytes))
        error_no_memory(&payload->outcome);
    if (!deferred_acquire(payload))
        return;
    job_clear(&file->job);
    char *next = file->buffer.iov_base;
    const struct piece_run *runs = listing_runs(&payload->listing);
    for (const struct piece_run *run = runs; run < runs + listing_count(&payload->listing); run++)
        for (size_t i = 0; i < run->count; next += piece_length(run, i++))
            job_add(&file->job, run->memory->file, piece_offset(run, i),
                    (struct iovec){next, piece_length(run, i)});
    if (!job_seal(&file->job))
        error_no_memory(&payload->outcome);
    deferred_release(payload);
}

void file_payload_start(struct rail *rail, struct deferred_payload *payload, bool is_outgoing)
{
    payload->file.rail = rail;
    payload->file.is_listed = false;
    payload->unlisted.bytes = 0; /* no GPU is to pack them */
    if (is_outgoing) {
        list_through_buffer(payload);
        start_job(payload, false);
    }
}

/* Does the target's checks, as a peer could claim to be this engine, and makes the caller a user of
 * the region. NULL if the slice fails. */
static const struct memory *hold_target(struct deferred_payload *payload,
                                        const struct remote_memory *remote, bool writes)
{
    struct file_payload *file = &payload->file;
    enum region_use use = writes ? REMOTE_WRITE : REMOTE_READ;
    uint64_t key = CONTAINER_OF(remote, struct region, remote)->key;
    struct region *region =
        context_find_region(file->rail->context, &(struct region_query){.key = key});
    if (!region || !region_permits(region, use) || region->length != remote->length ||
        memcmp(&region->local.location, &remote->location, sizeof remote->location) != 0 ||
        !use_count_acquire(&region->users)) {
        error_set(&payload->outcome, PYXFER_REVOKED, "the peer unregistered the region");
    } else {
        put_raw(&file->regions, (const void *)&region, sizeof(struct region *));
        if (!file->regions.failed) {
            payload->use_counts[payload->use_count_count++] = &region->users;
            return &region->local;
        }
        use_count_release(&region->users);
        error_no_memory(&payload->outcome);
    }
    region_release(region);
    return NULL;
}

void file_payload_start_own(struct rail *rail, struct deferred_payload *payload,
                            const struct pieces *pieces)
{
    struct file_payload *file = &payload->file;
    file->rail = rail;
    list_append(&rail->deferred.own.payloads, &payload->node);
    rail->deferred.own.payload_count++;
    job_clear(&file->job);
    size_t ours = payload->use_count_count, at = 0;
    const struct memory *far = NULL;
    for (size_t group = 0; group < pieces->group_count; group++) {
        const struct remote_memory *remote = pieces->remotes[group];
        if ((!group || remote != pieces->remotes[group - 1]) &&
            !(far = hold_target(payload, remote, pieces->writes)))
            break;
        const struct memory *near = pieces->local.groups[group].memory;
        for (; pieces->local.next + at < pieces->local.groups[group].end; at++) {
            struct iovec span = pieces->local.next[at];
            uint64_t there = pieces->remote_offsets[at];
            if (near->file)
                job_add(&file->job, near->file, (uintptr_t)span.iov_base - (uintptr_t)near->address,
                        (struct iovec){far->address + there, span.iov_len});
            else
                job_add(&file->job, far->file, there, span);
        }
    }
    if (far && !job_seal(&file->job))
        error_no_memory(&payload->outcome);
    use_counts_release(payload->use_counts + ours, payload->use_count_count - ours);
    start_job(payload, pieces->writes == !pieces->local.groups->memory->file);
}

bool file_payload_poll(struct rail *rail, struct deferred_payload *payload)
{
    struct file_payload *file = &payload->file;
    if (!file->is_running)
        return true;
    if (!file->is_done && deferred_has_failed(payload))
        disk_cancel(rail->context->disk, &file->job);
    if (!file->is_done)
        return false;
    file->is_running = false;
    if (file->job.outcome.status && !payload->outcome.status)
        payload->outcome = file->job.outcome;
    return true;
}

void file_payload_end(struct rail *rail, struct deferred_payload *payload)
{
    struct file_payload *file = &payload->file;
    struct region **regions = (struct region **)file->regions.data;
    for (size_t i = 0; i < file->regions.length / sizeof(struct region *); i++)
        region_release(regions[i]);
    writer_free(&file->regions);
    if (rail->files.buffered > MOST_KEPT)
        free_buffer(file);
}

void file_payload_free(struct deferred_payload *payload)
{
    free_buffer(&payload->file);
    job_free(&payload->file.job);
}

static ssize_t move_rest(struct rail *rail, struct deferred_payload *payload, bool sending)
{
    struct connection *connection = rail->connection;
    struct iovec rest = {(char *)payload->file.buffer.iov_base + payload->bytes - payload->left,
                         payload->left};
    struct spans spans = spans_of(&rest);
    return (sending ? connection->ops->send : connection->ops->receive)(connection, &spans);
}

ssize_t file_send(struct rail *rail, struct deferred_payload *payload)
{
    struct deferred_queue *queue = &rail->deferred.out;
    if (!payload->has_begun) {
        if (!file_payload_poll(rail, payload))
            return 0;
        if (deferred_has_failed(payload))
            return deferred_end(rail, queue, payload) ? -1 : 1;
        deferred_begin(rail, payload);
    }
    bool is_in_frame = payload->frame_sent < payload->frame.length;
    ssize_t sent =
        is_in_frame ? deferred_send_frame(rail, payload) : move_rest(rail, payload, true);
    payload->left -= is_in_frame ? 0 : (uint64_t)MAX(sent, 0);
    return deferred_note_sent(rail, payload, sent);
}

static size_t bytes_received(const struct rail *rail)
{
    size_t bytes = 0;
    LIST_EACH (payload, &rail->deferred.in.payloads, struct deferred_payload, node)
        bytes += payload->file.is_used ? payload->bytes - payload->left : 0;
    return bytes;
}

ssize_t file_receive(struct rail *rail, struct deferred_payload *payload)
{
    struct file_payload *file = &payload->file;
    if (!file->is_listed) {
        if ((rail->in.is_held = bytes_received(rail) >= MOST_RECEIVED))
            return 0;
        list_through_buffer(payload);
        file->is_listed = true;
    }
    ssize_t received = payload->outcome.status
                           ? payload_move_padding(rail->connection, payload->left, false)
                           : move_rest(rail, payload, false);
    if (received > 0 && !(payload->left -= (uint64_t)received)) {
        rail->in.reading = READING_HEADER;
        start_job(payload, true);
    }
    rail->task.has_worked |= received > 0;
    return received;
}
