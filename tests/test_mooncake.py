"""The calls and return codes of pyxfer.compat.mooncake. tests/faults has the faults."""

import json
import socket
from array import array

import numpy as np
import pytest

import pyxfer
from harness import eventually
from pyxfer.compat import mooncake
from pyxfer.compat.mooncake import Read, TransferEngine, TransferNotify, Write
from pyxfer.compat.mooncake import ScatterTransferCompletionStatus as Scatter

SIZE = 1 << 16


class Node:
    """An engine with SIZE registered bytes at `at`, between as many unregistered on each side."""

    def __init__(self, seed):
        self.engine = TransferEngine()
        assert self.engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "") == 0
        self.name = f"127.0.0.1:{self.engine.get_rpc_port()}"
        self.all = np.random.default_rng(seed).integers(0, 256, 3 * SIZE, np.uint8)
        self.before, self.bytes = self.all.copy(), self.all[SIZE:-SIZE]
        self.at = self.bytes.ctypes.data
        assert self.engine.register_memory(self.at, SIZE) == 0

    def untouched(self):
        return np.array_equal(self.all, self.before)

    def registered(self, address):
        return self.engine.unregister_memory(address) == 0


@pytest.fixture
def a(transport, monkeypatch):
    monkeypatch.setenv("PYXFER_TRANSPORTS", transport)
    node = Node(1)
    yield node
    node.engine._session.engine.close()


@pytest.fixture
def b(a):
    node = Node(2)
    yield node
    node.engine._session.engine.close()


@pytest.fixture
def nobody():
    """The name of a port that refuses connections."""
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{unused.getsockname()[1]}"


def u64(*values):
    return np.array(values, np.uint64)


def poll(engine, batch_id):
    return eventually(lambda: engine.transfer_check_status(batch_id))


