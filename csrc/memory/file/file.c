#include "memory/file/file.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <libgen.h>
#include <limits.h>
#include <linux/fs.h>
#include <pyxfer_private.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#define USUAL_ALIGNMENT 4096 /* where the kernel does not tell */

/* A duplicate would share its flags with the original, which may be the application's. */
static int reopen(int fd, int flags)
{
    char link[32];
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    return open(link, (fcntl(fd, F_GETFL) & (O_ACCMODE | O_SYNC | O_NOATIME)) | O_CLOEXEC | flags);
}

static int any_fd(const struct file *file)
{
    return file->direct_fd >= 0 ? file->direct_fd : file->buffered_fd;
}

int file_buffered_fd(struct file *file)
{
    if (file->buffered_fd < 0) {
        pthread_mutex_lock(&file->opening);
        if (file->buffered_fd < 0)
            file->buffered_fd = reopen(file->direct_fd, 0);
        pthread_mutex_unlock(&file->opening);
    }
    return file->buffered_fd;
}

int64_t file_size(const struct file *file)
{
    uint64_t size = 0;
    if (file->is_block_device)
        return ioctl(any_fd(file), BLKGETSIZE64, &size) ? -1 : (int64_t)size;
    struct statx facts; /* on NFS, fstat() would first write all dirty pages back */
    return statx(any_fd(file), "", AT_EMPTY_PATH | AT_STATX_DONT_SYNC, STATX_SIZE, &facts)
               ? -1
               : (int64_t)facts.stx_size;
}

/* A file that is only offered for reading would serve the new zeros as if they were data. */
static bool may_grow(const pyxfer_file *given, uint32_t access)
{
    return given->path && given->length && !(access & PYXFER_READ_ONLY) &&
           (access & PYXFER_REMOTE_WRITE || !(access & PYXFER_REMOTE_READ));
}

static bool is_forbidden(int number)
{
    return number == EACCES || number == EPERM || number == EROFS || number == ETXTBSY;
}

/* O_NONBLOCK, or opening a named pipe would wait for its other end. */
static int open_path(const pyxfer_file *given, uint32_t access)
{
    int flags = O_CLOEXEC | O_NOCTTY | O_NONBLOCK, fd = -1;
    if (!(access & PYXFER_READ_ONLY))
        fd = open(given->path, flags | O_RDWR | (may_grow(given, access) ? O_CREAT : 0), 0600);
    if (access & PYXFER_READ_ONLY || (fd < 0 && is_forbidden(errno))) {
        int first = access & PYXFER_READ_ONLY ? 0 : errno;
        if ((fd = open(given->path, flags | O_RDONLY)) < 0 && first)
            errno = first;
    }
    if (fd >= 0)
        fcntl(fd, F_SETFL, 0);
    return fd;
}

static pyxfer_status open_descriptor(const pyxfer_file *given, const char *what, uint32_t *access,
                                     struct file *file, struct error *error)
{
    if (given->flags & PYXFER_BORROW_FD)
        file->borrowed_fd = given->fd;
    int fd = given->path              ? open_path(given, *access)
             : file->borrowed_fd >= 0 ? file->borrowed_fd
                                      : fcntl(given->fd, F_DUPFD_CLOEXEC, 0);
    if (fd < 0) {
        int number = errno;
        error_from_errno(error, "cannot open %s", what);
        if (is_forbidden(number))
            error->status = PYXFER_DENIED;
        else if (number == EBADF || number == EISDIR)
            error->status = PYXFER_INVALID;
        return error->status;
    }
    int flags = fcntl(fd, F_GETFL), mode = flags & O_ACCMODE;
    if (flags & O_DIRECT)
        file->direct_fd = fd;
    else
        file->buffered_fd = fd;
    if (flags & (O_APPEND | O_PATH))
        return error_set(error, PYXFER_INVALID, "%s was opened with %s, so it takes no offsets",
                         what, flags & O_PATH ? "O_PATH" : "O_APPEND");
    if (mode == O_RDONLY && *access & PYXFER_REMOTE_WRITE)
        return error_set(error, PYXFER_DENIED, "%s is read-only, so peers cannot write it", what);
    if (mode == O_WRONLY && *access & PYXFER_REMOTE_READ)
        return error_set(error, PYXFER_DENIED, "%s is write-only, so peers cannot read it", what);
    *access |= mode == O_RDONLY ? PYXFER_READ_ONLY : 0;
    return PYXFER_OK;
}

