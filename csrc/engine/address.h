/* Where the engine listens, and what address peers are told. */
#pragma once

#include "context/context.h"

/* Sets the context's address. Close `*fd` whatever the result. */
pyxfer_status address_listen(struct context *context, int *fd, struct error *error);
