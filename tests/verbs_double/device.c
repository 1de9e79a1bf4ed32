/* Devices, their events and memory regions. */
#include "double.h"

#include <arpa/inet.h>
#include <assert.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#undef ibv_query_port
#undef ibv_reg_mr

pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

struct context {
    struct ibv_context verbs;
    struct ibv_device device;
    void *doorbells;
    long resets;
    char events[1024];
};

static struct region {
    struct ibv_mr mr;
    char *bytes;
    int access;
    bool on_gpu;
    struct region *next;
} * regions;

static bool read_file(const struct ibv_context *context, const char *name, char text[64])
{
    char path[1024];
    snprintf(path, sizeof path, "%s/%s", context->device->ibdev_path, name);
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    ssize_t length = fd < 0 ? -1 : read(fd, text, 63);
    if (fd >= 0)
        close(fd);
    text[length > 0 ? length - 1 : 0] = '\0';
    return length > 0;
}

long knob(const struct ibv_context *context, const char *name, long preset)
{
    char path[128], text[64];
    snprintf(path, sizeof path, "double/%s", name);
    return read_file(context, path, text) ? strtol(text, NULL, 0) : preset;
}

long gid_knob(const struct ibv_context *context, const char *prefix, const union ibv_gid *gid)
{
    char name[64];
    int length = sprintf(name, "%s_", prefix);
    for (int i = 0; i < 16; i++)
        length += sprintf(name + length, "%02x", gid->raw[i]);
    return knob(context, name, 0);
}

int failing(const struct ibv_context *context, const char *call)
{
    char name[64];
    snprintf(name, sizeof name, "fail_%s", call);
    bool is_open = strcmp(call, "open_device") != 0;
    return errno = is_open && is_void(context) ? EIO : (int)knob(context, name, 0);
}

bool is_void(const struct ibv_context *context)
{
    return knob(context, "resets", 0) != ((const struct context *)context)->resets;
}

void run_firmware(const struct ibv_context *context)
{
    long pause = knob(context, "firmware_ms", 0);
    if (!pause)
        return;
    if (pause > 1000)
        note(context, "firmware ms=%ld", pause);
    char path[1024];
    snprintf(path, sizeof path, "%s/double/firmware", context->device->ibdev_path);
    int fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    flock(fd, LOCK_EX);
    while (pause-- && knob(context, "firmware_ms", 0))
        usleep(1000);
    flock(fd, LOCK_UN);
    close(fd);
}

long port_number(const struct ibv_context *context, int port, const char *name, long preset)
{
    char path[64], text[64];
    snprintf(path, sizeof path, "ports/%d/%s", port, name);
    return read_file(context, path, text) ? strtol(text, NULL, 0) : preset;
}

void note(const struct ibv_context *context, const char *format, ...)
{
    char text[1024];
    snprintf(text, sizeof text, "%s/double/log", context->device->ibdev_path);
    int fd = open(text, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0666);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    dprintf(fd, "%s\n", text);
    close(fd);
}

void linger(const struct ibv_context *context, const char *name, const char *word)
{
    long pause = knob(context, name, 0);
    if (pause)
        note(context, "%s ms=%ld", word, pause);
    while (pause-- && knob(context, name, 0))
        usleep(1000);
}

void read_gid(const struct ibv_context *context, int port, int index, union ibv_gid *gid)
{
    char name[64], text[64];
    snprintf(name, sizeof name, "ports/%d/gids/%d", port, index);
    if (!read_file(context, name, text) || inet_pton(AF_INET6, text, gid) != 1)
        *gid = (union ibv_gid){0};
}

struct ibv_device **ibv_get_device_list(int *count)
{
    char pattern[1024];
    glob_t found = {0};
    snprintf(pattern, sizeof pattern, "%s/class/infiniband/*/double", getenv("VERBS_DOUBLE_SYSFS"));
    glob(pattern, 0, NULL, &found);
    struct ibv_device **list = calloc(found.gl_pathc + 1, sizeof *list);
    for (size_t i = 0; list && i < found.gl_pathc; i++) {
        char *path = found.gl_pathv[i];
        *strrchr(path, '/') = '\0';
        if (!(list[i] = calloc(1, sizeof **list)))
            break;
        snprintf(list[i]->ibdev_path, sizeof list[i]->ibdev_path, "%s", path);
        snprintf(list[i]->name, sizeof list[i]->name, "%s", strrchr(path, '/') + 1);
    }
    if (count)
        *count = (int)found.gl_pathc;
    globfree(&found);
    return list;
}