static pyxfer_status examine(struct inodes *inodes, const char *what, struct file *file,
                             struct error *error)
{
    struct statx facts;
    unsigned wanted = STATX_TYPE | STATX_INO;
#ifdef STATX_DIOALIGN
    wanted |= STATX_DIOALIGN;
#endif
    if (statx(any_fd(file), "", AT_EMPTY_PATH, wanted, &facts))
        return error_from_errno(error, "cannot examine %s", what);
    file->is_block_device = S_ISBLK(facts.stx_mode);
    if (!file->is_block_device && !S_ISREG(facts.stx_mode))
        return error_set(error, PYXFER_INVALID, "%s is neither a file nor a block device", what);
    file->device = file->is_block_device ? makedev(facts.stx_rdev_major, facts.stx_rdev_minor)
                                         : makedev(facts.stx_dev_major, facts.stx_dev_minor);
    if (!(file->inode =
              inode_hold(inodes, file->device, file->is_block_device ? 0 : facts.stx_ino)))
        return error_no_memory(error);
    file->offset_alignment = file->address_alignment = USUAL_ALIGNMENT;
#ifdef STATX_DIOALIGN
    if (facts.stx_mask & STATX_DIOALIGN && facts.stx_dio_offset_align && facts.stx_dio_mem_align) {
        file->offset_alignment = facts.stx_dio_offset_align;
        file->address_alignment = facts.stx_dio_mem_align;
    }
#endif
    return PYXFER_OK;
}

/* fallocate() comes first, as it cannot cut off what another process has added meanwhile. */
static bool grow(const struct file *file, int64_t size)
{
    /* This is the application's thread, which the kernel would send SIGXFSZ. */
    struct rlimit limit;
    if (!getrlimit(RLIMIT_FSIZE, &limit) && (rlim_t)size > limit.rlim_cur) {
        errno = EFBIG;
        return false;
    }
    return !fallocate(any_fd(file), 0, size - 1, 1) || file_size(file) >= size ||
           !ftruncate(any_fd(file), size);
}

static pyxfer_status measure(const pyxfer_file *given, const char *what, struct memory *memory,
                             struct error *error)
{
    struct file *file = memory->file;
    int64_t size = file_size(file), wanted = (int64_t)given->length;
    if (size < 0)
        return error_from_errno(error, "cannot find the size of %s", what);
    if (!size && !wanted)
        return error_set(error, PYXFER_INVALID, "%s is empty: give the region's size", what);
    memory->length = MIN((uint64_t)(wanted ? wanted : size), MAX_FILE_BYTES);
    if (size < wanted && (given->path || file->is_block_device)) {
        if (file->is_block_device || !may_grow(given, memory->access))
            return error_set(error, PYXFER_OUT_OF_RANGE,
                             "%s has only %" PRId64 " bytes, not %" PRId64 ", and %s does not grow",
                             what, size, wanted,
                             file->is_block_device ? "a device" : "a file that is for reading");
        if (!grow(file, size = wanted))
            return error_from_errno(error, "cannot grow %s to %" PRId64 " bytes", what, wanted);
    }
    file->least_size = MIN((uint64_t)size, memory->length);
    return PYXFER_OK;
}

/* A new file's bytes outlast a power loss only if its name does. */
static pyxfer_status sync_folder(const char *path, const char *what, struct error *error)
{
    char real[PATH_MAX];
    int fd = realpath(path, real) ? open(dirname(real), O_RDONLY | O_CLOEXEC) : -1;
    pyxfer_status status = fd < 0 || (fsync(fd) && errno != EINVAL)
                               ? error_from_errno(error, "cannot sync the folder of %s", what)
                               : PYXFER_OK;
    if (fd >= 0)
        close(fd);
    return status;
}

static pyxfer_status set_up(struct inodes *inodes, const pyxfer_file *given, struct memory *memory,
                            struct error *error)
{
    struct file *file = memory->file;
    char what[320];
    if (given->path)
        snprintf(what, sizeof what, "'%.300s'", given->path);
    else
        snprintf(what, sizeof what, "descriptor %d", given->fd);
    if (open_descriptor(given, what, &memory->access, file, error) ||
        examine(inodes, what, file, error))
        return error->status;
    if (given->flags & PYXFER_DIRECT_IO && file->direct_fd < 0 &&
        (file->direct_fd = reopen(file->buffered_fd, O_DIRECT)) < 0)
        return error_from_errno(error, "cannot use direct I/O on %s", what);
    if (measure(given, what, memory, error))
        return error->status;
    return file->is_durable && given->path && !file->is_block_device
               ? sync_folder(given->path, what, error)
               : PYXFER_OK;
}

pyxfer_status file_open(struct inodes *inodes, const pyxfer_file *given, struct memory *memory,
                        struct error *error)
{
    if (!(memory->file = malloc(sizeof *memory->file)))
        return error_no_memory(error);
    *memory->file = (struct file){.buffered_fd = -1,
                                  .direct_fd = -1,
                                  .borrowed_fd = -1,
                                  .is_durable = given->flags & PYXFER_DURABLE,
                                  .opening = PTHREAD_MUTEX_INITIALIZER};
    memory->location = FILE_LOCATION;
    pyxfer_status status = set_up(inodes, given, memory, error);
    if (status)
        file_close(memory->file);
    return status;
}

void file_close(struct file *file)
{
    if (!file)
        return;
    inode_release(file->inode);
    if (file->buffered_fd >= 0 && file->buffered_fd != file->borrowed_fd)
        close(file->buffered_fd);
    if (file->direct_fd >= 0 && file->direct_fd != file->borrowed_fd)
        close(file->direct_fd);
    free(file);
}
