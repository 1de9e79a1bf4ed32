/* What each of the target's messages does at the initiator. */
#pragma once

#include "session/session.h"

/* As in struct session_ops. */
pyxfer_status initiator_receive_message(struct session_rail *via, enum message_kind kind,
                                        struct reader *in, struct error *error);
