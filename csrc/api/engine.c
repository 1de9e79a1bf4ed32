/* The exported functions on engines and their regions. */
#include "api/call.h"
#include "engine/registry.h"
#include "engine/report.h"
#include "memory/file/file.h"

pyxfer_status pyxfer_engine_open(const char *const *settings, pyxfer_engine **engine)
{
    struct error error;
    return engine ? call_result(engine_open(settings, engine, &error), &error)
                  : call_invalid("engine is NULL");
}

pyxfer_status pyxfer_engine_close(pyxfer_engine *engine)
{
    if (call_is_refused(engine))
        return call_refuse(engine);
    engine_close(engine);
    return call_result(engine->still_mapped.status, &engine->still_mapped);
}

void pyxfer_engine_free(pyxfer_engine *engine)
{
    if (!call_is_refused(engine)) {
        engine_close(engine);
        engine_release(engine);
    }
}

const char *pyxfer_engine_address(const pyxfer_engine *engine)
{
    return engine ? engine->context.address : "";
}

const char *pyxfer_engine_local_address(const pyxfer_engine *engine)
{
    return engine ? engine->context.local_address : "";
}

const char *pyxfer_engine_name(const pyxfer_engine *engine)
{
    return engine ? engine->context.name : "";
}

static pyxfer_status check_access(uint32_t access)
{
    if (access & ~(uint32_t)(PYXFER_REMOTE_READ | PYXFER_REMOTE_WRITE | PYXFER_READ_ONLY |
                             PYXFER_MAY_OVERLAP))
        return call_invalid("access has bits that this release does not know");
    if (access & PYXFER_READ_ONLY && access & PYXFER_REMOTE_WRITE)
        return call_invalid("read-only memory cannot be writable by peers");
    return PYXFER_OK;
}

pyxfer_status pyxfer_register(pyxfer_engine *engine, void *address, uint64_t length,
                              const char *name, uint32_t access, pyxfer_region *region)
{
    CALL_REQUIRE(engine, region);
    if (!address || !length || length >= UINT64_MAX - (uintptr_t)address)
        return call_invalid("a region needs an address and at least one byte, and cannot wrap");
    if (check_access(access))
        return PYXFER_INVALID;
    if (call_check_name(name))
        return PYXFER_LIMIT;
    struct error error;
    return call_result(
        registry_add(engine, address, length, name ? name : "", access, region, &error), &error);
}

pyxfer_status pyxfer_register_file(pyxfer_engine *engine, const pyxfer_file *file, const char *name,
                                   uint32_t access, pyxfer_region *region)
{
    CALL_REQUIRE(engine, region);
    pyxfer_file ours;
    if (call_read_struct(&ours, sizeof ours, file, "file") || check_access(access))
        return PYXFER_INVALID;
    if (ours.flags & ~(uint32_t)(PYXFER_DIRECT_IO | PYXFER_DURABLE | PYXFER_BORROW_FD))
        return call_invalid("the file's flags have bits that this release does not know");
    if (ours.length > MAX_FILE_BYTES)
        return error_set(call_error(), PYXFER_LIMIT, "a file's region has at most 2^56 bytes");
    if (call_check_name(name))
        return PYXFER_LIMIT;
    access &= ~(uint32_t)PYXFER_MAY_OVERLAP;
    struct error error;
    return call_result(registry_add_file(engine, &ours, name ? name : "", access, region, &error),
                       &error);
}

pyxfer_status pyxfer_unregister(pyxfer_engine *engine, pyxfer_region region)
{
    return call_is_refused(engine) ? call_refuse(engine)
                                   : registry_remove(engine, region, call_error());
}

pyxfer_status pyxfer_region_describe(pyxfer_engine *engine, pyxfer_region region,
                                     pyxfer_region_info *info)
{
    CALL_REQUIRE(engine, info);
    if (context_check_open(&engine->context, call_error()))
        return PYXFER_CLOSED;
    struct region *found =
        region ? context_find_region(&engine->context, &(struct region_query){.key = region})
               : NULL;
    pyxfer_status status = found ? call_describe_region(found, &found->local.location, info)
                                 : error_set(call_error(), PYXFER_STALE,
                                             "the region is not registered with this engine");
    region_release(found);
    return status;
}

pyxfer_status pyxfer_accept_all_notifications(pyxfer_engine *engine)
{
    CALL_REQUIRE(engine, engine);
    notifications_accept_all(&engine->context.notifications, &engine->context.log);
    return PYXFER_OK;
}

pyxfer_status pyxfer_next_notification(pyxfer_engine *engine, double timeout,
                                       pyxfer_notification **notification)
{
    CALL_REQUIRE(engine, notification);
    if (call_check_wait(timeout))
        return PYXFER_INVALID;
    return notifications_take(&engine->context.notifications, clock_after(clock_now(), timeout),
                              notification, call_error());
}

pyxfer_status pyxfer_event_fd(pyxfer_engine *engine, pyxfer_queue queue, int *fd)
{
    CALL_REQUIRE(engine, fd);
    if (queue == PYXFER_LOG_RECORDS)
        return log_fd(&engine->context.log, fd, call_error());
    if (queue == PYXFER_COMPLETIONS)
        return completions_fd(&engine->context.completions, fd, call_error());
    if (queue == PYXFER_NOTIFICATIONS)
        return notifications_fd(&engine->context.notifications, fd, call_error());
    return call_invalid("there is no such queue");
}

pyxfer_status pyxfer_next_completion(pyxfer_engine *engine, uint64_t *tag)
{
    CALL_REQUIRE(engine, tag);
    return completions_take(&engine->context.completions, tag, call_error());
}

pyxfer_status pyxfer_next_log(pyxfer_engine *engine, pyxfer_log_record *record)
{
    CALL_REQUIRE(engine, record);
    pyxfer_log_record ours;
    pyxfer_status status = log_take(&engine->context.log, &ours);
    if (status == PYXFER_CLOSED)
        return error_engine_closed(call_error());
    return status ? status : call_write_struct(record, &ours, sizeof ours);
}

pyxfer_status pyxfer_engine_counters(pyxfer_engine *engine, pyxfer_counters *counters)
{
    CALL_REQUIRE(engine, counters);
    pyxfer_counters ours = report_counters(engine);
    return call_write_struct(counters, &ours, sizeof ours);
}

static pyxfer_status hand_over(struct json *report, char **json)
{
    char *text = json_finish(report);
    if (!text)
        return error_no_memory(call_error());
    *json = text;
    return PYXFER_OK;
}

pyxfer_status pyxfer_engine_report(pyxfer_engine *engine, char **json)
{
    CALL_REQUIRE(engine, json);
    struct json report = {0};
    pyxfer_status status = report_engine(engine, &report, call_error());
    return status ? status : hand_over(&report, json);
}

pyxfer_status pyxfer_survey(const char *const *settings, char **json)
{
    if (!json)
        return call_invalid("json is NULL");
    struct settings loaded;
    struct json report = {0};
    pyxfer_status status = settings_load(&loaded, settings, call_error());
    if (!status)
        report_host(&loaded, &report);
    settings_free(&loaded);
    return status ? status : hand_over(&report, json);
}
