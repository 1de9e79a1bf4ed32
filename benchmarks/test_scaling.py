"""How cost grows with the work, and what a large transfer does to a small one."""

import contextlib
import itertools
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import pyxfer
from harness import GIB, KIB, MIB, Child, Node, pattern
from yardstick import proc_field

pytestmark = pytest.mark.parametrize("transport", ["tcp", "shm"])


@pytest.fixture
def connect(transport):
    """Gives an array, its region, and for each target its node, peer and remote region."""

    def connect(nbytes, targets=1):
        ours, engine = pattern(nbytes, 1), stack.enter_context(pyxfer.Engine(transports=transport))
        ends = []
        for _ in range(targets):
            node = stack.enter_context(Node(transports=transport))
            node.register("pool", nbytes, fill=1)
            peer = engine.connect(node.address)
            ends.append((node, peer, peer.region("pool")))
        return ours, engine.register(ours), ends

    with contextlib.ExitStack() as stack:
        yield connect


def peak_growth(pids, work):
    """How many MiB each process's resident memory rises by, at most, during `work()`."""
    for pid in pids:
        Path(f"/proc/{pid}/clear_refs").write_text("5")  # resets the high-water mark
    before = [proc_field(pid, "VmRSS") for pid in pids]
    work()
    return [(proc_field(pid, "VmHWM") - rss) / KIB for pid, rss in zip(pids, before, strict=True)]


@pytest.mark.parametrize("form", ["list", "grid"])
@pytest.mark.parametrize("pieces", [16_384, 163_840, 1_048_576])
def test_pieces(benchmark, connect, transport, pieces, form):
    size, slots = 256, 1 << 21  # batches take turns over one pool, so that caches favour no case
    ours, local, [(node, peer, remote)] = connect(slots * size)
    here, there = (np.random.default_rng(side).permutation(slots) for side in range(2))
    places = np.stack([here, there]) * (size if form == "list" else 1)
    starts = itertools.cycle(range(0, slots - pieces + 1, pieces))

    def write():
        start = next(starts)
        batch = places[:, start : start + pieces]
        if form == "list":
            peer.write(local, remote, *batch, size).wait()
        else:
            peer.write_grid([pyxfer.Field(local, remote, size)], *batch).wait()

    growth = peak_growth([os.getpid(), node.pid], write)
    benchmark.group = f"scattered pieces of {size} B, {transport}"
    benchmark(write)
    theirs = node.memory("pool").reshape(-1, size)
    assert np.array_equal(theirs[there[:pieces]], ours.reshape(-1, size)[here[:pieces]])
    benchmark.extra_info["ns/piece"] = benchmark.stats["median"] / pieces * 1e9
    benchmark.extra_info["initiator MiB"], benchmark.extra_info["target MiB"] = growth


@pytest.mark.parametrize("end", ["granted", "cancelled"])
@pytest.mark.parametrize("requests", [1_000, 16_000])
def test_requests(benchmark, connect, transport, requests, end):
    ours, local, [(node, peer, remote)] = connect(requests * 256)
    rounds = itertools.count(0, requests)

    def expect(here, ids):
        return all(arrival.wait() for arrival in [here.engine.expect(n) for n in reversed(ids)])

    def start_all_and_end_them():
        ids, more = range(first := next(rounds), first + requests), end == "cancelled"
        started = [
            peer.write(local, remote, at, at, 256, request=n, more=more)
            for n, at in zip(ids, itertools.count(0, 256))
        ]
        if end == "granted":
            assert node.call(expect, ids) and all(transfer.wait() for transfer in started)
        else:
            assert all(transfer.cancel() for transfer in started)

    benchmark.group = f"requests that wait for their grants, {transport}"
    benchmark(start_all_and_end_them)
    assert np.array_equal(node.memory("pool"), ours) == (end == "granted")
    benchmark.extra_info["us/request"] = benchmark.stats["median"] / requests * 1e6


