#include "control/wire.h"

#include <string.h>

size_t frame_begin(struct writer *out, enum frame_type type, unsigned flags)
{
    size_t start = out->length;
    struct frame_header header = {.type = type, .flags = (uint16_t)flags};
    put_raw(out, &header, sizeof header);
    return start;
}

void frame_end(struct writer *out, size_t start)
{
    uint32_t length = (uint32_t)(out->length - start - sizeof(struct frame_header));
    if (!out->failed)
        memcpy(out->data + start + offsetof(struct frame_header, body_length), &length,
               sizeof length);
}

void frame_add_flags(struct writer *out, size_t start, unsigned flags)
{
    if (!out->failed)
        out->data[start + offsetof(struct frame_header, flags)] |= (uint8_t)flags;
}

void put_outcome(struct writer *out, const struct error *error)
{
    bool failed = error && error->status;
    put_u16(out, failed ? error->status : PYXFER_OK);
    put_text(out, failed ? error->message : "");
}

pyxfer_status get_outcome(struct reader *in, struct error *error)
{
    uint16_t status = get_u16(in);
    get_text(in, error->message, sizeof error->message);
    if (in->failed)
        return wire_violation(error, "a malformed outcome");
    /* A later release may know more failures than this one. */
    error->status = status == PYXFER_PENDING || status > PYXFER_CLOSED ? PYXFER_REFUSED : status;
    return error->status;
}

pyxfer_status wire_violation(struct error *error, const char *what)
{
    return error_set(error, PYXFER_PEER_LOST, "the peer sent %s", what);
}
