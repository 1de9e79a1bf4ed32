/* Runs one scenario again and again, each time with another allocation or system call failing.
 * A step must succeed with the right bytes, or give an error and then work once the fault is gone.
 * Afterwards no memory, descriptor, mapping or thread may be left.
 *
 *     failures TRANSPORTS REPEATS once|persist
 */
#include "check.h"
#include "injection.h"

#include "base/clock.h"
#include "base/util.h"

#include <dirent.h>
#include <sanitizer/allocator_interface.h>
#include <sanitizer/lsan_interface.h>
#include <signal.h>
#include <unistd.h>

#define BYTES (640 * KIB) /* more than a slice, and than a ring */
#define MARGIN 64

enum { INITIATOR, TARGET };

static const char *transports;
static pyxfer_engine *engines[2];
static pyxfer_region keys[2];
static pyxfer_peer *peer;
static uint8_t memory[2][MARGIN + BYTES + MARGIN];
static int file_fd;
static unsigned serial;
static bool is_healed;

/* Short while a fault may make us wait for it. */
static double patience(void)
{
    return is_healed ? 10 : 0.15;
}

static pyxfer_status open_engine(int which)
{
    /* clang-format off */
    const char *settings[] = {
        "name", which ? "target" : "initiator", "interfaces", which ? "lo" : "",
        "transports", transports, "secret", "sesame", "workers", "2",
        "timeout", "0.1", "peer_timeout", "0.6", "log", "queue", "log_level", "debug", NULL};
    /* clang-format on */
    return pyxfer_engine_open(settings, &engines[which]);
}

static pyxfer_status register_memory(int which)
{
    return pyxfer_register(engines[which], memory[which] + MARGIN, BYTES, "kv", READ_WRITE,
                           &keys[which]);
}

static pyxfer_status connect_peer(int by_name)
{
    char address[64];
    snprintf(address, sizeof address, "%s%s", by_name ? "localhost" : "127.0.0.1",
             strchr(pyxfer_engine_address(engines[TARGET]), ':'));
    pyxfer_peer_free(peer);
    peer = NULL;
    return pyxfer_connect(engines[INITIATOR], address, "target", &peer);
}

static pyxfer_status finish(pyxfer_status status, pyxfer_transfer *transfer)
{
    if (!status)
        CHECK((status = pyxfer_wait(transfer, 30)) != PYXFER_PENDING);
    pyxfer_transfer_free(transfer);
    return status;
}

static pyxfer_status notify(int unused)
{
    (void)unused;
    unsigned number = ++serial, heard = 0;
    pyxfer_transfer_options options = {.size = sizeof options,
                                       .timeout = patience(),
                                       .notification = &number,
                                       .notification_length = sizeof number};
    pyxfer_transfer *transfer = NULL;
    pyxfer_status status = pyxfer_notify(peer, &options, &transfer);
    status = finish(status, transfer);
    for (pyxfer_notification *taken; !pyxfer_next_notification(engines[TARGET], 0, &taken);) {
        CHECK(!strcmp(taken->sender, "initiator"));
        heard += !memcmp(taken->data, &number, sizeof number);
        pyxfer_free(taken);
    }
    CHECK(heard == 1 || (status && !heard));
    return status;
}

enum { WRITES = 1, GRID = 2, GRANTED = 4, LARGE = 8, UNREGISTERED = 16 };

static pyxfer_status move_strays(pyxfer_transfer_options *options, pyxfer_transfer **transfer)
{
    options->flags |= PYXFER_ALLOW_UNREGISTERED;
    return pyxfer_submit(peer, PYXFER_WRITE, 0, (uintptr_t)pattern(serial), 0,
                         (uintptr_t)memory[TARGET] + MARGIN, BYTES, options, transfer);
}

