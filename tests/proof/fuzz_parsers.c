/* What people type (settings, addresses, device lists, GIDs, the priority matrix), and what a
 * peer's transports say (offers, a region's keys, connection info). The first byte chooses the
 * parser.
 *
 * run.py gives it the stand-ins for libibverbs and the CUDA driver, so that every transport opens.
 * Nothing here connects, resolves a name or opens a path from the input.
 */
#include "check.h"
#include "input.h"

#include "base/address.h"
#include "topology/topology.h"
#include "transport/transport.h"

#include <dlfcn.h>

static struct transport *transports[MAX_TRANSPORTS];
static struct memory memory;
static struct topology host;

int LLVMFuzzerInitialize(void)
{
    CHECK(getenv("VERBS_DOUBLE_SYSFS") && getenv("CUDA_DOUBLE_PCI"));
    int (*start_cuda)(unsigned) = dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuInit");
    CHECK(start_cuda && !start_cuda(0));
    static struct settings settings;
    static struct log log;
    static char bytes[4096];
    struct error error;
    CHECK(!settings_load(&settings, (const char *[]){"interfaces", "lo", NULL}, &error));
    CHECK(!topology_read(&host, &settings, &error));
    log_init(&log, LOG_ERROR, true);
    memory = (struct memory){
        .address = bytes, .length = sizeof bytes, .access = READ_WRITE, .location = HOST_LOCATION};
    struct transport_context context = {&settings, &log, devices_open(&settings, &log), 0, 4};
    for (; context.transport_index < MAX_TRANSPORTS; context.transport_index++) {
        const struct transport_ops *ops = transport_table[context.transport_index];
        CHECK(!ops->open(&context, &transports[context.transport_index], &error));
        CHECK(!ops->register_memory ||
              !ops->register_memory(transports[context.transport_index], &memory, &error));
    }
    return 0;
}

/* Whatever the text, a report holds no control character that could end a string or a line. */
static void check_json(struct json *json)
{
    char *text = json_finish(json);
    for (const char *at = text; *at; at++)
        CHECK((unsigned char)*at >= ' ');
    free(text);
}

static void parse_setting(const char *name, const char *value)
{
    struct settings settings;
    struct json json = {0};
    if (!settings_load(&settings, (const char *[]){name, value, NULL}, &(struct error){0}))
        settings_report(&settings, &json);
    json_text(&json, name, value);
    check_json(&json);
    settings_free(&settings);
}

static void parse_address(const char *text, bool needs_port)
{
    struct endpoint first, second;
    struct error error;
    char formatted[MAX_ADDRESS_TEXT];
    if (endpoint_parse(text, needs_port, &first, &error))
        return;
    endpoint_format(&first, formatted);
    CHECK(!endpoint_parse(formatted, needs_port, &second, &error));
    CHECK(!strcmp(first.host, second.host) && first.port == second.port);
    address_of_numeric(&first, &(struct sockaddr_storage){0});
}

static void parse_choice(pyxfer_status (*parse)(struct topology *, const char *, struct error *),
                         const char *text)
{
    struct topology topology = host;
    size_t size = host.nic_count * sizeof *host.nics;
    topology.nics = memcpy(malloc(size), host.nics, size);
    if (!parse(&topology, text, &(struct error){0})) {
        struct json json = {0};
        topology_report(&topology, &json);
        check_json(&json);
    }
    free(topology.nics);
    free(topology.preferences);
}

/* Changes a genuine blob in a few places, and perhaps its end. The result is exactly its size, so
 * that reading one byte too many shows. */
static struct bytes distort(struct writer *blob, struct reader *in)
{
    for (unsigned count = choose(in, 8); count && blob->length; count--) {
        size_t at = choose(in, 1024) % blob->length;
        blob->data[at] = get_u8(in);
    }
    if (choose(in, 2)) {
        blob->length = choose(in, 1024) % (blob->length + 1);
        struct bytes tail = choose_bytes(in, 1024);
        put_raw(blob, tail.data, tail.length);
    }
    blob->data = realloc(blob->data, blob->capacity = MAX(blob->length, 1));
    return writer_bytes(blob);
}

