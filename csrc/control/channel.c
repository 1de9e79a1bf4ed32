#include "control/channel.h"

#include <string.h>

#define DRAIN_BYTES (64 * KIB)

struct writer *channel_begin(struct channel *channel, enum message_kind kind)
{
    channel->open_frame = frame_begin(&channel->log, FRAME_MESSAGE, 0);
    put_u64(&channel->log, channel->log_position + channel->open_frame);
    put_u8(&channel->log, kind);
    return &channel->log;
}

void channel_end(struct channel *channel)
{
    frame_end(&channel->log, channel->open_frame);
}

static size_t frame_size(const struct channel *channel, size_t at)
{
    struct frame_header header;
    memcpy(&header, channel->log.data + at, sizeof header);
    return sizeof header + header.body_length;
}

bool channel_drain(struct channel *channel, struct writer *out)
{
    size_t start = channel->sent - channel->log_position, end = start;
    while (end < channel->log.length && end - start < DRAIN_BYTES)
        end += frame_size(channel, end);
    if (end > start)
        put_raw(out, channel->log.data + start, end - start);
    channel->sent += end - start;
    return end < channel->log.length;
}

void channel_rewind(struct channel *channel)
{
    channel->sent = channel->acknowledged;
}

void channel_write_heartbeat(struct channel *channel, unsigned flags,
                             struct one_sided_bytes unreported, size_t padding, struct writer *out)
{
    size_t start = frame_begin(out, FRAME_HEARTBEAT, flags);
    put_u64(out, channel->reported = channel->received);
    put_stamp(out);
    put_u64(out, unreported.written);
    put_u64(out, unreported.read);
    void *zeros = padding ? writer_extend(out, padding) : NULL;
    if (zeros)
        memset(zeros, 0, padding);
    frame_end(out, start);
}

pyxfer_status channel_read_heartbeat(struct channel *channel, struct bytes body,
                                     struct one_sided_bytes *unreported, struct error *error)
{
    struct reader in = reader_of(body);
    uint64_t position = get_u64(&in);
    peer_clock_read_stamp(&channel->clock, &in);
    unreported->written = get_u64(&in);
    unreported->read = get_u64(&in);
    struct writer *log = &channel->log;
    if (log->failed)
        return error_no_memory(error);
    if (in.failed || position > channel->log_position + log->length)
        return wire_violation(error, "a malformed heartbeat");
    /* Frame by frame, so that no number from the peer can put us in the middle of one. */
    while (channel->acknowledged < position)
        channel->acknowledged += frame_size(channel, channel->acknowledged - channel->log_position);
    channel->sent = MAX(channel->sent, channel->acknowledged);

    size_t done = channel->acknowledged - channel->log_position;
    if (done > log->length / 2) {
        memmove(log->data, log->data + done, log->length - done);
        log->length -= done;
        channel->log_position += done;
    }
    if (!log->length && log->capacity > DRAIN_BYTES)
        writer_free(log);
    return PYXFER_OK;
}

pyxfer_status channel_accept(struct channel *channel, struct reader *message, struct error *error)
{
    size_t size = sizeof(struct frame_header) + message->rest.length;
    uint64_t position = get_u64(message);
    if (message->failed || position > channel->received)
        return wire_violation(error, "a message out of order");
    if (position < channel->received)
        return PYXFER_PENDING;
    channel->received += size;
    return PYXFER_OK;
}
