"""A real engine plays each part of every recorded conversation, and the recording the other."""

import hmac
import re
import socket
import struct
import threading
from pathlib import Path

import pytest

import pyxfer
from harness import PATIENCE

SECRET, PREAMBLE = "recorded", b"pyxfer\r\n"
SEALED, HANDSHAKE, HEARTBEAT, MESSAGE = {3, 4, 5}, range(1, 6), 7, 8
SETTINGS = {"secret": SECRET, "transports": "tcp", "workers": 1, "peer_timeout": PATIENCE}


class Connection:
    def __init__(self, connection):
        connection.settimeout(PATIENCE)
        connection.sendall(PREAMBLE)
        self.connection, self.transcript, self.position = connection, b"", 0
        assert self.read(8) == PREAMBLE

    def read(self, count):
        data = b""
        while len(data) < count:
            data += self.connection.recv(count - len(data)) or pytest.fail("the engine hung up")
        return data

    def proof(self, kind, body):
        if kind in HANDSHAKE:
            self.transcript += struct.pack("<HI", kind, len(body)) + body
        return hmac.digest(SECRET.encode(), self.transcript, "sha256") if kind in SEALED else b""

    def send(self, kind, body, payload):
        body += self.proof(kind, body)
        if kind == MESSAGE:
            body = struct.pack("<Q", self.position) + body
            self.position += 8 + len(body)
        self.connection.sendall(struct.pack("<HHI", kind, 0, len(body)) + body + payload)

    def receive(self):
        kind = HEARTBEAT
        while kind == HEARTBEAT:
            kind, _, length = struct.unpack("<HHI", self.read(8))
            body = self.read(length)
        body, proof = (body[:-32], body[-32:]) if kind in SEALED else (body, b"")
        assert proof == self.proof(kind, body)
        return kind, body[8:] if kind == MESSAGE else body


def spell(words, values, heard=None):
    """The bytes that `words` stand for. A name's first value comes from `heard`, or is made up."""
    data = b""
    for word in words:
        if name := re.fullmatch(r"{(\w+):(\d+)}", word):
            size = int(name[2])
            made_up = bytes([len(values) + 1]) * size
            data += values.setdefault(name[1], heard[len(data) :][:size] if heard else made_up)
        else:
            data += word[1:-1].encode() if word[0] == "'" else bytes.fromhex(word)
    return data


class Caller:
    def __init__(self, make_engine, stack):
        self.server = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.server.settimeout(PATIENCE)
        engine = make_engine("caller", advertise="caller.test:1", **SETTINGS)
        self.memory = bytearray(b"hello-abc-......")
        self.local = engine.register(self.memory)
        self.peer = engine.connect(f"127.0.0.1:{self.server.getsockname()[1]}", wait=False)

    def connection(self):
        return self.server.accept()[0]

    def look_up(self):
        self.looking = threading.Thread(target=lambda: setattr(self, "kv", self.peer.region("kv")))
        self.looking.start()

    def write(self):
        self.looking.join()
        pieces = [0, 6], [32, 8], [5, 3]
        self.transfer = self.peer.write(self.local, self.kv, *pieces, request=7, notify=b"done")

    def succeed(self):
        assert self.transfer.wait()

    def read(self):
        self.transfer = self.peer.read(self.local, self.kv, [10, 14], [8, 33], 2)

    def check_read(self):
        assert self.transfer.wait() and self.memory == b"hello-abc-ab..el"

    def write_outside(self):
        self.transfer = self.peer.write(self.local, self.kv, 0, 64, 1)

    def check_refusal(self):
        pyxfer.wait_any([self.transfer])
        assert isinstance(self.transfer.exception(), pyxfer.OutOfRangeError)

    def claim(self):
        self.transfer = self.peer.write(self.local, self.kv, 0, 0, 1, request=7)

    def cancel(self):
        assert self.transfer.cancel()


class Listener:
    def __init__(self, make_engine, stack):
        self.engine, self.memory = make_engine("listener", **SETTINGS), bytearray(64)
        self.region = self.engine.register(self.memory, "kv")

    def connection(self):
        return socket.create_connection(("127.0.0.1", int(self.engine.address.split(":")[1])))

    def expect(self):
        self.arrival = self.engine.expect(7)

    def check_arrival(self):
        assert self.arrival.wait() and self.engine.next_notification(0) == ("caller", b"done")
        assert self.memory == bytes(8) + b"abc" + bytes(21) + b"hello" + bytes(27)

    def unregister(self):
        self.region.unregister()


@pytest.mark.parametrize("part", [Caller, Listener])
@pytest.mark.parametrize(
    "recording", sorted(Path(__file__).parent.glob("wire-*.txt")), ids=lambda p: p.stem
)
def test_the_engine_plays_its_part(recording, part, make_engine, stack):
    live, name, connections, values = part(make_engine, stack), part.__name__.lower(), {}, {}
    for line in re.findall(r"^\w.*", recording.read_text(), re.MULTILINE):
        where, who, what, *words = re.findall(r"'[^']*'|\S+", line.partition("+")[0])
        payload = spell(line.partition("+")[2].split(), values)
        if where == "do":
            if who == name:
                getattr(live, what)()
            continue
        if where not in connections:
            connections[where] = Connection(stack.enter_context(live.connection()))
        if who != name:
            connections[where].send(int(what), spell(words, values), payload)
            continue
        kind, body = connections[where].receive()
        wanted = spell(words, values, body)
        # A later release may add members at the end.
        assert (kind, body[: len(wanted)].hex()) == (int(what), wanted.hex()), line
        assert connections[where].read(len(payload)) == payload