static void weigh_paths(struct transport *transport, const struct plan *plan, struct reader *in)
{
    struct writer keys = {0};
    if (transport->ops->pack_keys)
        transport->ops->pack_keys(transport, &memory, &keys);
    struct remote_memory remote = {.length = memory.length, .location = HOST_LOCATION};
    if (choose(in, 2)) {
        remote.length = get_u64(in) | 1;
        get_raw(in, &remote.location, offsetof(struct location, pci));
    }
    remote.keys[transport->context.transport_index] = distort(&keys, in);
    CHECK(plan->count <= MAX_PATHS);
    for (size_t i = 0; i < plan->count; i++) {
        const struct path *path = &plan->paths[i];
        CHECK(path->local_end < MAX_ENDS && path->remote_end < MAX_ENDS && path->choices);
        CHECK(transport->ops->cost(transport, plan, i, &memory, &remote) <= COST_IMPOSSIBLE);
    }
    writer_free(&keys);
}

static void write_info(struct transport *transport, const struct plan *plan, struct reader *in)
{
    struct connection *reached = NULL, *answered = NULL;
    struct writer blob = {0};
    struct error error;
    if (transport->ops->connect(transport, plan, 0, choose(in, 8), &reached, &error))
        return;
    int progress = INFO_PENDING;
    while ((progress = reached->ops->write_info(reached, &blob)) == INFO_PENDING)
        sched_yield();
    if (progress == INFO_WRITTEN) {
        struct bytes bytes = distort(&blob, in);
        if (choose(in, 2))
            reached->ops->read_info(reached, bytes);
        else if (!transport->ops->answer(transport, bytes, &answered, &error))
            answered->ops->close(answered);
    }
    reached->ops->close(reached);
    writer_free(&blob);
}

static void parse_offer(struct transport *transport, struct reader *in)
{
    struct writer offer = {0};
    transport->ops->offer(transport, &offer);
    struct sockaddr_storage reached = {.ss_family = AF_INET};
    struct plan *plan = NULL;
    if (!transport->ops->plan(transport, distort(&offer, in), &reached, &plan,
                              &(struct error){0})) {
        plan->peer_features = choose(in, 2) ? ALL_FEATURES : 0;
        weigh_paths(transport, plan, in);
        /* Only the stand-in's NICs answer connection info, and they reach no network. */
        if (transport->ops->answer && choose(in, 8) == 1)
            write_info(transport, plan, in);
        transport->ops->forget(plan);
    }
    writer_free(&offer);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static const char *const samples[][2] = {
        {"listen", "[fe80::1%lo]:80"},
        {"advertise", " 10.0.0.5:7000"},
        {"devices", "^mlx5_1:1, mlx5_bond,mlx5_2"},
        {"gids", "mlx5_0=3, mlx5_1=10.0.0.1, 1"},
        {"nic_matrix",
         "{\"cpu:0\": [[\"mlx5_0\", \"mlx5_1\"], []],\n\"cuda:1\": [[], [\"mlx5_2\"]]}"},
        {"timeout", "1.5e-3"},
        {"workers", "0x10"},
        {"probe_all", "Yes"},
        {"log_level", "debug"},
        {"name", "pr\xc3\xa9-\xf0\x9f\x99\x82\"\\"},
    };
    struct reader in = reader_of((struct bytes){data, size});
    unsigned parser = choose(&in, MAX_TRANSPORTS + LENGTH(samples));
    if (parser < MAX_TRANSPORTS) {
        parse_offer(transports[parser], &in);
        return 0;
    }
    parser -= MAX_TRANSPORTS;
    struct writer sample = {0};
    put_raw(&sample, samples[parser][1], strlen(samples[parser][1]));
    struct bytes bytes = distort(&sample, &in);
    char *text = strndup((const char *)bytes.data, bytes.length);
    if (parser < 2)
        parse_address(text, parser);
    else if (parser == 2)
        parse_choice(topology_parse_devices, text);
    else if (parser == 3)
        parse_choice(topology_parse_gids, text);
    else if (parser == 4)
        parse_choice(topology_parse_matrix, text);
    else
        parse_setting(choose(&in, 8) == 1 ? text : samples[parser][0], text);
    free(text);
    writer_free(&sample);
    return 0;
}
