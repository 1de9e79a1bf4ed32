#include "control/handshake.h"

#include "base/process.h"

#define NONCE_SIZE 16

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

static pyxfer_status end_with_nonce(struct handshake *handshake, enum frame_type type,
                                    struct writer *out, size_t start, struct error *error)
{
    uint8_t nonce[NONCE_SIZE] = {0};
    pyxfer_status status = random_fill(nonce, sizeof nonce, error);
    put_raw(out, nonce, sizeof nonce);
    if (handshake->features)
        put_u32(out, handshake->features);
    frame_end(out, start);
    return status ? status : record_ours(handshake, type, out, start, error);
}

/* The first release ends with the nonce, and so has no features. */
static void read_nonce(struct handshake *handshake, struct reader *in)
{
    reader_take(in, NONCE_SIZE);
    handshake->features = in->rest.length >= sizeof(uint32_t) ? get_u32(in) & ALL_FEATURES : 0;
}

pyxfer_status handshake_write_hello(struct handshake *handshake, struct writer *out,
                                    struct error *error)
{
    size_t start = frame_begin(out, FRAME_HELLO, 0);
    put_u16(out, WIRE_OLDEST_VERSION);
    put_u16(out, WIRE_NEWEST_VERSION);
    put_u8(out, handshake->secret->key != NULL);
    handshake->features = ALL_FEATURES;
    return end_with_nonce(handshake, FRAME_HELLO, out, start, error);
}

pyxfer_status handshake_answer_hello(struct handshake *handshake, struct bytes hello,
                                     struct writer *out, struct error *error)
{
    struct reader in = reader_of(hello);
    uint16_t oldest = get_u16(&in), newest = get_u16(&in);
    handshake->version = MIN(newest, WIRE_NEWEST_VERSION);
    if (!in.failed && handshake->version < MAX(oldest, WIRE_OLDEST_VERSION))
        return error_set(error, PYXFER_REFUSED,
                         "no wire version in common: the caller speaks %u to %u and the listener "
                         "%d to %d; upgrade the older one",
                         oldest, newest, WIRE_OLDEST_VERSION, WIRE_NEWEST_VERSION);
    bool has_secret = get_u8(&in);
    read_nonce(handshake, &in);
    if (in.failed)
        return wire_violation(error, "a malformed handshake");
    if (has_secret != (handshake->secret->key != NULL))
        return error_set(error, PYXFER_UNAUTHENTICATED,
                         "only the %s has a secret; give both the same PYXFER_SECRET",
                         has_secret ? "caller" : "listener");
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
    read_nonce(handshake, &in);
    if (in.failed || handshake->version < WIRE_OLDEST_VERSION ||
        handshake->version > WIRE_NEWEST_VERSION)
        return wire_violation(error, "a challenge in a wire version that was not offered");
    record(handshake, FRAME_CHALLENGE, challenge);
    return PYXFER_OK;
}

static pyxfer_status prove(struct handshake *handshake, uint8_t *proof, struct error *error)
{
    if (handshake->transcript.failed)
        return error_no_memory(error);
    return secret_prove(handshake->secret, writer_bytes(&handshake->transcript), proof, error);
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