@pytest.mark.parametrize("peers", [1, 8, 32])
def test_peers(benchmark, connect, transport, peers):
    nbytes, page = 256 * MIB // peers, 32 * KIB  # the same total, so that caches favour no case
    ours, local, ends = connect(nbytes, peers)
    offsets = np.random.default_rng(0).permutation(nbytes // page) * page

    def write_to_all():
        started = [peer.write(local, remote, offsets, offsets, page) for _, peer, remote in ends]
        assert all(transfer.wait() for transfer in started)

    benchmark.group = f"256 MiB of pages shared among peers, {transport}"
    benchmark(write_to_all)
    assert all(np.array_equal(node.memory("pool"), ours) for node, _, _ in ends)
    benchmark.extra_info["GB/s"] = peers * nbytes / benchmark.stats["median"] / 1e9
    benchmark.extra_info["threads"] = proc_field(os.getpid(), "Threads")


@pytest.mark.parametrize("pages", [1, 256])
@pytest.mark.parametrize("threads", [1, 10])
def test_threads(benchmark, connect, transport, threads, pages):
    transfers, page = 200 if pages > 1 else 2000, 4 * KIB
    ours, local, [(node, peer, remote)] = connect(transfers * pages * page)
    batches = np.random.default_rng(0).permutation(transfers * pages) * page

    def work(share):
        for offsets in share if pages > 1 else share.ravel().tolist():
            peer.write(local, remote, offsets, offsets, page).wait()

    benchmark.group = f"{transfers} blocking writes of {pages} x 4 KiB among threads, {transport}"
    with ThreadPoolExecutor(threads) as pool:
        benchmark(lambda: list(pool.map(work, batches.reshape(threads, -1, pages))))
    assert np.array_equal(node.memory("pool"), ours)
    benchmark.extra_info["transfers/s"] = transfers / benchmark.stats["median"]


@pytest.mark.parametrize("beside", ["nothing", "1 GiB"])
def test_small_beside_large(benchmark, connect, transport, beside):
    large = GIB if beside == "1 GiB" else 0
    ours, local, [(node, peer, remote)] = connect(large + 4 * KIB)
    times = []

    def write_small_ones():
        transfer, end = peer.write(local, remote, 0, 0, large), time.perf_counter() + 0.1
        while not transfer.done() if large else time.perf_counter() < end:
            start = time.perf_counter()
            peer.write(local, remote, large, large, 4 * KIB).wait()
            times.append(time.perf_counter() - start)
        transfer.wait()

    benchmark.group = f"a round of 4 KiB writes beside a large one, {transport}"
    benchmark.pedantic(write_small_ones, rounds=10)
    assert np.array_equal(node.memory("pool"), ours)
    p50, p99 = np.percentile(times, [50, 99]) * 1e6
    benchmark.extra_info.update({"p50 us": p50, "p99 us": p99, "samples": len(times)})


def test_small_beside_many_regions(benchmark, connect, transport):
    """The target reports its 100,000 regions, or announces them to a new peer."""
    ours, local, [(node, peer, remote)] = connect(4 * KIB)

    def register_many(here):
        rows = np.zeros((100_000, 64), np.uint8)
        here.many = [here.engine.register(row, f"r{i}") for i, row in enumerate(rows)]

    def connect_anew(here, address):
        with pyxfer.Engine(transports=transport) as engine:
            engine.connect(address).region("r99999")

    def write_beside_each():
        for name, work in works.items():
            other = pool.submit(work)
            while not other.done():
                start = time.perf_counter()
                peer.write(local, remote, 0, 0, 4 * KIB).wait()
                times[name].append(time.perf_counter() - start)
                time.sleep(0.001)  # leaves the other work a core
            other.result()

    works = {
        "idle": lambda: time.sleep(0.3),
        "stats": lambda: node.call(lambda here: len(here.engine.stats())),
        "announcing": lambda: newcomer.call(connect_anew, node.address),
    }
    times = {name: [] for name in works}
    node.call(register_many)
    benchmark.group = f"4 KiB writes to an engine with 100,000 regions, {transport}"
    with Child() as newcomer, ThreadPoolExecutor(1) as pool:
        benchmark.pedantic(write_beside_each, rounds=3)
    assert np.array_equal(node.memory("pool"), ours)
    for name, taken in times.items():
        benchmark.extra_info[f"{name} p50 us"] = np.median(taken) * 1e6
        benchmark.extra_info[f"{name} worst ms"] = max(taken) * 1e3


@pytest.mark.parametrize("spin", ["polling", "never polling"])
def test_busy_cores(benchmark, transport, spin):
    settings = {"transports": transport} | ({} if spin == "polling" else {"spin": 0})

    def keep_busy(here, core):
        os.sched_setaffinity(0, [core])
        while True:
            pass

    with contextlib.ExitStack() as stack:
        node = stack.enter_context(Node(**settings))
        node.register("pool", MIB, fill=1)
        ours, engine = pattern(MIB, 1), stack.enter_context(pyxfer.Engine(**settings))
        peer = engine.connect(node.address)
        ends = engine.register(ours), peer.region("pool")
        for core in os.sched_getaffinity(0):
            stack.enter_context(Child()).start(keep_busy, core)
        benchmark.group = f"100 writes of 1 MiB beside a busy process on each core, {transport}"
        benchmark.pedantic(lambda: [peer.write(*ends).wait() for _ in range(100)], rounds=10)
        assert np.array_equal(node.memory("pool"), ours)
    benchmark.extra_info["ms/write"] = benchmark.stats["median"] * 10
