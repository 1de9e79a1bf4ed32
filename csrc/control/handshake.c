#include "control/handshake.h"

#include "base/process.h"

#define NONCE_SIZE 16
#define RELEASE_CANNOT_ENCRYPT "it runs release 1.0 of pyxfer; upgrade it"
#define NO_USABLE_LIBSSL "it has no usable libssl: install OpenSSL, or see OpenSSL's configuration"

static void record(struct handshake *handshake, enum frame_type type, struct bytes body)
{
    put_u16(&handshake->transcript, type);
    put_bytes(&handshake->transcript, body);
}

static pyxfer_status record_ours(struct handshake *handshake, enum frame_type type,
                                 const struct writer *out, size_t start, struct error *error)
{
    if (out->failed)
        return error_no_memory(error);
    start += sizeof(struct frame_header);
    record(handshake, type, (struct bytes){out->data + start, out->length - start});
    return PYXFER_OK;
}

static bool requires_encryption(const struct handshake *handshake)
{
    return handshake->encryption && handshake->encryption->is_required;
}

static uint32_t own_features(const struct handshake *handshake)
{
    bool can_encrypt = handshake->encryption && !handshake->encryption->absence.status;
    return can_encrypt ? ALL_FEATURES : ALL_FEATURES & ~FEATURE_ENCRYPTION;
}

static pyxfer_status end_with_nonce(struct handshake *handshake, enum frame_type type,
                                    struct writer *out, size_t start, struct error *error)
{
    uint8_t nonce[NONCE_SIZE] = {0};
    pyxfer_status status = random_fill(nonce, sizeof nonce, error);
    put_raw(out, nonce, sizeof nonce);
    if (handshake->features)
        put_u32(out, handshake->features);
    if (type == FRAME_HELLO && requires_encryption(handshake))
        put_u8(out, true);
    frame_end(out, start);
    return status ? status : record_ours(handshake, type, out, start, error);
}

/* Gives the peer's features. The first release ends with the nonce, and so has none. */
static uint32_t read_nonce(struct handshake *handshake, struct reader *in)
{
    reader_take(in, NONCE_SIZE);
    uint32_t features = in->rest.length >= sizeof(uint32_t) ? get_u32(in) : 0;
    handshake->features = features & own_features(handshake);
    return features;
}

static pyxfer_status refuse_unencrypted(struct handshake *handshake, bool caller_asks,
                                        const char *why, struct error *error)
{
    handshake->refusal = REFUSAL_CANNOT_ENCRYPT;
    return error_set(error, PYXFER_REFUSED,
                     "the %s has `encrypt` set, and the %s cannot encrypt: %s",
                     caller_asks ? "caller" : "listener", caller_asks ? "listener" : "caller", why);
}

static pyxfer_status agree_on_encryption(struct handshake *handshake, uint32_t callers_features,
                                         bool caller_asks, struct error *error)
{
    if (!caller_asks && !requires_encryption(handshake))
        handshake->features &= ~(uint32_t)FEATURE_ENCRYPTION;
    else if (!handshake->encryption || (caller_asks && !(callers_features & FEATURE_ENCRYPTION)))
        return wire_violation(error, "a request for encryption that has no place");
    else if (handshake->encryption->absence.status)
        return refuse_unencrypted(handshake, true, handshake->encryption->absence.message, error);
    else if (!(callers_features & FEATURE_ENCRYPTION))
        return refuse_unencrypted(
            handshake, false, callers_features ? NO_USABLE_LIBSSL : RELEASE_CANNOT_ENCRYPT, error);
    return PYXFER_OK;
}

pyxfer_status handshake_write_hello(struct handshake *handshake, struct writer *out,
                                    struct error *error)
{
    size_t start = frame_begin(out, FRAME_HELLO, 0);
    put_u16(out, WIRE_OLDEST_VERSION);
    put_u16(out, WIRE_NEWEST_VERSION);
    put_u8(out, handshake->secret->key != NULL);
    handshake->features = own_features(handshake);
    return end_with_nonce(handshake, FRAME_HELLO, out, start, error);
}

