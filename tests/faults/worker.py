"""An engine process, which does what the controller asks."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import importlib
import json
import mmap
import os
import random
import resource
import signal
import statistics
import sys
import threading
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from faults.common import (
    DEADLINE,
    HOST,
    P2P,
    PAGE,
    RAISED,
    READ,
    REFUSALS,
    STRIPE,
    WRITE,
    Failure,
    describe_exit,
    need,
    now,
    ticks,
)


def view(addr: int, size: int) -> memoryview:
    return memoryview((ctypes.c_char * size).from_address(addr)).cast("B")


def map_memory(size: int, flags: int, fd: int = -1, at: int = 0) -> int:
    libc = ctypes.CDLL(None)
    libc.mmap.restype = ctypes.c_ssize_t
    where, length = ctypes.c_void_p(at), ctypes.c_size_t(size)
    prot = mmap.PROT_READ | mmap.PROT_WRITE
    addr = int(libc.mmap(where, length, prot, flags, fd, ctypes.c_long(0)))
    if addr == -1:
        raise MemoryError(size)
    return addr


class Worker:
    """Owns one engine. The controller calls these methods by name."""

    def __init__(self, module: str) -> None:
        self.factory: Any = importlib.import_module(module).TransferEngine
        self.engine: Any = self.factory()
        self.module = module
        self.hoard: list[int] = []
        self.crew: list[tuple[Worker, int]] = []

    def api(self, method: str, *args: Any) -> int:
        try:
            return int(getattr(self.engine, method)(*args))
        except REFUSALS:
            return RAISED

    def alloc(self, size: int, path: str = "") -> int:
        """Map memory that is never freed; `path` lets two workers share it."""
        if not path:
            return map_memory(size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        with open(path, "a+b") as file:
            file.truncate(size)
            return map_memory(size, mmap.MAP_SHARED, file.fileno())

    def alloc_striped(self, stripes: int) -> int:
        """Map a huge range cheaply: only each stripe's first and last page are its own.

        The rest of every stripe is the same memory, which spares gigabytes of
        first-touch page faults that would outlast the time limit on a VM.
        """
        addr, inner, map_fixed = self.alloc(stripes * STRIPE), STRIPE - 2 * PAGE, 0x10
        fd = os.memfd_create("stripe")
        os.ftruncate(fd, inner)
        for at in range(addr + PAGE, addr + stripes * STRIPE, STRIPE):
            map_memory(inner, mmap.MAP_SHARED | mmap.MAP_POPULATE | map_fixed, fd, at)
        os.close(fd)
        return addr

    def fill(self, addr: int, size: int, seed: int) -> int:
        """Write a pattern with a prime period, so shifts show; return its CRC."""
        tile = random.Random(seed).randbytes(min(size, 1_000_003))
        memory = view(addr, size)
        for at in range(0, size, len(tile)):
            memory[at : at + len(tile)] = tile[: size - at]
        return zlib.crc32(memory)

    def crc(self, addr: int, size: int) -> int:
        return zlib.crc32(view(addr, size))

    def paint(self, addr: int, size: int, byte: int) -> None:
        ctypes.memset(addr, byte, size)

    def count(self, addr: int, size: int, byte: int) -> int:
        return ctypes.string_at(addr, size).count(byte)

    def pages(self, addrs: list[int], seed: int | None = None) -> list[int]:
        """CRC one page at each address, filling it first if given a seed."""
        if seed is None:
            return [self.crc(a, PAGE) for a in addrs]
        return [self.fill(a, PAGE, seed + i) for i, a in enumerate(addrs)]

    def register_each(self, addrs: list[int], size: int, seconds: float) -> int:
        for i in ticks(seconds, len(addrs)):
            need(self.api("register_memory", addrs[i], size) == 0, f"region {i} refused")
        return i + 1

    def run_async(self, method: str, *args: Any) -> int:
        batch = self.api(method, *args)
        return self.api("get_batch_transfer_status", [batch]) if batch > 0 else -1

    def submit_and_poll(self, seconds: float, *args: Any) -> int:
        """Return 1 for done, less than 0 for an error, 0 for still pending."""
        batch = self.api("transfer_submit_write", *args)
        if batch <= 0:
            return -1
        for _ in ticks(seconds, 10_000, 0.01):
            if status := self.api("transfer_check_status", batch):
                return status
        return 0

    def pump(self, seconds: float, count: int, method: str, *args: Any) -> tuple[int, int, float]:
        """Repeat a call until it fails; return (successes, last code, end time)."""
        done = code = 0
        for _ in ticks(seconds, count):
            if code := self.api(method, *args):
                break
            done += 1
        return done, code, now()

    def pump_in_thread(self, *args: Any) -> None:
        threading.Thread(target=self.pump, args=args, daemon=True).start()

    def pump_until_interrupted(self, *args: Any) -> float | None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            self.pump(*args)
            time.sleep(0.1)  # the interrupt may surface just after an error return
        except KeyboardInterrupt:
            return now()
        return None

    def latencies(self, seconds: float, *args: Any) -> tuple[float, float]:
        """Return the median and the worst time of repeated writes."""
        times = []
        for _ in ticks(seconds, 2000, 0.002):
            start = now()
            need(self.api(WRITE, *args) == 0, "write to the healthy peer failed")
            times.append(now() - start)
        return statistics.median(times), max(times)

    def write_and_look(self, peer: str, src: int, dst: int, mirror: int, size: int) -> None:
        """Look at the target's memory, mapped here as `mirror`, as writes return."""
        for i in ticks(3, 50):
            self.paint(src, size, i + 1)
            need(self.api(WRITE, peer, src, dst, size) == 0, f"write of {size} B failed")
            arrived = view(mirror, size)[-1] == i + 1 and self.count(mirror, size, i + 1) == size
            need(arrived, f"write of {size} B returned 0 before its bytes arrived")

    def churn(self, peer: str, src: int, dst: int, slot: int, rounds: int, seed: int) -> int:
        """Write, wipe, read back and compare; return the CRC left at the target."""
        rng, want, done = random.Random(seed), 0, 0
        for i in ticks(12, rounds):
            size = slot if i == rounds - 1 else rng.randint(1, slot)
            want = self.fill(src, size, rng.getrandbits(32))
            need(self.api(WRITE, peer, src, dst, size) == 0, f"write {i} failed")
            self.paint(src, size, 0)
            need(self.api(READ, peer, src, dst, size) == 0, f"read {i} failed")
            need(self.crc(src, size) == want, f"round {i} read back wrong bytes")
            done += 1
        need(done == rounds, f"only {done} of {rounds} rounds in 12 s")
        return want

    def churn_threads(self, n: int, peer: str, src: int, dst: int, slot: int) -> list[int]:
        def one(i: int) -> int:
            return self.churn(peer, src + i * slot, dst + i * slot, slot, 25, i)

        with ThreadPoolExecutor(n) as pool:
            return list(pool.map(one, range(n)))

    def recruit(self, n: int, slot: int) -> None:
        """Start `n` more engines in this process, each with its own port and region."""
        for _ in range(n):
            worker, src = Worker(self.module), self.alloc(slot)
            need(worker.api("initialize", HOST, P2P, "tcp", "") == 0, "initialize failed")
            need(worker.api("register_memory", src, slot) == 0, "register_memory failed")
            self.crew.append((worker, src))

    def churn_crew(self, peer: str, dst: int, slot: int, seed: int) -> list[int]:
        def one(i: int) -> int:
            worker, src = self.crew[i]
            return worker.churn(peer, src, dst + i * slot, slot, 5, seed + i)

        with ThreadPoolExecutor(len(self.crew)) as pool:
            return list(pool.map(one, range(len(self.crew))))

    def cycle(self, peer: str, src: int, dst: int, rounds: int, seconds: float) -> int:
        """Replace the engine with a new, working one over and over."""
        for i in ticks(seconds, rounds):
            self.engine = None
            gc.collect()
            self.engine = self.factory()
            need(self.api("initialize", HOST, P2P, "tcp", "") == 0, f"initialize {i} failed")
            need(self.api("register_memory", src, PAGE) == 0, f"register {i} failed")
            need(self.api(WRITE, peer, src, dst, PAGE) == 0, f"write {i} failed")
        return i + 1

    def fork(self, finalize: bool) -> str:
        """Fork a child that exits at once; say how it ended."""
        pid = os.fork()
        if pid == 0:
            (sys.exit if finalize else os._exit)(0)
        for _ in ticks(DEADLINE, 1000, 0.02):
            done, status = os.waitpid(pid, os.WNOHANG)
            if done:
                return describe_exit(os.waitstatus_to_exitcode(status))
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
        return f"a hang of {DEADLINE} s"

    def limit_fds(self, spare: int) -> None:
        """Leave `spare` descriptors free, by a hard limit the engine cannot lift."""
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        with contextlib.suppress(OSError):
            for _ in range(64):
                self.hoard.append(os.open(os.devnull, os.O_RDONLY))
        self.free_fds(spare)

    def free_fds(self, count: int) -> None:
        for _ in range(min(count, len(self.hoard))):
            os.close(self.hoard.pop())

    def leave(self) -> None:
        sys.exit(0)


def serve(module: str) -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever the engine prints belongs in the log
    worker = Worker(module)
    for line in sys.stdin:
        method, args = json.loads(line)
        try:
            reply = [True, getattr(worker, method)(*args)]
        except Failure as exc:
            reply = [False, str(exc)]
        print(json.dumps(reply), file=replies, flush=True)
