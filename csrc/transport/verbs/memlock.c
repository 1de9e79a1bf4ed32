/* The limit on locked memory, against which a NIC's regions and queues count. */
#include "transport/verbs/verbs.h"

#include "base/text.h"

#include <errno.h>
#include <linux/capability.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

static rlim_t limit_bytes(void)
{
    struct rlimit limit;
    return getrlimit(RLIMIT_MEMLOCK, &limit) ? RLIM_INFINITY : limit.rlim_cur;
}

/* The capability counts only in the host's own user namespace, which maps every id, and not in a
 * rootless container's. */
static bool is_exempt(void)
{
    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct sets[_LINUX_CAPABILITY_U32S_3] = {{0}};
    char ids[64];
    return !syscall(SYS_capget, &header, sets) && sets[0].effective & 1U << CAP_IPC_LOCK &&
           (!text_read_file("/proc/self/uid_map", ids, sizeof ids) || strstr(ids, " 4294967295"));
}

void memlock_report(struct json *json)
{
    rlim_t limit = limit_bytes();
    if (limit == RLIM_INFINITY || is_exempt())
        json_text(json, "memlock", NULL);
    else
        json_uint(json, "memlock", limit);
}

pyxfer_status memlock_explain(int number, const char *need, struct error *error)
{
    rlim_t limit = limit_bytes();
    if ((number != ENOMEM && number != EPERM) || limit == RLIM_INFINITY)
        return PYXFER_OK;
    return error_set(error, PYXFER_LIMIT,
                     "the locked-memory limit is %zu KiB, and %s: lift it with `ulimit -l "
                     "unlimited`, or for a container with `--ulimit memlock=-1` or the capability "
                     "IPC_LOCK",
                     (size_t)(limit / KIB), need);
}
