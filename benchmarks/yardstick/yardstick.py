#!/usr/bin/env python3
"""Measure KV-cache transfer engines, and the machine's limits, on the same work.

Each engine is a pair of processes, initiator and target, each with a 512 MiB
pool of ordinary numpy memory.  A timed transfer starts from plain Python lists
and ends at confirmed completion.  Engines take turns within every repeat, and
a pair is suspended outside its turn because some engines spin while idle.
Every turn carries freshly altered bytes, which are compared afterwards.
An engine that is missing, fails, hangs or corrupts makes the exit status 1.

``pyxfer-tcp`` and ``pyxfer-local`` go through the stand-in for Mooncake, and
``pyxfer-nixl-*`` through that for NIXL, with prepared lists.  The
``pyxfer-native-*`` engines use pyxfer's own API, and start from NumPy arrays.

The ``limit-*`` engines are the same block patterns in C (``limits.c``).  They
send no descriptors and check no bounds, so they are ceilings, not products.

Some engines listen on every interface, so the script re-executes itself in a
new network namespace that has only loopback.  Linux only.
"""

from __future__ import annotations

import argparse
import array
import ctypes
import fcntl
import fnmatch
import functools
import gc
import importlib
import importlib.metadata
import importlib.util
import json
import math
import os
import platform
import select
import signal
import socket
import statistics
import struct
import subprocess
import sys
import tempfile
import time
import zlib
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

POOL_BYTES = 512 << 20
PAGE_BYTES = 4096
GIB = 1 << 30
HOST = "127.0.0.1"
OPS = ("write", "read")
PR_SET_PDEATHSIG = 1
SIOCSIFFLAGS, IFF_UP = 0x8914, 1
CONGESTION = Path("/proc/sys/net/ipv4/tcp_congestion_control")  # per namespace


# ---------------------------------------------------------------- workloads


@dataclass(frozen=True)
class Workload:
    """``count`` blocks of ``size`` bytes per transfer."""

    count: int
    size: int

    @property
    def nbytes(self) -> int:
        return self.count * self.size

    @property
    def step(self) -> int:
        """Use every other slot, so no engine can merge neighbouring blocks."""
        return 2 if 2 * self.size < POOL_BYTES else 1

    @property
    def slots(self) -> int:
        return POOL_BYTES // (self.size * self.step)


WORKLOADS = {
    "ping": Workload(1, 4096),
    "tiny": Workload(16384, 256),
    "mla": Workload(8192, 1152),
    "paged": Workload(2048, 32 << 10),
    "bulk": Workload(1, 256 << 20),
}


@functools.cache
def placements(work: Workload, side: int) -> NDArray[np.int64]:
    """Slot numbers, one row per transfer.  The rows are disjoint and together
    cover at least half of the pool, so cycling through them defeats caches."""
    rows = work.slots // work.count
    order = np.random.default_rng(side).permutation(work.slots)
    return order[: rows * work.count].reshape(rows, work.count)


# ------------------------------------------------------------------ engines


@dataclass(frozen=True)
class Engine:
    """An adapter, the module it drives, and the settings it runs under."""

    adapter: str
    module: str
    dist: str
    env: dict[str, str] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)


def mooncake(env: dict[str, str], **options: Any) -> Engine:
    return Engine("mooncake", "mooncake.engine", "mooncake[-_]transfer[-_]engine*", env, options)


def pyxfer(transport: str, native: bool = False) -> Engine:
    env = {"PYXFER_TRANSPORTS": transport}
    if native:
        return Engine("native", "pyxfer", "pyxfer", env)
    return Engine("mooncake", "pyxfer.compat.mooncake", "pyxfer", env)


def pyxfer_as_nixl(transport: str) -> Engine:
    env = {"PYXFER_TRANSPORTS": transport, "PYXFER_LISTEN": HOST}
    return Engine("nixl", "pyxfer.compat.nixl", "pyxfer", env, {"prepped": True})


def nixl(env: dict[str, str], **options: Any) -> Engine:
    # The `nixl` selector package imports torch when that is a CPU-only build,
    # which would be charged to NIXL's import time and memory.
    module = "nixl_cu13" if importlib.util.find_spec("nixl_cu13") else "nixl_cu12"
    return Engine("nixl", module, module.replace("_", "[-_]"), env, options)


