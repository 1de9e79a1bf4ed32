#include "memory/memory.h"

#include "memory/device.h"

#include <errno.h>
#include <inttypes.h>
#include <linux/futex.h>
#include <linux/mempolicy.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

void spans_skip(struct spans *spans, size_t bytes)
{
    spans->bytes -= bytes;
    for (; bytes && bytes >= spans->next->iov_len; spans->next++, spans->count--)
        bytes -= spans->next->iov_len;
    if (bytes) {
        spans->next->iov_base = (char *)spans->next->iov_base + bytes;
        spans->next->iov_len -= bytes;
    }
}

/* The kernel compares the word, wakes nobody, and gives EFAULT where a load would crash. */
static bool is_readable(uint64_t address)
{
    uint64_t word = address - address % sizeof(uint32_t);
    return syscall(SYS_futex, word, FUTEX_CMP_REQUEUE_PRIVATE, 0, 0L, word, 0) >= 0 ||
           errno != EFAULT;
}

/* And here it adds zero to the word, atomically. */
static bool is_writable(uint64_t address)
{
    uint32_t unused = 0;
    return syscall(SYS_futex, &unused, FUTEX_WAKE_OP_PRIVATE, 0, 0L,
                   address - address % sizeof(uint32_t),
                   FUTEX_OP(FUTEX_OP_ADD, 0, FUTEX_OP_CMP_NE, 0)) >= 0 ||
           errno != EFAULT;
}

bool memory_is_writable(uint64_t address, uint64_t length)
{
    return is_writable(address) && is_writable(address + length - 1);
}

bool memory_is_readable(uint64_t address, uint64_t length)
{
    uint64_t within = address & (uint64_t)(sysconf(_SC_PAGESIZE) - 1);
    /* With MS_ASYNC this only walks the mappings. But GPU memory that the driver does not own up
     * to, being freed or another vendor's, lies in a mapping too: one that allows no access. */
    return address && length <= UINT64_MAX - address &&
           (!msync((void *)(address - within), within + length, MS_ASYNC) || errno != ENOMEM) &&
           is_readable(address) && is_readable(address + length - 1);
}

static int node_of(const char *address)
{
    int node = -1;
    return syscall(SYS_get_mempolicy, &node, NULL, 0, address, MPOL_F_NODE | MPOL_F_ADDR) ? -1
                                                                                          : node;
}

int host_numa_node(const char *address, uint64_t length)
{
    int node = node_of(address);
    return node == node_of(address + length / 2) && node == node_of(address + length - 1) ? node
                                                                                          : -1;
}

pyxfer_status memory_locate(const void *address, uint64_t length, struct location *location,
                            struct error *error)
{
    *location = HOST_LOCATION;
    if (device_locate(address, length, location, error))
        return error->status;
    if (location->kind == PYXFER_HOST_MEMORY && !memory_is_readable((uintptr_t)address, length))
        return error_set(error, PYXFER_INVALID,
                         "the %" PRIu64 " bytes at 0x%" PRIxPTR " are not this process's memory",
                         length, (uintptr_t)address);
    return PYXFER_OK;
}
