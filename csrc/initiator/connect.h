/* The initiator's role on a rail: it connects, and opens a session or joins one. */
#pragma once

#include "rail/rail.h"

extern const struct rail_ops outgoing_rail_ops;
