"""Files as regions: every byte arrives and no other changes, whoever starts the transfer."""

import fcntl
import os
import stat
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from files.disks import aligned, content, forbid_io_uring, make_file
from gpu.gpus import copied, scatter

import pyxfer
from harness import KIB, MIB, OLD, Node, eventually, flood, pattern

SIZE = 12 * MIB
SHAPES = {
    "one byte": [1],
    "256 B": np.full(5000, 256),
    "1,152 B": np.full(3000, 1152),
    "every short length": np.tile(np.arange(200), 4),
    "large runs among small pieces": [5 * MIB + 3, 17, 300 * KIB, 1152, 2 * MIB],
}


class End:
    """A region called `name`, in "host" memory, or in a "file" or a "direct" one."""

    def __init__(self, engine, folder, kind, name, seed, nbytes=SIZE):
        if kind == "host":
            array = aligned(nbytes, seed)
            self.region, self.bytes = engine.register(array, name), array.copy
        else:
            path = make_file(folder / name, nbytes, seed)
            self.region = engine.register_file(path, name, direct=kind == "direct")
            self.bytes = lambda: content(path)


def check_move(peer, ours, theirs, direction, here, there, lengths):
    local, remote = ours.bytes(), theirs.bytes()
    ends = ours.region, peer.region(theirs.region.name)
    getattr(peer, direction)(*ends, here, there, lengths).wait()
    if direction == "write":
        remote = copied(remote, local, there, here, lengths)
    else:
        local = copied(local, remote, here, there, lengths)
    assert np.array_equal(ours.bytes(), local)
    assert np.array_equal(theirs.bytes(), remote)


def check_shapes(peer, ours, theirs):
    for seed, lengths in enumerate(SHAPES.values()):
        here, there = (scatter([seed, end], lengths, SIZE) for end in (0, 1))
        check_move(peer, ours, theirs, "write", here, there, lengths)
        check_move(peer, ours, theirs, "read", there, here, lengths)


@pytest.mark.parametrize("kinds", ["host-direct", "file-host", "direct-file"])
def test_any_pieces_with_a_peer(engine, target, transport, folder, kinds):
    near, far = kinds.split("-")
    ours, theirs = End(engine, folder, near, "a", 0), End(target, folder, far, "b", 1)
    peer = engine.connect(target.address)
    assert peer.region("b").memory == theirs.region.memory == ("host" if far == "host" else "file")
    check_shapes(peer, ours, theirs)
    assert peer.transport == transport


@pytest.mark.parametrize("kinds", ["host-file", "direct-host", "file-direct"])
def test_any_pieces_within_an_engine(engine, folder, kinds):
    near, far = kinds.split("-")
    ours, theirs = End(engine, folder, near, "a", 0), End(engine, folder, far, "b", 1)
    own = engine.connect(engine.address)  # kept, or its rails would leave the report
    check_shapes(own, ours, theirs)
    (served,) = [peer for peer in engine.stats()["peers"] if peer["direction"] == "incoming"]
    crossed = sum(rail["bytes_received"] for rail in served["rails"])
    assert (crossed == 0) == ("host" in kinds)


def test_aligned_pieces_go_past_the_page_cache_if_asked(engine, owner, folder, io):
    peer, memory = engine.connect(owner.address), End(engine, folder, "host", "memory", 0)
    here, there = np.random.default_rng(0).permuted([np.arange(48) * 256 * KIB] * 2, axis=1)
    for kind, direct_bytes in ("file", 0), ("direct", 2 * SIZE):
        file = End(owner, folder, kind, kind, 1)
        check_move(peer, memory, file, "write", here, there, 256 * KIB)
        check_move(peer, memory, file, "read", there, here, 256 * KIB)
        assert owner.stats()["files"]["direct_bytes"] == direct_bytes
    files = owner.stats()["files"]
    assert files["io"] == io or "not available" in files["reason"]
    assert 0 < files["staged_bytes"] < files["direct_bytes"]  # both ways were tried


