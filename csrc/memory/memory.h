/* What an address is, and a list of such addresses as a stream of bytes. */
#pragma once

#include "base/error.h"
#include "base/util.h"

#include <string.h>
#include <sys/uio.h>

/* Where memory lives. It travels to peers, and has no padding: equal locations compare equal by
 * memcmp, and memory in equal locations takes the same rails. */
struct location {
    uint8_t kind;      /* a pyxfer_memory, but see FILE_LOCATION */
    uint8_t shareable; /* GPU memory that another process can map */
    int16_t numa_node; /* -1 if unknown */
    uint8_t uuid[16];  /* the GPU's; ordinals differ between processes */
    char pci[16];      /* the GPU's address as sysfs spells it, such as "0000:3b:00.0" */
};

#define HOST_LOCATION ((struct location){.kind = PYXFER_HOST_MEMORY, .numa_node = -1})

/* To routes and to peers a file is host memory that no NIC has keys for, so any release reaches it.
 * The UUID keeps its pieces out of the slices of real memory. */
#define FILE_LOCATION                                                                              \
    ((struct location){.kind = PYXFER_HOST_MEMORY, .numa_node = -1, .uuid = "file"})

static inline bool location_is_file(const struct location *location)
{
    return !memcmp(location, &FILE_LOCATION, sizeof *location);
}

static inline pyxfer_memory location_memory(const struct location *location)
{
    return location_is_file(location) ? PYXFER_FILE_MEMORY : location->kind;
}

#define MAX_TRANSPORTS 4

/* A range of this process's memory that transfers may use. */
struct memory {
    char *address;
    uint64_t length;
    uint32_t access; /* pyxfer_access bits */
    struct location location;
    struct file *file;        /* of a file, whose `address` is made up; else NULL */
    struct page_map *pages;   /* of registered GPU memory, else NULL */
    struct pin *pin;          /* if NICs were given it, and it can be remapped */
    _Atomic bool is_remapped; /* so what they were given is no longer it */
    /* Each transport's own state. Memory that was never registered has none, is not shareable,
     * and its range means nothing. */
    void *registrations[MAX_TRANSPORTS];
};

/* Says which memory some consecutive spans lie in. */
struct span_group {
    const struct memory *memory;
    const struct iovec *end; /* just past its last span */
};

/* Scattered bytes, consumed from the front. No span is empty, and all lie in one location. */
struct spans {
    struct iovec *next; /* changed in place as it is consumed */
    size_t count, bytes;
    const struct span_group *groups; /* only for user data, else NULL */
    bool on_device;
    bool streaming;  /* part of a transfer too large to be worth keeping in the cache */
    bool is_padding; /* host bytes that only stand in for user data that was revoked */
};

static inline struct spans spans_of(struct iovec *span)
{
    return (struct spans){.next = span, .count = 1, .bytes = span->iov_len};
}

void spans_skip(struct spans *spans, size_t bytes);

/* Both consume `bytes` of host spans. Scattered bytes are visible to other threads on return. */
void host_gather(struct spans *spans, void *to, size_t bytes);
void host_scatter(struct spans *spans, const void *from, size_t bytes);
/* Like host_gather(), but past the cache where the processor allows. */
void host_gather_streaming(struct spans *spans, void *to, size_t bytes);

/* For host memory. Both try the access at the two ends only, which costs the same at any size. */
bool memory_is_readable(uint64_t address, uint64_t length);
bool memory_is_writable(uint64_t address, uint64_t length);

/* By a few samples; -1 if they differ. */
int host_numa_node(const char *address, uint64_t length);

/* Finds the location of a range, bar the NUMA node of host memory.
 * Errors: INVALID if it is not mapped. */
pyxfer_status memory_locate(const void *address, uint64_t length, struct location *location,
                            struct error *error);
