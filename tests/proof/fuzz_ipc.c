/* The records and notes of a CUDA IPC connection, from a peer that may say anything.
 *
 * The input is a script of honest sends, forgeries and receives. The driver double aborts if a copy
 * touches an address that is not mapped, and closing must leave nothing mapped.
 */
#include "check.h"
#include "input.h"

#include "../gpu/connection_pair.h"

static struct memory sources[2], target;
static struct share shares[2];
static uint64_t first_id; /* that this input's exports get */

/* Mostly near the edges that matter. */
static uint64_t choose_number(struct reader *in)
{
    static const uint64_t edges[] = {0, 0, REGION_BYTES, 2 * MIB, 4 * MIB, UINT64_C(1) << 63};
    return edges[choose(in, LENGTH(edges))] + (uint64_t)(int8_t)get_u8(in);
}

static void forge_note(struct reader *in)
{
    struct note note = {
        .kind = choose(in, 6), .id = first_id + choose(in, 4), .number = choose_number(in)};
    note.share = shares[choose(in, 2)];
    uint64_t *members[] = {&note.share.sharing,      &note.share.base,   &note.share.span,
                           &note.share.offset,       &note.share.length, &note.share.sample.offset,
                           &note.share.sample.length};
    for (unsigned changes = choose(in, 4); changes; changes--)
        *members[choose(in, LENGTH(members))] = choose_number(in);
    int fd = -1;
    uint64_t bytes = 0;
    if (choose(in, 2))
        CHECK(!share_export_chunk(&shares[1], 0, &fd, &bytes, &failure));
    note_send(peer_of(sender)->socket, &note, fd);
    if (fd >= 0)
        close(fd);
}

/* Returns false once an end has failed. */
static bool act(struct reader *in)
{
    char host[256] = "";
    unsigned action = choose(in, 9);
    size_t length = 1 + choose(in, 256);
    const struct memory *source = &sources[length % 2];
    switch (action) {
    case 0:
        return send_piece(source, 0, (uint32_t)length);
    case 1:
        return move_host(sender, (struct iovec){host, length}, choose(in, 2)) >= 0;
    case 2:
        return receive_piece(&target, (uint32_t)length) >= 0;
    case 3:
        return move_host(receiver, (struct iovec){host, length > 128 ? length : 1},
                         choose(in, 2)) >= 0;
    case 4:
        return receiver->ops->sleep(receiver, false) >= 0 &&
               receiver->ops->wake(receiver, true) >= 0 && sender->ops->wake(sender, true) >= 0;
    case 5:
        exports_remove_region(home, source->registrations[0], 0, &failure);
        return true;
    case 6:
        forge(&(struct record){length % 7, choose_number(in), first_id + choose(in, 4)},
              sizeof(struct record));
        return true;
    case 7:
        forge(&(uint64_t){choose_number(in)}, length < 8 ? length : 8);
        return true;
    default:
        forge_note(in);
        return true;
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    if (!transport) {
        setenv("CUDA_DOUBLE_WITHOUT", "isolation", 1);
        open_transport();
        sources[0] = make_region("default");
        sources[1] = make_region("expandable");
        target = make_region("default");
        for (size_t i = 0; i < LENGTH(shares); i++)
            CHECK(!share_export(gpu_at(0), (uintptr_t)sources[i].address, REGION_BYTES, &shares[i],
                                &failure));
    }
    first_id = home->last_id + 1;
    open_connections(size % 2, 0);
    CHECK(!ipc_admit(sender));
    struct reader in = reader_of((struct bytes){data, MIN(size, 256)});
    while (in.rest.length && act(&in)) {
    }
    close_connections();
    CHECK(!DRIVER_CALL(double_count)("mappings") && !DRIVER_CALL(double_count)("handles"));
    CHECK(!DRIVER_CALL(double_count)("reservations") && list_empty(&home->peers));
    return 0;
}
