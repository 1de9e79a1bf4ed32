"""What a listener counts and logs of the callers that it turns away."""

import importlib.util
import logging
import socket
import struct
import time

import pytest
from test_encryption import refusals
from test_unauthenticated import (
    FOREIGN_CLIENTS,
    SECRET,
    connect_socket,
    frame,
    hello,
    read_to_end,
)

import pyxfer
from harness import ISOLATED, eventually

JOIN = 4


def sized(message):
    return [struct.pack("<Q", len(message)), message]


# The writes of Mooncake 0.3.13 and of NIXL 1.5.2 with its UCX, cut short.
CALLERS = {
    "Mooncake's metadata": ("mooncake", [struct.pack("<Q", 255), b"\1", b'{"buffers":[{"addr"']),
    "Mooncake's probe": ("mooncake", sized(b"\3{}\n")),
    "a length that starts like us": ("mooncake", sized(b"\1{}".ljust(ord("p")))),
    "NIXL's fetch": ("nixl", sized(b"NIXLCOMM:SEND")),
    "NIXL's metadata": ("nixl", sized(b"NIXLCOMM:LOADnixlSerDes|Agent")),
    "UCX": ("nixl", [b"xV4\x12\xbe\xba\xfe\xca \x1d\0\0\0\1\0\0\0"]),
    "another length": ("other_protocol", sized(b"NO SUCH PEER")),
    "HTTP": ("other_protocol", [FOREIGN_CLIENTS["an HTTP health probe"]]),
    "a short HELLO": ("malformed", [FOREIGN_CLIENTS["a short HELLO"]]),
    "a later version": ("wire_version", [hello(8, 9)]),
    "a forgotten session": ("session_ended", [hello(), frame(JOIN, bytes(8 + 16 + 4 + 1 + 32))]),
}


def call(engine, writes, pause=0):
    with connect_socket(engine.address) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for data in writes:
            time.sleep(pause)
            connection.sendall(data)
        read_to_end(connection)


def said(caplog, level=logging.DEBUG):
    refused = [record for record in caplog.records if "refused a connection" in record.message]
    return [record.message for record in refused if record.levelno >= level]


def test_every_reason_is_there_from_the_start(engine):
    reasons = "cannot_encrypt malformed mooncake nixl other_protocol overloaded session_ended"
    reasons += " timed_out wire_version wrong_secret"
    assert engine.stats()["refused_handshakes"] == dict.fromkeys(reasons.split(), 0)


@pytest.mark.parametrize("caller", CALLERS)
def test_each_refusal_is_counted_and_the_first_is_logged(make_engine, caplog, caller):
    caplog.set_level(logging.DEBUG, "pyxfer")
    (reason, writes), engine = CALLERS[caller], make_engine()
    call(engine, writes, pause=0.02)
    for _ in range(20):
        call(engine, [b"".join(writes)])
    assert refusals(engine.stats()) == {reason: 21}
    engine.close()
    (line,) = said(caplog)
    assert "127.0.0.1" in line and reason in line
    is_real_peer = reason in ("mooncake", "nixl", "wire_version")
    assert len(said(caplog, logging.WARNING)) == is_real_peer
    assert ("Mooncake" in line, "NIXL" in line) == (reason == "mooncake", reason == "nixl")


@pytest.mark.parametrize("theirs", ["another", None])
def test_wrong_secrets_are_counted_and_warn_once(make_engine, caplog, theirs):
    listener, caller = make_engine(secret=SECRET), make_engine(secret=theirs)
    for _ in range(5):
        with pytest.raises(pyxfer.UnauthenticatedError):
            caller.connect(listener.address)
    ((reason, count),) = refusals(listener.stats()).items()
    assert reason == "wrong_secret" and count >= 5 and not refusals(caller.stats())
    listener.close()
    assert ["PYXFER_SECRET" in line for line in said(caplog, logging.WARNING)] == [True]


def test_peers_and_probes_that_hang_up_are_not_counted(engine, target):
    connect_socket(target.address).close()
    assert engine.connect(target.address).ping().wait()
    assert not refusals(target.stats())


def test_callers_that_are_too_slow_or_too_many_are_counted(node, stack):
    for _ in range(520):
        stack.enter_context(connect_socket(node.address))
    eventually(lambda: sum(refusals(node.stats()).values()) == 520)
    assert refusals(node.stats()).keys() == {"overloaded", "timed_out"}


def call_as_mooncake(here, address):
    from mooncake.engine import TransferEngine

    engine = TransferEngine()
    engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "")
    pages = engine.allocate_managed_buffer(4096)
    for _ in range(3):
        assert engine.transfer_sync_write(address, pages, pages, 4096) < 0


def call_as_nixl(here, address):
    import nixl_cu12

    here.agent = nixl_cu12.nixl_agent("old", nixl_cu12.nixl_agent_config(True, True, 5599))
    here.agent.fetch_remote_metadata("new", "127.0.0.1", int(address.rpartition(":")[2]))


@pytest.mark.parametrize(
    ("package", "reason", "call_as"),
    [("mooncake", "mooncake", call_as_mooncake), ("nixl_cu12", "nixl", call_as_nixl)],
)
def test_the_real_ones_are_named(make_child, package, reason, call_as):
    if not importlib.util.find_spec(package):
        pytest.skip(f"{package} is not installed; `make bench` installs it")

    def listen_and_call(here):
        with pyxfer.Engine() as engine:
            call_as(here, engine.address)
            return eventually(lambda: refusals(engine.stats()))

    child = make_child(prefix=ISOLATED)  # they listen on every interface
    assert child.call(listen_and_call).keys() == {reason}
    child.kill()
