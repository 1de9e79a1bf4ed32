#include "base/ready_fd.h"

#include <sys/eventfd.h>
#include <unistd.h>

void ready_fd_set(struct ready_fd *ready_fd, bool is_ready)
{
    if (ready_fd->has_fd && is_ready != ready_fd->is_ready) {
        eventfd_t count = 0;
        if (is_ready)
            eventfd_write(ready_fd->fd, 1);
        else
            eventfd_read(ready_fd->fd, &count);
    }
    ready_fd->is_ready = is_ready;
}

pyxfer_status ready_fd_get(struct ready_fd *ready_fd, int *fd, struct error *error)
{
    if (!ready_fd->has_fd) {
        ready_fd->fd = eventfd(ready_fd->is_ready, EFD_CLOEXEC | EFD_NONBLOCK);
        if (ready_fd->fd < 0)
            return error_from_errno(error, "cannot make an event descriptor");
        ready_fd->has_fd = true;
    }
    *fd = ready_fd->fd;
    return PYXFER_OK;
}

void ready_fd_free(struct ready_fd *ready_fd)
{
    if (ready_fd->has_fd)
        close(ready_fd->fd);
}
