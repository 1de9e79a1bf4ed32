/* What each of the initiator's messages does at the target. */
#pragma once

#include "session/session.h"

/* As in struct session_ops. */
pyxfer_status target_receive_message(struct session_rail *via, enum message_kind kind,
                                     struct reader *in, struct error *error);
