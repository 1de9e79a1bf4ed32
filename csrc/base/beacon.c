#include "base/beacon.h"

#include <sys/eventfd.h>
#include <unistd.h>

void beacon_set(struct beacon *beacon, bool lit)
{
    if (beacon->has_fd && lit != beacon->lit) {
        eventfd_t count = 0;
        if (lit)
            eventfd_write(beacon->fd, 1);
        else
            eventfd_read(beacon->fd, &count);
    }
    beacon->lit = lit;
}

pyxfer_status beacon_fd(struct beacon *beacon, int *fd, struct error *error)
{
    if (!beacon->has_fd) {
        beacon->fd = eventfd(beacon->lit, EFD_CLOEXEC | EFD_NONBLOCK);
        if (beacon->fd < 0)
            return error_from_errno(error, "cannot make an event descriptor");
        beacon->has_fd = true;
    }
    *fd = beacon->fd;
    return PYXFER_OK;
}

void beacon_free(struct beacon *beacon)
{
    if (beacon->has_fd)
        close(beacon->fd);
}
