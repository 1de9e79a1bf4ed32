"""What the controller and the engine processes share."""

from __future__ import annotations

import ctypes
import mmap
import os
import signal
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
PAGE = mmap.PAGESIZE
STRIPE = 16 * MIB  # see Worker.alloc_striped
GUARD = 64 * KIB  # mapped but unregistered bytes on each side of a node's region

LIMIT = 20.0  # seconds for one scenario
DEADLINE = 5  # MC_TRANSFER_TIMEOUT where a deadline matters
LOAD_DEADLINE = 15  # ... and where it must not get in the way
QUICK = 2.0  # "quickly", and the slack allowed past a deadline

HOST = "127.0.0.1"
P2P = "P2PHANDSHAKE"
ETCD_PORT = 2379
ETCD = f"etcd://{HOST}:{ETCD_PORT}"
WRITE, READ = "transfer_sync_write", "transfer_sync_read"
BATCH_WRITE, BATCH_READ = "batch_transfer_sync_write", "batch_transfer_sync_read"

REFUSALS = (ValueError, OverflowError, RuntimeError, OSError)
RAISED = -9999  # replaces the return code of a call that raised a refusal
NETNS_VAR = "FAULTS_OUTER_NETNS"
SELF = [sys.executable, "-m", "faults"]

now = time.monotonic  # one clock for all processes


class Failure(Exception):
    """The engine did the wrong thing; the message is the evidence."""


def need(condition: object, evidence: str) -> None:
    if not condition:
        raise Failure(evidence)


def ticks(seconds: float, count: int, pause: float = 0.0) -> Iterator[int]:
    """Count up, stopping at `count` or after `seconds`, whichever is first."""
    end = now() + seconds
    for i in range(count):
        yield i
        if now() >= end:
            return
        if pause:
            time.sleep(pause)


def describe_exit(code: int) -> str:
    return signal.Signals(-code).name if code < 0 else f"exit code {code}"


def require_private_network() -> None:
    outer = os.environ.get(NETNS_VAR)
    if not outer or outer == os.readlink("/proc/self/ns/net"):
        sys.exit("refusing to run outside the suite's own network namespace")


def die_with_parent() -> None:
    pr_set_pdeathsig = 1
    ctypes.CDLL(None).prctl(pr_set_pdeathsig, int(signal.SIGKILL))


class Usage(NamedTuple):
    fds: int
    threads: int
    rss_mib: float

    @classmethod
    def of(cls, pid: int) -> Usage:
        proc = Path(f"/proc/{pid}")
        pages = int((proc / "statm").read_text().split()[1])
        fds, threads = len(os.listdir(proc / "fd")), len(os.listdir(proc / "task"))
        return cls(fds, threads, pages * PAGE / MIB)

    def since(self, old: Usage) -> Usage:
        return Usage(self.fds - old.fds, self.threads - old.threads, self.rss_mib - old.rss_mib)

    def __str__(self) -> str:
        return f"{self.fds:+d} fds {self.threads:+d} threads {self.rss_mib:+.1f} MiB"
