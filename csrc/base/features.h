/* What has been added to wire version 1. A feature is used only if both ends name it in their
 * handshake. */
#pragma once

enum feature {
    FEATURE_RDMA_EXTENSIONS = 1, /* see docs/wire.md */
    FEATURE_REQUESTS = 2,        /* text ids, refusals, arrivals that end by coverage */
    FEATURE_OVERLAPS = 4,        /* regions may share bytes */
    FEATURE_ENCRYPTION = 8,      /* a caller names it if it can, and a listener if they will */
};

#define ALL_FEATURES                                                                               \
    (FEATURE_RDMA_EXTENSIONS | FEATURE_REQUESTS | FEATURE_OVERLAPS | FEATURE_ENCRYPTION)
