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

#define WHOLE_FILE 256 /* in an exported descriptor's position, above the GPU's index */

/* CREATED is this process's own memory under cuMemMap(), and MAPPED another's. */
enum kind { PLAIN, EXPANDABLE, ASYNC, PINNED, CREATED, RESERVED, OPENED, MAPPED };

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
    ino_t inode;
} * blocks;

/* While anybody holds one, its chunk has no other. Afterwards its value is soon used again. */
static struct handle {
    struct handle *next;
    struct backing backing;
    struct file *file;
    int references;
    bool is_imported;
} * handles[1024];

/* The handles of one memfd share a descriptor. */
static struct file {
    struct file *next;
    ino_t inode;
    int fd, references;
} * files;

static ino_t inode_of(int fd)
{
    struct stat status = {0};
    fstat(fd, &status);
    return status.st_ino;
}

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
    block->inode = is_mapped(kind) ? inode_of(backing.fd) : 0;
    if (kind != MAPPED && kind != CREATED)
        block->access = 1U << current()->index;
    if (is_mapped(kind))
        REQUIRE(mmap((void *)(address + ARENA), backing.size, PROT_READ | PROT_WRITE,
                     MAP_SHARED | MAP_FIXED, backing.fd, backing.offset) != MAP_FAILED);
    tally("mappings", kind >= OPENED);
    tally("reservations", kind == RESERVED);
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
    tally("reservations", -(block->kind == RESERVED));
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
        if (!a_legal_address && has_habit("sticky")) {
            context->fault = ILLEGAL_ADDRESS;
            return NULL;
        }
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
    if (first == last || !first || !last)
        return first && last;
    for (CUdeviceptr at = address; at - address < bytes; at = first->address + first->backing.size)
        if (!(first = find(at)) || (first->kind != MAPPED && first->kind != CREATED))
            return false;
    return true;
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

