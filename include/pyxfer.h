/* SPDX-License-Identifier: Apache-2.0
 *
 * pyxfer: batched reads and writes between the registered memory of processes.
 *
 * Errors. A call that can fail returns a pyxfer_status, and pyxfer_last_error() then has the full
 * message. Besides the errors that it lists, any may give INVALID, NO_MEMORY or CLOSED. Outputs
 * are written only on success.
 *
 * Threads. Any call may be made from any thread at any time, except that a *_free call must be the
 * last use of its handle. In a forked child, inherited handles give PYXFER_CLOSED.
 * A call that fences or ends work (unregister, disconnect, cancel, revoke, close, and free of what
 * is not final) waits until the memory is left alone: up to 0.2 s if a peer is frozen, and with GPU
 * memory up to the setting `gpu_unmap_timeout`. It also waits for what a disk has been given.
 *
 * Ownership. Arguments are copied before a call returns. Handles may be freed in any order.
 *
 * Structs. Zero a struct and set its `size` to its sizeof. Later releases only append members.
 *
 * Times are in seconds.
 */
#ifndef PYXFER_H
#define PYXFER_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Limits. Input past one is refused with PYXFER_LIMIT. */
#define PYXFER_MAX_NAME 255           /* bytes in a name, or in a request's text id */
#define PYXFER_MAX_NOTIFICATION 65536 /* bytes in a notification */
#define PYXFER_MAX_PIECES 67108864    /* pieces in a batch */
#define PYXFER_MAX_REGIONS 1048576    /* regions in an engine */

#define PYXFER_MAX_ENDED_REQUESTS 65536 /* an engine remembers the last so many text ids */

typedef struct pyxfer_engine pyxfer_engine;
typedef struct pyxfer_peer pyxfer_peer;
typedef struct pyxfer_transfer pyxfer_transfer; /* an outgoing transfer, or an arrival */

/* Names one registration, here or at a peer. A key is never reused, not even after a restart.
 * Where a batch takes a key, 0 says that its offsets are absolute addresses. */
typedef uint64_t pyxfer_region;

typedef enum pyxfer_status {
    PYXFER_OK = 0,
    PYXFER_PENDING = 1,          /* not finished yet; this is no failure */
    PYXFER_INVALID = 2,          /* a bad argument or setting */
    PYXFER_OUT_OF_RANGE = 3,     /* a piece lies outside its region */
    PYXFER_DENIED = 4,           /* the region does not allow this access */
    PYXFER_NOT_FOUND = 5,        /* no such region, or nothing is queued */
    PYXFER_EXISTS = 6,           /* the name or the request id is in use */
    PYXFER_OVERLAP = 7,          /* the memory is already registered */
    PYXFER_STALE = 8,            /* the region was unregistered, or its owner restarted */
    PYXFER_LIMIT = 9,            /* past a stated limit */
    PYXFER_BUSY = 10,            /* a bounded queue is full: try again later */
    PYXFER_TIMED_OUT = 11,       /* the deadline passed */
    PYXFER_CANCELLED = 12,       /* cancelled here */
    PYXFER_REVOKED = 13,         /* the owner revoked or unregistered in mid-transfer */
    PYXFER_REFUSED = 14,         /* no connection: nobody listens, or it is no compatible peer */
    PYXFER_UNAUTHENTICATED = 15, /* the two ends do not hold the same secret */
    PYXFER_PEER_LOST = 16,       /* the peer died, fell silent or disconnected */
    PYXFER_SENDER_FAILED = 17,   /* a transfer that an arrival waits for has failed */
    PYXFER_NO_PATH = 18,         /* no allowed transport works */
    PYXFER_NO_MEMORY = 19,
    PYXFER_SYSTEM_ERROR = 20, /* the operating system refused */
    PYXFER_DEVICE_ERROR = 21, /* a GPU or a NIC refused */
    PYXFER_STILL_MAPPED = 22, /* unregistered, but a peer still maps it: do not free it yet */
    PYXFER_CLOSED = 23        /* the engine or the peer handle is closed */
} pyxfer_status;

/* The release, such as "1.0.0". The text is static. */
const char *pyxfer_version(void);

/* A status in a word or two, such as "timed out". The text is static. */
const char *pyxfer_status_name(pyxfer_status status);

/* The message of this thread's last failure, valid until its next one. */
const char *pyxfer_last_error(void);

/* Frees JSON text or a notification that this library returned. NULL is allowed. */
void pyxfer_free(void *memory);

/* ---------------------------------------------------------------------------------- engines */

