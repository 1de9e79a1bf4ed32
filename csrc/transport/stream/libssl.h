/* OpenSSL's libssl, loaded at run time, once for the process. */
#pragma once

#include "base/error.h"
#include "base/util.h"

struct bio;
struct bio_method;
struct cipher_stack;
struct ssl;
struct ssl_context;
struct ssl_method;
struct stack;
struct x509_context;

enum {
    BIO_CTRL_FLUSH = 11,
    BIO_FLAGS_READ = 1,
    BIO_FLAGS_SHOULD_RETRY = 8,
    BIO_TYPE_SOURCE_SINK = 0x400,
    SSL_CTRL_SET_MIN_PROTO_VERSION = 123,
    SSL_CTRL_SET_MAX_PROTO_VERSION = 124,
    SSL_KEY_UPDATE_NOT_REQUESTED = 0,
    SSL_VERIFY_NONE = 0,
    TLS1_3_VERSION = 0x304,
};

struct libssl {
#define CALL(name, result, ...) result (*name)(__VA_ARGS__);
#include "transport/stream/libssl.def"
#undef CALL
};

extern struct libssl libssl;

/* One thread at a time may call it, until it has succeeded. */
pyxfer_status libssl_load(struct error *error);

/* Why the last call failed. It clears this thread's errors, which the application shares. */
const char *libssl_take_reason(void);