MOONCAKE_TUNED = {
    "MC_TCP_ENABLE_CONNECTION_POOL": "1",
    "MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER": "65535",
    "MC_TCP_LANES_PER_PEER": "16",
    "MC_TCP_SLICE_SIZE": str(4 << 20),
}
UCX_TCP = {"UCX_TLS": "tcp"}
UCX_TCP_TUNED = UCX_TCP | {"UCX_TCP_TX_SEG_SIZE": "1m", "UCX_TCP_RX_SEG_SIZE": "1m"}
UCX_CMA = {"UCX_TLS": "sm"}  # UCX picks process_vm_writev/readv for every size
UCX_SHM = {"UCX_TLS": "posix"}  # two copies through a shared-memory queue
NIXL_TUNED: dict[str, Any] = {"initiator_thread": False, "error_mode": "none"}

ENGINES = {
    "mooncake-tcp-default": mooncake({}),
    "mooncake-tcp": mooncake(MOONCAKE_TUNED),
    "mooncake-tcp-split": mooncake(MOONCAKE_TUNED, max_batch=512),
    "nixl-tcp-default": nixl(UCX_TCP),
    "nixl-tcp": nixl(UCX_TCP_TUNED, **NIXL_TUNED),
    "nixl-tcp-prepped": nixl(UCX_TCP_TUNED, prepped=True, **NIXL_TUNED),
    "nixl-local-default": nixl({}),
    "nixl-local": nixl(UCX_CMA, **NIXL_TUNED),
    "nixl-local-prepped": nixl(UCX_CMA, prepped=True, **NIXL_TUNED),
    "nixl-local-shm": nixl(UCX_SHM, **NIXL_TUNED),
    "nixl-local-shm-prepped": nixl(UCX_SHM, prepped=True, **NIXL_TUNED),
    "pyxfer-tcp": pyxfer("tcp"),
    "pyxfer-local": pyxfer("shm"),
    "pyxfer-nixl-tcp": pyxfer_as_nixl("tcp"),
    "pyxfer-nixl-local": pyxfer_as_nixl("shm"),
    "pyxfer-native-tcp": pyxfer("tcp", native=True),
    "pyxfer-native-local": pyxfer("shm", native=True),
}

# The techniques of limits.c.
LIMITS = [
    f"limit-{name}"
    for name in [
        "memcpy-1",
        "memcpy-2",
        "memcpy-nt-1",
        "memcpy-nt-2",
        "cma-1",
        "cma-2",
        "ring",
        "ring-nt",
        "tcp-stock",
        "tcp-iov-1",
        "tcp-iov-2",
        "tcp-pack-1",
        "tcp-pack-2",
        "tcp-spin",
        "tcp-pack-spin",
        "tcp-splice-1",
        "tcp-splice-2",
        "tcp-zerocopy",
        "tcp-uring",
    ]
]

# Moves the blocks (local, remote, lengths); returns once they have arrived.
Transfer = Callable[[list[int], list[int], list[int]], None]


class Adapter(Protocol):
    by_slot: bool  # transfers name blocks by slot number instead of address
    native: bool  # they name blocks by NumPy arrays of offsets, and give one size

    def register(self, base: int) -> Any:
        """Register the pool; return what the other side needs to connect."""

    def connect(self, card: Any, remote_base: int) -> None: ...

    def transfer(self, work: Workload, op: str) -> Transfer: ...


class MooncakeAdapter:
    """Any module that offers Mooncake's ``TransferEngine``."""

    by_slot = native = False

    def __init__(self, module: Any, role: str, max_batch: int = sys.maxsize) -> None:
        self.max_batch = max_batch
        self.engine = module.TransferEngine()
        self.check(self.engine.initialize(HOST, "P2PHANDSHAKE", "tcp", ""))

    @staticmethod
    def check(status: int) -> None:
        if status != 0:
            raise RuntimeError(f"engine returned {status}")

    def register(self, base: int) -> str:
        self.check(self.engine.register_memory(base, POOL_BYTES))
        return f"{HOST}:{self.engine.get_rpc_port()}"

    def connect(self, card: str, remote_base: int) -> None:
        self.peer = card

    def transfer(self, work: Workload, op: str) -> Transfer:
        peer, check = self.peer, self.check
        if work.count == 1:
            one = getattr(self.engine, f"transfer_sync_{op}")
            return lambda here, there, sizes: check(one(peer, here[0], there[0], sizes[0]))
        batch = getattr(self.engine, f"batch_transfer_sync_{op}")
        if work.count <= self.max_batch:
            return lambda here, there, sizes: check(batch(peer, here, there, sizes))

        def in_parts(here: list[int], there: list[int], sizes: list[int]) -> None:
            for start in range(0, len(sizes), self.max_batch):
                part = slice(start, start + self.max_batch)
                check(batch(peer, here[part], there[part], sizes[part]))

        return in_parts