void ibv_free_device_list(struct ibv_device **list)
{
    for (struct ibv_device **device = list; *device; device++)
        free(*device);
    free(list);
}

const char *ibv_get_device_name(struct ibv_device *device)
{
    return device->name;
}

struct ibv_context *ibv_open_device(struct ibv_device *device)
{
    if (failing(&(struct ibv_context){.device = device}, "open_device"))
        return NULL;
    struct context *context = malloc(sizeof *context);
    if (!context)
        return NULL;
    *context = (struct context){{.device = &context->device, .ops = data_path}, *device};
    context->verbs.num_comp_vectors = 3;
    char path[1024];
    /* Like the kernel's objects, this lock lasts until the descriptor and the mapping are gone. */
    snprintf(path, sizeof path, "%s/double/uverbs", device->ibdev_path);
    context->verbs.cmd_fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    flock(context->verbs.cmd_fd, LOCK_SH);
    context->doorbells = mmap(NULL, 1, PROT_WRITE, MAP_SHARED, context->verbs.cmd_fd, 0);
    snprintf(context->events, sizeof context->events, "%s/double/events/%d-%p", device->ibdev_path,
             getpid(), (void *)context);
    mkfifo(context->events, 0666);
    context->verbs.async_fd = open(context->events, O_RDWR | O_CLOEXEC);
    context->resets = knob(&context->verbs, "resets", 0);
    note(&context->verbs, "open");
    return &context->verbs;
}

int ibv_close_device(struct ibv_context *context)
{
    note(context, "close");
    munmap(((struct context *)context)->doorbells, 1);
    close(context->cmd_fd);
    close(context->async_fd);
    unlink(((struct context *)context)->events);
    free(context);
    return 0;
}

/* An event is a byte, its number, in a pipe of the context's own. */
int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event)
{
    uint8_t number = 0;
    if (read(context->async_fd, &number, 1) < 0)
        return -1;
    *event = (struct ibv_async_event){.element.port_num = 1, .event_type = number};
    return 0;
}

void ibv_ack_async_event(struct ibv_async_event *event)
{
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *limits)
{
    *limits = (struct ibv_device_attr){
        .max_mr_size = (uint64_t)knob(context, "max_mr_size", -1),
        .max_qp_wr = (int)knob(context, "max_qp_wr", 32768),
        .max_sge = (int)knob(context, "max_sge", 30),
        .max_sge_rd = (int)knob(context, "max_sge_rd", 30),
        .max_qp_rd_atom = (int)knob(context, "read_depth", 16),
        .max_qp_init_rd_atom = (int)knob(context, "read_depth", 16),
    };
    return failing(context, "query_device");
}

int ibv_query_port(struct ibv_context *context, uint8_t number, struct _compat_ibv_port_attr *out)
{
    struct ibv_port_attr *port = (struct ibv_port_attr *)out;
    port->state = port_number(context, number, "state", 0);
    port->lid = (uint16_t)port_number(context, number, "lid", 0);
    port->active_mtu = __builtin_ctzl(knob(context, "mtu", 4096) / 128);
    port->flags = knob(context, "needs_grh", 0) ? IBV_QPF_GRH_REQUIRED : 0;
    port->max_msg_sz = (uint32_t)knob(context, "max_msg_sz", 1 << 30);
    return failing(context, "query_port");
}

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context)
{
    struct ibv_pd *pd = failing(context, "alloc_pd") ? NULL : calloc(1, sizeof *pd);
    if (pd)
        pd->context = context;
    return pd;
}

int ibv_dealloc_pd(struct ibv_pd *pd)
{
    pthread_mutex_lock(&lock);
    for (struct region *region = regions; region; region = region->next)
        assert(region->mr.pd != pd);
    pthread_mutex_unlock(&lock);
    free(pd);
    return 0;
}

int ibv_fork_init(void)
{
    return 0;
}

static void *ask_cuda_double(const char *name, uint64_t address, size_t length)
{
    void *cuda = dlopen("libcuda.so.1", RTLD_NOLOAD | RTLD_LAZY);
    void *(*call)(uint64_t, size_t) = cuda ? dlsym(cuda, name) : NULL;
    return call ? call(address, length) : NULL;
}

