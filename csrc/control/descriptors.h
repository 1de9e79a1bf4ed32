/* The body of a WRITE or READ frame: which pieces of which regions a slice holds. */
#pragma once

#include "control/wire.h"
#include "memory/pieces.h"

#define MAX_SLICE_GROUPS 256
#define MAX_SLICE_PIECES (1 << 20)

/* Consecutive pieces in one region. The arrays point into the frame, and are not aligned. */
struct piece_group {
    uint64_t key;
    uint32_t count;
    uint32_t length; /* of each piece; 0 if they differ */
    const uint8_t *offsets, *lengths;
};

struct descriptors {
    uint64_t grant;   /* 0 for none */
    uint64_t expires; /* by the target's clock; 0 for never */
    uint32_t bytes;
    size_t piece_count, group_count;
    struct piece_group groups[MAX_SLICE_GROUPS];
};

/* Write the head, then each of the groups. */
void descriptors_write_head(struct writer *out, uint64_t grant, uint64_t expires, size_t bytes,
                            size_t group_count);
void descriptors_write_group(struct writer *out, uint64_t key, const uint64_t *offsets,
                             const struct iovec *spans, size_t count);

void descriptors_write_run(struct writer *out, uint64_t key, const struct piece_run *run);

/* Checks the form and the total, but knows nothing of regions. */
pyxfer_status descriptors_read(struct bytes body, struct descriptors *descriptors,
                               struct error *error);

/* Turns a group into spans. Returns false if a piece lies outside the memory. */
bool descriptors_locate(const struct piece_group *group, const struct memory *memory,
                        struct iovec *spans);