static pyxfer_status move(int how)
{
    static struct reversal shape;
    shape.count = how & UNREGISTERED ? 1 : how & LARGE ? 16 : 160;
    shape.length = how & (LARGE | UNREGISTERED) ? BYTES / shape.count : 100;
    const uint8_t *content = pattern(++serial);
    uint8_t *destination = memory[how & WRITES ? TARGET : INITIATOR] + MARGIN;
    memcpy(memory[how & WRITES ? INITIATOR : TARGET] + MARGIN, content, shape.count * shape.length);
    pyxfer_transfer_options options = {.size = sizeof options,
                                       .flags = how & GRANTED ? PYXFER_HAS_REQUEST : 0,
                                       .timeout = patience(),
                                       .request = serial};
    pyxfer_transfer *transfer = NULL, *arrival = NULL;
    pyxfer_status status =
        how & GRANTED ? pyxfer_expect(engines[TARGET], serial, 1, 30, &arrival) : PYXFER_OK;
    if (!status)
        status = how & UNREGISTERED ? move_strays(&options, &transfer)
                                    : reversal_submit(&shape, how & GRID, peer, how & WRITES,
                                                      keys[0], keys[1], &options, &transfer);
    status = finish(status, transfer);
    bool has_arrived = arrival && !pyxfer_revoke(arrival);
    pyxfer_transfer_free(arrival);
    CHECK(status || !arrival || has_arrived);
    CHECK((status && !has_arrived) || reversal_has_arrived(&shape, content, destination));
    if (status)
        pyxfer_disconnect(engines[TARGET], "initiator"); /* a failed write may go on landing */
    return status;
}

/* The initiator's memory goes to a file of that engine, and comes back. */
static pyxfer_status move_through_file(int which)
{
    static struct reversal shape = {.count = 16, .length = BYTES / 16};
    pyxfer_file file = {.size = sizeof file, .fd = file_fd, .length = BYTES};
    pyxfer_transfer_options options = {.size = sizeof options, .timeout = patience()};
    const uint8_t *content = pattern(++serial);
    uint8_t *ours = memcpy(memory[INITIATOR] + MARGIN, content, BYTES);
    pyxfer_region key = 0;
    pyxfer_peer *own = NULL;
    pyxfer_status status = pyxfer_register_file(engines[which], &file, NULL, READ_WRITE, &key);
    if (!status && which == INITIATOR)
        status = pyxfer_connect(engines[which], pyxfer_engine_address(engines[which]), NULL, &own);
    for (int writes = 1; writes >= 0 && !status; writes--) {
        pyxfer_transfer *transfer = NULL;
        if (!writes)
            memset(ours, 0, BYTES);
        status = reversal_submit(&shape, false, own ? own : peer, writes, keys[INITIATOR], key,
                                 &options, &transfer);
        status = finish(status, transfer);
    }
    CHECK(status || !memcmp(ours, content, BYTES));
    pyxfer_peer_free(own);
    CHECK(!key || !pyxfer_unregister(engines[which], key));
    return status;
}

static pyxfer_status revoke_in_flight(int unused)
{
    (void)unused;
    pyxfer_transfer_options options = {.size = sizeof options,
                                       .flags = PYXFER_HAS_REQUEST | PYXFER_MORE,
                                       .timeout = patience(),
                                       .wait = patience(),
                                       .request = ++serial};
    pyxfer_transfer *transfer = NULL, *arrival = NULL;
    pyxfer_status status = pyxfer_expect(engines[TARGET], serial, 1, 30, &arrival);
    if (!status && !(status = pyxfer_notify(peer, &options, &transfer)))
        status = finish(status, transfer);
    options.wait = 0;
    transfer = NULL;
    if (!status)
        status =
            pyxfer_submit(peer, PYXFER_WRITE, keys[0], 0, keys[1], 0, BYTES, &options, &transfer);
    if (transfer)
        CHECK(!pyxfer_watch(transfer, 1));
    CHECK(!arrival || pyxfer_revoke(arrival) > PYXFER_PENDING);
    pyxfer_transfer_free(arrival);
    pyxfer_transfer_free(transfer);
    return status;
}

static pyxfer_status report(int which)
{
    char *json = NULL;
    pyxfer_status status =
        which > TARGET ? pyxfer_survey(NULL, &json) : pyxfer_engine_report(engines[which], &json);
    CHECK(status ? !json : json[0] == '{' && strstr(json, "\"settings\"") && strrchr(json, '}'));
    pyxfer_free(json);
    return status;
}

static pyxfer_status open_queue(int queue)
{
    return pyxfer_event_fd(engines[TARGET], queue, &(int){0});
}

/* A fence has no way to fail. */
static pyxfer_status unregister_memory(int which)
{
    CHECK(!pyxfer_unregister(engines[which], keys[which]));
    return PYXFER_OK;
}

