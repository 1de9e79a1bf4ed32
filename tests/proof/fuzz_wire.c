/* The frames and messages that a target and an initiator accept.
 *
 * The input is a script for two simulated engines. It makes real traffic, so it needs no corpus to
 * get past the handshake, and it changes or adds to the bytes in flight. Memory is poisoned as soon
 * as it is fenced. While no byte has been forged, each success must also have the right bytes, and
 * whatever was forged, every transfer must end by its deadline.
 */
#include "check.h"
#include "input.h"
#include "simulation.h"

#include "base/clock.h"

#include <sanitizer/asan_interface.h>

#define TIMEOUT 4
#define MOST_ACTIONS 48

struct job {
    struct reversal shape;
    bool writes, has_more;
    uint8_t *memory[2]; /* at the initiator, and at the target */
    pyxfer_region keys[2];
    pyxfer_transfer *transfer;
    uint64_t request; /* 0 for none */
    pyxfer_transfer *arrival;
    bool is_inspected[2];
};

static struct job jobs[2];
static pyxfer_peer *peer;
static bool is_forged;
static uint64_t last_request;
/* Regions of the target that no input may change. */
static uint8_t readable[64], private[64];

static size_t size_of(const struct job *job)
{
    return job->shape.count * job->shape.length;
}

static void inspect(struct job *job, int side)
{
    pyxfer_transfer *handle = side ? job->arrival : job->transfer;
    pyxfer_status status = handle ? pyxfer_wait(handle, 0) : PYXFER_PENDING;
    if (!job->transfer || job->is_inspected[side] || status == PYXFER_PENDING)
        return;
    job->is_inspected[side] = true;
    uint8_t *destination = job->memory[job->writes];
    if (!status && !is_forged) {
        bool was_poisoned = __asan_address_is_poisoned(destination);
        ASAN_UNPOISON_MEMORY_REGION(destination, size_of(job));
        CHECK(reversal_has_arrived(&job->shape, pattern(0), destination));
        if (was_poisoned)
            ASAN_POISON_MEMORY_REGION(destination, size_of(job));
    }
    if (!side || !is_forged)
        ASAN_POISON_MEMORY_REGION(job->memory[side], size_of(job));
}

static void inspect_all(void)
{
    for (size_t i = 0; i < 2 * LENGTH(jobs); i++)
        inspect(&jobs[i / 2], i % 2);
}

static void unregister(struct job *job, int side)
{
    if (!job->keys[side])
        return;
    CHECK(!pyxfer_unregister(simulation.engines[side], job->keys[side]));
    ASAN_POISON_MEMORY_REGION(job->memory[side], size_of(job));
    job->keys[side] = 0;
}

static void drop(struct job *job)
{
    pyxfer_transfer_free(job->transfer);
    pyxfer_transfer_free(job->arrival);
    for (int side = 0; side < 2; side++) {
        unregister(job, side);
        free(job->memory[side]);
        job->memory[side] = NULL;
    }
    job->transfer = job->arrival = NULL;
    job->request = job->is_inspected[0] = job->is_inspected[1] = 0;
}

static void expect(struct job *job)
{
    if (job->request && !job->arrival)
        CHECK(!pyxfer_expect(simulation.engines[1], job->request, 1, TIMEOUT, &job->arrival));
}

static void start(struct job *job, struct reader *in)
{
    drop(job);
    unsigned how = choose(in, 256);
    job->writes = how & 1;
    bool is_many = (how & 6) == 6; /* enough pieces for a second slice */
    job->shape.count = 1 + choose(in, is_many ? 2100 : 8);
    job->shape.length = 1 + choose(in, is_many ? 4 : how & 4 ? 65536 : 64);
    for (int side = 0; side < 2; side++) {
        job->memory[side] = calloc(1, size_of(job));
        if (side != job->writes)
            memcpy(job->memory[side], pattern(0), size_of(job));
        CHECK(!pyxfer_register(simulation.engines[side], job->memory[side], size_of(job), NULL,
                               READ_WRITE, &job->keys[side]));
    }
    job->request = how & 8 ? ++last_request : 0;
    job->has_more = job->request && how & 16;
    pyxfer_transfer_options options = {
        .size = sizeof options,
        .flags = job->request ? PYXFER_HAS_REQUEST | (job->has_more ? PYXFER_MORE : 0) : 0,
        .timeout = TIMEOUT,
        .request = job->request,
        .notification = how & 32 ? "done" : NULL,
        .notification_length = 4,
    };
    CHECK(!reversal_submit(&job->shape, how & 64, peer, job->writes, job->keys[0], job->keys[1],
                           &options, &job->transfer));
    if (how & 128)
        expect(job);
}

/* The last part of a request, after one that promised more. */
static void conclude(struct job *job)
{
    static pyxfer_transfer *last;
    pyxfer_transfer_free(last);
    last = NULL;
    if (!job)
        return;
    job->has_more = false;
    CHECK(!pyxfer_notify(peer,
                         &(pyxfer_transfer_options){.size = sizeof(pyxfer_transfer_options),
                                                    .flags = PYXFER_HAS_REQUEST,
                                                    .timeout = TIMEOUT,
                                                    .request = job->request},
                         &last));
}

/* The numbers that mean something are hard to guess, so offer them. */
static uint64_t choose_number(struct reader *in)
{
    unsigned kind = choose(in, 4);
    if (kind < 2)
        return simulation.engines[kind]->context.last_serial - choose(in, 24);
    return kind == 2 ? choose(in, 256) : get_u64(in);
}