class NixlAdapter:
    """NIXL's UCX backend, by descriptor arrays or by prepared lists."""

    native = False

    def __init__(
        self,
        module: Any,
        role: str,
        prepped: bool = False,
        initiator_thread: bool = True,
        error_mode: str = "peer",
    ) -> None:
        self.by_slot = prepped
        cpus = sorted(os.sched_getaffinity(0))
        if not initiator_thread and len(cpus) > 1:
            # Each side has one spinning thread: keep them off each other's core.
            half = len(cpus) // 2
            os.sched_setaffinity(0, cpus[half:] if role == "target" else cpus[:half])
        config = module.nixl_agent_config(
            enable_prog_thread=initiator_thread or role == "target", backends=[]
        )
        self.agent = module.nixl_agent(role, config)
        self.agent.create_backend("UCX", {"ucx_error_handling_mode": error_mode})
        self.prepared: dict[Workload, tuple[Any, Any]] = {}

    def register(self, base: int) -> bytes:
        self.base = base
        self.agent.register_memory([(base, POOL_BYTES, 0, "")], "DRAM")
        return bytes(self.agent.get_agent_metadata())

    def connect(self, card: bytes, remote_base: int) -> None:
        self.peer, self.remote_base = self.agent.add_remote_agent(card), remote_base

    def finish(self, handle: Any) -> None:
        state = self.agent.transfer(handle)
        while state == "PROC":  # bounded by the driver's timeout
            state = self.agent.check_xfer_state(handle)
        handle.release()
        if state != "DONE":
            raise RuntimeError(f"engine returned {state}")

    def prepare(self, owner: Any, base: int, work: Workload) -> Any:
        table = np.zeros((work.slots, 3), np.int64)
        table[:, 0] = base + np.arange(work.slots) * (work.size * work.step)
        table[:, 1] = work.size
        return self.agent.prep_xfer_dlist(owner, table, "DRAM")

    def transfer(self, work: Workload, op: str) -> Transfer:
        agent, peer, finish, verb = self.agent, self.peer, self.finish, op.upper()
        describe = agent.get_xfer_descs

        def column(values: list[int]) -> NDArray[np.int64]:
            # More than twice as quick as numpy's own conversion of a list.
            return np.frombuffer(array.array("L", values), np.int64)

        def by_slot(here: list[int], there: list[int], sizes: list[int]) -> None:
            finish(agent.make_prepped_xfer(verb, ours, here, theirs, there))

        def by_tuple(here: list[int], there: list[int], sizes: list[int]) -> None:
            local = describe([(here[0], sizes[0], 0)], "DRAM")
            remote = describe([(there[0], sizes[0], 0)], "DRAM")
            finish(agent.initialize_xfer(verb, local, remote, peer))

        def by_array(here: list[int], there: list[int], sizes: list[int]) -> None:
            table = np.zeros((len(sizes), 3), np.int64)
            table[:, 1] = column(sizes)
            table[:, 0] = column(here)
            local = describe(table, "DRAM")  # copies the table
            table[:, 0] = column(there)
            finish(agent.initialize_xfer(verb, local, describe(table, "DRAM"), peer))

        if not self.by_slot:
            return by_tuple if work.count == 1 else by_array
        if work not in self.prepared:
            self.prepared[work] = (
                self.prepare("", self.base, work),
                self.prepare(peer, self.remote_base, work),
            )
        ours, theirs = self.prepared[work]
        return by_slot


class NativeAdapter:
    """pyxfer's own API."""

    by_slot, native = False, True

    def __init__(self, module: Any, role: str) -> None:
        self.engine = module.Engine()

    def register(self, base: int) -> str:
        self.local = self.engine.register_address(base, POOL_BYTES, "pool")
        return str(self.engine.address)

    def connect(self, card: str, remote_base: int) -> None:
        self.peer = self.engine.connect(card)
        self.remote = self.peer.region("pool")

    def transfer(self, work: Workload, op: str) -> Transfer:
        move, local, remote, size = getattr(self.peer, op), self.local, self.remote, work.size
        if work.count == 1:
            return lambda here, there, sizes: move(local, remote, here[0], there[0], size).wait()
        return lambda here, there, sizes: move(local, remote, here, there, size).wait()


ADAPTERS: dict[str, Callable[..., Adapter]] = {
    "mooncake": MooncakeAdapter,
    "nixl": NixlAdapter,
    "native": NativeAdapter,
}


# ------------------------------------------------------------------- worker