@pytest.mark.parametrize("length", [256, 4 * KIB, MIB + 4 * KIB])
def test_direct_io_needs_no_aligned_memory(engine, folder, length):
    """Pieces of 256 bytes qualify by making up whole blocks of the file together."""
    nbytes = 4 * MIB + 16 * KIB
    array = aligned(2 * nbytes, 0)[3:]
    memory = SimpleNamespace(region=engine.register(array), bytes=array.copy)
    file, own = End(engine, folder, "direct", "file", 1), engine.connect(engine.address)
    there = np.arange(0, nbytes, length)
    check_move(own, memory, file, "write", there[::-1] + there[::-1] // length, there, length)
    check_move(own, memory, file, "read", there[::-1], there + MIB, length)
    files = engine.stats()["files"]
    assert files["direct_bytes"] == 2 * nbytes
    assert files["staged_bytes"] > nbytes


def test_a_file_is_never_taken_for_memory(engine, owner, folder):
    file = owner.register_file(folder / "kv", "kv", nbytes=MIB)
    with pytest.raises(pyxfer.InvalidError):
        owner.register_address(file.address, MIB)
    with pytest.raises(pyxfer.Error):
        owner.register(file.layers(1, [8], "int8")[0])
    if owner is not engine:
        peer = engine.connect(owner.address)
        with pytest.raises(pyxfer.Error):
            peer.read(None, peer.region("kv"), file.address, 0, KIB).wait()


def test_direct_and_buffered_pieces_may_share_pages(engine, owner, folder):
    peer, memory = engine.connect(owner.address), End(engine, folder, "host", "memory", 0, MIB)
    file = End(owner, folder, "direct", "file", 1, MIB)
    ends, pages = (memory.region, peer.region("file")), np.arange(0, MIB, 4 * KIB)
    want = file.bytes()
    for turn in range(8):
        source = np.roll(pages, turn)
        pieces = (source, pages, 2 * KIB), (source + 3000, pages + 3000, 256)
        for transfer in [peer.write(*ends, *some) for some in pieces]:
            transfer.wait()
        for here, there, length in pieces:
            want = copied(want, memory.bytes(), there, here, length)
        assert np.array_equal(file.bytes(), want)


def test_one_batch_spans_memory_and_hundreds_of_files(engine, owner, folder):
    peer, page = engine.connect(owner.address), 1152
    source, back, spare = pattern(601 * page, 0), aligned(601 * page), aligned(page)
    regions = []
    for number in range(600):
        fd = os.open(folder / str(number), os.O_CREAT | os.O_RDWR | os.O_DIRECT * (number % 2))
        regions.append(owner.register_file(fd, nbytes=page))
        os.close(fd)
    regions.insert(300, owner.register(spare))
    pieces = np.arange(601) * page, [region.address for region in regions], page
    peer.write(engine.register(source), None, *pieces).wait()
    peer.read(engine.register(back), None, *pieces).wait()
    assert np.array_equal(back, source)
    stored = [content(folder / str(number)) for number in range(600)]
    assert np.array_equal(np.concatenate([*stored[:300], spare, *stored[300:]]), source)


def test_a_grid_spans_local_files(engine, owner, folder):
    peer, memory = engine.connect(owner.address), End(owner, folder, "host", "memory", 0, MIB)
    paths = [folder / str(number) for number in range(4)]
    files = [engine.register_file(path, nbytes=4 * KIB, access="local") for path in paths]
    common = {"remote": peer.region("memory"), "length": KIB, "remote_stride": 4 * KIB}
    fields = [
        pyxfer.Field(local=file, local_stride=KIB, remote_base=number * KIB, **common)
        for number, file in enumerate(files)
    ]
    peer.read_grid(fields, [0, 1, 2, 3], [9, 2, 7, 0]).wait()
    want = memory.bytes().reshape(-1, 4, KIB)[[9, 2, 7, 0]]
    for number, path in enumerate(paths):
        assert np.array_equal(content(path), want[:, number].ravel())


def test_a_cache_lies_in_a_file(engine, owner, folder):
    shape = 2, 20, 16, 4, 9  # 1,152 bytes for a page of K
    layers = pattern(3 * np.prod(shape) * 2, 0).view(np.float16).reshape(3, *shape)
    first, axes = layers.copy(), "kv page token head dim"
    file = owner.register_file(folder / "kv", nbytes=layers.nbytes + 100)
    in_file = file.layers(3, shape, "Float16 ", offset=100)
    with pytest.raises(pyxfer.InvalidError, match="lies in"):
        pyxfer.KVCache(owner, in_file, axes=axes, access="read")
    there = pyxfer.KVCache(owner, in_file, axes=axes, name="disk" if owner is engine else "kv")
    cache = pyxfer.KVCache(engine, layers, axes=axes, name="kv")
    other = there if owner is engine else engine.connect(owner.address)
    cache.send(other, [3, 4], [19, 0]).wait()
    arrival = there.expect("one", pages=[7])
    cache.send(other, [5], [7], request="one").wait()
    assert arrival.wait()
    stored = content(folder / "kv")[100:].view(np.float16).reshape(layers.shape)
    assert stored[:, :, [19, 0, 7]].tobytes() == first[:, :, 3:6].tobytes()
    assert not stored[:, :, 8:19].any()
    cache.fetch(other, [0, 1, 2], [19, 0, 7]).wait()
    assert layers[:, :, :3].tobytes() == first[:, :, 3:6].tobytes()
    there.close()
    assert "file" not in [region["memory"] for region in owner.stats()["regions"]]


def test_layers_are_checked(engine, folder):
    file = engine.register_file(folder / "kv", nbytes=64)
    kinds = np.float32, np.dtype("int8"), "torch.bfloat16", "float8_e4m3fn"
    assert [file.layers(2, [2, 4], kind)[1].itemsize for kind in kinds] == [4, 1, 2, 1]
    with pytest.raises(pyxfer.OutOfRangeError, match="byte 65"):
        file.layers(2, [2, 4], "float32", offset=1)
    with pytest.raises(pyxfer.InvalidError, match="dtype"):
        file.layers(1, [1], "half")
    with pytest.raises(pyxfer.InvalidError, match="no file"):
        engine.register(bytearray(8)).layers(1, [1], "int8")


def test_a_success_outlasts_its_owner(engine, peer, node, transport, folder):
    node.call(lambda here: here.engine.register_file(folder / "kv", "kv", nbytes=SIZE).nbytes)
    peer.write(engine.register(pattern(SIZE, 0)), peer.region("kv")).wait()
    node.kill()
    assert np.array_equal(content(folder / "kv"), pattern(SIZE, 0))


def test_the_first_release_reaches_a_file(engine, transport, folder, released, stack):
    old = stack.enter_context(Node(env=released, transports=transport))
    file, memory = End(engine, folder, "direct", "file", 0), End(engine, folder, "host", "host", 1)
    old.register("pool", 2 * SIZE, seed=2)
    old.connect(engine.address)

    def write_to_both(here):
        common = {
            "local": here.regions["pool"],
            "length": 1152,
            "local_stride": 1,
            "remote_stride": 1,
        }
        fields = [pyxfer.Field(remote=here.peer.region(end), **common) for end in ("host", "file")]
        here.peer.write_grid(fields, [0, 9000], [MIB + 1, 7]).wait()

    old.call(write_to_both)
    for seed, end in (1, memory), (0, file):
        want = copied(pattern(SIZE, seed), old.memory("pool"), [MIB + 1, 7], [0, 9000], 1152)
        assert np.array_equal(end.bytes(), want)
    ends = 0, 0, SIZE
    old.call(lambda h: h.peer.read(h.regions["pool"], h.peer.region("file"), *ends).wait())
    assert np.array_equal(old.memory("pool", 0, SIZE), want)
    peer = engine.connect(old.address)
    peer.read(file.region, peer.region("pool"), 0, SIZE, SIZE).wait()
    assert np.array_equal(file.bytes(), old.memory("pool", SIZE))


def test_threads_serve_where_io_uring_is_forbidden(make_child, folder):
    def run(here):
        forbid_io_uring()
        with pyxfer.Engine() as engine:
            ours, theirs = (
                End(engine, folder, "host", "a", 0),
                End(engine, folder, "direct", "b", 1),
            )
            pages = np.arange(0, SIZE, 8 * KIB)
            check_move(engine.connect(engine.address), ours, theirs, "read", pages, pages, 4 * KIB)
            return engine.stats()["files"]

    files = make_child().call(run)
    assert (files["io"], files["direct_bytes"]) == ("threads", SIZE // 2)
    assert "Operation not permitted" in files["reason"]


@pytest.mark.parametrize("fence", ["unregister", "revoke", "disconnect", "close"])
def test_nothing_is_written_to_a_file_after_a_fence(engine, owner, folder, fence):
    path = folder / "kv"
    file, peer = owner.register_file(path, "kv", nbytes=8 * MIB), engine.connect(owner.address)
    arrival = owner.expect(1)
    options = {"request": 1} if fence == "revoke" else {}
    source = engine.register(np.full(8 * MIB, OLD, np.uint8))
    transfer = flood(peer.write, source, peer.region("kv"), **options)
    eventually(lambda: owner.stats()["files"]["bytes_written"] > 16 * MIB)
    with open(path, "r+b", buffering=0) as mine:
        if fence == "disconnect":
            owner.disconnect(engine.name)
        else:
            {"unregister": file.unregister, "revoke": arrival.revoke, "close": owner.close}[fence]()
        for offset in range(0, 8 * MIB, 64 * KIB):
            os.pwrite(mine.fileno(), b"\0", offset)
    with pytest.raises(pyxfer.Error):
        transfer.wait()
    owner.close()
    assert not content(path)[:: 64 * KIB].any()


@pytest.mark.parametrize("end", ["cancel", "unregister"])
def test_a_final_read_of_a_file_leaves_the_memory_alone(engine, owner, folder, end):
    owner.register_file(make_file(folder / "kv", 8 * MIB, 0), "kv", direct=True)
    peer, array = engine.connect(owner.address), aligned(8 * MIB)
    memory = engine.register(array)
    transfer = flood(peer.read, memory, peer.region("kv"))
    eventually(array.any)
    transfer.cancel() if end == "cancel" else memory.unregister()
    array[:] = 0
    peer.ping().wait()
    owner.close()
    assert not array.any()


def test_access_and_range_are_checked(engine, owner, folder):
    path = make_file(folder / "kv", MIB, 0)
    owner.register_file(path, "kv", nbytes=4 * KIB, access="read")
    peer, memory = engine.connect(owner.address), engine.register(aligned(8 * KIB))
    with pytest.raises(pyxfer.DeniedError):
        peer.write(memory, peer.region("kv"), 0, 0, 1).wait()
    with pytest.raises(pyxfer.OutOfRangeError):
        peer.read(memory, peer.region("kv"), 0, 1, 4 * KIB).wait()
    assert np.array_equal(content(path), pattern(MIB, 0))


@pytest.mark.parametrize("io", ["io_uring"])
class TestRegistering:
    def test_a_file_is_made_and_grown_but_never_cut(self, engine, folder):
        path = make_file(folder / "kv", 5000, 0)
        assert engine.register_file(str(path)).nbytes == 5000
        assert engine.register_file(bytes(path), nbytes=10).nbytes == 10
        assert engine.register_file(path, nbytes=9001, direct=True).nbytes == 9001
        assert np.array_equal(content(path), np.append(pattern(5000, 0), np.zeros(4001)))
        engine.register_file(folder / " new ", nbytes=1 << 40, durable=True)
        made = (folder / " new ").stat()
        assert (made.st_size, stat.S_IMODE(made.st_mode)) == (1 << 40, 0o600)

    def test_what_is_no_region_is_refused_by_name(self, engine, folder):
        path = make_file(folder / "kv", 100, 0)
        (folder / "empty").touch()
        os.mkfifo(folder / "pipe")
        engine.register_file(path, "taken")
        before = len(os.listdir("/proc/self/fd"))
        for arguments, kind, message in [
            ({"path": folder / "none"}, pyxfer.SystemCallError, "none': No such file"),
            ({"path": folder / "none", "nbytes": 1, "access": "read"}, OSError, "No such file"),
            ({"path": folder / "empty"}, pyxfer.InvalidError, "is empty"),
            ({"path": folder}, pyxfer.InvalidError, "Is a directory"),
            ({"path": folder / "pipe", "nbytes": 1}, pyxfer.InvalidError, "neither a file"),
            ({"path": "a\0b"}, pyxfer.InvalidError, "NUL"),
            ({"path": None}, pyxfer.InvalidTypeError, "path or a descriptor"),
            ({"path": True}, pyxfer.InvalidTypeError, "descriptor"),
            ({"path": 1 << 30}, pyxfer.InvalidError, "Bad file descriptor"),
            ({"nbytes": 0}, pyxfer.InvalidError, "nbytes is 0"),
            ({"nbytes": -1}, pyxfer.InvalidError, "nbytes"),
            ({"nbytes": 1 << 63}, pyxfer.LimitError, "at most"),
            ({"nbytes": 101, "access": "read"}, pyxfer.OutOfRangeError, "only 100 bytes"),
            ({"access": "all"}, pyxfer.InvalidError, "must be one of"),
            ({"name": "taken"}, pyxfer.ExistsError, "taken"),
        ]:
            with pytest.raises(kind, match=message):
                engine.register_file(**{"path": path} | arguments)
        assert len(os.listdir("/proc/self/fd")) <= before
        assert np.array_equal(content(path), pattern(100, 0))
        assert not (folder / "none").exists()

    def test_a_descriptor_keeps_its_mode_and_its_file_its_size(self, engine, folder, stack):
        def opened(flags):
            stack.callback(os.close, fd := os.open(folder / "kv", flags | os.O_CREAT))
            return fd

        peer, array = engine.connect(engine.address), aligned(8 * KIB, 0)
        memory = engine.register(array, "memory")
        reader = engine.register_file(opened(os.O_RDONLY), "r", nbytes=8 * KIB)
        writer = engine.register_file(opened(os.O_WRONLY | os.O_DIRECT), "w", nbytes=8 * KIB)
        assert (reader.access, writer.access, len(content(folder / "kv"))) == ("read", "write", 0)
        peer.write(memory, peer.region("w"), [0, 5000], [0, 4 * KIB], [4 * KIB, 7]).wait()
        assert engine.stats()["files"]["direct_bytes"] == 4 * KIB
        with pytest.raises(pyxfer.SystemCallError, match="has only 4103 bytes"):
            peer.read(memory, peer.region("r")).wait()
        with pytest.raises(pyxfer.DeniedError):
            peer.read(reader, peer.region("memory"))
        with pytest.raises(pyxfer.DeniedError, match="read-only"):
            engine.register_file(opened(os.O_RDONLY), access="write")
        with pytest.raises(pyxfer.InvalidError, match="O_APPEND"):
            engine.register_file(opened(os.O_RDWR | os.O_APPEND))

    def test_a_descriptor_that_syncs_does_so_for_unaligned_pieces_too(self, engine, folder):
        fd = os.open(path := folder / "kv", os.O_CREAT | os.O_RDWR | os.O_DIRECT | os.O_SYNC)
        engine.register_file(fd, "kv", nbytes=KIB)
        os.close(fd)
        own = engine.connect(engine.address)
        own.write(engine.register(aligned(7)), own.region("kv"), 0, 0, 7).wait()
        held = [
            int(link.name) for link in Path("/proc/self/fd").iterdir() if link.resolve() == path
        ]
        assert [fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_SYNC for fd in held] == [os.O_SYNC] * 2

    def test_addresses_wrap_around_those_in_use(self, engine, folder, stack):
        stack.callback(os.close, fd := os.open(folder / "kv", os.O_RDWR | os.O_CREAT))
        kept = [engine.register_file(fd, nbytes=nbytes) for nbytes in (1, 1 << 56, 1)]
        for nbytes in [1 << 56, 1] * 140:
            with engine.register_file(fd, nbytes=nbytes) as region:
                assert region.address + nbytes < 1 << 63
                for other in kept:
                    assert not -nbytes < region.address - other.address < other.nbytes

    def test_descriptors_and_threads_are_given_back(self, make_child, folder, settings):
        def run(here):
            with pyxfer.Engine(**settings) as engine:
                memory, file = (
                    End(engine, folder, "host", "a", 0),
                    End(engine, folder, "direct", "b", 1),
                )
                peer, pages = engine.connect(engine.address), np.arange(0, SIZE, 8 * KIB)
                check_move(peer, memory, file, "read", pages, pages, 4 * KIB)
                check_move(peer, memory, file, "write", 0, 0, 1)

        child = make_child()
        child.call(run)
        descriptors, threads = child.descriptors(), child.threads()
        child.call(run)
        eventually(lambda: child.descriptors() <= descriptors and child.threads() <= threads)
