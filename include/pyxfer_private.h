/* What only the Python package uses. It ships with its own copy of the library, so this header is
 * not installed, and any release may change it. */
#pragma once

#include <pyxfer.h>

/* More bits for a transfer's `flags`. */
#define PYXFER_PIECES_LATER 536870912 /* see pyxfer_supply() */
#define PYXFER_UNCOUNTED 1073741824   /* not held to `max_pending`, nor counted in `errors` */

/* A transfer with PYXFER_PIECES_LATER has its deadline, its place in its request and its GPU
 * ordering from its submission, whose pieces only tell which local memory it will use. It moves
 * nothing until this gives the real ones. `is_last` takes back its PYXFER_MORE. What is wrong with
 * the pieces becomes the transfer's status. */
pyxfer_status pyxfer_supply(pyxfer_transfer *transfer, const pyxfer_grid *grid, int is_last);

/* These start to end a transfer with this failure, or to revoke an arrival, and do not wait. */
pyxfer_status pyxfer_fail(pyxfer_transfer *transfer, pyxfer_status status, const char *why);
pyxfer_status pyxfer_start_revoke(pyxfer_transfer *arrival);

/* Makes up for the refused calls of the options' request as a transfer of `list` would. */
pyxfer_status pyxfer_fill_gaps(pyxfer_peer *peer, const pyxfer_list *list,
                               const pyxfer_transfer_options *options);

/* Where this process reaches the engine, whatever address peers are told. */
const char *pyxfer_engine_local_address(const pyxfer_engine *engine);
