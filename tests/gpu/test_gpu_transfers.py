"""Every byte arrives, and no other changes, between any kinds of memory on any transport."""

import ctypes
import importlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from gpu.gpus import HARSH, check_move, copied, scatter

import pyxfer
from harness import KIB, MIB, PATIENCE, eventually, pattern

PAGES = np.full(300, 4 * KIB)
SHAPES = {
    "one byte": [1],
    "every short length": np.tile(np.arange(1, 200), 8),
    "around a warp's share": np.arange(16 * KIB - 20, 16 * KIB + 20),
    "several slices of tiny pieces": np.full(50_000, 24),
    "large runs among small pieces": [5 * MIB + 3, 17, 300 * KIB, 1152, 2 * MIB],
}


def test_pieces_of_any_length_and_alignment(make_pair, transport):
    initiator, target = make_pair(12 * MIB)
    for seed, (shape, lengths) in enumerate(SHAPES.items()):
        for direction in "write", "read":
            used = check_move(initiator, target, direction, lengths, seed=[seed, len(direction)])
            assert used == [transport], shape


@pytest.mark.parametrize("transports", [None, "tcp"])
def test_each_torch_allocator(make_pair, allocator, transports):
    initiator, target = make_pair(
        48 * MIB, allocator=allocator, transports=transports, habits=HARSH
    )
    best = transports or ("shm" if allocator == "async" else "cuda")
    assert check_move(initiator, target, "write", [21 * MIB, *PAGES]) == [best]
    assert check_move(initiator, target, "read", [21 * MIB, *PAGES], seed=1) == [best]


@pytest.mark.parametrize("transports", [None, "tcp"])
def test_one_batch_mixes_gpu_pinned_and_ordinary_memory(make_node, transports):
    kinds, page = ["gpu", "pinned", "host"], 1152
    pairs = [(ours, theirs) for ours in kinds for theirs in kinds]
    here, there = np.random.default_rng(0).permuted(np.tile(np.arange(100), (2, 1)), axis=1)[:, :60]
    nodes = initiator, target = make_node(transports=transports), make_node(transports=transports)
    for seed, node in enumerate(nodes):
        for number, kind in enumerate(kinds):
            node.register(kind, 900 * page, seed=[seed, number], kind=kind)
    initiator.connect(target.address)
    memories = initiator.call(lambda h: [h.regions[kind].memory for kind in kinds])
    assert memories == ["cuda", "host", "host"]

    def move(h, direction, start, end):
        fields = [
            pyxfer.Field(h.regions[ours], h.peer.region(theirs), page, *[row * 100 * page] * 2)
            for row, (ours, theirs) in enumerate(pairs)
        ]
        getattr(h.peer, direction)(fields, here[start:end], there[start:end]).wait()

    ours, theirs = ({kind: node.memory(kind) for kind in kinds} for node in nodes)
    initiator.call(move, "write_grid", 0, 30)
    initiator.call(move, "read_grid", 30, 60)
    for row, (a, b) in enumerate(pairs):
        local, remote = (row * 100 + here) * page, (row * 100 + there) * page
        theirs[b] = copied(theirs[b], ours[a], remote[:30], local[:30], page)
        ours[a] = copied(ours[a], theirs[b], local[30:], remote[30:], page)
    for kind in kinds:
        assert np.array_equal(initiator.memory(kind), ours[kind])
        assert np.array_equal(target.memory(kind), theirs[kind])


def test_a_process_without_cuda_exchanges_with_gpu_memory(make_node, engine):
    node = make_node()
    node.register("kv", 5 * MIB, seed=1)
    array = np.zeros(5 * MIB, np.uint8)
    peer, local = engine.connect(node.address), engine.register(array)
    peer.read(local, peer.region("kv")).wait()
    assert np.array_equal(array, pattern(5 * MIB, 1))
    array[:] = pattern(5 * MIB, 2)
    peer.write(local, peer.region("kv")).wait()
    assert np.array_equal(node.memory("kv"), array)


def test_unregistered_gpu_memory_is_a_source_unless_it_overruns(make_node):
    initiator, target = make_node(), make_node()
    target.register("kv", 64 * MIB)
    destination = target.call(lambda here: here.regions["kv"].address)

    def write(here, address):
        engine = importlib.import_module("pyxfer.compat.mooncake").TransferEngine()
        assert engine.initialize("127.0.0.1", "P2PHANDSHAKE", "rdma", "") == 0
        source = here.gpu.get("cuMemAlloc_v2", ctypes.c_size_t(MIB)).value
        here.gpu.upload(source, pattern(MIB, 3))
        return [
            engine.transfer_sync_write(address, source, destination, nbytes)
            for nbytes in (64 * MIB, MIB)
        ]

    overrun, within = initiator.call(write, target.address)
    assert overrun < 0 and within == 0
    assert np.array_equal(target.memory("kv")[:MIB], pattern(MIB, 3))
    assert not target.memory("kv")[MIB:].any()


