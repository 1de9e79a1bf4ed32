"""Secrets, and clients and servers that are unauthenticated or break the protocol."""

import contextlib
import json
import logging
import os
import select
import socket
import struct
import threading

import numpy as np
import pytest

import pyxfer
from harness import ISOLATED, KIB, MIB, PATIENCE, eventually, pattern

SECRET = "correct-horse-battery-staple"
PREAMBLE = b"pyxfer\r\n"
HELLO, CHALLENGE, WELCOME, REFUSE, WRITE = 1, 2, 5, 6, 9


def frame(kind, body):
    return struct.pack("<HHI", kind, 0, len(body)) + body


def hello(oldest=1, newest=1):
    return PREAMBLE + frame(HELLO, struct.pack("<HHB", oldest, newest, 0) + bytes(16))


def connect_socket(address):
    host, _, port = address.rpartition(":")
    return socket.create_connection((host, int(port)), timeout=PATIENCE)


def read_to_end(connection):
    heard = b""
    with contextlib.suppress(ConnectionResetError):
        while data := connection.recv(64 * KIB):
            heard += data
    return heard


def check_serves(engine, node, seed=1):
    """The node, whose "pool" has a mebibyte, takes a new connection and a write."""
    with engine.connect(node.address) as peer, engine.register(pattern(MIB, seed)) as local:
        peer.write(local, peer.region("pool")).wait()
    assert np.array_equal(node.memory("pool"), pattern(MIB, seed))


@pytest.fixture
def make_server(stack):
    """Listens on loopback, and runs `serve(connection)` on a thread for each caller."""

    def make(serve):
        def handle(connection):
            with connection, contextlib.suppress(OSError):
                serve(connection)

        def accept():
            with contextlib.suppress(OSError):
                while True:
                    connection, _ = listener.accept()
                    threading.Thread(target=handle, args=[connection], daemon=True).start()

        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        stack.callback(listener.shutdown, socket.SHUT_RDWR)
        threading.Thread(target=accept, daemon=True).start()
        return f"127.0.0.1:{listener.getsockname()[1]}"

    return make


def test_holders_of_the_secret_connect(make_engine, make_node, transport, tmp_path):
    (tmp_path / "secret").write_bytes(f" {SECRET}\r\n".encode())
    node = make_node(env={"PYXFER_SECRET": SECRET})
    node.register("pool", MIB)
    check_serves(make_engine(secret_file=tmp_path / "secret"), node)


@pytest.mark.parametrize(("ours", "theirs"), [(SECRET, "other"), (SECRET, None), (None, SECRET)])
def test_different_secrets_do_not(make_engine, transport, ours, theirs):
    listener = make_engine(secret=theirs)
    with pytest.raises(pyxfer.UnauthenticatedError, match="secret"):
        make_engine(secret=ours).connect(listener.address)
    assert listener.stats()["peers"] == []


def test_a_listener_must_prove_the_secret_too(make_engine, make_server):
    def impostor(connection):
        connection.recv(KIB)
        connection.sendall(PREAMBLE + frame(CHALLENGE, struct.pack("<H", 1) + bytes(16)))
        callers_proof = connection.recv(KIB)[-32:]
        connection.sendall(frame(WELCOME, bytes(16 + 8 + 4 + 1) + callers_proof))
        read_to_end(connection)

    with pytest.raises(pyxfer.UnauthenticatedError):
        make_engine(secret=SECRET).connect(make_server(impostor))


def test_the_secret_stays_off_the_wire_and_a_recording_opens_nothing(
    make_engine, make_server, caplog
):
    def relay(caller):
        said = bytearray()
        recordings.append(said)
        with connect_socket(listener.address) as onward:
            while True:
                for source in select.select([caller, onward], [], [])[0]:
                    if not (data := source.recv(MIB)):
                        return
                    (said if source is caller else answered).extend(data)
                    (onward if source is caller else caller).sendall(data)

    caplog.set_level(logging.DEBUG, "pyxfer")
    recordings, answered, pages = [], bytearray(), bytearray(16)
    address = make_server(relay)
    listener = make_engine(secret=SECRET, transports="tcp")
    listener.register(pages, "pool")
    caller = make_engine(secret=SECRET, transports="tcp")
    peer = caller.connect(address)
    peer.write(caller.register(b"sixteen bytes..."), peer.region("pool")).wait()
    with pytest.raises(pyxfer.UnauthenticatedError) as refusal:
        make_engine(secret=SECRET + "!").connect(address)

    reports = json.dumps([listener.stats(), caller.stats()])
    caller.close()
    assert SECRET not in reports + caplog.text + str(refusal.value)
    assert recordings and SECRET.encode() not in b"".join([*recordings, answered])

    pages[:] = bytes(16)
    for recording in list(recordings):
        with connect_socket(listener.address) as connection:
            connection.sendall(recording)
            assert b"pool" not in read_to_end(connection)
    assert pages == bytes(16)


@pytest.mark.parametrize(("secret", "warnings"), [(None, 1), (SECRET, 0)])
def test_listening_beyond_loopback_without_a_secret_warns_once(make_child, secret, warnings):
    def listen(here):
        messages = []
        logging.getLogger("pyxfer").addFilter(lambda record: messages.append(record.getMessage()))
        pyxfer.Engine(secret=secret).close()
        with pyxfer.Engine(listen="0.0.0.0", secret=secret) as engine:
            for _ in range(3):
                engine.connect(f"127.0.0.1:{engine.address.rpartition(':')[2]}")
        return messages

    child = make_child(prefix=ISOLATED)
    assert sum("secret" in message.lower() for message in child.call(listen)) == warnings


