/* The target's side of a slice. It checks each one again, and trusts nothing from the wire. */
#pragma once

#include "target/incoming.h"

/* As in struct rail_ops. */
pyxfer_status serve_receive_frame(struct rail *base, struct frame_header header, struct bytes body);
int serve_next_output(struct rail *base);
pyxfer_status serve_payload_done(struct rail *base, bool was_sent);
pyxfer_status serve_deferred_done(struct rail *base, struct deferred_payload *payload,
                                  bool was_sent);

/* For a rail that is closed. */
void serve_free(struct incoming_rail *rail);
