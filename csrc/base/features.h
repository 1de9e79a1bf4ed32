/* What has been added to wire version 1. A feature is used only if both ends name it in their
 * handshake. */
#pragma once

enum feature {
    FEATURE_RDMA_EXTENSIONS = 1, /* see docs/rdma.md */
};

#define ALL_FEATURES FEATURE_RDMA_EXTENSIONS
