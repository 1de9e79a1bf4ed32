"""A disk that fills up, hangs or fails, and a file that shrinks, fail only their own transfers."""

import fcntl
import os
import resource
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from files.disks import aligned, content, file_system, frozen, loop_device, make_file
from gpu.gpus import copied

import pyxfer
from harness import KIB, MIB, SETTLE, eventually, pattern

SIZE = 4 * MIB
PIECES = (np.arange(0, SIZE, 128 * KIB),) * 2 + (64 * KIB,)


@pytest.fixture(params=["own", "peer's", "local"])
def moves(request, engine, make_engine):
    """Registers a file, and gives calls that store to it and load from it, by each way there is."""
    other = engine if request.param == "own" else make_engine()
    peer = engine.connect(other.address)
    has_file, has_memory = (engine, other) if request.param == "local" else (other, engine)
    memory = has_memory.register(array := aligned(SIZE, 0), "memory")

    def register(path, name="kv", **arguments):
        file = has_file.register_file(path, name, **arguments)
        if request.param == "local":
            ends, calls = (file, peer.region("memory")), (peer.read, peer.write)
        else:
            ends, calls = (memory, peer.region(name)), (peer.write, peer.read)
        return [lambda *pieces, call=call, **more: call(*ends, *pieces, **more) for call in calls]

    register.array, register.owner = array, has_file
    return register


@pytest.fixture
def mounted(folder):
    """Name it before any engine, which must close first."""
    with file_system(folder, 32 * MIB) as root:
        yield root


@pytest.mark.parametrize("direct", [False, True])
def test_a_file_that_has_shrunk(moves, folder, direct):
    path = make_file(folder / "secret-path", SIZE, 1)
    store, load = moves(path, direct=direct)
    os.truncate(path, MIB + 1)
    for move in load, store:
        with pytest.raises(pyxfer.SystemCallError, match="'kv' has shrunk to 1048577") as failure:
            move(*PIECES).wait()
        assert "secret-path" not in str(failure.value)
    assert path.stat().st_size == MIB + 1
    store(0, 0, MIB).wait()
    assert np.array_equal(content(path)[:MIB], moves.array[:MIB])


def test_a_file_that_shrinks_under_a_write_does_not_read_as_zeros(mounted, moves):
    path = make_file(mounted / "kv", SIZE, 1)
    store, load = moves(path)
    transfer = store(*[np.full(1 << 18, 2 * MIB)] * 2, MIB, timeout=600)
    eventually(lambda: moves.owner.stats()["files"]["bytes_written"])
    os.truncate(path, 0)
    with pytest.raises(pyxfer.SystemCallError, match="has shrunk"):
        transfer.wait()
    with pytest.raises(pyxfer.SystemCallError, match="has shrunk"):
        load(0, 0, KIB).wait()
    make_file(path, SIZE, 2)
    load(0, 0, KIB).wait()
    assert np.array_equal(moves.array[:KIB], pattern(KIB, 2))


@pytest.mark.parametrize("direct", [False, True])
def test_a_full_disk(mounted, moves, direct):
    store, _ = moves(mounted / "kv", nbytes=SIZE, direct=direct)
    with open(mounted / "filler", "wb") as filler, pytest.raises(OSError, match="No space"):
        os.posix_fallocate(filler.fileno(), 0, 32 * MIB)
    with pytest.raises(pyxfer.SystemCallError, match="No space left on device"):
        store(*PIECES).wait()
    (mounted / "filler").unlink()
    store().wait()
    assert np.array_equal(content(mounted / "kv"), moves.array)


def test_a_limit_on_file_sizes_is_an_error_and_no_signal(engine, peer, node, folder):
    def register(here):
        import signal

        here.engine.register_file(folder / "kv", "kv", nbytes=SIZE)
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_FSIZE, (MIB, MIB))
        with pytest.raises(pyxfer.SystemCallError, match="File too large"):
            here.engine.register_file(folder / "new", nbytes=SIZE)

    node.call(register)
    with pytest.raises(pyxfer.SystemCallError, match="File too large"):
        peer.write(engine.register(aligned(SIZE)), peer.region("kv")).wait()
    peer.ping().wait()


