/* A set of bytes, and which of them some transfers have named so far.
 *
 * The set is a sorted array of intervals. Laid end to end, they have one bit for each unit, which
 * is the largest size that divides every piece so far. So a piece costs a search and a few bits.
 */
#pragma once

#include "batch/batch.h"

/* The remote side of a batch, in the form that the wire carries: see docs/wire.md. */
#define MAX_DESTINATION_BYTES (64 * MIB)
/* By address, for a batch whose remote side is resolved. */
pyxfer_status destination_write(struct writer *out, const struct batch *batch, struct error *error);
/* For any batch, resolved or not. The numbers are good only for comparing such destinations. */
pyxfer_status destination_write_as_given(struct writer *out, const struct batch *batch,
                                         struct error *error);

struct coverage;

/* The intervals may overlap, and come in any order. Both give NULL on failure. */
struct coverage *coverage_new(const uint64_t *starts, const uint64_t *lengths, size_t count,
                              struct error *error);
struct coverage *coverage_of_destination(struct bytes destination, struct error *error);
void coverage_free(struct coverage *coverage); /* accepts NULL */

/* Marks a destination's bytes. Those outside the set are ignored if `may_stray`, and otherwise
 * DENIED. After a failure none is marked. Errors also: INVALID (it is malformed), LIMIT. */
pyxfer_status coverage_mark(struct coverage *coverage, struct bytes destination, bool may_stray,
                            struct error *error);

uint64_t coverage_size(const struct coverage *coverage);
uint64_t coverage_missing(const struct coverage *coverage);
