#include "memory/device.h"

#include <stdlib.h>

#pragma GCC diagnostic ignored "-Wunused-parameter"

struct devices {
    struct log *log;
};

static pyxfer_status no_gpu(struct error *error)
{
    return error_set(error, PYXFER_DEVICE, "this process has not started CUDA");
}

struct devices *devices_open(const struct settings *settings, struct log *log)
{
    return calloc(1, sizeof(struct devices));
}

void devices_close(struct devices *devices)
{
    free(devices);
}

bool device_in_use(void)
{
    return false;
}

pyxfer_status device_locate(const void *address, uint64_t length, struct place *place,
                            struct error *error)
{
    return PYXFER_OK;
}

pyxfer_status device_prepare(struct devices *devices, const struct place *place,
                             struct error *error)
{
    return no_gpu(error);
}

pyxfer_status device_after(struct devices *devices, const struct place *place, bool is_event,
                           uint64_t handle, void (*ready)(void *, const struct error *),
                           void *argument, struct error *error)
{
    return no_gpu(error);
}

void device_admit_nics(const struct memory *memory)
{
}

pyxfer_status device_export_dmabuf(const struct place *place, const void *address, uint64_t length,
                                   int *fd, struct error *error)
{
    return no_gpu(error);
}

const char *device_allocator_remedy(const void *address)
{
    return NULL;
}

bool device_needs_flush(const struct place *place)
{
    return false;
}

pyxfer_status device_flush_remote_writes(struct devices *devices, struct error *error)
{
    return PYXFER_OK;
}

void device_survey(struct json *json)
{
    json_begin_object(json, "cuda");
    json_bool(json, "available", false);
    json_text(json, "reason", "this process has not started CUDA");
    json_begin_array(json, "gpus");
    json_end_array(json);
    json_end_object(json);
}