/* Starts an engine. `settings` is NULL, or "name", "value" pairs that end with NULL. A setting
 * that is not given is read from the variable PYXFER_<NAME>, or else has its default.
 * Errors: NO_PATH (no allowed transport works here), LIMIT, SYSTEM_ERROR. */
pyxfer_status pyxfer_engine_open(const char *const *settings, pyxfer_engine **engine);

/* Ends all transfers as PYXFER_CLOSED, disconnects all peers, unregisters all regions and stops the
 * threads. Afterwards no byte is written here. Handles stay valid: counters, final statuses and the
 * descriptions of peers and transfers can still be read. May be repeated.
 * Errors: STILL_MAPPED (it is closed, but do not free the GPU memory that was registered). */
pyxfer_status pyxfer_engine_close(pyxfer_engine *engine);

/* Closes the engine and gives up the handle. NULL is allowed. With GPU memory still registered,
 * call pyxfer_engine_close() first, for its status. */
void pyxfer_engine_free(pyxfer_engine *engine);

/* The "host:port" that peers connect to, and the name, which by default is that address.
 * Both texts live as long as the handle. */
const char *pyxfer_engine_address(const pyxfer_engine *engine);
const char *pyxfer_engine_name(const pyxfer_engine *engine);

/* ---------------------------------------------------------------------------------- regions */

typedef enum pyxfer_access {
    PYXFER_REMOTE_READ = 1,  /* peers may read it */
    PYXFER_REMOTE_WRITE = 2, /* peers may write it */
    PYXFER_READ_ONLY = 4,    /* nothing may write it, not even this engine's own reads */
    PYXFER_MAY_OVERLAP = 32  /* it may share bytes with regions that are registered already */
} pyxfer_access;

typedef enum pyxfer_memory {
    PYXFER_HOST_MEMORY = 0,
    PYXFER_CUDA_MEMORY = 1,
    PYXFER_FILE_MEMORY = 2
} pyxfer_memory;

typedef struct pyxfer_region_info {
    size_t size;
    pyxfer_region key;
    uint64_t address; /* in its owner's address space; for a file, one that no memory has */
    uint64_t length;
    uint32_t access; /* pyxfer_access bits */
    pyxfer_memory memory;
    char name[256]; /* empty if it has none */
} pyxfer_region_info;

/* Registers host or GPU memory, all of which must stay mapped as it is until it is unregistered.
 * `name` may be NULL. `access` holds pyxfer_access bits; with no REMOTE bit, peers never hear of
 * the region. Memory that is mapped read-only gains PYXFER_READ_ONLY. Regions that overlap are
 * independent: their common bytes can be reached until the last of them is unregistered.
 * Errors: DENIED (such memory with REMOTE_WRITE), EXISTS, OVERLAP, LIMIT, DEVICE_ERROR. */
pyxfer_status pyxfer_register(pyxfer_engine *engine, void *address, uint64_t length,
                              const char *name, uint32_t access, pyxfer_region *region);

/* No value is also a pyxfer_access, so one given for the other is refused. */
typedef enum pyxfer_file_flag {
    PYXFER_DIRECT_IO = 64, /* aligned pieces go past the page cache */
    PYXFER_DURABLE = 128   /* a write succeeds only once it would outlast a power loss */
} pyxfer_file_flag;

typedef struct pyxfer_file {
    size_t size;
    const char *path;
    int fd;          /* if `path` is NULL. It is duplicated, and its O_DIRECT is honoured */
    uint32_t flags;  /* pyxfer_file_flag bits */
    uint64_t length; /* of the region, which starts at the file's first byte; 0 for all of it */
} pyxfer_file;

/* Registers a file or a block device, as pyxfer_register() does memory. A path with a `length` is
 * created and grown to that, unless peers may read it and not write it. A descriptor's file is left
 * as it is, and grows as it is written. No file is cut short. What goes wrong on the disk, a read
 * past the file's end included, ends a transfer as SYSTEM_ERROR.
 * Errors: DENIED, EXISTS, OUT_OF_RANGE (it is too short, and does not grow), LIMIT, SYSTEM_ERROR.
 */
pyxfer_status pyxfer_register_file(pyxfer_engine *engine, const pyxfer_file *file, const char *name,
                                   uint32_t access, pyxfer_region *region);

/* Removes a region and fences it: on return no byte is written to it, and transfers that were
 * using it fail. It needs no help from peers. Errors: STALE, STILL_MAPPED. */
pyxfer_status pyxfer_unregister(pyxfer_engine *engine, pyxfer_region region);