@pytest.mark.parametrize("direct", [False, True])
def test_an_io_error(mounted, moves, direct):
    store, load = moves(make_file(mounted / "kv", SIZE, 1), direct=direct)
    shut_down, without_flushing = 0x8004587D, 2
    with open(mounted / "kv") as file:
        fcntl.ioctl(file, shut_down, struct.pack("I", without_flushing))
    for move in load, store:
        with pytest.raises(pyxfer.SystemCallError, match="Input/output error"):
            move(*PIECES).wait()


@pytest.fixture
def device(folder):
    with loop_device(folder / "image", SIZE) as path:
        yield path


@pytest.mark.parametrize("direct", [False, True])
def test_a_durable_write_has_reached_the_block_device(device, moves, folder, direct):
    with pytest.raises(pyxfer.OutOfRangeError, match="a device does not grow"):
        moves(device, nbytes=SIZE + 1)
    store, load = moves(device, direct=direct, durable=True)
    store(*[[0, MIB + 1]] * 2, [MIB, 3 * MIB - 1]).wait()
    want = pattern(SIZE, 0)
    want[MIB] = 0
    assert np.array_equal(content(folder / "image"), want)
    moves.array[:] = 0
    load().wait()
    assert np.array_equal(moves.array, want)


def test_direct_and_buffered_writes_share_pages_of_a_block_device(device, moves):
    """Unlike a file system, a device has no lock of its own to keep the two apart."""
    store, load = moves(device, direct=True)
    offsets = (np.arange(0, SIZE, 4 * KIB)[:, None] + [0, 3000]).ravel()
    lengths = np.tile([2 * KIB, 256], SIZE // (4 * KIB))
    want = copied(np.zeros(SIZE, np.uint8), moves.array, offsets, offsets, lengths)
    store(offsets, offsets, lengths).wait()
    load().wait()
    assert np.array_equal(moves.array, want)


@pytest.mark.parametrize("cached", ["read", "write"])
def test_a_direct_write_leaves_no_stale_page_to_another_region(device, engine, cached):
    engine.register_file(device, "direct", direct=True)
    engine.register_file(device, "cached")
    own, array = engine.connect(engine.address), aligned(SIZE)
    memory, spare = engine.register(array), engine.register(aligned(SIZE))
    pages = np.arange(0, SIZE, 4 * KIB)
    with open(device, "rb", buffering=0) as reader:
        for turn in range(1, 21):
            array[:] = turn
            transfers = [
                own.write(memory, own.region("direct"), pages, pages, 2 * KIB),
                getattr(own, cached)(spare, own.region("cached"), pages, pages + 3000, 256),
            ]
            for transfer in transfers:
                transfer.wait()
            stored = np.frombuffer(os.pread(reader.fileno(), SIZE, 0), np.uint8)
            assert (stored.reshape(-1, 4 * KIB)[:, : 2 * KIB] == turn).all()


@pytest.fixture
def failing_device(mounted):
    """It has no room behind it until the filler is deleted."""
    with loop_device(mounted / "image", SIZE) as path:
        with open(mounted / "filler", "wb") as filler, pytest.raises(OSError, match="No space"):
            os.posix_fallocate(filler.fileno(), 0, 32 * MIB)
        yield path


def test_a_failed_sync_stands(mounted, failing_device, moves):
    store, _ = moves(failing_device, durable=True)
    with pytest.raises(pyxfer.SystemCallError, match="cannot sync"):
        store().wait()
    (mounted / "filler").unlink()
    with pytest.raises(pyxfer.SystemCallError, match="cannot sync"):
        store(0, 0, 1).wait()


@pytest.mark.parametrize(("direct", "workers"), [(False, 1), (True, 1), (True, 4)])
def test_no_worker_waits_for_a_disk_that_hangs(
    mounted, make_engine, transport, folder, direct, workers
):
    owner, writer, other = (make_engine(workers=workers) for _ in range(3))
    owner.register_file(mounted / "kv", "hangs", nbytes=SIZE, direct=direct)
    owner.register_file(folder / "kv", "file", nbytes=SIZE)
    owner.register(aligned(SIZE), "memory")
    peer, source = writer.connect(owner.address), writer.register(pattern(SIZE, 0))
    with frozen(mounted):
        transfer = peer.write(source, peer.region("hangs"), timeout=100)
        assert not transfer.wait(SETTLE)
        for nbytes in 1, SIZE:
            peer.write(source, peer.region("memory"), 0, 0, nbytes, timeout=20).wait()
        second, memory = other.connect(owner.address), other.register(aligned(SIZE))
        for name in "memory", "file":
            second.write(memory, second.region(name)).wait()
        assert not transfer.done()
    transfer.wait()
    assert np.array_equal(content(mounted / "kv"), pattern(SIZE, 0))


def test_a_fence_waits_for_the_disk_and_drops_what_is_queued(mounted, engine, owner):
    file = owner.register_file(mounted / "kv", "kv", nbytes=SIZE)
    peer, source = engine.connect(owner.address), engine.register(pattern(SIZE, 0))
    with ThreadPoolExecutor(1) as pool:
        with frozen(mounted):
            transfer = peer.write(source, peer.region("kv"))
            eventually(lambda: hanging_threads() > 0)
            fence = pool.submit(file.unregister)
            eventually(lambda: all(one["name"] != "kv" for one in owner.stats()["regions"]))
            time.sleep(SETTLE)
            assert not fence.done()
        fence.result()
    with pytest.raises(pyxfer.RevokedError):
        transfer.wait()
    assert 0 < np.count_nonzero(content(mounted / "kv")) <= 2 * MIB


def test_a_write_that_has_timed_out_is_not_begun_later(mounted, engine, target):
    target.register_file(mounted / "kv", "kv", nbytes=SIZE)
    peer, source = engine.connect(target.address), engine.register(pattern(SIZE, 0))
    with frozen(mounted):
        first = peer.write(source, peer.region("kv"), 0, 0, KIB)
        eventually(lambda: hanging_threads() > 0)
        with pytest.raises(pyxfer.TimedOutError):
            peer.write(source, peer.region("kv"), MIB, MIB, KIB, timeout=SETTLE).wait()
    first.wait()
    peer.write(source, peer.region("kv"), 0, 0, KIB).wait()
    assert not content(mounted / "kv")[KIB:].any()


def test_a_failed_sync_stands_for_every_region_of_a_descriptor(mounted, failing_device, moves):
    with open(failing_device, "r+b", buffering=0) as file:
        stores = [moves(file.fileno(), name, durable=True)[0] for name in "ab"]
    with pytest.raises(pyxfer.SystemCallError, match="cannot sync"):
        stores[0]().wait()
    (mounted / "filler").unlink()
    with pytest.raises(pyxfer.SystemCallError, match="cannot sync"):
        stores[1](0, 0, 1).wait()


def test_a_write_that_was_given_up_cannot_overwrite_a_later_one(mounted, engine, target):
    target.register_file(mounted / "kv", "kv", nbytes=SIZE, direct=True)
    source = engine.register(pattern(SIZE, 0))
    first, second = engine.connect(target.address), engine.connect(target.address)
    with frozen(mounted):
        given_up = first.write(source, first.region("kv"), 0, 0, 4 * KIB)
        eventually(lambda: hanging_threads() > 0)
        first.close()
        time.sleep(SETTLE)
        later = second.write(source, second.region("kv"), MIB, 0, 4 * KIB)
        assert not later.wait(SETTLE)
        assert given_up.done()
        assert hanging_threads() == 1
    later.wait()
    assert np.array_equal(content(mounted / "kv")[: 4 * KIB], pattern(SIZE, 0)[MIB:][: 4 * KIB])


def test_with_no_descriptor_to_spare(make_child, folder, settings):
    def run(here):
        with pyxfer.Engine(**settings) as engine:
            fd = os.open(path := make_file(folder / "kv", SIZE, 1), os.O_RDWR | os.O_DIRECT)
            engine.register_file(fd, "kv")
            own = engine.connect(engine.address)
            ends = engine.register(array := aligned(SIZE)), own.region("kv")
            own.read(*ends, 0, 0, 4 * KIB).wait()
            limits = resource.getrlimit(resource.RLIMIT_NOFILE)
            resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
            own.read(*ends).wait()
            with pytest.raises(pyxfer.SystemCallError, match="Too many open files"):
                engine.register_file(path)
            with pytest.raises(pyxfer.SystemCallError, match="Too many open files"):
                own.write(*ends, 0, 0, 1).wait()
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
            own.write(*ends, 0, 0, 1).wait()
            return np.array_equal(array, pattern(SIZE, 1))

    assert make_child().call(run)


def hanging_threads():
    """This process's disk threads that are in uninterruptible sleep."""
    return sum(
        "(pyxfer-disk) D" in read(task / "stat") for task in Path("/proc/self/task").iterdir()
    )


def read(path):
    try:
        return path.read_text()
    except OSError:  # the thread has ended
        return ""
