/* How the two ends of a connection agree on a wire version and prove that they hold the secret.
 *
 *     initiator: HELLO          target: CHALLENGE
 *     initiator: OPEN or JOIN   target: WELCOME       (these two are sealed with a proof)
 *
 * If either end asks for it, TLS starts between the two rows. Its key depends on the first row, and
 * an end that asks goes no further without it, so nobody in between can turn it off.
 *
 * The initiator proves first, so that an unauthenticated caller gets nothing to guess the secret
 * by.
 */
#pragma once

#include "base/features.h"
#include "control/secret.h"
#include "control/wire.h"

/* Why a listener turns a caller away. */
enum refusal {
    REFUSAL_MALFORMED,
    REFUSAL_WRONG_SECRET,
    REFUSAL_CANNOT_ENCRYPT,
    REFUSAL_WIRE_VERSION,
    REFUSAL_MOONCAKE,
    REFUSAL_NIXL,
    REFUSAL_OTHER_PROTOCOL,
    REFUSAL_SESSION_ENDED,
    REFUSAL_TIMED_OUT,
    REFUSAL_OVERLOADED,
    REFUSAL_REASONS,
};

/* Where an engine stands on encrypting. */
struct encryption {
    bool is_required;
    struct error absence; /* why it cannot, or OK */
};

/* Zero it and set the first two to start. */
struct handshake {
    const struct secret *secret;
    const struct encryption *encryption; /* NULL unless the connection is over TCP */
    struct writer transcript;            /* all that has been said, which each proof covers */
    uint16_t version;
    uint32_t features;    /* that both ends have */
    enum refusal refusal; /* of a failure whose status does not tell */
};

pyxfer_status handshake_write_hello(struct handshake *handshake, struct writer *out,
                                    struct error *error);
pyxfer_status handshake_answer_hello(struct handshake *handshake, struct bytes hello,
                                     struct writer *out, struct error *error);
pyxfer_status handshake_read_challenge(struct handshake *handshake, struct bytes challenge,
                                       struct error *error);

/* For FEATURE_ENCRYPTION, right after the challenge. */
pyxfer_status handshake_derive_key(struct handshake *handshake, uint8_t key[PROOF_SIZE],
                                   struct error *error);

/* Ends the frame that was begun at `start` with a proof. */
pyxfer_status handshake_seal(struct handshake *handshake, enum frame_type type, struct writer *out,
                             size_t start, struct error *error);
/* Checks the proof at the end of a body, and takes it off. */
pyxfer_status handshake_unseal(struct handshake *handshake, enum frame_type type,
                               struct bytes *body, struct error *error);

void handshake_free(struct handshake *handshake);