/* Describes one of this engine's regions. Errors: STALE. */
pyxfer_status pyxfer_region_describe(pyxfer_engine *engine, pyxfer_region region,
                                     pyxfer_region_info *info);

/* ------------------------------------------------------------------------------------ peers */

typedef struct pyxfer_peer_info {
    size_t size;
    uint64_t generation; /* differs after each restart; 0 before first contact */
    uint32_t connected;
    uint32_t wire_version;
    char name[256];
    char transport[16]; /* what carries host memory to it; empty until one is chosen */
    char reason[512];   /* why that one */
} pyxfer_peer_info;

/* Makes a handle for the engine at "host:port", and starts to connect without waiting. Transfers
 * wait for the connection, and make a new one after it is lost; pyxfer_notify() tests it. Unless
 * `name` is NULL, an engine with another name is refused. Errors: LIMIT. */
pyxfer_status pyxfer_connect(pyxfer_engine *engine, const char *address, const char *name,
                             pyxfer_peer **peer);

/* Sets the address for later connections, for a peer that has moved. */
pyxfer_status pyxfer_peer_set_address(pyxfer_peer *peer, const char *address);

/* Describes the peer as last heard from. */
pyxfer_status pyxfer_peer_describe(pyxfer_peer *peer, pyxfer_peer_info *info);

/* Looks a region up by name, or the lowest that starts at or above `address`, in our copy of the
 * peer's table. That is empty while there is no connection, and a finished pyxfer_notify() brings
 * it up to date. Regions that start at one address come in turn, if each call gets the `info` of
 * the one before and that address plus 1. Errors: NOT_FOUND. */
pyxfer_status pyxfer_peer_find_region(pyxfer_peer *peer, const char *name,
                                      pyxfer_region_info *info);
pyxfer_status pyxfer_peer_next_region(pyxfer_peer *peer, uint64_t address,
                                      pyxfer_region_info *info);

/* Cancels the handle's transfers and drops its connections for good. May be repeated. */
void pyxfer_peer_close(pyxfer_peer *peer);

/* Closes the peer and gives up the handle. NULL is allowed. */
void pyxfer_peer_free(pyxfer_peer *peer);

/* Drops and fences every connection to and from the engines with this name: on return no byte of
 * their transfers so far is written here. A later transfer connects anew. Errors: NOT_FOUND. */
pyxfer_status pyxfer_disconnect(pyxfer_engine *engine, const char *name);

/* -------------------------------------------------------------------------------- transfers */

/* No value is also a pyxfer_access, so one given for the other is refused. */
typedef enum pyxfer_direction { PYXFER_READ = 8, PYXFER_WRITE = 16 } pyxfer_direction;

typedef enum pyxfer_transfer_flag {
    PYXFER_HAS_REQUEST = 1,        /* move nothing until the peer expects `request` */
    PYXFER_MORE = 2,               /* this sender has more transfers for `request` to come */
    PYXFER_ALLOW_UNREGISTERED = 4, /* absolute local addresses need not be registered */
    PYXFER_AFTER_STREAM = 8,       /* start after the work now queued on the CUstream `after` */
    PYXFER_AFTER_EVENT = 16,       /* start after the CUevent `after`, as it is now recorded */
    PYXFER_HIGH_PRIORITY = 32,     /* go ahead of other transfers */
    PYXFER_LOW_PRIORITY = 64,      /* take a small share while other transfers wait */
    PYXFER_ABORT = 128             /* give the request up: see pyxfer_notify() */
} pyxfer_transfer_flag;

typedef struct pyxfer_transfer_info {
    size_t size;
    pyxfer_status status;
    uint32_t retries; /* slices sent again after a rail failed, or they expired */
    uint64_t bytes, pieces;
    double queued;       /* from submission to the first slice */
    double elapsed;      /* from submission to the end, or to now */
    char transports[32]; /* a comma list of those that carried it */
} pyxfer_transfer_info;

typedef struct pyxfer_transfer_options {
    size_t size;
    uint32_t flags; /* pyxfer_transfer_flag bits */
    double timeout; /* the deadline, from now; 0 takes the engine's `timeout` setting */
    double wait;    /* like a pyxfer_wait() this long straight after submitting, but quicker */
    uint64_t request;
    const void *notification; /* delivered once every byte has arrived; NULL for none */
    size_t notification_length;
    uint64_t after;
    /* NULL, or a struct with its size set. A transfer that succeeds within `wait` is described
     * there, and gets NULL for a handle. That saves two calls in a language where they are dear. */
    pyxfer_transfer_info *result;
    const char *request_text; /* unless NULL, the id in place of `request` */
} pyxfer_transfer_options;

