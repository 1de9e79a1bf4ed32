/* The cluster's shared secret, and proofs of holding it. */
#pragma once

#include "base/codec.h"
#include "base/settings.h"

#define PROOF_SIZE 32

struct secret {
    char *key; /* NULL if there is none */
    const void *sha256;
    unsigned char *(*hmac)(const void *digest, const void *key, int key_length,
                           const unsigned char *data, size_t length, unsigned char *result,
                           unsigned *result_length);
};

/* Loads libcrypto only if a secret is set. Call secret_free() whatever the result. */
pyxfer_status secret_load(struct secret *secret, const struct settings *settings,
                          struct error *error);
void secret_free(struct secret *secret);

/* HMAC-SHA256 of the text, or zeros if there is no secret. */
pyxfer_status secret_prove(const struct secret *secret, struct bytes text,
                           uint8_t proof[PROOF_SIZE], struct error *error);

/* Takes the same time wherever the two differ. */
bool secret_equal(const uint8_t *left, const uint8_t *right, size_t length);