static const struct step {
    pyxfer_status (*run)(int argument);
    int argument;
} steps[] = {
    {open_engine, INITIATOR},
    {open_engine, TARGET},
    {register_memory, INITIATOR},
    {register_memory, TARGET},
    {connect_peer, false},
    {move, WRITES},
    {open_queue, PYXFER_NOTIFICATIONS},
    {notify, 0},
    {move, LARGE},
    {move, WRITES | GRID | GRANTED | LARGE},
    {move, GRID | GRANTED},
    {move, WRITES | UNREGISTERED},
    {move_through_file, TARGET},
    {move_through_file, INITIATOR},
    {revoke_in_flight, 0},
    {unregister_memory, TARGET},
    {register_memory, TARGET},
    {report, INITIATOR},
    {report, TARGET},
    {report, TARGET + 1},
    {connect_peer, true},
    {notify, 0},
    {unregister_memory, INITIATOR},
};

/* Returns whether the fault showed as an error. */
static bool take(const struct step *step)
{
    pyxfer_status status = step->run(step->argument);
    if (!status)
        return false;
    CHECK(status > PYXFER_PENDING && status <= PYXFER_CLOSED && *pyxfer_last_error());
    /* Only a starved machine fails us with no fault, and only by time. */
    CHECK(injection_victim() || status == PYXFER_TIMED_OUT || status == PYXFER_PEER_LOST);
    injection_stop();
    is_healed = true;
    for (int64_t end = clock_now() + 20 * SECOND; step->run(step->argument); usleep(2000))
        CHECK(clock_now() < end);
    return true;
}

static bool run_scenario(void)
{
    bool showed = is_healed = false;
    for (size_t i = 0; i < LENGTH(steps); i++)
        showed |= take(&steps[i]);
    pyxfer_engine_free(engines[TARGET]);
    pyxfer_engine_free(engines[INITIATOR]);
    pyxfer_peer_free(peer);
    peer = NULL;
    injection_stop();
    static const uint8_t zeros[MARGIN];
    for (int which = 0; which < 2; which++)
        CHECK(!memcmp(memory[which], zeros, MARGIN) &&
              !memcmp(memory[which] + MARGIN + BYTES, zeros, MARGIN));
    return showed;
}

static size_t count_entries(const char *path)
{
    size_t count = 0;
    DIR *folder = opendir(path);
    while (readdir(folder))
        count++;
    closedir(folder);
    return count;
}

static bool maps_a_ring(void)
{
    char line[512];
    bool found = false;
    FILE *maps = fopen("/proc/self/maps", "r");
    while (fgets(line, sizeof line, maps))
        found |= strstr(line, "pyxfer-ring") != NULL;
    fclose(maps);
    return found;
}

static void check_for_leaks(size_t descriptors)
{
    static size_t allocated;
    /* A thread that looks a name up is not waited for. */
    for (int64_t end = clock_now() + 20 * SECOND; count_entries("/proc/self/task") > 3; usleep(100))
        CHECK(clock_now() < end);
    CHECK(count_entries("/proc/self/fd") == descriptors && !maps_a_ring());
    /* The full search is slow, and needed only if the total has changed. */
    if (allocated != __sanitizer_get_current_allocated_bytes())
        CHECK(!__lsan_do_recoverable_leak_check());
    allocated = __sanitizer_get_current_allocated_bytes();
}

static void report_and_die(int number)
{
    fprintf(stderr, "%s ", number == SIGALRM ? "a hang" : "stopped");
    injection_report();
    _exit(1);
}

int main(int count, char **arguments)
{
    CHECK(count == 4);
    transports = arguments[1];
    signal(SIGALRM, report_and_die);
    signal(SIGABRT, report_and_die);
    __sanitizer_set_death_callback(injection_report);
    CHECK((file_fd = fileno(tmpfile())) >= 0);
    size_t descriptors = count_entries("/proc/self/fd"), faults = 0, errors = 0;
    injection_reset((unsigned)atoi(arguments[2]), !strcmp(arguments[3], "persist"));
    /* Which calls are made depends on timing, so a run may miss some that the next one makes. */
    for (int clean_runs = 0; clean_runs < 3;) {
        alarm(120);
        injection_start();
        errors += run_scenario();
        check_for_leaks(descriptors);
        faults += injection_victim() != NULL;
        clean_runs = injection_victim() ? 0 : clean_runs + 1;
    }
    printf("%zu faults: %zu gave an error, and the rest were absorbed\n", faults, errors);
    CHECK(faults > 100 && errors);
}
