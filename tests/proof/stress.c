/* Threads call all of the API at once on shared engines, which are then closed under them.
 * Memory is freed the moment that it is fenced, so a sanitizer sees any fence that is not one.
 *
 *     stress SECONDS
 */
#include "check.h"

#include "base/clock.h"
#include "base/util.h"

#include <pthread.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <unistd.h>

#define ENGINES 3
#define THREADS 5

static const char *const names[ENGINES] = {"a", "b", "c"};
static pyxfer_engine *engines[ENGINES];
static pyxfer_peer *peers[ENGINES][ENGINES];
static atomic_bool stopping;
static atomic_uint last_request, outcomes[PYXFER_CLOSED + 1];
static _Thread_local unsigned seed;

static unsigned below(unsigned limit)
{
    return (unsigned)rand_r(&seed) % limit;
}

struct buffer {
    pyxfer_engine *engine;
    uint8_t *bytes;
    pyxfer_region key;
    size_t mapped; /* the size of a file, whose mapping `bytes` is; else 0 */
};

static struct buffer buffer_new(pyxfer_engine *engine, size_t size, const uint8_t *content)
{
    struct buffer buffer = {engine, NULL, 0, below(4) ? 0 : size};
    pyxfer_file file = {.size = sizeof file};
    if (buffer.mapped) {
        CHECK((file.fd = memfd_create("stress", 0)) >= 0 && !ftruncate(file.fd, (off_t)size));
        buffer.bytes = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, file.fd, 0);
    } else {
        buffer.bytes = calloc(1, size);
    }
    if (content)
        memcpy(buffer.bytes, content, size);
    pyxfer_status status =
        buffer.mapped ? pyxfer_register_file(engine, &file, NULL, READ_WRITE, &buffer.key)
                      : pyxfer_register(engine, buffer.bytes, size, NULL, READ_WRITE, &buffer.key);
    if (buffer.mapped)
        close(file.fd);
    CHECK(!status || status == PYXFER_CLOSED);
    return buffer;
}

static void buffer_fence(struct buffer *buffer)
{
    if (buffer->key && pyxfer_unregister(buffer->engine, buffer->key))
        pyxfer_engine_close(buffer->engine); /* it is being closed: wait for that */
    buffer->key = 0;
}

static void buffer_free(struct buffer *buffer)
{
    buffer_fence(buffer);
    if (!buffer->mapped)
        free(buffer->bytes);
    else if (buffer->bytes)
        munmap(buffer->bytes, buffer->mapped);
    buffer->bytes = NULL;
}

static void look_around(pyxfer_engine *engine, pyxfer_peer *peer)
{
    char *report = NULL;
    if (!below(8) && !pyxfer_engine_report(engine, &report))
        pyxfer_free(report);
    for (pyxfer_notification *taken; !pyxfer_next_notification(engine, 0, &taken);)
        pyxfer_free(taken);
    int fd = -1;
    CHECK(!pyxfer_event_fd(engine, below(3), &fd));
    pyxfer_next_completion(engine, &(uint64_t){0});
    pyxfer_next_log(engine, &(pyxfer_log_record){.size = sizeof(pyxfer_log_record)});
    pyxfer_peer_next_region(peer, 0, &(pyxfer_region_info){.size = sizeof(pyxfer_region_info)});
    CHECK(!pyxfer_peer_describe(peer, &(pyxfer_peer_info){.size = sizeof(pyxfer_peer_info)}));
}

