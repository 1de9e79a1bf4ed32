/* Drives CUDA IPC pipes directly, on the driver double, to send what no engine would.
 * Prints what the receiving end made of the case that the argument names. */
#include "memory/cuda/driver.h"
#include "transport/transport.h"

#include <assert.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define REGION_BYTES (4 * KIB)

CUresult cuInit(unsigned), cuDevicePrimaryCtxRetain(CUcontext *, CUdevice),
    cuCtxSetCurrent(CUcontext), cuMemAlloc_v2(CUdeviceptr *, size_t);
long double_count(const char *name);

static const struct transport_ops *const ops = &cuda_ipc_transport;
static struct transport *transport;
static struct error error;

/* A region at the start of a larger allocation. */
static struct memory make_region(void)
{
    CUdeviceptr address = 0;
    assert(!cuMemAlloc_v2(&address, MIB));
    struct memory memory = {.address = (char *)address, .length = REGION_BYTES};
    assert(!memory_locate(memory.address, memory.length, &memory.place, &error));
    assert(!ops->attach(transport, &memory, &error));
    return memory;
}

static ssize_t move(struct pipe *pipe, bool sending, const struct memory *memory, struct iovec span)
{
    struct span_group group = {memory, &span + 1};
    struct spans spans = spans_of(&span);
    spans.groups = memory ? &group : NULL;
    spans.on_device = memory;
    ssize_t moved = (sending ? pipe->ops->send : pipe->ops->receive)(pipe, &spans);
    assert(!sending || pipe->ops->flush(pipe) == 1);
    return moved;
}

int main(int count, char **arguments)
{
    CUcontext context;
    assert(!cuInit(0) && !cuDevicePrimaryCtxRetain(&context, 0) && !cuCtxSetCurrent(context));
    struct settings settings;
    struct log log;
    assert(!settings_load(&settings, NULL, &error));
    log_init(&log, LOG_WARNING, false);
    struct transport_context home = {&settings, &log, devices_open(&settings, &log)};
    struct writer offer = {0};
    struct plan *plan;
    struct pipe *sender, *receiver;
    assert(!ops->open(&home, &transport, &error));
    ops->offer(transport, &offer);
    assert(!ops->plan(transport, writer_bytes(&offer), NULL, &plan, &error));
    assert(!ops->dial(transport, plan, 0, 0, &sender, &error));
    assert(!ops->attend(transport, transport->listeners[0], &receiver, &error) && receiver);

    struct memory from = make_region(), to = make_region();
    char frame[16] = "";
    struct iovec source = {from.address, 16}, destination = {to.address, 16};
    const char *name = arguments[count - 1];
    if (!strcmp(name, "last bytes"))
        source.iov_base = from.address + REGION_BYTES - 16;
    if (!strcmp(name, "past the end"))
        source.iov_base = from.address + REGION_BYTES - 15;
    if (!strcmp(name, "before the start"))
        source.iov_base = from.address - 8;
    bool sends_frame = !strcmp(name, "frame for payload");
    bool wants_frame = !strcmp(name, "payload for frame");
    struct iovec host = {frame, sizeof frame};
    assert(move(sender, true, sends_frame ? NULL : &from, sends_frame ? host : source) == 16);
    ssize_t received =
        move(receiver, false, wants_frame ? NULL : &to, wants_frame ? host : destination);
    printf("%ld copies, %s\n", double_count("cuMemcpyAsync") + double_count("cuLaunchKernel"),
           received == 16 ? "received" : receiver->error.message);

    sender->ops->close(sender);
    receiver->ops->close(receiver);
    assert(!ops->detach(transport, &from, &error) && !ops->detach(transport, &to, &error));
}
