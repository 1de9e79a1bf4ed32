/* Sends a CUDA IPC connection what no engine would, and prints what the receiving end made of it.
 * The arguments are "old" or "new" records and the name of a case, or samples in hexadecimal. With
 * none, it prints what a sender remembers of a refusal that it has not read when it closes. */
#include "connection_pair.h"

/* Exports a region as no engine would, and refers to its first 16 bytes. */
static void forge_export(const char *name, const struct memory *from)
{
    struct note note = {.kind = NOTE_EXPORT, .id = 77};
    MUST(!share_export(gpu_at(0), (uintptr_t)from->address, from->length, &note.share, &failure));
    if (!strcmp(name, "region past its allocation"))
        note.share.length = ++note.share.span - note.share.offset;
    if (!strcmp(name, "address from another process"))
        note.share.sharing = SHARED_BY_ADDRESS;
    if (strcmp(name, "no export"))
        MUST(note_send(peer_of(sender)->socket, &note, -1));
    uint64_t offset = !strcmp(name, "last bytes")         ? REGION_BYTES - 16
                      : !strcmp(name, "past the end")     ? REGION_BYTES - 15
                      : !strcmp(name, "before the start") ? (uint64_t)-8
                                                          : 0;
    bool by_offsets = destination.keeps_mappings;
    forge(&(struct record){by_offsets ? RECORD_OFFSETS : RECORD_REFERENCES, 1, 77},
          sizeof(struct record));
    forge((uint64_t[]){by_offsets ? 16 : offset, by_offsets ? offset : 16}, 2 * sizeof offset);
}

static void try_case(const char *name, struct memory *from, struct memory *to)
{
    char bytes[16] = "";
    struct iovec frame = {bytes, 16};
    long (*count)(const char *) = DRIVER_CALL(double_count), before = count("cuLaunchKernel");
    if (!strcmp(name, "frame for payload"))
        MUST(move_host(sender, frame, false) == 16);
    else
        forge_export(name, from);
    ssize_t received = strcmp(name, "payload for frame") ? receive_piece(to, 16)
                                                         : move_host(receiver, frame, false);
    printf("%ld copies, %s\n", count("cuMemcpyAsync") + count("cuLaunchKernel") - before,
           received == 16 ? "received" : receiver->error.message);
}

static struct bytes from_hex(char *text)
{
    size_t length = strlen(text) / 2;
    for (size_t at = 0; at < length; at++)
        text[at] = (char)strtoul((char[]){text[2 * at], text[2 * at + 1], '\0'}, NULL, 16);
    return (struct bytes){(uint8_t *)text, length};
}

static void print_hex(const void *bytes, size_t length)
{
    for (size_t at = 0; at < length; at++)
        printf("%02x", ((const uint8_t *)bytes)[at]);
    puts("");
}

/* The samples are an offer, an EXPORT, a REVOKE, and the records of a frame and a payload. */
static void replay(char **samples, const struct memory *from, const struct memory *to)
{
    uint8_t *(*backing)(char *, size_t) = dlsym(driver, "double_backing");
    for (int at = 0; at < 256; at++)
        backing(from->address, 256)[at] = (uint8_t)at;
    struct plan *plan = NULL;
    MUST(!ops->plan(transport, from_hex(samples[0]), NULL, &plan, &failure));
    struct bytes export = from_hex(samples[1]), revoke = from_hex(samples[2]);
    struct bytes stream = from_hex(samples[3]);
    memcpy(samples[1] + 32, &from->address, sizeof from->address);
    int notes = peer_of(sender)->socket;
    MUST(send(notes, export.data, export.length, 0) > 0 &&
         send(notes, revoke.data, revoke.length, 0) > 0);
    forge(stream.data, stream.length);

    char bytes[512];
    MUST(move_host(receiver, (struct iovec){bytes, 2}, false) == 2);
    print_hex(bytes, 2);
    MUST(receive_piece(to, 6) == 6);
    print_hex(backing(to->address, 6), 6);
    ssize_t size = recv(notes, bytes, sizeof bytes, 0);
    print_hex(bytes, (size_t)MAX(size, 0));
}

int main(int count, char **arguments)
{
    open_transport();
    struct memory from = make_region("default"), to = make_region("default");
    bool replays = count > 3;
    open_connections(count == 3 && !strcmp(arguments[1], "new"), replays ? getpid() : 0);
    /* Where this program speaks for the sender, the sender's thread must not listen. */
    if (count == 1) {
        MUST(!ipc_admit(sender));
        error_set(&receiver->error, PYXFER_DEVICE_ERROR, "refused");
        close_connections();
        puts(destination.refusal.error.message);
    } else if (replays) {
        replay(arguments + 1, &from, &to);
    } else {
        try_case(arguments[2], &from, &to);
    }
    fflush(stdout);
    _exit(0);
}
