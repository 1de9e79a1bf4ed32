"""An engine still speaks the blobs of wire version 1, as docs/wire.md gives them."""

import socket

from abi.test_wire import SETTINGS, Connection, spell

A0 = "00000000000000000000ffff0a000001 01 03 00"
B0 = "00000000000000000000ffff0a000002 01 03 00"
OFFER = f"1d000000 01 02000000 'b0' 01 01 01 {B0}"
KEYS = "08000000 3f 02 04 01 {rkey:4}"  # a NIC on no NUMA node is far from all memory
# No LID, no route header, MTU 4096, 16 READs, messages of 1 GiB.
LIMITS = "0000 00 05 10 00000040"
DIALLING = f"4b000000 00 {B0} 02000000 'a0' 00 {A0} {LIMITS} {{queue1:8}} {{ring1:12}}"
ANSWERING = f"4b000000 00 {A0} 02000000 'b0' 00 {B0} {LIMITS} {{queue2:8}} {{ring2:12}}"
RDMA = "04000000 'rdma'"

# The type of a frame, who sends it, and its body.
CONVERSATION = [
    (1, "caller", "0100 0100 01 {nonce1:16}"),
    (2, "listener", "0100 {nonce2:16}"),
    (3, "caller", f"{{rail1:8}} {'00' * 16} {{generation1:8}} 01000000 'a' 03000000 'a:1'"),
    (5, "listener", f"{{token:16}} {{generation2:8}} 01000000 'b' {{stamp:8}} 01 {RDMA} {OFFER}"),
    (8, "listener", f"08 {{region:28}} {{place:36}} 02000000 'kv' {RDMA} {KEYS}"),
    (8, "caller", f"01 {{rail2:8}} {RDMA} {DIALLING}"),
    (8, "listener", f"01 {{rail2:8}} {RDMA} {ANSWERING}"),
]


def test_the_offer_the_keys_and_the_introductions(host, make_fabric, make_engine):
    host.nic("b0", gids={3: "10.0.0.2"})
    make_fabric(host)
    engine = make_engine("b", **SETTINGS | {"transports": "rdma"})
    engine.register(bytearray(64), "kv")
    host, port = engine.address.split(":")
    with socket.create_connection((host, int(port))) as connection:
        link, values = Connection(connection), {}
        for kind, sender, words in CONVERSATION:
            if sender == "caller":
                link.send(kind, spell(words.split(), values), b"")
            else:
                heard_kind, body = link.receive()
                assert (heard_kind, body.hex()) == (kind, spell(words.split(), values, body).hex())
