/* Keeping peers' copies of the engine's table of regions up to date. */
#pragma once

#include "target/incoming.h"

/* Tells a new session of the next few regions, so that a million hold up nobody else. Returns true
 * once it has been told of all. */
bool regions_announce_some(struct incoming_session *session);