def scatter(method, peer, local, remote, lengths):
    bases = [local[0]], [SIZE // 2], [remote[0]], [SIZE // 2]
    ticket = method(
        peer, *bases, *([[at - row[0] for at in row]] for row in (local, remote)), [lengths]
    )
    status = ticket.drain(30_000)
    assert ticket.drained
    assert ticket.status is status
    return int(status)


def call(engine, style, verb, peer, local, remote, lengths):
    """Move pieces in one of the calling styles, and give 0 for success."""
    opcode, method = {"write": Write, "read": Read}[verb], getattr(engine, style.format(verb))
    columns = local, remote, lengths
    if "scatter" in style:
        return scatter(method, peer, *columns)
    if style.endswith("arrays"):
        columns = u64(*local), np.array(remote, np.int64), array("Q", lengths)
    extra = [] if "{}" in style else [opcode]
    if not style.startswith("batch"):
        return min(method(peer, *piece, *extra) for piece in zip(*columns, strict=True))
    result = method(peer, *columns, *extra)
    return engine.get_batch_transfer_status([result]) if "async" in style else result


STYLES = [
    "transfer_sync_{}",
    "transfer_sync",
    "batch_transfer_sync_{}",
    "batch_transfer_sync",
    "batch_transfer_async_{}",
    "batch_transfer_async",
    "batch_transfer_sync_{}_arrays",
    "batch_transfer_async_{}_arrays",
    "submit_scatter_{}",
    "scatter_transfer_sync_{}_with_ticket",
]


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("verb", ["write", "read"])
def test_each_style_moves_exactly_its_pieces(a, b, style, verb):
    pieces = [(1, 7, 300), (5000, 400, 0), (9000, 1000, 4097), (20_000, 30_000, 300)]
    source, target = (a, b) if verb == "write" else (b, a)
    wanted = target.bytes.copy()
    for here, there, length in pieces:
        start, end = (here, there) if verb == "write" else (there, here)
        wanted[end : end + length] = source.bytes[start : start + length]
    here, there, lengths = zip(*pieces, strict=True)
    local, remote = [a.at + at for at in here], [b.at + at for at in there]
    assert call(a.engine, style, verb, b.name, local, remote, list(lengths)) == 0
    np.testing.assert_array_equal(target.bytes, wanted)
    assert source.untouched()


@pytest.mark.parametrize(
    "style", [style for style in STYLES if "batch" in style or "scat" in style]
)
def test_one_bad_entry_moves_nothing_and_is_logged(a, b, style, caplog):
    pieces = [a.at, a.at + 64], [b.at + SIZE - 128, b.at + SIZE - 8], [64, 64]
    assert call(a.engine, style, "write", b.name, *pieces) == -1
    assert "piece 1" in caplog.text
    assert b.untouched()


@pytest.mark.parametrize("verb", ["write", "read"])
def test_pages(a, b, verb):
    fields = np.array([[a.at, 64, b.at + 8, 128, 48], [a.at + 9000, 16, b.at + 5000, 16, 16]])
    method = getattr(a.engine, f"batch_transfer_sync_{verb}_pages")
    here, there = a.bytes.copy(), b.bytes.copy()
    for base, stride, remote_base, remote_stride, length in fields:
        for page, remote_page in ((3, 1), (0, 7)):
            local = here[base - a.at + page * stride :][:length]
            remote = there[remote_base - b.at + remote_page * remote_stride :][:length]
            np.copyto(*((remote, local) if verb == "write" else (local, remote)))
    assert method(b.name, u64(3, 0), u64(1, 7), fields, max_batch_size=1) == 0
    np.testing.assert_array_equal([a.bytes, b.bytes], [here, there])


def test_lists_may_be_tuples_or_arrays_of_any_integer(a, b):
    write = a.engine.batch_transfer_sync_write
    local = np.array([a.at, 0, a.at + 8, 0])[::2]
    assert write(b.name, local, (np.uint64(b.at), b.at + 8), np.array([8, 8], np.int32)) == 0
    assert a.engine.transfer_sync_write(b.name, *u64(a.at + 16, b.at + 16, 8), "any hint") == 0
    np.testing.assert_array_equal(b.bytes[:24], a.bytes[:24])


def test_mistyped_arguments_raise(a, b):
    engine, one, row = a.engine, u64(8), np.array([[a.at, 8, b.at, 8, 8]])
    arrays, pages = engine.batch_transfer_sync_write_arrays, engine.batch_transfer_sync_write_pages
    for error, method, *arguments in [
        (TypeError, engine.transfer_sync_write, a.at, b.at, -1),
        (TypeError, engine.transfer_sync_write, a.at, b.at, 8.0),
        (TypeError, engine.transfer_sync, a.at, b.at, 8, 1),
        (TypeError, engine.batch_transfer_sync_write, [a.at], [-1], [8]),
        (TypeError, engine.batch_transfer_sync_write, [a.at], [b.at], [8.0]),
        (TypeError, engine.batch_transfer_sync_write, [a.at], [b.at], np.array([-8])),
        (TypeError, engine.batch_transfer_sync_write, [a.at], [b.at], np.array([8.0])),
        (TypeError, arrays, [a.at], u64(b.at), one),
        (TypeError, arrays, u64(a.at), u64(b.at), one.astype(np.int32)),
        (TypeError, arrays, u64(a.at), u64(b.at), one.astype(">u8")),
        (TypeError, arrays, u64(a.at, 0, a.at, 0)[::2], u64(b.at, b.at), u64(8, 8)),
        (ValueError, arrays, u64(a.at, a.at), u64(b.at), one),
        (TypeError, pages, one, one, row[0]),
        (ValueError, pages, one, u64(1, 2), row),
        (ValueError, pages, np.array([-1]), one, row),
        (ValueError, pages, one, one, row * [1, -1, 1, 1, 1]),
    ]:
        with pytest.raises(error):
            method(b.name, *arguments)
    with pytest.raises(TypeError):
        TransferEngine().initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", device_name="")
    assert b.untouched()


def test_registration_codes(a, caplog):
    engine, spare = a.engine, a.at - SIZE
    for address, length in ((a.at, SIZE), (a.at - 8, 16), (a.at + 8, 8)):
        assert engine.register_memory(address, length) == -7
    assert "register_memory gives -7: " in caplog.text
    assert engine.register_memory(spare, 0) == -1
    assert engine.register_memory(spare, SIZE, "no such place") == 0  # adjacent
    assert engine.unregister_memory(spare + 1) == -3
    assert engine.batch_unregister_memory([spare, 8]) == -3
    assert [engine.unregister_memory(spare) for _ in range(2)] == [0, -3]
    assert engine.batch_register_memory([], []) == engine.batch_unregister_memory([]) == 0
    for code, addresses, lengths in [
        (-7, [spare, a.at], [8, 8]),
        (-7, [spare, spare + 4], [8, 8]),
        (-1, [spare, spare + 8], [8, 0]),
        (-1, [spare, spare + 8], [8]),
    ]:
        assert engine.batch_register_memory(addresses, lengths) == code
        assert not a.registered(spare)
    assert a.registered(a.at)


def test_ranges_that_are_not_one_offered_region(a, b):
    write = a.engine.transfer_sync_write
    assert b.engine.register_memory(b.at + SIZE, 64) == 0
    assert b.engine.register_memory(b.at - 64, 64, remote_accessible=False) == 0
    assert write(b.name, a.at, b.at + SIZE - 8, 16) == -1
    assert write(b.name, a.at, b.at - 64, 16) == -1
    assert b.untouched()
    assert write(b.name, a.at - SIZE, b.at, 16) == 0  # the local range need not be registered
    assert a.engine.transfer_sync_read(b.name, a.at - 16, b.at, 16) == 0
    np.testing.assert_array_equal(a.all[SIZE - 16 : SIZE], a.before[:16])


def test_names_of_peers(a, b):
    for name in (b.name.replace("127.0.0.1", "localhost"), f" {b.name}\r\n"):
        assert a.engine.send_probe(name) == 0
    assert a.engine.transfer_sync_write(a.name, a.at, a.at + 64, 64) == 0
    np.testing.assert_array_equal(a.bytes[64:128], a.bytes[:64])
    assert a.engine.transfer_sync_write("", a.at, b.at, 8) == -1


def test_an_unreachable_peer(a, nobody, caplog):
    engine, piece = a.engine, (a.at, a.at, 8)
    assert engine.transfer_sync_write(nobody, *piece) == -1
    assert nobody in caplog.text
    assert engine.batch_transfer_sync_write(nobody, [], [], []) == -1
    assert engine.send_probe(nobody) == -102
    assert engine.transfer_submit_write(nobody, *piece) == 0
    assert engine.get_first_buffer_address(nobody) == 0


def test_departed_peers_are_forgotten(a, b, nobody):
    assert a.engine.send_probe(b.name) == 0
    for spaces in range(300):
        assert a.engine.send_probe(nobody + " " * spaces) == -102
    assert len(a.engine._session.targets) <= 64
    assert b.name in a.engine._session.targets


def test_batch_ids(a, b):
    engine, start = a.engine, a.engine.batch_transfer_async_write
    good = engine.transfer_submit_write(b.name, a.at, b.at, SIZE)
    assert poll(engine, good) == 1
    np.testing.assert_array_equal(a.bytes, b.bytes)
    assert engine.transfer_check_status(good) == engine.get_batch_transfer_status([0]) == -1
    assert poll(engine, start(b.name, [a.at, a.at], [b.at, b.at + SIZE], [8, 8])) == -1
    assert start(b.name, [a.at], [], [8]) == 0
    assert engine.get_batch_transfer_status([start(b.name, [], [], [])]) == 0
    assert engine.get_batch_transfer_status([]) == 0
    mixed = [start(b.name, [a.at], [address], [8]) for address in (b.at + SIZE, b.at)]
    assert engine.get_batch_transfer_status(mixed) == -1
    assert not engine._batches


def test_a_silent_peer_is_pending_and_then_timed_out(monkeypatch):
    monkeypatch.setenv("PYXFER_TIMEOUT", "1")
    a = Node(1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        name = f"127.0.0.1:{silent.getsockname()[1]}"
        batch_id = a.engine.transfer_submit_write(name, a.at, a.at, 8)
        assert a.engine.transfer_check_status(batch_id) == 0
        ticket = a.engine.submit_scatter_write(name, [a.at], [8], [a.at], [8], [[0]], [[0]], [[8]])
        assert (ticket.drain(1), ticket.drained) == (Scatter.COMPLETION_UNKNOWN, False)
        assert poll(a.engine, batch_id) == -2
        assert ticket.drain(30_000) is Scatter.FAILED_DRAINED


@pytest.mark.parametrize("offsets", [[[SIZE // 2]], [[2**64 - 4]], [[0, 8]], []])
def test_scatter_pieces_stay_in_their_buffers(a, b, offsets):
    buffers = [a.at], [SIZE], [b.at], [SIZE // 2]
    ticket = a.engine.submit_scatter_write(b.name, *buffers, [[0]], offsets, [[8]])
    assert ticket.status is Scatter.FAILED_DRAINED
    assert b.untouched()


def test_notifications(a, b):
    sent = [TransferNotify("one", "é\0x"), TransferNotify(), TransferNotify("a\0b", "")]
    assert b.engine.get_notifies() == []
    for notify, opcode in zip(sent, (Write, Read, Write), strict=True):
        assert a.engine.transfer_sync(b.name, a.at, b.at, 8, opcode, notify) == 0
    assert a.engine.transfer_sync(b.name, a.at, b.at + SIZE, 8, Write, sent[0]) == -1
    assert a.engine.batch_transfer_sync(b.name, [], [], [], Write, sent[0]) == -1
    with pyxfer.Engine("native") as native:
        for data in (b"plain", b"\0MC1\4\0\0\0nametext"):  # every release must read this
            native.connect(b.name).notify(data).wait()
    assert a.engine.transfer_sync(b.name, a.at, b.at, 8, Write, TransferNotify("n", b"m")) == 0
    sent += map(TransferNotify, ["native", "name", "n"], ["plain", "text", "m"])
    assert b.engine.get_notifies() == sent
    assert b.engine.get_notifies() == []


def test_managed_buffers(a, b):
    assert a.engine.get_first_buffer_address(b.name) == b.at
    assert b.registered(b.at)
    assert a.engine.get_first_buffer_address(b.name) == 0
    here, there = a.engine.allocate_managed_buffer(100), b.engine.allocate_managed_buffer(100)
    for _ in range(3):
        assert b.engine.allocate_managed_buffer(1 << 20)
    assert a.engine.get_first_buffer_address(b.name) == there
    assert a.engine.write_bytes_to_buffer(here, "héllo", 6) == 0
    assert a.engine.write_bytes_to_buffer(here, b"x", 2) == -1
    assert a.engine.transfer_sync_write(b.name, here, there, 100) == 0
    assert b.engine.read_bytes_from_buffer(there, 7) == "héllo\0".encode()
    assert b.engine.free_managed_buffer(there, 100) == 0
    assert a.engine.transfer_sync_write(b.name, here, there, 100) == -1
    assert a.engine.allocate_managed_buffer(1 << 62) == 0


def test_a_second_initialize_keeps_the_regions(a, b):
    assert b.engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", None) == 0
    name = f"127.0.0.1:{b.engine.get_rpc_port()}"
    assert a.engine.transfer_sync_write(name, a.at, b.at, SIZE) == 0
    np.testing.assert_array_equal(a.bytes, b.bytes)


def test_before_initialize():
    engine = TransferEngine()
    assert engine.get_rpc_port() == engine.send_probe("127.0.0.1:9") == -1
    assert engine.allocate_managed_buffer(8) == engine.transfer_submit_write("x", 8, 8, 8) == 0
    assert engine.get_notifies() == []
    matrix = json.loads(engine.get_local_topology())
    assert [len(lists) for lists in matrix.values()] == [2] * len(matrix)
    assert "cpu:0" in matrix


def test_the_rest_of_the_module():
    assert (int(Read), int(Write)) == (0, 1)
    assert TransferEngine.TransferOpcode is mooncake.TransferOpcode
    assert mooncake.SUPPORT_CUDA
    assert TransferEngine().warmup_efa_segment("any") == 0
    for method in (TransferEngine().get_engine, TransferEngine().get_engine_ptr):
        with pytest.raises(NotImplementedError, match="SGLANG_HICACHE_MOONCAKE_REUSE_TE=0"):
            method()
