"""What the GPU benchmarks share: their processes, the bytes they move, and how they report."""

from __future__ import annotations

import ctypes
import json
import multiprocessing
import os
import signal
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection
from typing import Any

import torch

from yardstick import PR_SET_PDEATHSIG, Failure

Row = dict[str, Any]


class Process:
    """An object in a process of its own, whose methods the benchmark calls.

    It is forked, so that torch is imported only once. The parent must therefore never start CUDA.
    """

    def __init__(
        self, make: Callable[..., Any], *args: Any, env: dict[str, str], timeout: float
    ) -> None:
        self.timeout = timeout
        self.link, far_end = multiprocessing.Pipe()
        fork = multiprocessing.get_context("fork")
        self.process = fork.Process(target=serve, args=(far_end, env, make, args))
        with far_end:
            self.process.start()

    def start(self, method: str, *args: Any) -> None:
        try:
            self.link.send((method, args))
        except OSError:
            self.result()  # raises why it ended

    def result(self) -> Any:
        if not self.link.poll(self.timeout):
            raise Failure("timeout", f"no answer in {self.timeout:g} s")
        try:
            error, value = self.link.recv()
        except (EOFError, OSError):
            self.process.join()
            raise Failure("crashed", f"the process ended with {self.process.exitcode}") from None
        if error:
            raise Failure("failed", error)
        return value

    def call(self, method: str, *args: Any) -> Any:
        self.start(method, *args)
        return self.result()

    def __enter__(self) -> Process:
        return self

    def __exit__(self, *exception: object) -> None:
        self.process.kill()
        self.process.join()
        self.link.close()


def serve(link: Connection, env: dict[str, str], make: Callable[..., Any], args: Any) -> None:
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    os.dup2(2, 1)  # standard output is for rows, and engines log to it
    os.environ.update(env)
    try:
        instance = make(*args)
        while True:
            method, args = link.recv()
            link.send((None, getattr(instance, method)(*args)))
    except Exception as error:
        traceback.print_exc()
        link.send((f"{type(error).__name__}: {error}", None))


def print_rows(label: Row, rows: Iterator[Row]) -> bool:
    """Print each as a line of JSON, and a failure as a last one. Return whether all is well."""
    try:
        for row in rows:
            print(json.dumps(label | row), flush=True)
    except Failure as failure:
        print(json.dumps(label | {"error": f"{failure.status}: {failure}"}), flush=True)
        return False
    return True


def exit_with(outcomes: Iterable[bool]) -> None:
    """Run all, even after one has failed."""
    sys.exit(int(False in list(outcomes)))


def new_pool(nbytes: int) -> torch.Tensor:
    return torch.zeros(nbytes // 8, dtype=torch.int64, device="cuda")


def fill(pool: torch.Tensor, seed: int) -> torch.Tensor:
    """Give it words that all differ, from each other and from those of any other seed."""
    first = (seed + 1) * 0x3_9E37_79B1
    return torch.arange(first, first + len(pool), out=pool).mul_(0x5851_F42D_4C95_7F2D)


def blocks(pool: torch.Tensor, size: int) -> torch.Tensor:
    """A view with a row for each slot of `size` bytes."""
    width = size // 8
    return pool[: len(pool) // width * width].view(-1, width)


def require_equal(found: torch.Tensor, wanted: torch.Tensor, what: str) -> None:
    if not torch.equal(found, wanted):
        wrong = (found != wanted).flatten()
        first = int(wrong.to(torch.uint8).argmax()) * found.element_size()
        raise ValueError(
            f"WRONG BYTES in {what}: {int(wrong.count_nonzero())} of {len(wrong)} elements, "
            f"the first at byte {first}"
        )