/* The same, at addresses that keep these pages whatever is mapped there later. To munmap(). */
void *double_hold_pages(uint64_t address, size_t length)
{
    size_t page = (size_t)getpagesize();
    uint64_t start = address / page * page, end = roundup(address + length, page);
    char *held = mmap(NULL, end - start, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    pthread_mutex_lock(&lock);
    for (uint64_t at = start, next = 0; at < end; at = next) {
        const struct block *block = find(at);
        next = MIN(end, roundup(block->address + block->backing.size, page));
        REQUIRE(mremap((char *)at + ARENA, 0, next - at, MREMAP_MAYMOVE | MREMAP_FIXED,
                       held + (at - start)) != MAP_FAILED);
    }
    pthread_mutex_unlock(&lock);
    return held + (address - start);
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
    BEGIN(LOCK);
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
    if (block->kind == EXPANDABLE || block->kind == CREATED)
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
    if (!block || (block->kind > ASYNC && block->kind != CREATED) || address % page ||
        size % page || !within_one_allocation(address, size - page + 1) ||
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
    take_time("mapping");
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

static struct handle **bucket_of(ino_t inode, off_t offset)
{
    return &handles[(inode * 97 + (size_t)offset / CHUNK) % LENGTH(handles)];
}

static CUresult hold_handle(CUmemGenericAllocationHandle *value, struct backing backing,
                            ino_t inode, bool is_imported)
{
    struct handle **bucket = bucket_of(inode, backing.offset), *handle = *bucket;
    while (handle && (is_imported || handle->is_imported || handle->file->inode != inode ||
                      handle->backing.offset != backing.offset))
        handle = handle->next;
    if (!handle) {
        struct file *file = files;
        while (file && file->inode != inode)
            file = file->next;
        if (!file) {
            REQUIRE((file = malloc(sizeof *file)));
            *file = (struct file){files, inode, fcntl(backing.fd, F_DUPFD_CLOEXEC, 0), 0};
            files = file;
        }
        file->references++;
        backing.fd = file->fd;
        REQUIRE((handle = malloc(sizeof *handle)));
        *handle = (struct handle){*bucket, backing, file, 0, is_imported};
        *bucket = handle;
    }
    handle->references++;
    *value = (uintptr_t)handle;
    tally("handles", 1);
    return CUDA_SUCCESS;
}

static void release_handle(struct handle *handle)
{
    tally("handles", -1);
    if (--handle->references)
        return;
    struct file *file = handle->file, **file_link = &files;
    struct handle **link = bucket_of(file->inode, handle->backing.offset);
    while (*link != handle)
        link = &(*link)->next;
    *link = handle->next;
    free(handle);
    if (--file->references)
        return;
    while (*file_link != file)
        file_link = &(*file_link)->next;
    *file_link = file->next;
    close(file->fd);
    free(file);
}

/* The properties are taken to be those of memory on the current GPU that can be exported. */
CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size, const void *properties,
                     unsigned long long flags)
{
    BEGIN(NO_CAPTURE);
    if (!size || size % CHUNK || flags)
        return CUDA_ERROR_INVALID_VALUE;
    struct backing backing = {getpid(), memfd_create("cuda-double", MFD_CLOEXEC), current()->index,
                              0, size};
    REQUIRE(!ftruncate(backing.fd, (off_t)size));
    hold_handle(handle, backing, inode_of(backing.fd), false);
    close(backing.fd);
    return CUDA_SUCCESS;
}

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle *handle, void *address)
{
    BEGIN(NO_CAPTURE);
    const struct block *block = find((uintptr_t)address);
    if (!block || (block->kind != EXPANDABLE && block->kind != CREATED))
        return CUDA_ERROR_INVALID_VALUE;
    struct backing chunk = block->backing;
    if (block->kind == EXPANDABLE) {
        chunk.offset += (off_t)(((uintptr_t)address - block->address) / CHUNK * CHUNK);
        chunk.size = CHUNK;
    }
    return hold_handle(handle, chunk, block->inode, false);
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle)
{
    BEGIN(NO_CAPTURE);
    release_handle((struct handle *)handle);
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
    struct backing backing = ((struct handle *)handle)->backing;
    backing.offset += backing.gpu_index + (backing.size > CHUNK ? WHOLE_FILE : 0);
    return (*(int *)fd = reopen(backing)) < 0 ? OUT_OF_MEMORY : CUDA_SUCCESS;
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle *handle, void *shared,
                                        CUmemAllocationHandleType type)
{
    BEGIN(NO_CAPTURE);
    REQUIRE(type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
    take_time("mapping");
    int fd = (int)(uintptr_t)shared;
    struct stat status;
    off_t position = lseek(fd, 0, SEEK_CUR), marks = position % (off_t)CHUNK;
    if (position < 0 || fstat(fd, &status))
        return CUDA_ERROR_INVALID_VALUE;
    struct backing backing = {getpid(), fd, (int)marks % WHOLE_FILE, position - marks,
                              marks & WHOLE_FILE ? (size_t)status.st_size : CHUNK};
    return hold_handle(handle, backing, status.st_ino, true);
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
    const struct handle *mapped = (struct handle *)handle;
    if (!reservation || address % CHUNK || size != mapped->backing.size || offset || flags ||
        size > reservation->address + reservation->backing.size - address || find(address))
        return CUDA_ERROR_INVALID_VALUE;
    struct block *block = add(mapped->is_imported ? MAPPED : CREATED, address, mapped->backing);
    if (block->kind == CREATED)
        block->backing.fd = fcntl(block->backing.fd, F_DUPFD_CLOEXEC, 0);
    return CUDA_SUCCESS;
}

/* A whole mapping of the virtual-memory API that starts there, and lies within `size` bytes. */
static struct block *find_chunk(CUdeviceptr address, size_t size)
{
    struct block *block = find(address);
    return block && block->address == address && block->backing.size <= size &&
                   (block->kind == MAPPED || block->kind == CREATED)
               ? block
               : NULL;
}

CUresult cuMemGetAccess(unsigned long long *flags, const CUmemLocation *location,
                        CUdeviceptr address)
{
    BEGIN(CONTEXT);
    const struct block *block = find(address);
    CUcontext context = context_of(location->id);
    if (!block || !context || (block->kind != EXPANDABLE && !find_chunk(block->address, SIZE_MAX)))
        return CUDA_ERROR_INVALID_VALUE;
    *flags = block->access & 1U << context->index ? CU_MEM_ACCESS_FLAGS_PROT_READWRITE : 0;
    return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr address, size_t size, const CUmemAccessDesc *access,
                        size_t count)
{
    BEGIN(NO_CAPTURE);
    CUcontext context = context_of(access->location.id);
    REQUIRE(count == 1 && context && access->location.type == CU_MEM_LOCATION_TYPE_DEVICE &&
            access->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
    for (size_t at = 0; at < size;) {
        struct block *block = find_chunk(address + at, size - at);
        if (!block)
            return CUDA_ERROR_INVALID_VALUE;
        if (!can_access(context, block->backing))
            return INVALID_DEVICE;
        block->access |= 1U << context->index;
        at += block->backing.size;
    }
    return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr address, size_t size)
{
    BEGIN(NO_CAPTURE);
    wait_for_context();
    REQUIRE(size && size % CHUNK == 0);
    for (size_t at = 0; at < size;) {
        struct block *block = find_chunk(address + at, size - at);
        REQUIRE(block);
        at += block->backing.size;
        if (block->kind == CREATED)
            close(block->backing.fd);
        drop(block);
    }
    return CUDA_SUCCESS;
}
