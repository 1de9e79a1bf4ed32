/* How the two ends of a connection agree on a wire version and prove that they hold the secret.
 *
 *     initiator: HELLO          target: CHALLENGE
 *     initiator: OPEN or JOIN   target: WELCOME       (these two are sealed with a proof)
 *
 * The initiator proves first, so that an unauthenticated caller gets nothing to guess the secret
 * by.
 */
#pragma once

#include "base/features.h"
#include "control/secret.h"
#include "control/wire.h"

/* Zero it and set `secret` to start. */
struct handshake {
    const struct secret *secret;
    struct writer transcript; /* all that has been said, which each proof covers */
    uint16_t version;
    uint32_t features; /* that both ends have */
};

pyxfer_status handshake_write_hello(struct handshake *handshake, struct writer *out,
                                    struct error *error);
pyxfer_status handshake_answer_hello(struct handshake *handshake, struct bytes hello,
                                     struct writer *out, struct error *error);
pyxfer_status handshake_read_challenge(struct handshake *handshake, struct bytes challenge,
                                       struct error *error);

/* Ends the frame that was begun at `start` with a proof. */
pyxfer_status handshake_seal(struct handshake *handshake, enum frame_type type, struct writer *out,
                             size_t start, struct error *error);
/* Checks the proof at the end of a body, and takes it off. */
pyxfer_status handshake_unseal(struct handshake *handshake, enum frame_type type,
                               struct bytes *body, struct error *error);

void handshake_free(struct handshake *handshake);