/* Piece i is local_offsets[i] in `local`, remote_offsets[i] in `remote`, and lengths[i] bytes. */
typedef struct pyxfer_list {
    size_t size;
    pyxfer_region local, remote;
    size_t count;
    const uint64_t *local_offsets, *remote_offsets;
    const uint64_t *lengths; /* NULL if every piece has `length` bytes */
    uint64_t length;
} pyxfer_list;

/* Seven 64-bit numbers, for ever: an array of fields is a plain table. */
typedef struct pyxfer_field {
    pyxfer_region local;
    uint64_t local_base, local_stride;
    pyxfer_region remote;
    uint64_t remote_base, remote_stride;
    uint64_t length;
} pyxfer_field;

/* Each field has a piece for each pair of indexes, at base + index * stride on either side. */
typedef struct pyxfer_grid {
    size_t size;
    size_t field_count;
    const pyxfer_field *fields;
    size_t index_count;
    const uint64_t *local_indexes, *remote_indexes;
} pyxfer_grid;

/* Each of these starts a transfer: of one piece, a list or a grid. `options` may be NULL.
 * A call either fails at once and moves nothing, or gives a handle that ends by its deadline and
 * must be freed (but see `result`). What is wrong on this side fails at once: OUT_OF_RANGE, DENIED,
 * STALE, LIMIT, BUSY, DEVICE_ERROR. What concerns the peer, its regions included, is the transfer's
 * status. If a call with PYXFER_MORE fails, later ones must name its remote bytes again, or else
 * the request's last transfer ends as SENDER_FAILED. */
pyxfer_status pyxfer_submit(pyxfer_peer *peer, pyxfer_direction direction, pyxfer_region local,
                            uint64_t local_offset, pyxfer_region remote, uint64_t remote_offset,
                            uint64_t length, const pyxfer_transfer_options *options,
                            pyxfer_transfer **transfer);
pyxfer_status pyxfer_submit_list(pyxfer_peer *peer, pyxfer_direction direction,
                                 const pyxfer_list *list, const pyxfer_transfer_options *options,
                                 pyxfer_transfer **transfer);
pyxfer_status pyxfer_submit_grid(pyxfer_peer *peer, pyxfer_direction direction,
                                 const pyxfer_grid *grid, const pyxfer_transfer_options *options,
                                 pyxfer_transfer **transfer);

/* Starts a transfer of no bytes: one round trip, with the notification if `options` has one.
 * With PYXFER_ABORT it cancels the handle's transfers for the request, and fails the arrival as
 * SENDER_FAILED. That is not held to `max_pending`. */
pyxfer_status pyxfer_notify(pyxfer_peer *peer, const pyxfer_transfer_options *options,
                            pyxfer_transfer **transfer);

/* Waits up to `timeout` (0 polls, a negative value has no limit) and returns the transfer's
 * status, or PYXFER_PENDING. The calling thread may do some of the transfer's work. */
pyxfer_status pyxfer_wait(pyxfer_transfer *transfer, double timeout);

/* Waits until one of these transfers, all of one engine, is final, and gives its position.
 * Returns PYXFER_OK however that one ended, or PYXFER_PENDING after `timeout`. */
pyxfer_status pyxfer_wait_any(pyxfer_transfer *const *transfers, size_t count, double timeout,
                              size_t *index);

/* Ends an outgoing transfer and returns its final status, which is PYXFER_CANCELLED unless it
 * had ended already. On return the engine is done with the local memory. An arrival is INVALID. */
pyxfer_status pyxfer_cancel(pyxfer_transfer *transfer);

/* Gives a transfer's size, timing and path so far. Of an arrival, only `status`, `elapsed`, and
 * the `bytes` of its transfers that have succeeded. */
pyxfer_status pyxfer_transfer_describe(pyxfer_transfer *transfer, pyxfer_transfer_info *info);

/* Cancels a transfer or revokes an arrival, and gives up the handle. NULL is allowed. */
void pyxfer_transfer_free(pyxfer_transfer *transfer);

/* ------------------------------------------------------------------------- the receiver's side */

/* Posts a receive: grants `request` to peers' transfers, and gives an arrival to wait for. It
 * succeeds when `senders` transfers without PYXFER_MORE, and all that came before them, have
 * succeeded. It fails as soon as one of them fails or its sender is lost, or after `timeout`
 * (0 takes the engine's setting). Once it is final, no byte is written under the grant.
 * Errors: EXISTS. */
