/* Frames, as docs/wire.md specifies them. */
#pragma once

#include "base/codec.h"
#include "base/error.h"

#define WIRE_OLDEST_VERSION 1
#define WIRE_NEWEST_VERSION 1

/* Both ends start with this, so that another protocol is told from ours by its first byte. */
#define WIRE_PREAMBLE "pyxfer\r\n"
#define WIRE_PREAMBLE_SIZE 8

#define WIRE_MAX_HANDSHAKE_BODY (4 * KIB) /* a body from someone who has proved nothing yet */
#define WIRE_MAX_BODY (16 * MIB)
#define WIRE_TOKEN_SIZE 16

enum frame_type {
    FRAME_HELLO = 1,
    FRAME_CHALLENGE = 2,
    FRAME_OPEN = 3,
    FRAME_JOIN = 4,
    FRAME_WELCOME = 5,
    FRAME_REFUSE = 6,
    FRAME_HEARTBEAT = 7,
    FRAME_MESSAGE = 8,
    FRAME_WRITE = 9,
    FRAME_READ = 10,
    FRAME_DATA = 11,
    FRAME_ACK = 12,
    /* Only on RDMA, with FEATURE_RDMA_EXTENSIONS. */
    FRAME_WANT_BUFFER = 13,
    FRAME_BUFFER = 14,
    FRAME_RETURN_BUFFER = 15,
};

enum frame_flag {
    FRAME_WANTS_ANSWER = 1, /* HEARTBEAT */
    FRAME_STREAMING = 2,    /* WRITE and READ */
    FRAME_BUFFERED = 4,     /* WRITE and DATA: the payload is in a buffer. READ: it may be */
};

/* What a MESSAGE frame carries. */
enum message_kind {
    MESSAGE_CONNECT_INFO = 1, /* either way */
    /* From the initiator. */
    MESSAGE_SYNC = 2,
    MESSAGE_REQUEST_TO_SEND = 3,
    MESSAGE_COMMIT = 4,
    MESSAGE_ABORT = 5,
    MESSAGE_FENCE = 6,
    MESSAGE_REVOKE_CONFIRMED = 7,
    /* From the target. */
    MESSAGE_REGION = 8,
    MESSAGE_SYNCED = 9,
    MESSAGE_CLEAR_TO_SEND = 10,
    MESSAGE_COMMITTED = 11,
    MESSAGE_FENCED = 12,
    MESSAGE_REVOKE_REGION = 13,
    MESSAGE_REVOKE_GRANT = 14,
    /* Only with FEATURE_REQUESTS. The last is from the initiator. */
    MESSAGE_REFUSED = 15,
    MESSAGE_WANT_DESTINATION = 16,
    MESSAGE_DESTINATION = 17,
    /* From the initiator, only between stand-ins for NIXL. */
    MESSAGE_NOTIFICATION_PART = 18,
};

enum commit_flag {
    COMMIT_NOTIFIES = 1,
    COMMIT_FLUSHES = 2,
    COMMIT_HAS_REQUEST = 4,
    COMMIT_IS_LAST = 8, /* though its request to send promised more */
};

enum destination_flag { DESTINATION_CONTINUES = 1, DESTINATION_IS_READ = 2 };

struct frame_header {
    uint16_t type, flags;
    uint32_t body_length;
};

/* frame_begin() returns what frame_end() needs to fill in the length. */
size_t frame_begin(struct writer *out, enum frame_type type, unsigned flags);
void frame_end(struct writer *out, size_t start);
void frame_add_flags(struct writer *out, size_t start, unsigned flags);

/* An outcome is a status and its message. NULL stands for success. */
void put_outcome(struct writer *out, const struct error *error);
pyxfer_status get_outcome(struct reader *in, struct error *error);

/* Sets the error for a peer that broke the protocol. */
pyxfer_status wire_violation(struct error *error, const char *what);
