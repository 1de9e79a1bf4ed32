/* GPU memory, as the core sees it. Any thread may call these, and keeps its current context.
 * None of them starts CUDA in a process that has not. */
#pragma once

#include "base/json.h"
#include "base/log.h"
#include "base/settings.h"
#include "memory/memory.h"

/* One engine's streams, kernels and pinned buffers. It holds nothing until a GPU is used. */
struct devices;

struct devices *devices_open(const struct settings *settings,
                             struct log *log); /* NULL: no memory */
/* Called last, with no lock held. It makes the device_after() calls that are still owed. */
void devices_close(struct devices *devices);

/* Whether any address might be a GPU's. Cheap. */
bool device_in_use(void);

/* Fills `location` for GPU memory, bar `shareable`, and leaves it alone for any other, pinned
 * memory included. Errors: INVALID if the range starts on a GPU but is not all mapped in its
 * primary context. */
pyxfer_status device_locate(const void *address, uint64_t length, struct location *location,
                            struct error *error);

/* This process's number for the GPU at a location, or -1. Cheap. */
int device_ordinal(const struct location *location);

/* For GPU memory that is being registered. It readies the GPU, so that copies allocate nothing,
 * and notes the memory's pages. It may wait for the GPU. */
pyxfer_status device_register(struct devices *devices, struct memory *memory, struct error *error);
/* Quick, and for any memory. */
void device_deregister(struct memory *memory);

/* Whether the application can put other pages under this memory. Quick. */
bool device_is_remappable(const struct memory *memory);

/* Waits for a stream or an event without blocking. `location` is that of the transfer's GPU memory,
 * or NULL. Returns OK if the work is done already, or PENDING, and then calls `ready` once, with
 * NULL or a failure, from a thread that holds no lock and is in no driver call. */
pyxfer_status device_after(struct devices *devices, const struct location *location, bool is_event,
                           uint64_t handle, void (*ready)(void *, const struct error *),
                           void *argument, struct error *error);

/* Exports a range of GPU memory as one dma-buf, to close() once it is registered. The dma-buf
 * starts at `address` rounded down to a host page. Errors: DEVICE, with the reason. */
pyxfer_status device_export_dmabuf(const struct location *location, const void *address,
                                   uint64_t length, int *fd, struct error *error);

/* What to change about this memory's allocator if NICs refuse it; NULL if it is not to blame. */
const char *device_allocator_remedy(const void *address);

/* Whether what a NIC writes to this GPU shows only after a flush. */
bool device_needs_flush(const struct location *location);

/* NICs have been given this GPU memory. From now on its GPU takes part in flushes, and if it is
 * remappable, it has a `pin`, and its pages are watched. */
pyxfer_status device_pin(struct devices *devices, struct memory *memory, struct error *error);
/* For any memory, before the transports let go of it. It waits for the handler. */
void device_unpin(struct memory *memory);

/* Called on a thread that holds none of the core's locks, once pinned memory `is_remapped`:
 * notice() at once, and release() when the NICs have had time to finish with it. */
struct remap_handler {
    void (*notice)(void *argument, struct memory *memory);
    void (*release)(void *argument, struct memory *memory);
    void *argument;
};
void devices_handle_remaps(struct devices *devices, struct remap_handler handler);

enum device_request {
    DEVICE_FLUSH = 1,         /* makes what NICs have written visible to the GPUs' next kernels */
    DEVICE_CHECK_DOUBTED = 2, /* the pages of the pinned memory that device_doubt() has named */
    DEVICE_CHECK_ALL = 4,
};

/* All quick. device_ask() gives a ticket, which is PENDING until its requests and all earlier ones
 * are done. The count of remaps grows after each change of an `is_remapped`. */
void device_doubt(const struct memory *memory);
uint64_t device_ask(struct devices *devices, unsigned requests);
pyxfer_status device_poll(struct devices *devices, uint64_t ticket, struct error *error);
uint64_t device_remap_count(struct devices *devices);

/* Writes the member "gpus" of an engine's report. Quick. */
void devices_report(const struct devices *devices, struct json *json);

/* Writes the member "cuda" of a host's survey. */
void device_survey(struct json *json);