pyxfer_status pyxfer_expect(pyxfer_engine *engine, uint64_t request, uint32_t senders,
                            double timeout, pyxfer_transfer **arrival);

typedef struct pyxfer_request {
    size_t size;
    uint64_t number;
    const char *text; /* unless NULL, the id in place of `number`. It names one request for good */
    uint32_t senders; /* 0 for 1 */
    double timeout;
    /* Unless `addresses` is NULL, the request writes `count` ranges of this process. It succeeds
     * once all their bytes are written, whatever `senders` and PYXFER_MORE say. A transfer that
     * reads, or names any other byte, is DENIED before it moves one, and the arrival goes on. */
    size_t count;
    const uint64_t *addresses, *lengths;
} pyxfer_request;

/* As pyxfer_expect(). If a text id has ended before it was expected, so has the arrival.
 * Errors: EXISTS (also for a text id that was expected before), LIMIT, OUT_OF_RANGE. */
pyxfer_status pyxfer_expect_request(pyxfer_engine *engine, const pyxfer_request *request,
                                    pyxfer_transfer **arrival);

/* Ends a text id that has not been expected, as if it had been revoked. Errors: EXISTS, LIMIT. */
pyxfer_status pyxfer_decline(pyxfer_engine *engine, const char *request);

/* Deletes an arrival's grant and fences it, with no help from the senders: on return no byte of
 * the request is written any more. Returns the final status: PYXFER_REVOKED unless it had ended. */
pyxfer_status pyxfer_revoke(pyxfer_transfer *arrival);

typedef struct pyxfer_notification {
    const char *sender; /* that engine's name */
    const void *data;
    size_t length;
} pyxfer_notification;

/* Takes the oldest notification, waiting as pyxfer_wait() does. Free it with pyxfer_free().
 * Returns PYXFER_PENDING if none came. */
pyxfer_status pyxfer_next_notification(pyxfer_engine *engine, double timeout,
                                       pyxfer_notification **notification);

/* ------------------------------------------------------------------------------ event loops */

typedef enum pyxfer_queue {
    PYXFER_COMPLETIONS = 0,
    PYXFER_NOTIFICATIONS = 1,
    PYXFER_LOG_RECORDS = 2
} pyxfer_queue;

/* Gives a descriptor that is readable while the queue holds something or the engine is closed.
 * Only poll it: the engine reads it, and closes it with the last handle. Errors: SYSTEM_ERROR. */
pyxfer_status pyxfer_event_fd(pyxfer_engine *engine, pyxfer_queue queue, int *fd);

/* Puts `tag` on the completion queue when the transfer is final, or now if it is already.
 * Freeing the transfer takes the tag off again. Errors: EXISTS (it is being watched). */
pyxfer_status pyxfer_watch(pyxfer_transfer *transfer, uint64_t tag);

/* Takes the oldest tag, without waiting. With none, returns PYXFER_PENDING, or after closing
 * PYXFER_CLOSED. */
pyxfer_status pyxfer_next_completion(pyxfer_engine *engine, uint64_t *tag);

typedef struct pyxfer_log_record {
    size_t size;
    int level; /* 10 debug, 20 info, 30 warning, 40 error */
    char text[1024];
} pyxfer_log_record;

/* With the setting log=queue, takes the oldest log record, without waiting, even after closing.
 * With none, returns PYXFER_PENDING, or after closing PYXFER_CLOSED. */
pyxfer_status pyxfer_next_log(pyxfer_engine *engine, pyxfer_log_record *record);

/* ---------------------------------------------------------------------- counters and reports */

typedef struct pyxfer_counters {
    size_t size;
    uint64_t transfers, errors;          /* outgoing transfers that succeeded, and that failed */
    uint64_t bytes_written, bytes_read;  /* by those that succeeded */
    uint64_t bytes_sent, bytes_received; /* user data on all rails, peers' transfers included */
    uint64_t retries;
    uint64_t notifications; /* received */
} pyxfer_counters;

/* Gives the engine's totals since it was opened. */
pyxfer_status pyxfer_engine_counters(pyxfer_engine *engine, pyxfer_counters *counters);

/* Gives JSON with every choice and its reason, and counters for each peer, rail and NIC.
 * Free it with pyxfer_free(). */
pyxfer_status pyxfer_engine_report(pyxfer_engine *engine, char **json);

/* Gives JSON with the table of settings, and the NICs, GPUs and limits of this host as an engine
 * with these `settings` would see them. It starts no engine. Free it with pyxfer_free(). */
pyxfer_status pyxfer_survey(const char *const *settings, char **json);

#ifdef __cplusplus
}
#endif

#endif
