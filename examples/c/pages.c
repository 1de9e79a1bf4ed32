/* Writes scattered pages into a peer's region "kv", reads them back and compares them.
 *
 *     cc pages.c $(pkg-config --cflags --libs pyxfer) -o pages
 *     ./pages HOST:PORT
 *
 * examples/receiver.py is such a peer.
 */
#include <pyxfer.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { PAGES = 64, PAGE_BYTES = 4096, BYTES = PAGES * PAGE_BYTES };

static void check(pyxfer_status status)
{
    if (status != PYXFER_OK) {
        fprintf(stderr, "%s: %s\n", pyxfer_status_name(status), pyxfer_last_error());
        exit(EXIT_FAILURE);
    }
}

static void finish(pyxfer_transfer *transfer)
{
    check(pyxfer_wait(transfer, -1)); /* it has its own deadline */
    pyxfer_transfer_free(transfer);
}

int main(int argc, char **argv)
{
    static unsigned char memory[2 * BYTES]; /* what is sent, then what is read back */
    if (argc != 2) {
        fprintf(stderr, "usage: %s HOST:PORT\n", argv[0]);
        return EXIT_FAILURE;
    }
    for (size_t i = 0; i < BYTES; i++)
        memory[i] = (unsigned char)(i % 251);

    const char *settings[] = {"name", "c-example", "timeout", "10", NULL};
    pyxfer_engine *engine;
    pyxfer_region local;
    pyxfer_peer *peer;
    check(pyxfer_engine_open(settings, &engine));
    check(pyxfer_register(engine, memory, sizeof memory, NULL, 0, &local));
    check(pyxfer_connect(engine, argv[1], NULL, &peer));

    /* A round trip connects, and brings the peer's table of regions. */
    pyxfer_transfer *transfer;
    pyxfer_region_info remote = {.size = sizeof remote};
    check(pyxfer_notify(peer, NULL, &transfer));
    finish(transfer);
    check(pyxfer_peer_find_region(peer, "kv", &remote));

    uint64_t ours[PAGES], theirs[PAGES];
    for (uint64_t page = 0; page < PAGES; page++) {
        ours[page] = page;
        theirs[page] = page * 37 % (2 * PAGES);
    }
    pyxfer_field field = {.local = local,
                          .local_stride = PAGE_BYTES,
                          .remote = remote.key,
                          .remote_stride = PAGE_BYTES,
                          .length = PAGE_BYTES};
    pyxfer_grid grid = {.size = sizeof grid,
                        .field_count = 1,
                        .fields = &field,
                        .index_count = PAGES,
                        .local_indexes = ours,
                        .remote_indexes = theirs};
    check(pyxfer_submit_grid(peer, PYXFER_WRITE, &grid, NULL, &transfer));
    finish(transfer);

    field.local_base = BYTES;
    pyxfer_transfer_options options = {
        .size = sizeof options, .notification = "done", .notification_length = 4};
    check(pyxfer_submit_grid(peer, PYXFER_READ, &grid, &options, &transfer));
    finish(transfer);

    pyxfer_peer_free(peer);
    pyxfer_engine_free(engine);
    int differs = memcmp(memory, memory + BYTES, BYTES) != 0;
    printf("%d pages %s\n", PAGES, differs ? "DIFFER" : "verified");
    return differs ? EXIT_FAILURE : EXIT_SUCCESS;
}