static void transfer_once(struct reversal *shape)
{
    unsigned from = below(ENGINES), to = below(ENGINES);
    pyxfer_peer *own = NULL;
    if (!below(40))
        pyxfer_connect(engines[from], pyxfer_engine_address(engines[to]), names[to], &own);
    pyxfer_peer *peer = own ? own : peers[from][to];

    shape->length = 1 + below(1U << below(21));
    size_t most = 1U << below(13);
    shape->count = 1 + below(MIN(most, MOST_PATTERN_BYTES / shape->length));
    size_t size = shape->count * shape->length;
    const uint8_t *content = pattern(below(4096));
    bool writes = below(2);
    struct buffer local = buffer_new(engines[from], size, writes ? content : NULL);
    struct buffer remote = buffer_new(engines[to], size, writes ? NULL : content);
    struct buffer *destination = writes ? &remote : &local;

    pyxfer_transfer_options options = {.size = sizeof options,
                                       .flags = below(2) ? PYXFER_HAS_REQUEST : 0,
                                       .timeout = below(8) ? 30 : 1e-5 * (1 + below(300)),
                                       .wait = below(2) * 1e-4,
                                       .request = ++last_request,
                                       .notification = below(3) ? NULL : "done",
                                       .notification_length = 4};
    pyxfer_transfer *transfer = NULL, *arrival = NULL;
    pyxfer_status status =
        reversal_submit(shape, below(2), peer, writes, local.key, remote.key, &options, &transfer);
    if (!status) {
        if (options.flags && pyxfer_expect(engines[to], options.request, 1, 30, &arrival))
            pyxfer_cancel(transfer);
        if (!below(3))
            CHECK(!pyxfer_watch(transfer, options.request));
        look_around(engines[to], peer);
        pyxfer_wait(transfer, 1e-6 * below(1U << below(12)));
        unsigned trouble = below(100);
        if (trouble < 8) {
            pyxfer_cancel(transfer);
        } else if (trouble < 16 && arrival) {
            pyxfer_revoke(arrival);
            pyxfer_wait(transfer, 0.002);
            pyxfer_cancel(transfer); /* its claim may have come too late to be told */
        } else if (trouble < 28) {
            buffer_free(trouble % 2 ? &local : &remote);
        } else if (trouble < 30) {
            pyxfer_disconnect(engines[trouble % 2 ? from : to], names[trouble % 2 ? to : from]);
        } else if (own && trouble < 60) {
            pyxfer_peer_close(own);
        }
        if (below(2))
            CHECK(!pyxfer_wait_any(&transfer, 1, 60, &(size_t){0}));
        CHECK((status = pyxfer_wait(transfer, 60)) != PYXFER_PENDING);
        CHECK(status != PYXFER_TIMED_OUT || options.timeout < 30);
    }
    outcomes[status]++;
    bool has_arrived = arrival && !pyxfer_revoke(arrival);
    CHECK(status || !arrival || has_arrived);
    /* TSan cannot follow the order through a ring, which each end maps at an address of its own. */
    pyxfer_engine_counters(engines[to], &(pyxfer_counters){.size = sizeof(pyxfer_counters)});
    if ((!status || has_arrived) && destination->bytes)
        CHECK(reversal_has_arrived(shape, content, destination->bytes));
    if (local.bytes)
        memset(local.bytes, 0, size); /* final means finished */
    if (remote.bytes && arrival)
        memset(remote.bytes, 0, size);
    pyxfer_peer_free(own);
    pyxfer_transfer_free(transfer);
    pyxfer_transfer_free(arrival);
    buffer_free(&local);
    buffer_free(&remote);
}

static void *work(void *argument)
{
    seed = (unsigned)(uintptr_t)argument;
    for (struct reversal shape; !stopping;)
        transfer_once(&shape);
    return NULL;
}

static void run_round(const char *transports)
{
    for (int i = 0; i < ENGINES; i++)
        CHECK(!pyxfer_engine_open((const char *[]){"name", names[i], "transports", transports,
                                                   "workers", i ? "4" : "1", "log", "queue",
                                                   "log_level", "debug", NULL},
                                  &engines[i]));
    for (int i = 0; i < ENGINES; i++)
        for (int k = 0; k < ENGINES; k++)
            CHECK(
                !pyxfer_connect(engines[i], pyxfer_engine_address(engines[k]), NULL, &peers[i][k]));
    pthread_t threads[THREADS];
    stopping = false;
    for (int i = 0; i < THREADS; i++)
        CHECK(!pthread_create(&threads[i], NULL, work, (void *)(uintptr_t)rand_r(&seed)));
    usleep(100000 + below(500000));
    pyxfer_engine_close(engines[below(ENGINES)]);
    stopping = true;
    for (int i = 0; i < THREADS; i++)
        pthread_join(threads[i], NULL);
    for (int i = 0; i < ENGINES; i++) {
        pyxfer_engine_free(engines[i]);
        for (int k = 0; k < ENGINES; k++)
            pyxfer_peer_free(peers[i][k]);
    }
}

int main(int count, char **arguments)
{
    CHECK(count == 2);
    pattern(0);
    int64_t end = clock_after(clock_now(), strtod(arguments[1], NULL));
    for (unsigned round = 0; round < 2 || clock_now() < end; round++) {
        alarm(120);
        run_round(round % 2 ? "tcp" : "shm");
    }
    for (unsigned status = 0; status < LENGTH(outcomes); status++)
        if (outcomes[status])
            printf("%s%s %u", status ? ", " : "", pyxfer_status_name(status), outcomes[status]);
    printf("\n");
    CHECK(outcomes[PYXFER_OK]);
}