static void *gpu_backing(uint64_t address, size_t length)
{
    return ask_cuda_double("double_backing", address, length);
}

static struct ibv_mr *refuse(int number)
{
    errno = number;
    return NULL;
}

static struct ibv_mr *add_region(struct ibv_pd *pd, uint64_t address, size_t length, int access,
                                 void *backing, bool dmabuf)
{
    static uint32_t last_key;
    linger(pd->context, "register_ms", "registering");
    run_firmware(pd->context);
    if (failing(pd->context, "reg_mr"))
        return NULL;
    if (!length || length > (uint64_t)knob(pd->context, "max_mr_size", -1) ||
        ((access & IBV_ACCESS_REMOTE_WRITE) && !(access & IBV_ACCESS_LOCAL_WRITE)))
        return refuse(EINVAL);
    uint64_t most = (uint64_t)knob(pd->context, "memlock", -1), pinned = length;
    pthread_mutex_lock(&lock);
    for (struct region *other = regions; most != UINT64_MAX && other; other = other->next)
        pinned += other->mr.length;
    struct region *region = pinned <= most ? malloc(sizeof *region) : NULL;
    uint32_t key = last_key += 2;
    if (region) {
        *region = (struct region){{pd->context, pd, (void *)address, length, 0, key, key + 1},
                                  backing ? ask_cuda_double("double_hold_pages", address, length)
                                          : (char *)address,
                                  access,
                                  backing,
                                  regions};
        regions = region;
    }
    pthread_mutex_unlock(&lock);
    if (!region)
        return refuse(ENOMEM);
    note(pd->context, "register length=%zu relaxed=%d gpu=%d dmabuf=%d", length,
         !!(access & IBV_ACCESS_RELAXED_ORDERING), !!backing, dmabuf);
    return &region->mr;
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *address, size_t length, int access)
{
    void *backing = gpu_backing((uintptr_t)address, length);
    if (backing && !knob(pd->context, "peermem", 0))
        return refuse(EFAULT);
    return add_region(pd, (uintptr_t)address, length, access, backing, false);
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *address, size_t length, uint64_t iova,
                                unsigned access)
{
    return iova == (uintptr_t)address ? ibv_reg_mr(pd, address, length, (int)access)
                                      : refuse(EINVAL);
}

struct ibv_mr *ibv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t length, uint64_t iova,
                                 int fd, int access)
{
    if (!knob(pd->context, "dmabuf", 0))
        return refuse(EOPNOTSUPP);
    if (fcntl(fd, F_GETFD) < 0 || failing(pd->context, "reg_dmabuf_mr"))
        return NULL;
    void *backing = gpu_backing(iova, length);
    if (!backing || (offset - iova) % (uint64_t)getpagesize())
        return refuse(EINVAL);
    note(pd->context, "dmabuf start=%lu", iova - offset);
    return add_region(pd, iova, length, access, backing, true);
}

int ibv_dereg_mr(struct ibv_mr *mr)
{
    run_firmware(mr->context);
    pthread_mutex_lock(&lock);
    struct region **link = &regions;
    while (&(*link)->mr != mr)
        link = &(*link)->next;
    const struct region *region = *link;
    *link = region->next;
    pthread_mutex_unlock(&lock);
    note(mr->context, "deregister length=%zu gpu=%d", mr->length, region->on_gpu);
    size_t into_page = (uintptr_t)region->bytes % (size_t)getpagesize();
    if (region->on_gpu)
        munmap(region->bytes - into_page, into_page + mr->length);
    free(mr);
    return 0;
}

bool is_on_gpu(uint32_t rkey)
{
    const struct region *region = regions;
    while (region && region->mr.rkey != rkey)
        region = region->next;
    return region && region->on_gpu;
}

char *resolve(const struct ibv_pd *pd, uint32_t key, uint64_t address, uint64_t length, int access)
{
    bool remote = access & (IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE);
    struct region *region = regions;
    while (region && (remote ? region->mr.rkey : region->mr.lkey) != key)
        region = region->next;
    if (!region || region->mr.pd != pd || (region->access & access) != access ||
        (region->on_gpu && knob(pd->context, "gpu_unreachable", 0)))
        return NULL;
    uint64_t offset = address - (uintptr_t)region->mr.addr;
    bool inside = offset <= region->mr.length && length <= region->mr.length - offset;
    return inside ? region->bytes + offset : NULL;
}
