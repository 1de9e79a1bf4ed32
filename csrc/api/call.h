/* What every exported function does on its way in and out. */
#pragma once

#include "engine/engine.h"

/* This thread's error, which pyxfer_last_error() shows. Pass it only to what sets it on failure
 * alone; for the rest, use a local one and call_result(). */
struct error *call_error(void);
pyxfer_status call_result(pyxfer_status status, const struct error *error);

pyxfer_status call_invalid(const char *what);
pyxfer_status call_check_wait(double seconds);
/* NULL stands for the empty name. */
pyxfer_status call_check_name(const char *name);

/* Whether the engine belongs to the process that this one was forked from. Its threads are not
 * here, and its locks may be held for ever, so nothing of it may be touched. */
bool call_is_inherited(const pyxfer_engine *engine);

static inline bool call_is_refused(const pyxfer_engine *engine)
{
    return !engine || call_is_inherited(engine);
}

pyxfer_status call_refuse(const pyxfer_engine *engine);

static inline pyxfer_engine *call_engine_of_peer(const pyxfer_peer *peer)
{
    return peer ? CONTAINER_OF(peer_context(peer), pyxfer_engine, context) : NULL;
}

/* For structs that start with their size: the caller's may be shorter or longer than ours. */
size_t call_struct_size(const void *theirs); /* 0 if it is not set */
pyxfer_status call_read_struct(void *ours, size_t size, const void *theirs, const char *name);
pyxfer_status call_write_struct(void *theirs, const void *ours, size_t size);

/* Checks the engine, and the argument that a call cannot do without. */
#define CALL_REQUIRE(engine, argument)                                                             \
    do {                                                                                           \
        if (call_is_refused(engine))                                                               \
            return call_refuse(engine);                                                            \
        if (!(argument))                                                                           \
            return call_invalid(#argument " is NULL");                                             \
    } while (0)

pyxfer_status call_describe_region(const struct region *region, const struct location *location,
                                   pyxfer_region_info *info);