def cpu_seconds(pid: int) -> float:
    """CPU time of all threads of a process, from its POSIX CPU-time clock."""
    return time.clock_gettime((~pid << 3) | 2)


def proc_field(pid: int, name: str, file: str = "status") -> int:
    lines = Path(f"/proc/{pid}/{file}").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{name}:"))


class Worker:
    """One side of a pair.  The driver calls these methods over a socket."""

    def __init__(self, role: str) -> None:
        self.role, self.side = role, int(role == "target")
        self.rng = np.random.default_rng()
        words = self.rng.bit_generator.random_raw((POOL_BYTES + PAGE_BYTES) // 8)
        skip = -words.ctypes.data % PAGE_BYTES // 8
        self.pool = words[skip : skip + POOL_BYTES // 8]
        self.base = int(self.pool.ctypes.data)
        self.weights = np.random.default_rng(0).bit_generator.random_raw(512) | np.uint64(1)
        self.lists: tuple[str, list[list[int]], list[list[int]]] = ("", [], [])

    def rss(self) -> int:
        return proc_field(os.getpid(), "VmRSS")

    def start(self, adapter: str, module: str, options: dict[str, Any]) -> dict[str, Any]:
        t0 = time.perf_counter()
        loaded = importlib.import_module(module)
        t1 = time.perf_counter()
        self.adapter = ADAPTERS[adapter](loaded, self.role, **options)
        t2 = time.perf_counter()
        card = self.adapter.register(self.base)
        t3 = time.perf_counter()
        times = {"import_ms": t1 - t0, "start_ms": t2 - t1, "register_ms": t3 - t2}
        return {"card": card, "base": self.base, "times": {k: v * 1e3 for k, v in times.items()}}

    def connect(self, card: Any, base: int, pid: int) -> float:
        """Return the seconds to connect and complete a first 4 KiB write."""
        self.remote_base, self.remote_pid = base, pid
        t0 = time.perf_counter()
        self.adapter.connect(card, base)
        t1 = time.perf_counter()
        return t1 - t0 + self.write_first_page()

    def origins(self) -> tuple[int, int]:
        """What the adapter calls the first block of each pool."""
        relative = self.adapter.by_slot or self.adapter.native
        return (0, 0) if relative else (self.base, self.remote_base)

    def write_first_page(self) -> float:
        transfer = self.adapter.transfer(WORKLOADS["ping"], "write")
        here, there = self.origins()
        self.pool[: PAGE_BYTES // 8] += np.uint64(1)
        t0 = time.perf_counter()
        transfer([here], [there], [PAGE_BYTES])
        return time.perf_counter() - t0

    def first_page(self) -> bytes:
        return self.pool[: PAGE_BYTES // 8].tobytes()

    def blocks(self, name: str, row: int, shift: int = 0) -> tuple[NDArray[np.uint64], Any]:
        """The pool as a table of blocks, and an index for one placement."""
        work = WORKLOADS[name]
        width = work.size // 8
        table = self.pool[: len(self.pool) // width * width].reshape(-1, width)
        rows = placements(work, self.side)
        index = rows[row % len(rows)] * work.step + shift
        return table, index[0] if work.count == 1 else index

    def alter(self, name: str, row: int) -> None:
        """Change every word of a placement, so that stale bytes cannot pass."""
        table, index = self.blocks(name, row)
        table[index] += np.uint64(self.rng.integers(1, 1 << 63))

    def digest(self, name: str, row: int, shift: int = 0) -> int:
        """An order-sensitive checksum of a placement, or (shift 1) of its gaps."""
        if shift >= WORKLOADS[name].step:
            return 0
        table, index = self.blocks(name, row, shift)
        width = math.gcd(table.shape[1], len(self.weights))
        return zlib.crc32((table[index].reshape(-1, width) @ self.weights[:width]).tobytes())

    def run(self, name: str, op: str, row: int, seconds: float) -> dict[str, Any]:
        """Warm up on the placement before ``row``, then time from ``row`` on."""
        work = WORKLOADS[name]
        if self.lists[0] != name:
            here, there = placements(work, 0), placements(work, 1)
            if not self.adapter.by_slot:
                origin, remote_origin = self.origins()
                here = here * (work.size * work.step) + origin
                there = there * (work.size * work.step) + remote_origin
            convert = list if self.adapter.native and work.count > 1 else np.ndarray.tolist
            self.lists = (name, convert(here), convert(there))
        _, local, remote = self.lists
        sizes = [work.size] * work.count
        transfer = self.adapter.transfer(work, op)
        clock, times = time.perf_counter, []
        row %= len(local)
        transfer(local[row - 1], remote[row - 1], sizes)
        cpu = time.process_time() + cpu_seconds(self.remote_pid)
        deadline = clock() + seconds
        while True:
            ours, theirs = local[row], remote[row]
            t0 = clock()
            transfer(ours, theirs, sizes)
            t1 = clock()
            times.append(t1 - t0)
            if t1 >= deadline:
                break
            row = (row + 1) % len(local)
        cpu = time.process_time() + cpu_seconds(self.remote_pid) - cpu
        best, p50, p99 = np.percentile(times, (0, 50, 99)).tolist()
        return {"best": best, "p50": p50, "p99": p99, "transfers": len(times), "cpu": cpu}


def serve(role: str, fd: int) -> None:
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    gc.disable()
    link, worker = Connection(fd), Worker(role)
    while True:
        method, args = link.recv()
        try:
            link.send(("ok", getattr(worker, method)(*args)))
        except ModuleNotFoundError as error:
            link.send(("missing", str(error)))
        except Exception as error:
            link.send(("failed", f"{type(error).__name__}: {error}"))


# ------------------------------------------------------------------- driver


class Failure(Exception):
    """An engine is missing, failed, hung or delivered the wrong bytes."""

    def __init__(self, status: str, detail: str) -> None:
        super().__init__(detail)
        self.status = status


@dataclass(frozen=True)
class Turn:
    """One engine's turn at one workload.  Times are in seconds."""

    best: float
    p50: float
    p99: float
    transfers: int
    cpu: float


class Child:
    """The driver's handle on a worker process."""

    def __init__(self, role: str, env: dict[str, str], args: argparse.Namespace) -> None:
        self.timeout = args.timeout + args.seconds
        ours, theirs = socket.socketpair()
        tuning = ("MC_", "UCX_", "NIXL_", "PYXFER_")
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(tuning)}
        log = sys.stderr if args.verbose else subprocess.DEVNULL
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, __file__, "--worker", role, str(theirs.fileno())],
                env=inherited | {"OPENBLAS_NUM_THREADS": "1"} | env,
                pass_fds=[theirs.fileno()],
                stdout=log,
                stderr=log,
            )
        self.pid = self.process.pid
        self.link = Connection(ours.detach())

    def send(self, method: str, *args: Any) -> None:
        try:
            self.link.send((method, args))
        except OSError:
            raise Failure("crashed", "worker exited") from None

    def receive(self) -> Any:
        if not self.link.poll(self.timeout):
            raise Failure("timeout", f"no answer in {self.timeout:.0f} s")
        try:
            status, value = self.link.recv()
        except (EOFError, OSError):
            raise Failure("crashed", f"worker exited with {self.process.wait()}") from None
        if status != "ok":
            raise Failure(status, value)
        return value

    def call(self, method: str, *args: Any) -> Any:
        self.send(method, *args)
        return self.receive()

    def suspend(self) -> None:
        if self.process.poll() is None:
            self.process.send_signal(signal.SIGSTOP)
            os.waitid(os.P_PID, self.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)

    def resume(self) -> None:
        self.process.send_signal(signal.SIGCONT)

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self.link.close()


class Pair:
    """An engine's two processes, started on demand and again after a failure."""

    def __init__(self, engine: Engine, args: argparse.Namespace) -> None:
        self.engine, self.args = engine, args
        self.children: list[Child] = []
        self.row = 0

    def open(self) -> dict[str, Any]:
        engine = self.engine
        self.children = [Child(role, engine.env, self.args) for role in ("initiator", "target")]
        initiator, target = self.children
        self.rss_before = [child.call("rss") for child in self.children]
        ours, theirs = (
            child.call("start", engine.adapter, engine.module, engine.options)
            for child in self.children
        )
        self.target_base = theirs["base"]
        first = initiator.call("connect", theirs["card"], theirs["base"], target.pid)
        return dict(ours["times"], first_transfer_ms=first * 1e3)

    def profile(self) -> dict[str, Any]:
        """Start the pair and record what it costs before any real work."""
        facts = self.open()
        pids = [child.pid for child in self.children]
        if self.args.idle:
            before = sum(map(cpu_seconds, pids))
            time.sleep(self.args.idle)
            facts["idle_cores"] = (sum(map(cpu_seconds, pids)) - before) / self.args.idle
        facts["added_rss_mib"] = [
            round((child.call("rss") - before) / 1024)
            for child, before in zip(self.children, self.rss_before, strict=False)
        ]
        facts["threads"] = [proc_field(pid, "Threads") for pid in pids]
        facts["huge_mib"] = [proc_field(p, "AnonHugePages", "smaps_rollup") >> 10 for p in pids]
        facts["write_completion"] = self.write_completion()
        self.suspend()
        return facts | distribution(self.engine.dist)

    def write_completion(self) -> str:
        """Write to a suspended target: is success reported before arrival?"""
        initiator, target = self.children
        target.suspend()
        initiator.send("write_first_page")
        if not initiator.link.poll(0.25):
            target.resume()
            initiator.receive()
            return "waits"
        initiator.receive()
        with open(f"/proc/{target.pid}/mem", "rb", buffering=0) as memory:
            landed = os.pread(memory.fileno(), PAGE_BYTES, self.target_base)
        target.resume()
        return "one-sided" if landed == initiator.call("first_page") else "EARLY"

    def turn(self, name: str, op: str, seconds: float) -> Turn:
        if not self.children:
            self.open()
        for child in self.children:
            child.resume()
        source, sink = self.children if op == "write" else self.children[::-1]
        row = self.row
        source.call("alter", name, row)
        expected = source.call("digest", name, row), sink.call("digest", name, row, 1)
        turn = Turn(**self.children[0].call("run", name, op, row, seconds))
        if (sink.call("digest", name, row), sink.call("digest", name, row, 1)) != expected:
            raise Failure("CORRUPT", "blocks differ from the source, or gaps changed")
        self.row += turn.transfers + 1
        self.suspend()
        return turn

    def suspend(self) -> None:
        for child in self.children:
            child.suspend()

    def close(self) -> None:
        while self.children:
            self.children.pop().close()


class Limits:
    """The limits.c program, which serves one turn per line of input."""

    def __init__(self, directory: Path, args: argparse.Namespace) -> None:
        self.program, self.args = directory / "limits", args
        self.process: subprocess.Popen[str] | None = None
        source = Path(__file__).with_name("limits.c")
        compiler = os.environ.get("CC", "cc")
        flags = ["-O2", "-march=native", "-pthread"]
        subprocess.run([compiler, *flags, "-o", self.program, source], check=True)

    def turn(self, technique: str, name: str, op: str, seconds: float) -> Turn:
        if self.process is None:
            pipe = subprocess.PIPE
            self.process = subprocess.Popen([self.program], stdin=pipe, stdout=pipe, text=True)
        assert self.process.stdin and self.process.stdout
        work = WORKLOADS[name]
        print(technique, op, work.count, work.size, seconds, file=self.process.stdin, flush=True)
        if not select.select([self.process.stdout], [], [], self.args.timeout + seconds)[0]:
            raise Failure("timeout", "no answer")
        answer = json.loads(self.process.stdout.readline() or '{"error": "program exited"}')
        if "error" in answer:
            raise Failure("failed", answer["error"])
        return Turn(**answer)

    def close(self) -> None:
        if self.process is not None:
            self.process.kill()
            self.process.wait()
            self.process = None


def distribution(pattern: str) -> dict[str, Any]:
    """Version and size of an installed package, and of its wheel if still there."""
    for dist in importlib.metadata.distributions():
        if fnmatch.fnmatch(dist.name, pattern):
            size = sum(file.size or 0 for file in dist.files or ())
            facts = {"version": dist.version, "installed_mb": size / 1e6}
            url = json.loads(dist.read_text("direct_url.json") or "{}").get("url", "")
            wheel = Path(url.removeprefix("file://"))
            if wheel.suffix == ".whl" and wheel.is_file():
                facts["wheel_mb"] = wheel.stat().st_size / 1e6
            return facts
    return {}


def summarise(work: Workload, turns: list[Turn]) -> dict[str, Any]:
    p50 = statistics.median(turn.p50 for turn in turns)
    return {
        "status": "ok",
        "gb_per_s": work.nbytes / p50 / 1e9,
        "best_us": min(turn.best for turn in turns) * 1e6,
        "p50_us": p50 * 1e6,
        "p99_us": statistics.median(turn.p99 for turn in turns) * 1e6,
        "cpu_s_per_gib": statistics.median(
            turn.cpu * GIB / (turn.transfers * work.nbytes) for turn in turns
        ),
        "spread": (max(t.p50 for t in turns) - min(t.p50 for t in turns)) / p50,
        "turns": [asdict(turn) for turn in turns],
    }


def save(report: dict[str, Any], path: Path | None) -> None:
    report["machine"]["load_after"] = os.getloadavg()[0]
    report["ratios"] = ratios(report["results"])
    if path:
        path.write_text(json.dumps(report, indent=1) + "\n")


def measure(args: argparse.Namespace, scratch: Path) -> dict[str, Any]:
    report: dict[str, Any] = {
        "machine": {
            "cpus": len(os.sched_getaffinity(0)),
            "kernel": platform.release(),
            "congestion": CONGESTION.read_text().strip(),
            "python": platform.python_version(),
            "load_before": os.getloadavg()[0],
        },
        "settings": {"seconds": args.seconds, "repeats": args.repeats},
        "engines": {},
        "results": [],
    }
    runners: dict[str, tuple[Callable[[str, str, float], Turn], Callable[[], None]]] = {}
    try:
        limits = Limits(scratch, args) if set(args.engines) & set(LIMITS) else None
        for engine in args.engines:
            if limits and engine in LIMITS:
                technique = engine.removeprefix("limit-")
                runners[engine] = functools.partial(limits.turn, technique), limits.close
                continue
            pair = Pair(ENGINES[engine], args)
            runners[engine] = pair.turn, pair.close
            try:
                facts = {"status": "ok"} | pair.profile()
            except Failure as failure:
                facts = {"status": failure.status, "detail": str(failure)}
                runners.pop(engine)[1]()
            report["engines"][engine] = facts | asdict(pair.engine)

        for name in args.workloads:
            for op in OPS if args.op == "both" else (args.op,):
                print(f"{name} {op}", file=sys.stderr)
                turns: dict[str, list[Turn]] = {engine: [] for engine in runners}
                outcome: dict[str, dict[str, Any]] = {}
                for repeat in range(args.repeats):
                    for engine in list(turns)[:: -1 if repeat % 2 else 1]:
                        turn, close = runners[engine]
                        try:
                            turns[engine].append(turn(name, op, args.seconds / args.repeats))
                        except Failure as failure:
                            outcome[engine] = {"status": failure.status, "detail": str(failure)}
                            del turns[engine]
                            close()
                for engine in runners:
                    result = outcome.get(engine) or summarise(WORKLOADS[name], turns[engine])
                    report["results"].append(
                        {"engine": engine, "workload": name, "op": op} | result
                    )
                save(report, args.json)  # an interrupted run keeps what it has
    finally:
        for _, close in runners.values():
            close()
    return report


# ------------------------------------------------------------------- output


def print_table(title: str, rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=False)]
    print(f"\n{title}")
    for first, *rest in rows:
        print(first.ljust(widths[0]), *map(str.rjust, rest, widths[1:]), sep="  ")


def ratios(results: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Per workload and path: the fastest peer, and speed-ups over it."""
    groups: dict[tuple[str, str, str], dict[str, list[tuple[float, str]]]] = {}
    for result in results:
        if result["status"] == "ok":
            engine = result["engine"]
            path = "tcp" if "tcp" in engine else "local"
            # memcpy needs both pools in one address space, which ordinary
            # memory in two processes cannot offer, so it is listed apart.
            kinds = ("memcpy", "limit", "native", "pyxfer-nixl", "pyxfer")
            kind = next((k for k in kinds if k in engine), "peer")
            group = groups.setdefault((path, result["workload"], result["op"]), {})
            group.setdefault(kind, []).append((result["p50_us"], engine))
    rows = []
    for (path, name, op), group in sorted(groups.items(), key=lambda item: item[0][0]):
        if "peer" in group:
            peer_us, peer = min(group.pop("peer"))
            row: dict[str, Any] = {"path": path, "workload": name, "op": op, "peer": peer}
            for kind, entries in group.items():
                row[f"{kind.replace('-', '_')}_x"] = peer_us / min(entries)[0]
            if "limit" in group:
                row["limit"] = min(group["limit"])[1]
            rows.append(row)
    return rows


def print_report(report: dict[str, Any]) -> None:
    def speed(result: dict[str, Any]) -> str:
        mark = "~" if result["spread"] > 0.25 else ""
        if result["workload"] == "ping":
            return f"{mark}{result['p50_us']:.1f}/{result['p99_us']:.0f}"
        return f"{mark}{result['gb_per_s']:#.3g}"

    def fastest(result: dict[str, Any]) -> str:
        if result["workload"] == "ping":
            return f"{result['best_us']:.1f}"
        return f"{WORKLOADS[result['workload']].nbytes / result['best_us'] / 1e3:#.3g}"

    def cpu(result: dict[str, Any]) -> str:
        return f"{result['cpu_s_per_gib']:.2f}"

    def text(value: Any) -> str:
        if isinstance(value, list):
            return "+".join(map(str, value))
        return f"{value:.2f}" if isinstance(value, float) else str(value)

    for title, cell in (
        ("GB/s; ping is p50/p99 in microseconds; ~ marks repeats over 25% apart", speed),
        ("The single fastest transfer (far above the median means a busy machine)", fastest),
        ("CPU-seconds per GiB, both processes", cpu),
    ):
        lines: dict[str, list[str]] = {}
        columns: dict[str, None] = {}
        for result in report["results"]:
            columns[f"{result['workload']}-{result['op'][0].upper()}"] = None
            shown = cell(result) if result["status"] == "ok" else result["status"]
            lines.setdefault(result["engine"], [result["engine"]]).append(shown)
        if lines:
            print_table(title, [["engine", *columns], *lines.values()])

    keys = [
        "path",
        "workload",
        "op",
        "peer",
        "pyxfer_x",
        "pyxfer_nixl_x",
        "native_x",
        "limit_x",
        "limit",
        "memcpy_x",
    ]
    rows = [[text(row.get(key, "-")) for key in keys] for row in report["ratios"]]
    if rows:
        print_table("Speed-up over the fastest peer, by median", [keys, *rows])

    keys = [
        "status",
        "import_ms",
        "start_ms",
        "first_transfer_ms",
        "idle_cores",
        "added_rss_mib",
        "threads",
        "wheel_mb",
        "installed_mb",
        "write_completion",
    ]
    rows = [
        [engine, *(text(facts.get(key, "-")) for key in keys)]
        for engine, facts in report["engines"].items()
    ]
    if rows:
        print_table("Footprint (initiator+target)", [["engine", *keys], *rows])


def failures(report: dict[str, Any]) -> list[str]:
    """A line for each engine that did not start, and for each cell that has no figure."""
    cells = {f"{r['engine']} {r['workload']} {r['op']}": r for r in report["results"]}
    return [
        f"{name}: {facts['status']}: {facts['detail']}"
        for name, facts in (report["engines"] | cells).items()
        if facts["status"] != "ok"
    ]


def choose(names: Sequence[str]) -> Callable[[str], list[str]]:
    def parse(patterns: str) -> list[str]:
        chosen: list[str] = []
        for pattern in patterns.split(","):
            if not (matches := fnmatch.filter(names, pattern)):
                raise argparse.ArgumentTypeError(f"{pattern!r} is none of: {', '.join(names)}")
            chosen += matches
        return list(dict.fromkeys(chosen))

    return parse


def isolate() -> None:
    """Re-execute in a new network namespace in which only loopback is up."""
    if not os.environ.get("YARDSTICK_ISOLATED"):
        unshare = ["unshare", "-n" if os.geteuid() == 0 else "-rn"]
        env = os.environ | {"YARDSTICK_ISOLATED": "1"}
        os.execvpe("unshare", [*unshare, sys.executable, *sys.argv], env)
    if len(socket.if_nameindex()) != 1:
        sys.exit("refusing to run: interfaces other than loopback are present")
    with socket.socket() as control:
        fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))


def main() -> int:
    if sys.argv[1:2] == ["--worker"]:
        serve(sys.argv[2], int(sys.argv[3]))
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--engines", type=choose([*ENGINES, *LIMITS]), default="*", help="names or globs, a,b")
    add("--workloads", type=choose(list(WORKLOADS)), default="*", help="names or globs, a,b")
    add("--op", choices=(*OPS, "both"), default="both")
    add("--seconds", type=float, default=1.0, help="timed per table cell, over all repeats")
    add("--repeats", type=int, default=5, help="turns per cell; the median is reported")
    add("--idle", type=float, default=3.0, help="seconds to watch each idle pair; 0 skips")
    add("--timeout", type=float, default=60.0, help="seconds before an engine counts as hung")
    add("--congestion", help="TCP congestion control inside the namespace, such as reno")
    add("--json", type=Path, help="write the full results to this file")
    add("--verbose", action="store_true", help="show the engines' own logs")
    args = parser.parse_args()
    if args.repeats < 1 or args.seconds <= 0 or args.idle < 0:
        parser.error("--repeats and --seconds must be positive, --idle not negative")
    isolate()
    if args.congestion:
        CONGESTION.write_text(args.congestion)
    with tempfile.TemporaryDirectory() as scratch:
        report = measure(args, Path(scratch))
    print_report(report)
    for failure in (found := failures(report)):
        print(failure, file=sys.stderr)
    return int(bool(found))


if __name__ == "__main__":
    sys.exit(main())