MOONCAKE_REQUEST = b'{"local_nic_path":"","peer_nic_path":"","qp_num":[],"reply_msg":""}'
FOREIGN_CLIENTS = {
    "an HTTP health probe": b"GET /healthz HTTP/1.1\r\nHost: x\r\n\r\n",
    "a TLS client": b"\x16\x03\x01\x02\x00\x01\x00\x01\xfc\x03\x03" + bytes(200),
    "a Mooncake peer": struct.pack("<QB", len(MOONCAKE_REQUEST) + 1, 1) + MOONCAKE_REQUEST,
    "one wrong byte": b"?",
    "noise after the preamble": PREAMBLE + pattern(KIB, 1).tobytes(),
    "a huge HELLO": PREAMBLE + struct.pack("<HHI", HELLO, 0, 2**32 - 1),
    "a short HELLO": PREAMBLE + frame(HELLO, b"\1"),
    "data before the handshake": PREAMBLE + frame(WRITE, bytes(64)),
}


def test_foreign_clients_are_refused_at_once(engine, make_node):
    node = make_node(peer_timeout=600)  # so that it is no deadline that ends them
    node.register("pool", MIB)
    healthy = engine.connect(node.address)
    for name, first_bytes in FOREIGN_CLIENTS.items():
        with connect_socket(node.address) as connection:
            connection.settimeout(4)
            connection.sendall(first_bytes)
            assert b"pool" not in read_to_end(connection), name
        connect_socket(node.address).close()  # a TCP health probe
    assert healthy.ping().wait()
    check_serves(engine, node)


def test_a_newer_peer_agrees_on_our_version_unless_it_has_dropped_it(engine):
    with connect_socket(engine.address) as connection:
        connection.sendall(hello(1, 9))
        answer = connection.makefile("rb").read(18)
    assert struct.unpack("<8sHHIH", answer) == (PREAMBLE, CHALLENGE, 0, 18, 1)
    with connect_socket(engine.address) as connection:
        connection.sendall(hello(8, 9))
        answer = read_to_end(connection)
    assert answer.startswith(PREAMBLE + struct.pack("<H", REFUSE))
    assert b"no wire version in common" in answer


def test_silent_clients_and_half_frames_hold_nothing_for_long(engine, make_node, stack):
    node = make_node(peer_timeout=2)
    node.register("pool", MIB)
    before = node.descriptors()
    idlers = [stack.enter_context(connect_socket(node.address)) for _ in range(600)]
    for count, idler in enumerate(idlers):
        with contextlib.suppress(ConnectionError):
            idler.sendall(hello()[: count % (len(hello()) + 1)])
    check_serves(engine, node)
    for idler in idlers:
        read_to_end(idler)
    eventually(lambda: node.descriptors() == before)


@pytest.mark.parametrize(
    "answer",
    [
        b"",
        b"HTTP/1.1 400 Bad Request\r\n\r\n",
        PREAMBLE + frame(CHALLENGE, struct.pack("<H", 9) + bytes(16)),
        PREAMBLE + struct.pack("<HHI", CHALLENGE, 0, 2**32 - 1),
    ],
    ids=["hangs up", "speaks HTTP", "wants another version", "sends a huge frame"],
)
def test_a_listener_that_is_no_peer_is_refused(engine, make_server, answer):
    address = make_server(lambda connection: (connection.recv(KIB), connection.sendall(answer)))
    with pytest.raises(pyxfer.RefusedError, match=address):
        engine.connect(address)


def test_a_peer_that_scribbles_on_its_ring_hurts_only_itself(make_engine, make_node):
    def scribble(here, seed):
        rng, remote = np.random.default_rng(seed), here.peer.region("theirs")
        here.peer.write(here.regions["data"], remote).wait()  # so that a ring is mapped
        transfers = [here.peer.write(here.regions["data"], remote, timeout=1) for _ in range(50)]
        with open("/proc/self/maps") as maps:
            spans = [line.split()[0].split("-") for line in maps if "memfd:" in line]
        assert spans
        for start, end in ((int(start, 16), int(end, 16)) for start, end in spans):
            skip = 4 * KIB * (seed % 2)  # spare the first counters, so that the noise is read
            noise = rng.bytes(end - start - skip)
            with contextlib.suppress(OSError), open("/proc/self/mem", "r+b", 0) as memory:
                os.pwrite(memory.fileno(), noise, start + skip)  # fails if already unmapped
        for transfer in transfers:
            with contextlib.suppress(pyxfer.Error):
                transfer.wait()

    target, faulty, healthy = (
        make(transports="shm") for make in (make_node, make_node, make_engine)
    )
    for name in ("pool", "theirs"):
        target.register(name, MIB)
    target.register("guard", MIB, fill=7, access="read")
    faulty.register("data", MIB, seed=1)
    lasting = healthy.connect(target.address).notify(b"", request=7, timeout=600)
    for seed in range(4):
        faulty.connect(target.address)
        faulty.start(scribble, seed)
        check_serves(healthy, target, seed)
        faulty.result()
    assert (target.memory("guard") == 7).all()
    assert target.call(lambda here: here.engine.expect(7).wait()) and lasting.wait()
