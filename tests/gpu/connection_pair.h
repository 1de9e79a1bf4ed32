/* Both ends of a CUDA IPC connection in one process, on the driver double, with their insides open.
 */
#pragma once

#include "base/process.h"
#include "transport/cuda_ipc/records.h"
#include "transport/stream/ring.h"

#include <dlfcn.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MUST(condition)                                                                            \
    ((condition) ? (void)0 : (fputs("not true: " #condition "\n", stderr), abort()))
#define REGION_BYTES (4 * KIB)

static const struct transport_ops *const ops = &cuda_ipc_transport;
static struct transport *transport;
static struct ipc_home *home;
static struct error failure;
static struct connection *sender, *receiver;
static struct ipc_destination destination;
static struct gpu_intake intake;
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
    intake.devices = devices_open(&settings, &log);
    struct transport_context context = {&settings, &log, intake.devices, 0, 1};
    MUST(!ops->open(&context, &transport, &failure));
    home = (struct ipc_home *)(transport + 1);
    MUST(home->devices == intake.devices);
}

/* A region inside a larger allocation. */
static struct memory make_region(const char *allocator)
{
    char *address = NULL;
    setenv("CUDA_DOUBLE_ALLOCATOR", allocator, 1);
    MUST(!(int)DRIVER_CALL(cuMemAlloc_v2)(&address, 2 * MIB));
    struct memory memory = {.address = address + REGION_BYTES, .length = REGION_BYTES};
    MUST(!memory_locate(memory.address, memory.length, &memory.location, &failure));
    MUST(!device_register(intake.devices, &memory, &failure) &&
         !ops->register_memory(transport, &memory, &failure));
    return memory;
}

static ssize_t move_host(struct connection *connection, struct iovec span, bool is_padding)
{
    struct spans spans = spans_of(&span);
    spans.is_padding = is_padding;
    ssize_t moved = (connection == sender ? ipc_send : ipc_receive)(connection, &spans);
    return connection == sender && moved >= 0 && ipc_flush(connection) < 0 ? -1 : moved;
}

/* Sends a frame of one byte, and then a piece. Returns false if the connection has failed. */
static bool send_piece(const struct memory *memory, uint64_t offset, uint32_t length)
{
    struct piece_run run = piece_at(memory, offset, length);
    struct piece_cursor pieces = {&run, &run + 1, .bytes = length};
    struct error refusal = {0};
    int sent = 0;
    while (!(sent = ipc_send_gpu(sender, (struct bytes){(uint8_t *)"f", 1}, &pieces, &refusal)) &&
           !refusal.status)
        sched_yield();
    while (!ipc_send_gpu(sender, (struct bytes){0}, NULL, NULL))
        sched_yield();
    return sent >= 0 && ipc_flush(sender) >= 0;
}

/* Receives what there is of a piece, and waits for its copy. */
static ssize_t receive_piece(const struct memory *memory, uint32_t length)
{
    struct piece_run run = piece_at(memory, 0, length);
    intake.pieces = (struct piece_cursor){&run, &run + 1, .bytes = length};
    ssize_t received = 0;
    do {
        intake.awaits_gpu = false;
        received = ipc_receive_gpu(receiver, &intake);
    } while (!received && intake.awaits_gpu && !sched_yield());
    if (intake.copy && received > 0) {
        copy_start(intake.copy);
        MUST(!copy_wait(intake.copy, &failure));
    }
    copy_release(intake.copy);
    intake.copy = NULL;
    copy_leave_line(&intake.user);
    return intake.pieces.bytes && received < 0 ? -1 : received;
}

static struct ipc_peer *peer_of(struct connection *connection)
{
    return ipc_of(connection)->peer;
}

/* With `pid` 0 they act as if in two processes. */
static void open_connections(bool keeps_mappings, pid_t pid)
{
    char byte = 0;
    int listener = -1;
    destination = (struct ipc_destination){.keeps_mappings = keeps_mappings};
    MUST(!rendezvous_listen(destination.name, &listener, &failure));
    MUST(!ipc_connect(home, &destination, &sender, &failure));
    MUST(!ipc_accept(home, listener, &receiver, &failure) && receiver);
    socket_close(listener);
    MUST(move_host(sender, (struct iovec){&byte, 1}, false) == 1);
    MUST(move_host(receiver, (struct iovec){&byte, 1}, false) == 1);
    struct ipc_connection *acceptor = ipc_of(receiver);
    acceptor->peer = ipc_peer_open(home, ring_take_passed_fd(acceptor->ring), pid, acceptor->token,
                                   false, &failure);
    peer_of(sender)->pid = pid;
    MUST(!ipc_admit(receiver));
}

static void close_connections(void)
{
    receiver->ops->close(receiver);
    sender->ops->close(sender);
    if (!destination.keeps_mappings) /* so that a late refusal is still heard */
        while (home->threads)
            sched_yield();
    ipc_forget_destination(home, &destination);
    while (home->threads)
        sched_yield();
}

/* Puts bytes into the sender's stream as they are. */
static void forge(const void *bytes, size_t length)
{
    put_raw(&ipc_of(sender)->output, bytes, length);
    ipc_flush(sender);
}
