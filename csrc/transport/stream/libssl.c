#include "transport/stream/libssl.h"

#include <dlfcn.h>
#include <string.h>

struct libssl libssl;

static const struct {
    const char *name;
    size_t offset;
} calls[] = {
#define CALL(name, ...) {#name, offsetof(struct libssl, name)},
#include "transport/stream/libssl.def"
};

pyxfer_status libssl_load(struct error *error)
{
    void *handle = dlopen("libssl.so.3", RTLD_NOW | RTLD_NODELETE);
    if (!handle)
        handle = dlopen("libssl.so.1.1", RTLD_NOW | RTLD_NODELETE);
    if (!handle)
        return error_set(error, PYXFER_SYSTEM_ERROR,
                         "libssl.so.3 or libssl.so.1.1 is missing: install OpenSSL");
    for (size_t i = 0; i < LENGTH(calls); i++) {
        void *call = dlsym(handle, calls[i].name);
        if (!call)
            return error_set(error, PYXFER_SYSTEM_ERROR,
                             "libssl lacks %s: install OpenSSL 1.1.1 or later", calls[i].name);
        memcpy((char *)&libssl + calls[i].offset, &call, sizeof call);
    }
    return PYXFER_OK;
}

const char *libssl_take_reason(void)
{
    const char *reason = libssl.ERR_reason_error_string(libssl.ERR_peek_last_error());
    libssl.ERR_clear_error();
    return reason ? reason : "no reason given";
}
