/* Device memory is a memfd. Its own addresses are never mapped, so the CPU faults on them; the
 * "GPU" works through an alias at a fixed distance.
 *
 * CUDA_DOUBLE_ALLOCATOR makes cuMemAlloc() give memory that answers as that of each torch
 * allocator did on an H200. */
#include "double.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define ARENA (64 * KIB * MIB)
#define CHUNK (2 * MIB)

enum kind { PLAIN, EXPANDABLE, ASYNC, PINNED, OPENED, RESERVED, MAPPED };

/* What an IPC handle and an allocation handle stand for. */
struct backing {
    pid_t owner;
    int fd, gpu_index;
    off_t offset;
    size_t size;
};

static struct block {
    struct block *next;
    enum kind kind;
    CUdeviceptr address;
    struct backing backing;
    unsigned access; /* a bit for the index of each GPU that may touch it */
    int ordinal, references;
    bool sync_memops;
} * blocks;

static struct block *find(CUdeviceptr address)
{
    struct block *block = blocks;
    while (block && (block->kind == RESERVED || address - block->address >= block->backing.size))
        block = block->next;
    return block;
}

static struct block *find_exactly(CUdeviceptr address, enum kind kind)
{
    struct block *block = blocks;
    while (block && (block->kind != kind || block->address != address))
        block = block->next;
    return block;
}

static bool is_free(CUdeviceptr address, size_t size)
{
    const struct block *block = blocks;
    while (block &&
           (block->address >= address + size || block->address + block->backing.size <= address))
        block = block->next;
    return !block;
}

