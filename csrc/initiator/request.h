/* The initiator's side of a slice: through the stream, or straight to the NIC. */
#pragma once

#include "rail/rail.h"

/* As in struct rail_ops. */
int request_next_output(struct rail *rail);
pyxfer_status request_receive_frame(struct rail *rail, struct frame_header header,
                                    struct bytes body);
pyxfer_status request_payload_done(struct rail *rail, bool was_sent);
void request_deferred_begins(struct rail *base, struct deferred_payload *payload);
pyxfer_status request_deferred_done(struct rail *base, struct deferred_payload *payload,
                                    bool was_sent);
int request_reap(struct rail *rail);
