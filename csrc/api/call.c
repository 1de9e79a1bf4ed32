#include "api/call.h"

#include "base/process.h"
#include "base/text.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#define MAX_STRUCT_SIZE (64 * KIB)

static _Thread_local struct error last_error;

struct error *call_error(void)
{
    return &last_error;
}

pyxfer_status call_result(pyxfer_status status, const struct error *error)
{
    if (status != PYXFER_OK && status != PYXFER_PENDING)
        last_error = *error;
    return status;
}

pyxfer_status call_invalid(const char *what)
{
    error_set(&last_error, PYXFER_INVALID, "%s", what);
    return PYXFER_INVALID;
}

pyxfer_status call_check_wait(double seconds)
{
    return isnan(seconds) ? call_invalid("the time to wait is not a number") : PYXFER_OK;
}

pyxfer_status call_check_name(const char *name)
{
    if (name && strnlen(name, NAME_SIZE) == NAME_SIZE)
        return error_set(&last_error, PYXFER_LIMIT, "a name has at most %d bytes", PYXFER_MAX_NAME);
    return PYXFER_OK;
}

bool call_is_inherited(const pyxfer_engine *engine)
{
    return engine->epoch != process_epoch();
}

pyxfer_status call_refuse(const pyxfer_engine *engine)
{
    if (!engine)
        return call_invalid("a handle is NULL");
    return error_set(&last_error, PYXFER_CLOSED,
                     "the engine belongs to the parent process; open a new one after a fork");
}

size_t call_struct_size(const void *theirs)
{
    size_t size = theirs ? *(const size_t *)theirs : 0;
    return size > sizeof size && size <= MAX_STRUCT_SIZE ? size : 0;
}

pyxfer_status call_read_struct(void *ours, size_t size, const void *theirs, const char *name)
{
    size_t given = call_struct_size(theirs);
    if (!given)
        return error_set(&last_error, PYXFER_INVALID, "the %s is NULL, or its size is not set",
                         name);
    for (size_t at = size; at < given; at++)
        if (((const char *)theirs)[at])
            return error_set(&last_error, PYXFER_INVALID,
                             "the %s has members set that pyxfer %s does not know", name,
                             PYXFER_VERSION);
    memset(ours, 0, size);
    memcpy(ours, theirs, MIN(size, given));
    return PYXFER_OK;
}

pyxfer_status call_write_struct(void *theirs, const void *ours, size_t size)
{
    size_t given = call_struct_size(theirs), head = sizeof(size_t);
    if (!given)
        return call_invalid("the struct to fill is NULL, or its size is not set");
    memset((char *)theirs + head, 0, given - head);
    memcpy((char *)theirs + head, (const char *)ours + head, MIN(size, given) - head);
    return PYXFER_OK;
}

const char *pyxfer_version(void)
{
    return PYXFER_VERSION;
}

const char *pyxfer_status_name(pyxfer_status status)
{
    return status_name(status);
}

const char *pyxfer_last_error(void)
{
    return last_error.message;
}

void pyxfer_free(void *memory)
{
    free(memory);
}

pyxfer_status call_describe_region(const struct region *region, const struct location *location,
                                   pyxfer_region_info *info)
{
    pyxfer_region_info ours = {.key = region->key,
                               .address = region->address,
                               .length = region->length,
                               .access = region->access,
                               .memory = location_memory(location)};
    text_copy(ours.name, sizeof ours.name, region->name);
    return call_write_struct(info, &ours, sizeof ours);
}