/* Allocations have unmapped gaps between them, and an address is used again only long after. */
static CUdeviceptr reserve(size_t size)
{
    static char *arena;
    static size_t used;
    if (!arena)
        arena =
            mmap(NULL, 2 * ARENA, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (arena == MAP_FAILED || size > ARENA / 4)
        return 0;
    size_t room = roundup(size, CHUNK) + CHUNK;
    for (size_t tried = 0; tried < ARENA; tried += room) {
        used = used + room + CHUNK > ARENA ? room : used + room;
        CUdeviceptr address = roundup((uintptr_t)arena, CHUNK) + used - room;
        if (is_free(address, room))
            return address;
    }
    return 0;
}

static bool is_mapped(enum kind kind)
{
    return kind != PINNED && kind != RESERVED;
}

static struct block *add(enum kind kind, CUdeviceptr address, struct backing backing)
{
    struct block *block = malloc(sizeof *block);
    REQUIRE(block && address);
    *block = (struct block){blocks, kind, address, backing, 0, current()->ordinal, 1};
    if (kind != MAPPED)
        block->access = 1U << current()->index;
    if (is_mapped(kind))
        REQUIRE(mmap((void *)(address + ARENA), backing.size, PROT_READ | PROT_WRITE,
                     MAP_SHARED | MAP_FIXED, backing.fd, backing.offset) != MAP_FAILED);
    tally("mappings", kind >= OPENED);
    return blocks = block;
}

static CUresult drop(struct block *block)
{
    REQUIRE(block);
    struct block **link = &blocks;
    while (*link != block)
        link = &(*link)->next;
    *link = block->next;
    if (is_mapped(block->kind))
        REQUIRE(mmap((void *)(block->address + ARENA), block->backing.size, PROT_NONE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED, -1, 0) != MAP_FAILED);
    tally("mappings", -(block->kind >= OPENED));
    free(block);
    return CUDA_SUCCESS;
}

char *reach(CUcontext context, CUdeviceptr address, size_t bytes)
{
    struct block *block = NULL;
    for (CUdeviceptr at = address; at - address < bytes;
         at = block->address + block->backing.size) {
        block = find(at);
        bool a_legal_address = block && block->access & 1U << context->index;
        REQUIRE(a_legal_address);
    }
    static _Alignas(16) char zeros[MIB];
    if (block && block->kind >= OPENED && block->backing.gpu_index != context->index &&
        lacks("routing") && bytes <= MIB / 2)
        return zeros + address % 16;
    return (char *)address + (block && block->kind == PINNED ? 0 : ARENA);
}

bool within_one_allocation(CUdeviceptr address, size_t bytes)
{
    struct block *first = find(address), *last = find(address + bytes - 1);
    return first && last && (first == last || (first->kind == MAPPED && last->kind == MAPPED));
}

/* For a stand-in NIC: where the CPU finds these device bytes, or NULL if they are none. */
void *double_backing(uint64_t address, size_t length)
{
    pthread_mutex_lock(&lock);
    bool on_device =
        within_one_allocation(address, MAX(length, 1)) && find(address)->kind != PINNED;
    pthread_mutex_unlock(&lock);
    return on_device ? (char *)address + ARENA : NULL;
}

CUresult cuMemAlloc_v2(CUdeviceptr *address, size_t size)
{
    BEGIN(NO_CAPTURE);
    const char *allocator = getenv("CUDA_DOUBLE_ALLOCATOR");
    enum kind kind = PLAIN;
    if (allocator && strcmp(allocator, "default"))
        kind = strcmp(allocator, "async") ? EXPANDABLE : ASYNC;
    if (!size)
        return CUDA_ERROR_INVALID_VALUE;
    size = kind == EXPANDABLE ? roundup(size, CHUNK) : size;
    if (!(*address = reserve(size)))
        return OUT_OF_MEMORY;
    struct backing backing = {getpid(), memfd_create("cuda-double", MFD_CLOEXEC), current()->index,
                              0, size};
    REQUIRE(!ftruncate(backing.fd, (off_t)size));
    add(kind, *address, backing);
    return CUDA_SUCCESS;
}

CUresult cuMemFree_v2(CUdeviceptr address)
{
    BEGIN(NO_CAPTURE);
    struct block *block = find(address);
    REQUIRE(block && block->address == address && block->kind <= ASYNC);
    close(block->backing.fd);
    return drop(block);
}

CUresult cuMemHostAlloc(void **address, size_t size, unsigned flags)
{
    BEGIN(NO_CAPTURE);
    *address = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (*address == MAP_FAILED)
        return OUT_OF_MEMORY;
    add(PINNED, (uintptr_t)*address, (struct backing){.size = size})->access = ~0U;
    tally("pinned", (long)size);
    return CUDA_SUCCESS;
}

CUresult cuMemFreeHost(void *address)
{
    BEGIN(NO_CAPTURE);
    wait_for_context();
    struct block *block = find_exactly((uintptr_t)address, PINNED);
    REQUIRE(block);
    munmap(address, block->backing.size);
    tally("pinned", -(long)block->backing.size);
    return drop(block);
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *attributes, void **values,
                                CUdeviceptr address)
{
    BEGIN(DRIVER);
    const struct block *block = find(address);
    for (unsigned at = 0; at < count; at++) {
        switch (attributes[at]) {
        case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
            *(unsigned *)values[at] = !block ? 0 : block->kind == PINNED ? 1 : CU_MEMORYTYPE_DEVICE;
            break;
        case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
            *(int *)values[at] = block ? block->ordinal : -2;
            break;
        case CU_POINTER_ATTRIBUTE_CONTEXT:
            *(void **)values[at] = !block || block->kind != PLAIN ? NULL
                                   : lacks("primary")             ? (void *)&blocks
                                                                  : context_of(block->ordinal);
            break;
        case CU_POINTER_ATTRIBUTE_DEVICE_POINTER:
            *(CUdeviceptr *)values[at] = block && !lacks("primary") ? address : 0;
            break;
        case CU_POINTER_ATTRIBUTE_IS_MANAGED:
            *(unsigned *)values[at] = 0;
            break;
        case CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE:
            *(void **)values[at] = block && block->kind == ASYNC ? &blocks : NULL;
            break;
        default:
            return CUDA_ERROR_INVALID_VALUE;
        }
    }
    return CUDA_SUCCESS;
}

CUresult cuPointerSetAttribute(const void *value, CUpointer_attribute attribute,
                               CUdeviceptr address)
{
    BEGIN(CONTEXT);
    struct block *block = find(address);
    if (!block || attribute != CU_POINTER_ATTRIBUTE_SYNC_MEMOPS)
        return CUDA_ERROR_INVALID_VALUE;
    if (block->kind == EXPANDABLE)
        return CUDA_ERROR_NOT_SUPPORTED;
    block->sync_memops = *(const unsigned *)value;
    return CUDA_SUCCESS;
}

bool has_sync_memops(CUdeviceptr address)
{
    const struct block *block = find(address);
    return current()->flags & CU_CTX_SYNC_MEMOPS || (block && block->sync_memops);
}

CUresult cuMemGetAddressRange_v2(CUdeviceptr *base, size_t *size, CUdeviceptr address)
{
    BEGIN(CONTEXT);
    const struct block *block = find(address);
    if (!block)
        return NOT_FOUND;
    *base = block->kind == EXPANDABLE ? address / CHUNK * CHUNK : block->address;
    *size = block->kind == EXPANDABLE ? CHUNK : block->backing.size;
    return CUDA_SUCCESS;
}

/* A new descriptor, whose position is where the bytes start. */
static int reopen(struct backing backing)
{
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/fd/%d", backing.owner, backing.fd);
    int fd = open(path, O_RDWR | O_CLOEXEC);
    lseek(fd, backing.offset, SEEK_SET);
    return fd;
}

CUresult cuMemGetHandleForAddressRange(void *fd, CUdeviceptr address, size_t size,
                                       CUmemRangeHandleType type, unsigned long long flags)
{
    BEGIN(NO_CAPTURE);
    const struct block *block = find(address);
    size_t page = (size_t)getpagesize();
    if (lacks("dmabuf"))
        return CUDA_ERROR_NOT_SUPPORTED;
    if (!block || block->kind > ASYNC || address % page || size % page ||
        address + size > block->address + roundup(block->backing.size, page) ||
        (block->kind == ASYNC && block->backing.size < 100 * MIB) ||
        type != CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD)
        return CUDA_ERROR_INVALID_VALUE;
    struct backing backing = block->backing;
    backing.offset = (off_t)(address - block->address);
    *(int *)fd = reopen(backing);
    return CUDA_SUCCESS;
}

static bool can_access(CUcontext context, struct backing backing)
{
    return backing.gpu_index == context->index || !lacks("p2p");
}

CUresult cuIpcGetMemHandle(CUipcMemHandle *handle, CUdeviceptr address)
{
    BEGIN(NO_CAPTURE);
    const struct block *block = find(address);
    if (!block || block->kind != PLAIN)
        return CUDA_ERROR_INVALID_VALUE;
    REQUIRE(address == block->address);
    *handle = (CUipcMemHandle){0};
    memcpy(handle, &block->backing, sizeof block->backing);
    return CUDA_SUCCESS;
}

CUresult cuIpcOpenMemHandle_v2(CUdeviceptr *address, CUipcMemHandle handle, unsigned flags)
{
    BEGIN(NO_CAPTURE);
    REQUIRE(flags == CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
    struct backing backing;
    memcpy(&backing, &handle, sizeof backing);
    if (backing.owner == getpid() && !lacks("isolation"))
        return INVALID_CONTEXT;
    if (!can_access(current(), backing))
        return PEER_ACCESS_UNSUPPORTED;
    for (struct block *block = blocks; block; block = block->next) {
        if (block->kind == OPENED && block->ordinal == current()->ordinal &&
            block->backing.owner == backing.owner && block->backing.fd == backing.fd) {
            block->references++;
            *address = block->address;
            return CUDA_SUCCESS;
        }
    }
    struct backing ours = backing;
    if ((ours.fd = reopen(backing)) < 0)
        return INVALID_HANDLE;
    *address = reserve(backing.size);
    add(OPENED, *address, ours)->backing = backing;
    close(ours.fd);
    return CUDA_SUCCESS;
}

CUresult cuIpcCloseMemHandle(CUdeviceptr address)
{
    BEGIN(NO_CAPTURE);
    wait_for_context();
    struct block *block = find_exactly(address, OPENED);
    REQUIRE(block && block->ordinal == current()->ordinal);
    return --block->references ? CUDA_SUCCESS : drop(block);
}

static CUresult make_handle(CUmemGenericAllocationHandle *handle, struct backing backing)
{
    struct backing *copy = malloc(sizeof *copy);
    REQUIRE(copy);
    *copy = backing;
    copy->fd = fcntl(backing.fd, F_DUPFD_CLOEXEC, 0);
    *handle = (uintptr_t)copy;
    tally("handles", 1);
    return CUDA_SUCCESS;
}

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle *handle, void *address)
{
    BEGIN(NO_CAPTURE);
    const struct block *block = find((uintptr_t)address);
    if (!block || block->kind != EXPANDABLE)
        return CUDA_ERROR_INVALID_VALUE;
    struct backing chunk = block->backing;
    chunk.offset = (off_t)(((uintptr_t)address - block->address) / CHUNK * CHUNK);
    chunk.size = CHUNK;
    return make_handle(handle, chunk);
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle)
{
    BEGIN(NO_CAPTURE);
    close(((struct backing *)handle)->fd);
    free((void *)handle);
    tally("handles", -1);
    return CUDA_SUCCESS;
}

/* An exported chunk's file position also carries its GPU, in the bits below the chunk size. */
CUresult cuMemExportToShareableHandle(void *fd, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType type, unsigned long long flags)
{
    BEGIN(NO_CAPTURE);
    REQUIRE(type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR && !flags);
    if (lacks("descriptors"))
        return CUDA_ERROR_INVALID_VALUE;
    struct backing backing = *(struct backing *)handle;
    backing.offset += backing.gpu_index;
    return (*(int *)fd = reopen(backing)) < 0 ? OUT_OF_MEMORY : CUDA_SUCCESS;
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle *handle, void *shared,
                                        CUmemAllocationHandleType type)
{
    BEGIN(NO_CAPTURE);
    REQUIRE(type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
    int fd = (int)(uintptr_t)shared;
    off_t position = lseek(fd, 0, SEEK_CUR), gpu_index = position % (off_t)CHUNK;
    if (position < 0)
        return CUDA_ERROR_INVALID_VALUE;
    return make_handle(handle,
                       (struct backing){getpid(), fd, (int)gpu_index, position - gpu_index, CHUNK});
}

CUresult cuMemAddressReserve(CUdeviceptr *address, size_t size, size_t alignment, CUdeviceptr hint,
                             unsigned long long flags)
{
    BEGIN(NO_CAPTURE);
    if (!size || size % CHUNK || flags)
        return CUDA_ERROR_INVALID_VALUE;
    if (!(*address = reserve(size)))
        return OUT_OF_MEMORY;
    add(RESERVED, *address, (struct backing){.size = size});
    return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t size)
{
    BEGIN(NO_CAPTURE);
    struct block *block = find_exactly(address, RESERVED);
    REQUIRE(block && block->backing.size == size);
    for (size_t at = 0; at < size; at += CHUNK)
        REQUIRE(!find(address + at));
    return drop(block);
}

CUresult cuMemMap(CUdeviceptr address, size_t size, size_t offset,
                  CUmemGenericAllocationHandle handle, unsigned long long flags)
{
    BEGIN(NO_CAPTURE);
    const struct block *reservation = blocks;
    while (reservation && (reservation->kind != RESERVED ||
                           address - reservation->address >= reservation->backing.size))
        reservation = reservation->next;
    if (!reservation || address % CHUNK || size != CHUNK || offset || flags || find(address))
        return CUDA_ERROR_INVALID_VALUE;
    add(MAPPED, address, *(struct backing *)handle);
    return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr address, size_t size, const CUmemAccessDesc *access,
                        size_t count)
{
    BEGIN(NO_CAPTURE);
    CUcontext context = context_of(access->location.id);
    REQUIRE(count == 1 && context && access->location.type == CU_MEM_LOCATION_TYPE_DEVICE &&
            access->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
    for (size_t at = 0; at < size; at += CHUNK) {
        struct block *block = find_exactly(address + at, MAPPED);
        if (!block)
            return CUDA_ERROR_INVALID_VALUE;
        if (!can_access(context, block->backing))
            return INVALID_DEVICE;
        block->access |= 1U << context->index;
    }
    return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr address, size_t size)
{
    BEGIN(NO_CAPTURE);
    wait_for_context();
    REQUIRE(size && size % CHUNK == 0);
    for (size_t at = 0; at < size; at += CHUNK)
        drop(find_exactly(address + at, MAPPED));
    return CUDA_SUCCESS;
}