static void put_members(struct writer *out, struct reader *in)
{
    for (unsigned count = choose(in, 16); count; count--) {
        unsigned kind = choose(in, 4);
        struct bytes bytes = kind < 2 ? choose_bytes(in, 64) : (struct bytes){0};
        if (kind == 0)
            put_raw(out, bytes.data, bytes.length);
        else if (kind == 1)
            put_bytes(out, bytes);
        else if (kind == 2)
            put_u32(out, choose(in, 256));
        else
            put_u64(out, choose_number(in));
    }
}

static void forge(struct plug *plug, struct reader *in)
{
    /* A forged slice need not name a grant, so only unregistering fences it. */
    for (struct job *job = jobs; !is_forged && job < jobs + LENGTH(jobs); job++)
        if (job->keys[1])
            ASAN_UNPOISON_MEMORY_REGION(job->memory[1], size_of(job));
    is_forged = true;
    struct writer *unread = &plug->unread;
    struct session *sender = plug->other->session;
    unsigned how = choose(in, 4);
    if (how == 0 && unread->length) {
        size_t at = choose(in, 1024) % unread->length;
        struct bytes mask = choose_bytes(in, 8);
        for (size_t i = 0; i < MIN(mask.length, unread->length - at); i++)
            unread->data[at + i] ^= mask.data[i];
    } else if (how == 1 && sender) {
        /* In its place in the sender's stream of messages, or it would get no further. */
        domain_lock(sender->domain);
        put_members(session_begin(sender, choose(in, 16)), in);
        session_send(sender);
        domain_unlock(sender->domain);
    } else if (how == 2) {
        enum frame_type type = choose(in, 14);
        size_t frame = frame_begin(unread, type, choose(in, 4));
        put_members(unread, in);
        frame_end(unread, frame);
    } else {
        put_members(unread, in);
    }
}

static void meddle(unsigned action, struct reader *in)
{
    if (!simulation.plug_count)
        return;
    struct plug *plug =
        &simulation.plugs[simulation.plug_count - 1 - choose(in, (unsigned)simulation.plug_count)];
    if (action == 0)
        plug->is_stuck = !plug->is_stuck;
    else if (action == 1)
        plug->is_closed = true; /* what is on its way still arrives, however late */
    else
        forge(plug, in);
}

static void report(pyxfer_engine *engine)
{
    char *json = NULL;
    CHECK(!pyxfer_engine_report(engine, &json));
    pyxfer_free(json);
    pyxfer_peer_next_region(peer, 0, &(pyxfer_region_info){.size = sizeof(pyxfer_region_info)});
    for (pyxfer_notification *taken; !pyxfer_next_notification(engine, 0, &taken);) {
        CHECK(is_forged || (taken->length == 4 && !memcmp(taken->data, "done", 4)));
        pyxfer_free(taken);
    }
}

static void act(struct reader *in)
{
    unsigned code = choose(in, 256), action = code % 16, side = code >> 4 & 1;
    struct job *job = &jobs[code >> 5 & 1];
    pyxfer_engine *engine = simulation.engines[side];
    if (action == 0)
        simulation_step(engine);
    else if (action == 1)
        simulation_run(32);
    else if (action == 2 || !job->transfer)
        start(job, in);
    else if (action == 3)
        expect(job);
    else if (action == 4 && job->has_more)
        conclude(job);
    else if (action == 5 && side)
        pyxfer_revoke(job->arrival);
    else if (action == 5)
        pyxfer_cancel(job->transfer);
    else if (action == 6)
        unregister(job, (int)side);
    else if (action == 7)
        pyxfer_disconnect(engine, side ? "initiator" : "target");
    else if (action == 8)
        for (unsigned ticks = choose(in, 48); ticks; ticks--) {
            simulation_pass_time(250 * MILLISECOND);
            simulation_run(side * 2);
        }
    else if (action == 9)
        report(engine);
    else if (action >= 10)
        meddle(action - 10, in);
    inspect_all();
    simulation_run(code >> 6);
    inspect_all();
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct reader in = reader_of((struct bytes){data, size});
    unsigned setup = choose(&in, 256);
    simulation_open((size_t)64 << 2 * (setup & 7), setup & 8 ? "3" : "1");
    pyxfer_engine *target = simulation.engines[1];
    pyxfer_region key = is_forged = last_request = 0;
    CHECK(!pyxfer_register(target, readable, sizeof readable, "kv", PYXFER_REMOTE_READ, &key));
    CHECK(!pyxfer_register(target, private, sizeof private, NULL, 0, &key));
    ASAN_POISON_MEMORY_REGION(private, sizeof private);
    CHECK(!pyxfer_connect(simulation.engines[0], "127.0.0.1:1", NULL, &peer));
    simulation_run(setup >> 4);

    for (int count = 0; count < MOST_ACTIONS && in.rest.length && !in.failed; count++)
        act(&in);
    simulation_run(32);
    simulation_pass_time(TIMEOUT * SECOND);
    inspect_all();
    for (struct job *job = jobs; job < jobs + LENGTH(jobs); job++) {
        CHECK(pyxfer_wait(job->transfer, 0) != PYXFER_PENDING);
        CHECK(pyxfer_wait(job->arrival, 0) != PYXFER_PENDING);
        drop(job);
    }
    conclude(NULL);
    pyxfer_peer_free(peer);
    simulation_close();
    CHECK(!memcmp(readable, (uint8_t[sizeof readable]){0}, sizeof readable));
    return 0;
}
