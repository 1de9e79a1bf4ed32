/* libibverbs, loaded at run time. */
#pragma once

#include "base/error.h"
#include "base/util.h"
#include "transport/verbs/ibverbs.h"

/* A call that is not needed is NULL in a release that lacks it. */
struct library {
#define CALL(needed, name, result, ...) result (*name)(__VA_ARGS__);
#include "transport/verbs/library.def"
#undef CALL
};

/* It stays loaded: its providers cannot be unloaded. Errors: NO_PATH. */
pyxfer_status library_load(struct library *library, struct error *error);
