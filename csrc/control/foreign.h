/* Tells the programs that pyxfer replaces from other callers that do not speak its protocol. */
#pragma once

#include "base/codec.h"

#define FOREIGN_BYTES 12 /* that always decide */

enum foreign_caller {
    FOREIGN_UNDECIDED, /* more bytes are needed */
    FOREIGN_MOONCAKE,
    FOREIGN_NIXL, /* its exchange of metadata */
    FOREIGN_UCX,  /* which carries NIXL's transfers */
    FOREIGN_OTHER,
};

enum foreign_caller foreign_identify(struct bytes first);
