#include "transport/verbs/library.h"

#include <dlfcn.h>
#include <string.h>

static const struct {
    const char *name;
    size_t offset;
    bool needed;
} calls[] = {
#define CALL(needed, name, ...) {"ibv_" #name, offsetof(struct library, name), needed},
#include "transport/verbs/library.def"
};

pyxfer_status library_load(struct library *library, struct error *error)
{
    void *handle = dlopen("libibverbs.so.1", RTLD_NOW | RTLD_NODELETE);
    if (!handle)
        return error_set(error, PYXFER_NO_PATH,
                         "libibverbs is missing: install rdma-core (Debian: ibverbs-providers); %s",
                         dlerror());
    for (size_t i = 0; i < LENGTH(calls); i++) {
        void *call = dlsym(handle, calls[i].name);
        if (!call && calls[i].needed)
            return error_set(error, PYXFER_NO_PATH,
                             "libibverbs lacks %s: install a newer rdma-core", calls[i].name);
        memcpy((char *)library + calls[i].offset, &call, sizeof call);
    }
    return PYXFER_OK;
}
