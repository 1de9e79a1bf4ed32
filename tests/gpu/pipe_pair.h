/* Both ends of a CUDA IPC pipe in one process, on the driver double, with their insides open. */
#pragma once

#include "base/process.h"
#include "transport/cuda_ipc/records.h"
#include "transport/stream/ring.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MUST(condition)                                                                            \
    ((condition) ? (void)0 : (fputs("not true: " #condition "\n", stderr), abort()))
#define REGION_BYTES (4 * KIB)

static const struct transport_ops *const ops = &cuda_ipc_transport;
static struct transport *transport;
static struct pipe_home home;
static struct error failure;
static struct pipe *sender, *receiver;
static struct refusal refusal; /* as the sender remembers it */
static void *driver;

#define DRIVER_CALL(name) ((long (*)())dlsym(driver, #name))

static void open_transport(void)
{
    static struct settings settings;
    static struct log log;
    MUST((driver = dlopen("libcuda.so.1", RTLD_NOW)) && !(int)DRIVER_CALL(cuInit)(0));
    CUstreamCaptureMode mode;
    MUST(gpu_count() && !gpu_enter(gpu_at(0), &mode, &failure));
    MUST(!settings_load(&settings, NULL, &failure));
    log_init(&log, LOG_WARNING, false);
    home.devices = devices_open(&settings, &log);
    struct transport_context context = {&settings, &log, home.devices, 0, 1};
    MUST(!ops->open(&context, &transport, &failure) && !lender_open(&home.lender, &failure));
}

/* A region inside a larger allocation. */
static struct memory make_region(const char *allocator)
{
    char *address = NULL;
    setenv("CUDA_DOUBLE_ALLOCATOR", allocator, 1);
    MUST(!(int)DRIVER_CALL(cuMemAlloc_v2)(&address, 2 * MIB));
    struct memory memory = {.address = address + REGION_BYTES, .length = REGION_BYTES};
    MUST(!memory_locate(memory.address, memory.length, &memory.place, &failure));
    MUST(!ops->attach(transport, &memory, &failure));
    return memory;
}

/* `memory` is NULL for host bytes. */
static ssize_t move(struct pipe *pipe, const struct memory *memory, struct iovec span, bool filler)
{
    struct span_group group = {memory, &span + 1};
    struct spans spans = spans_of(&span);
    spans.groups = memory ? &group : NULL;
    spans.on_device = memory;
    spans.filler = filler;
    ssize_t moved = (pipe == sender ? ipc_send : ipc_receive)(pipe, &spans);
    return pipe == sender && moved >= 0 && ipc_flush(pipe) < 0 ? -1 : moved;
}

static void open_pipes(void)
{
    char name[RENDEZVOUS_NAME_SIZE], byte = 0;
    int listener = -1;
    MUST(!rendezvous_listen(name, &listener, &failure));
    MUST(!ipc_dial(&home, name, &refusal, &sender, &failure));
    MUST(!ipc_accept(&home, listener, &receiver, &failure) && receiver);
    socket_close(listener);
    MUST(move(sender, NULL, (struct iovec){&byte, 1}, false) == 1);
    MUST(move(receiver, NULL, (struct iovec){&byte, 1}, false) == 1);
}

static void close_pipes(void)
{
    receiver->ops->close(receiver);
    sender->ops->close(sender);
    lender_reap(&home.lender);
}

static struct account *account_of(struct pipe *pipe)
{
    return ipc_of(pipe)->ledger.account;
}

/* Puts bytes into the sender's stream as they are. */
static void forge(const void *bytes, size_t length)
{
    put_raw(&ipc_of(sender)->output, bytes, length);
    ipc_flush(sender);
}