def test_a_range_past_its_allocation_is_refused(make_node):
    def register(here):
        address = here.gpu.get("cuMemAlloc_v2", ctypes.c_size_t(2 * MIB)).value
        here.engine.register_address(address, 1 << 40)

    with pytest.raises(pyxfer.InvalidError, match=r"only \d+ of the \d+ bytes .* on GPU 0"):
        make_node().call(register)


def test_memory_of_another_context_is_refused(make_node):
    with pytest.raises(pyxfer.InvalidError, match="primary context"):
        make_node(double={"without": ["primary"]}).register("kv", MIB)


def test_a_batch_costs_one_launch_of_few_blocks_and_allocates_nothing(make_pair):
    initiator, target = make_pair(double={}, gpu_thread_blocks=3)
    check_move(initiator, target, "write", [1])  # which takes the sample
    allocating = "cuMemHostAlloc", "cuModuleLoadData", "cuStreamCreateWithPriority", "cuEventCreate"
    allocated = target.counting(*allocating)
    work = "cuLaunchKernel", "blocks", "cuMemcpyAsync"
    sent, received = initiator.counting(*work), target.counting(*work)
    check_move(initiator, target, "write", np.full(2000, 1152))
    assert received() == [1, 3, 0]
    check_move(initiator, target, "write", [7 * MIB])
    assert received() == [1, 3, 1]
    assert not any(sent() + allocated())


@pytest.mark.parametrize("transports", ["cuda", "tcp"])
@pytest.mark.parametrize("direction", ["write", "read"])
def test_grids_and_equal_pieces_reach_the_kernel_by_index(make_pair, transports, direction):
    """The grid is cut in the middle of a piece, where it is staged."""
    nodes = initiator, target = make_pair(10 * MIB, double={}, transports=transports)
    page, pages, layers = 1152, 500, 8
    here, there = (np.random.default_rng(seed).permutation(2 * pages)[:pages] for seed in (1, 2))
    bases = np.arange(layers) * 2 * pages * page

    def move(h):
        ends = h.regions["kv"], h.peer.region("kv")
        fields = [pyxfer.Field(*ends, page, int(base), int(base)) for base in bases]
        getattr(h.peer, direction + "_grid")(fields, here, there).wait()

    local, remote = ((bases[:, None] + side * page).ravel() for side in (here, there))
    source, destination = nodes[:: 1 if direction == "write" else -1]
    to, start = (remote, local) if direction == "write" else (local, remote)
    expected = copied(destination.memory("kv"), source.memory("kv"), to, start, page)
    indexed = destination.counting("copied by index")
    initiator.call(move)
    assert np.array_equal(destination.memory("kv"), expected)
    assert indexed()[0] >= (pages * layers - 2) * page
    check_move(initiator, target, direction, np.full(1000, 256))
    assert indexed()[0] >= (pages * layers - 2) * page + 1000 * 256


@pytest.mark.parametrize("transports", ["shm", "tcp"])
def test_aligned_pages_are_staged_in_whole_words_wherever_the_pipe_stops(make_pair, transports):
    nodes = make_pair(double={}, transports=transports)
    offsets, lengths = np.arange(900) * 8 * KIB, np.full(900, 4 * KIB)
    offsets[0], lengths[0] = 5, 4 * KIB - 5  # as a pipe leaves a page of which it took five bytes
    narrow = [node.counting("copied narrowly") for node in nodes]
    check_move(*nodes, "write", lengths, offsets=(offsets, offsets))
    assert [count() for count in narrow] == [[0], [0]]


def test_the_kernel_takes_runs_that_a_copy_engine_refuses(make_pair):
    initiator, target = make_pair(double={})
    target.fail("cuMemcpyAsync", 801)
    for length in 100, 3 * MIB:
        assert check_move(initiator, target, "write", [length]) == ["cuda"]


@pytest.mark.parametrize("transports", ["cuda", "tcp"])
@pytest.mark.parametrize(("lacking", "reason"), [("jit", "ptxjit"), ("compiler", "self-test")])
def test_copy_engines_replace_a_kernel_that_does_not_work(
    make_pair, transports, lacking, reason, capfd
):
    initiator, target = make_pair(double={"without": [lacking]}, transports=transports)
    launches = target.counting("cuLaunchKernel")
    check_move(initiator, target, "write", np.arange(1, 300))
    check_move(initiator, target, "write", np.full(100, 256))
    assert launches() == [0]
    (gpu,) = target.stats()["gpus"]
    assert gpu["copies_by"] == "copy engines" and reason in gpu["reason"]
    logged = []
    eventually(lambda: logged.append(capfd.readouterr().err) or reason in "".join(logged))


