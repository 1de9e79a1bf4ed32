/* The target serves peers, and fences them. This is all that the layers above see of it. Everything
 * here locks for itself. */
#pragma once

#include "context/context.h"

struct target;

struct target *target_new(struct context *context); /* NULL if there is no memory */
/* Accepts connections on `fd`, which is the engine's own address, and on the transports'. */
pyxfer_status target_listen(struct target *target, int fd, struct error *error);
void target_free(struct target *target); /* once the loop has stopped. Accepts NULL */

/* The steps of closing, once the context is closed. Each has been done on return. */
void target_end_arrivals(struct target *target, const struct error *why);
void target_await_acknowledgement(struct target *target, int64_t deadline);
void target_end_sessions(struct target *target, const struct error *why);

/* Gives the region a key, adds it to the engine's table and tells peers of it. */
pyxfer_status target_add_region(struct target *target, struct region *region, struct error *error);
/* Takes it out again, and gives the table's reference; NULL if the key is unknown. Then
 * target_await_confirmations() waits briefly for peers to let go of it. */
struct region *target_remove_region(struct target *target, uint64_t key, uint64_t *revocation);
void target_await_confirmations(struct target *target, uint64_t revocation);

/* Fences all connections from engines of that name. Returns whether there were any. */
bool target_disconnect(struct target *target, const char *name, const struct error *why);
/* Adds an object for each peer to an array. */
void target_report(struct target *target, struct json *json);
/* Adds to an object how arrivals have ended, and what the open ones wait for. */
void target_report_arrivals(struct target *target, struct json *json);
uint64_t target_failures(const struct target *target); /* see outcomes_failures() */

pyxfer_status arrival_expect(struct target *target, const pyxfer_request *request,
                             struct pyxfer_transfer **handle, struct error *error);
pyxfer_status arrival_decline(struct target *target, const char *text, struct error *error);
uint64_t arrival_bytes(const struct pyxfer_transfer *handle);
/* After either, it completes as soon as it is fenced. */
void arrival_revoke(struct pyxfer_transfer *handle);
void arrival_fail(struct pyxfer_transfer *handle, const struct error *why);

/* Revokes a region whose transports' keys have changed, and announces it again under its key. */
void target_renew_region(struct target *target, const struct region *region);
