#include "control/secret.h"

#include "base/openssl.h"
#include "base/text.h"

#include <dlfcn.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#define MAX_SECRET 4096

static pyxfer_status load_hmac(struct secret *secret, struct error *error)
{
    void *library = dlopen("libcrypto.so.3", RTLD_NOW);
    if (!library)
        library = dlopen("libcrypto.so.1.1", RTLD_NOW);
    const void *(*sha256)(void) = library ? dlsym(library, "EVP_sha256") : NULL;
    secret->hmac = library ? dlsym(library, "HMAC") : NULL;
    if (!sha256 || !secret->hmac)
        return error_set(error, PYXFER_SYSTEM_ERROR,
                         "a secret needs libcrypto.so.3 or libcrypto.so.1.1: install OpenSSL");
    secret->sha256 = sha256();
    /* libcrypto sets itself up on first use, which is better done now than in a handshake. */
    uint8_t proof[PROOF_SIZE];
    return secret_prove(secret, (struct bytes){(const uint8_t *)"", 0}, proof, error);
}

static pyxfer_status read_key(struct secret *secret, const char *path, struct error *error)
{
    char text[2 * MAX_SECRET];
    if (!text_read_file(path, text, sizeof text))
        return errno == EILSEQ
                   ? error_set(
                         error, PYXFER_INVALID,
                         "the secret file '%s' must hold text, as from `openssl rand -hex 32`",
                         path)
                   : error_from_errno(error, "cannot read the secret file '%s'", path);
    secret->key = text_trimmed(text);
    explicit_bzero(text, sizeof text);
    if (secret->key && !*secret->key)
        return error_set(error, PYXFER_INVALID, "the secret file '%s' is empty", path);
    return PYXFER_OK;
}

pyxfer_status secret_load(struct secret *secret, const struct settings *settings,
                          struct error *error)
{
    *secret = (struct secret){0};
    if (*settings->secret && *settings->secret_file)
        return error_set(error, PYXFER_INVALID, "set either secret or secret_file, not both");
    if (*settings->secret)
        secret->key = strdup(settings->secret);
    else if (!*settings->secret_file)
        return PYXFER_OK;
    else if (read_key(secret, settings->secret_file, error))
        return error->status;
    if (!secret->key)
        return error_no_memory(error);
    if (strlen(secret->key) > MAX_SECRET)
        return error_set(error, PYXFER_LIMIT, "the secret is longer than %d bytes", MAX_SECRET);
    return load_hmac(secret, error);
}

void secret_free(struct secret *secret)
{
    if (secret->key)
        explicit_bzero(secret->key, strlen(secret->key));
    free(secret->key);
}

pyxfer_status secret_prove(const struct secret *secret, struct bytes text,
                           uint8_t proof[PROOF_SIZE], struct error *error)
{
    memset(proof, 0, PROOF_SIZE);
    if (!secret->key)
        return PYXFER_OK;
    if (!openssl_enter())
        return error_set(error, PYXFER_CLOSED, "the process is exiting");
    bool is_made = secret->hmac(secret->sha256, secret->key, (int)strlen(secret->key), text.data,
                                text.length, proof, NULL);
    openssl_leave();
    return is_made ? PYXFER_OK
                   : error_set(error, PYXFER_SYSTEM_ERROR, "libcrypto cannot compute HMAC-SHA256");
}

bool secret_equal(const uint8_t *left, const uint8_t *right, size_t length)
{
    volatile uint8_t difference = 0;
    for (size_t i = 0; i < length; i++)
        difference |= left[i] ^ right[i];
    return !difference;
}
