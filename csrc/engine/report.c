/* It holds one lock at a time, and briefly, so that it holds up no transfer. */
#include "engine/report.h"

#include "memory/file/disk.h"
#include "session/report.h"

pyxfer_counters report_counters(struct pyxfer_engine *engine)
{
    struct traffic traffic = nics_total(&engine->context.nics);
    pyxfer_counters counters = {.bytes_sent = traffic.bytes_sent,
                                .bytes_received = traffic.bytes_received,
                                .retries = traffic.retries,
                                .notifications = engine->context.notifications.received};
    initiator_count(engine->initiator, &counters);
    return counters;
}

static void write_counters(struct pyxfer_engine *engine, struct json *json)
{
    pyxfer_counters counters = report_counters(engine);
    json_begin_object(json, "counters");
    json_uint(json, "transfers", counters.transfers);
    json_uint(json, "errors", counters.errors);
    json_uint(json, "bytes_written", counters.bytes_written);
    json_uint(json, "bytes_read", counters.bytes_read);
    json_uint(json, "bytes_sent", counters.bytes_sent);
    json_uint(json, "bytes_received", counters.bytes_received);
    json_uint(json, "retries", counters.retries);
    json_uint(json, "notifications", counters.notifications);
    json_uint(json, "failures",
              initiator_failures(engine->initiator) + target_failures(engine->target));
    json_end_object(json);
}

static void write_transport(struct context *context, unsigned index, struct json *json)
{
    struct transport *transport = context->transports[index];
    json_begin_object(json, NULL);
    json_text(json, "name", transport_name(index));
    json_bool(json, "available", transport);
    json_text(json, "reason", transport ? "" : context->absences[index].message);
    nics_report_latency(&context->nics, index, json);
    if (transport && transport->ops->report)
        transport->ops->report(transport, json);
    json_end_object(json);
}

static void write_region(const struct context *context, const struct region *region,
                         struct json *json)
{
    json_begin_object(json, NULL);
    json_text(json, "name", region->name);
    json_uint(json, "address", region->address);
    json_uint(json, "length", region->length);
    json_text(json, "memory", memory_kind_name(&region->local.location));
    json_begin_object(json, "routes");
    for (unsigned index = 0; index < MAX_TRANSPORTS; index++) {
        struct transport *transport = context->transports[index];
        if (!transport)
            continue;
        const char *route = region->local.location.kind == PYXFER_HOST_MEMORY
                                ? "copied in place"
                                : "staged through pinned host memory";
        if (region->local.file)
            route = transport->ops->carries_device ? NULL : "staged through host memory";
        else if (transport->ops->explain)
            route = transport->ops->explain(transport, &region->local);
        if (route)
            json_text(json, transport_name(index), route);
    }
    json_end_object(json);
    json_end_object(json);
}

static void write_regions(struct context *context, struct json *json)
{
    json_begin_array(json, "regions");
    struct region_cursor from = {0};
    for (struct region *region; (region = context_next_region(context, from));) {
        /* Being its user keeps it registered with the transports. */
        if (use_count_acquire(&region->users)) {
            write_region(context, region, json);
            use_count_release(&region->users);
        }
        from = region_cursor(region);
        region_release(region);
    }
    json_end_array(json);
}

pyxfer_status report_engine(struct pyxfer_engine *engine, struct json *json, struct error *error)
{
    struct context *context = &engine->context;
    if (context_begin_call(context, error))
        return error->status;
    json_begin_object(json, NULL);
    json_text(json, "name", context->name);
    json_text(json, "address", context->address);
    json_text(json, "address_reason", context->address_reason);
    json_uint(json, "generation", context->generation);
    json_text(json, "version", PYXFER_VERSION);
    json_uint(json, "workers", context->loop.worker_count);
    settings_report(&context->settings, json);
    write_counters(engine, json);
    refusals_report(&context->refusals, json);
    json_begin_array(json, "transports");
    for (unsigned index = 0; index < MAX_TRANSPORTS; index++)
        write_transport(context, index, json);
    json_end_array(json);
    nics_report(&context->nics, json);
    json_begin_array(json, "peers");
    initiator_report(engine->initiator, json);
    target_report(engine->target, json);
    json_end_array(json);
    write_regions(context, json);
    initiator_report_transfers(engine->initiator, json);
    target_report_arrivals(engine->target, json);
    devices_report(context->devices, json);
    disk_report(context->disk, json);
    json_end_object(json);
    context_end_call(context);
    return PYXFER_OK;
}

void report_host(const struct settings *settings, struct json *json)
{
    json_begin_object(json, NULL);
    json_text(json, "version", PYXFER_VERSION);
    settings_report(settings, json);
    device_survey(json);
    for (unsigned index = 0; index < MAX_TRANSPORTS; index++)
        if (transport_table[index]->survey)
            transport_table[index]->survey(settings, json);
    json_end_object(json);
}
