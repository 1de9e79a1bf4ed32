/* Sends a CUDA IPC pipe what no engine would, and prints what the receiving end made of it.
 * The arguments are the name of a case, or recorded samples in hexadecimal. With none, it prints
 * what a sender remembers of a refusal that it has not read when it closes. */
#include "pipe_pair.h"

static void try_case(const char *name, struct memory *from, struct memory *to)
{
    char bytes[16] = "";
    struct iovec frame = {bytes, 16}, source = {from->address, 16}, destination = {to->address, 16};
    struct lendable *lendable = from->attachments[0];
    account_of(sender)->pid = account_of(receiver)->pid = 0; /* as if in two processes */
    if (!strcmp(name, "last bytes"))
        source.iov_base = from->address + REGION_BYTES - 16;
    if (!strcmp(name, "past the end"))
        source.iov_base = from->address + REGION_BYTES - 15;
    if (!strcmp(name, "before the start"))
        source.iov_base = from->address - 8;
    if (!strcmp(name, "region past its allocation"))
        lendable->share.length = ++lendable->share.span - lendable->share.offset;
    if (!strcmp(name, "address from another process"))
        lendable->share.sharing = SHARED_BY_ADDRESS;
    from = strcmp(name, "frame for payload") ? from : NULL;
    to = strcmp(name, "payload for frame") ? to : NULL;
    MUST(move(sender, from, from ? source : frame, false) == 16);
    long (*count)(const char *) = DRIVER_CALL(double_count), by_sender = count("cuMemcpyAsync");
    ssize_t received = move(receiver, to, to ? destination : frame, false);
    printf("%ld copies, %s\n", count("cuMemcpyAsync") - by_sender + count("cuLaunchKernel"),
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

/* The samples are an offer, a LEND, a RECALL, and the records of a frame and a payload. */
static void replay(char **samples, const struct memory *from, const struct memory *to)
{
    uint8_t *(*backing)(char *, size_t) = dlsym(driver, "double_backing");
    for (int at = 0; at < 256; at++)
        backing(from->address, 256)[at] = (uint8_t)at;
    struct plan *plan = NULL;
    MUST(!ops->plan(transport, from_hex(samples[0]), NULL, &plan, &failure));
    struct bytes lend = from_hex(samples[1]), recall = from_hex(samples[2]);
    struct bytes stream = from_hex(samples[3]);
    memcpy(samples[1] + 32, &from->address, sizeof from->address);
    int notes = account_of(sender)->socket;
    MUST(send(notes, lend.data, lend.length, 0) > 0 &&
         send(notes, recall.data, recall.length, 0) > 0);
    forge(stream.data, stream.length);

    char bytes[512];
    MUST(move(receiver, NULL, (struct iovec){bytes, 2}, false) == 2);
    print_hex(bytes, 2);
    MUST(move(receiver, to, (struct iovec){to->address, 6}, false) == 6);
    print_hex(backing(to->address, 6), 6);
    ssize_t size = recv(notes, bytes, sizeof bytes, MSG_DONTWAIT);
    print_hex(bytes, (size_t)MAX(size, 0));
}

int main(int count, char **arguments)
{
    open_transport();
    open_pipes();
    struct memory from = make_region("default"), to = make_region("default");
    if (count == 1)
        error_set(&receiver->error, PYXFER_DEVICE_ERROR, "refused");
    else if (count == 2)
        try_case(arguments[1], &from, &to);
    else
        replay(arguments + 1, &from, &to);
    close_pipes();
    if (count == 1)
        puts(refusal.error.message);
}
