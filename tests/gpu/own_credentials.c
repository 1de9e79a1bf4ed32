/* To preload. As in older gVisor sandboxes, SO_PEERCRED names the caller and not the peer. */
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

int getsockopt(int fd, int level, int name, void *value, socklen_t *size)
{
    int result = (int)syscall(SYS_getsockopt, fd, level, name, value, size);
    if (!result && level == SOL_SOCKET && name == SO_PEERCRED)
        ((struct ucred *)value)->pid = getpid();
    return result;
}