pyxfer_status handshake_answer_hello(struct handshake *handshake, struct bytes hello,
                                     struct writer *out, struct error *error)
{
    struct reader in = reader_of(hello);
    uint16_t oldest = get_u16(&in), newest = get_u16(&in);
    handshake->version = MIN(newest, WIRE_NEWEST_VERSION);
    if (!in.failed && handshake->version < MAX(oldest, WIRE_OLDEST_VERSION)) {
        handshake->refusal = REFUSAL_WIRE_VERSION;
        return error_set(error, PYXFER_REFUSED,
                         "no wire version in common: the caller speaks %u to %u and the listener "
                         "%d to %d; upgrade the older one",
                         oldest, newest, WIRE_OLDEST_VERSION, WIRE_NEWEST_VERSION);
    }
    bool has_secret = get_u8(&in);
    uint32_t features = read_nonce(handshake, &in);
    bool asks = in.rest.length && get_u8(&in);
    if (in.failed)
        return wire_violation(error, "a malformed handshake");
    if (has_secret != (handshake->secret->key != NULL))
        return error_set(error, PYXFER_UNAUTHENTICATED,
                         "only the %s has a secret%s; give both the same PYXFER_SECRET",
                         has_secret ? "caller" : "listener",
                         asks || requires_encryption(handshake) ? ", which `encrypt` needs" : "");
    if (agree_on_encryption(handshake, features, asks, error))
        return error->status;
    record(handshake, FRAME_HELLO, hello);
    size_t start = frame_begin(out, FRAME_CHALLENGE, 0);
    put_u16(out, handshake->version);
    return end_with_nonce(handshake, FRAME_CHALLENGE, out, start, error);
}

pyxfer_status handshake_read_challenge(struct handshake *handshake, struct bytes challenge,
                                       struct error *error)
{
    struct reader in = reader_of(challenge);
    handshake->version = get_u16(&in);
    uint32_t features = read_nonce(handshake, &in);
    if (in.failed || handshake->version < WIRE_OLDEST_VERSION ||
        handshake->version > WIRE_NEWEST_VERSION)
        return wire_violation(error, "a challenge in a wire version that was not offered");
    if (requires_encryption(handshake) && !(features & FEATURE_ENCRYPTION))
        return refuse_unencrypted(handshake, true,
                                  features ? "it did not agree to, so the handshake may have been "
                                             "altered on its way"
                                           : RELEASE_CANNOT_ENCRYPT,
                                  error);
    record(handshake, FRAME_CHALLENGE, challenge);
    return PYXFER_OK;
}

static pyxfer_status prove(struct handshake *handshake, uint8_t *proof, struct error *error)
{
    if (handshake->transcript.failed)
        return error_no_memory(error);
    return secret_prove(handshake->secret, writer_bytes(&handshake->transcript), proof, error);
}

/* No proof that is sent is of only these two frames. */
pyxfer_status handshake_derive_key(struct handshake *handshake, uint8_t key[PROOF_SIZE],
                                   struct error *error)
{
    return prove(handshake, key, error);
}

pyxfer_status handshake_seal(struct handshake *handshake, enum frame_type type, struct writer *out,
                             size_t start, struct error *error)
{
    uint8_t proof[PROOF_SIZE];
    if (record_ours(handshake, type, out, start, error) || prove(handshake, proof, error))
        return error->status;
    put_raw(out, proof, sizeof proof);
    frame_end(out, start);
    return PYXFER_OK;
}

pyxfer_status handshake_unseal(struct handshake *handshake, enum frame_type type,
                               struct bytes *body, struct error *error)
{
    if (body->length < PROOF_SIZE)
        return wire_violation(error, "a handshake with no proof");
    body->length -= PROOF_SIZE;
    record(handshake, type, *body);
    uint8_t proof[PROOF_SIZE];
    if (prove(handshake, proof, error))
        return error->status;
    if (!secret_equal(proof, body->data + body->length, PROOF_SIZE))
        return error_set(error, PYXFER_UNAUTHENTICATED,
                         "the two ends hold different secrets; give both the same PYXFER_SECRET");
    return PYXFER_OK;
}

void handshake_free(struct handshake *handshake)
{
    writer_free(&handshake->transcript);
}