def test_the_self_test_takes_each_warp_past_its_first_move(make_node):
    node = make_node(double={"without": ["loops"]})
    node.register("kv", MIB)
    assert [gpu["copies_by"] for gpu in node.stats()["gpus"]] == ["copy engines"]


def test_the_kernel_passes_its_self_test(make_node):
    node = make_node()
    node.register("kv", MIB)
    assert [gpu["copies_by"] for gpu in node.stats()["gpus"]] == ["kernel"]


def test_frozen_peers_cannot_keep_the_only_buffer(make_node):
    sender = make_node(transports="shm", gpu_buffers=1, double={})
    sender.register("kv", 12 * MIB, seed=1)
    *frozen, lively = receivers = [make_node(transports="shm") for _ in range(3)]
    for receiver in receivers:
        receiver.register("kv", 12 * MIB)

    def connect(here, addresses):
        here.peers = [here.engine.connect(address) for address in addresses]
        here.remotes = [peer.region("kv") for peer in here.peers]
        for peer, remote in zip(here.peers, here.remotes, strict=True):
            peer.write(here.regions["kv"], remote, 0, 0, 1).wait()

    def write_to_all(here):
        ends = zip(here.peers, here.remotes, strict=True)
        here.transfers = [peer.write(here.regions["kv"], remote) for peer, remote in ends]
        here.transfers[-1].wait()
        return [transfer.done() for transfer in here.transfers]

    sender.call(connect, [receiver.address for receiver in receivers])
    for receiver in frozen:
        receiver.freeze()
    assert sender.call(write_to_all) == [False, False, True]
    for receiver in frozen:
        receiver.thaw()
    sender.call(lambda here: [transfer.wait() for transfer in here.transfers])
    for receiver in *frozen, lively:
        assert np.array_equal(receiver.memory("kv"), pattern(12 * MIB, 1))
    assert sender.count("copied") < 1.1 * sender.stats()["counters"]["bytes_sent"]


@pytest.mark.parametrize(
    ("transports", "allocator"), [("cuda", "default"), ("cuda", "expandable"), ("shm", "default")]
)
def test_threads_at_both_ends_register_transfer_and_unregister(make_node, transports, allocator):
    nbytes, threads = 2 * MIB, 3
    settings = {"gpu_buffers": 2, "workers": 4, "gpu_unmap_timeout": PATIENCE}
    nodes = [make_node(transports=transports, allocator=allocator, **settings) for _ in range(2)]
    for node, other in zip(nodes, reversed(nodes), strict=True):
        node.register("kv", threads * nbytes)
        node.connect(other.address)

    def churn(here, thread):
        here.gpu.use(0)
        start, remote = here.gpu.allocate(2 * nbytes), here.peer.region("kv")
        lengths = np.full(400, 4 * KIB)
        for turn in range(6):
            sent = pattern(2 * nbytes, [thread, turn])
            here.gpu.upload(start, sent)
            out, back, there = (scatter([thread, turn, end], lengths, nbytes) for end in range(3))
            with here.engine.register_address(start, 2 * nbytes) as region:
                here.peer.write(region, remote, out, there + thread * nbytes, lengths).wait()
                here.peer.read(
                    region, remote, back + nbytes, there + thread * nbytes, lengths
                ).wait()
            expected = copied(sent, sent, back + nbytes, out, lengths)
            assert np.array_equal(here.gpu.download(start, 2 * nbytes), expected)

    def run(here):
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(churn, [here] * threads, range(threads)))

    for node in nodes:
        node.start(run)
    for node in nodes:
        node.result()


@pytest.mark.parametrize("failing", ["initiator", "target"])
def test_a_failed_launch_is_never_a_success(make_pair, failing):
    initiator, target = make_pair(double={})
    {"initiator": initiator, "target": target}[failing].fail("cuLaunchKernel", 719)
    with pytest.raises(pyxfer.Error, match="cannot copy on the GPU"):
        direction = "read" if failing == "initiator" else "write"
        check_move(initiator, target, direction, PAGES)


def test_a_refused_pinned_pool_fails_registration_and_names_the_setting(make_node):
    node = make_node(double={})
    node.fail("cuMemHostAlloc", 2)
    with pytest.raises(pyxfer.DeviceError, match=r"gpu_buffers.*OUT_OF_MEMORY"):
        node.register("kv", MIB)
    node.fail("cuMemHostAlloc", 0)
    node.register("kv", MIB)
