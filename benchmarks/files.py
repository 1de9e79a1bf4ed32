"""Scattered pieces between host memory and a file: pyxfer beside NIXL's POSIX back end and fio.

python benchmarks/files.py FOLDER [--piece BYTES] [--size BYTES] [--files N] [--rounds N] [--huge]

Each turn writes every piece of new, preallocated files in random order, and reads them back. The
contenders take turns, and each figure is a median. NIXL and fio are left out if they are missing.
"""

import argparse
import collections
import contextlib
import functools
import importlib
import json
import mmap
import os
import shutil
import subprocess
import tempfile
import time

import numpy as np

import pyxfer

OPS = "write", "read"
TITLES = [f"{kind} {op}" for kind in ("buffered", "direct") for op in OPS]
SIZE, PIECE, ROUNDS = 128 << 20, 256 << 10, 5


class Work:
    def __init__(self, size, piece, files, huge=False):
        self.file_size = size // piece // files * piece
        size = self.size = self.file_size * files
        self.piece, self.files = piece, files
        mapping = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        mapping.madvise(mmap.MADV_HUGEPAGE if huge else mmap.MADV_NOHUGEPAGE)
        self.memory = np.frombuffer(mapping, np.uint8)
        self.want = np.random.default_rng(0).integers(0, 256, size, np.uint8)
        self.here = np.arange(size // piece) * piece
        order = np.random.default_rng(1).permutation(self.here)
        self.file_numbers, self.there = np.divmod(order, self.file_size)

    def time(self, moves):
        """Runs the write and the read, checks the bytes, and gives both rates."""
        rates = []
        for op, move in zip(OPS, moves, strict=True):
            self.memory[:] = self.want if op == "write" else 0
            start = time.perf_counter()
            move()
            rates.append(self.size / (time.perf_counter() - start))
        assert np.array_equal(self.memory, self.want)
        return rates


def with_pyxfer(work, stack, io_uring):
    engine = stack.enter_context(pyxfer.Engine(io_uring=io_uring))
    memory, own = engine.register(work.memory), engine.connect(engine.address)

    def turn(paths, direct):
        files = [engine.register_file(path, direct=direct) for path in paths]
        there = np.array([file.address for file in files])[work.file_numbers] + work.there
        pieces = memory, None, work.here, there, work.piece
        own.ping().wait()
        rates = work.time([lambda: own.write(*pieces).wait(), lambda: own.read(*pieces).wait()])
        for file in files:
            file.unregister()
        return rates

    return turn


def with_nixl(work, module, queue):
    api = importlib.import_module(module)
    agent = api.nixl_agent(queue, api.nixl_agent_config(backends=[]))
    agent.create_backend("POSIX", {f"use_{queue}": "true"})
    address = work.memory.ctypes.data
    agent.register_memory([(address, work.size, 0, "")], "DRAM")
    here = agent.get_xfer_descs(
        [(address + at, work.piece, 0) for at in work.here.tolist()], "DRAM"
    )

    def move(handle):
        state = agent.transfer(handle)
        while state == "PROC":
            state = agent.check_xfer_state(handle)
        assert state == "DONE"

    def turn(paths, direct):
        fds = [os.open(path, os.O_RDWR | (os.O_DIRECT if direct else 0)) for path in paths]
        files = agent.register_memory([(0, work.file_size, fd, "") for fd in fds], "FILE")
        places = zip(work.there.tolist(), work.file_numbers, strict=True)
        there = agent.get_xfer_descs([(at, work.piece, fds[n]) for at, n in places], "FILE")
        handles = [agent.initialize_xfer(op.upper(), here, there, agent.name) for op in OPS]
        rates = work.time([functools.partial(move, handle) for handle in handles])
        for handle in handles:
            handle.release()
        agent.deregister_memory(files)
        for fd in fds:
            os.close(fd)
        return rates

    return turn


def with_fio(work, engine):
    """fio goes round 64 buffers, or one with psync, where the others have one for each piece."""

    def turn(paths, direct):
        command = [
            *("fio", "--output-format=json", f"--filename={':'.join(paths)}"),
            *(
                f"--ioengine={engine}",
                f"--size={work.size}",
                f"--bs={work.piece}",
                f"--direct={direct:d}",
            ),
            *(f"--iodepth={1 if engine == 'psync' else 64}", "--invalidate=0", "--stonewall"),
            *("--name=write", "--rw=randwrite", "--name=read", "--rw=randread"),
            f"--loops={1 if direct else 8}",  # or the first touch of its buffers would dominate
        ]
        jobs = json.loads(subprocess.check_output(command))["jobs"]
        return [job[op]["bw_bytes"] for job, op in zip(jobs, OPS, strict=True)]

    return turn


def contenders(work, stack):
    yield "pyxfer io_uring", with_pyxfer(work, stack, True)
    yield "pyxfer threads", with_pyxfer(work, stack, False)
    yield "pyxfer as NIXL", with_nixl(work, "pyxfer.compat.nixl", "uring")
    for queue in "aio", "uring", "posix_aio":
        try:
            yield f"nixl {queue}", with_nixl(work, "nixl_cu12._api", queue)
        except Exception as error:
            print(f"nixl {queue} is left out: {error}")
    for engine in ("io_uring", "libaio", "psync") if shutil.which("fio") else ():
        yield f"fio {engine}", with_fio(work, engine)


@contextlib.contextmanager
def new_files(folder, count, size):
    with tempfile.TemporaryDirectory(dir=folder) as own:
        paths = [f"{own}/{number}" for number in range(count)]
        for path in paths:
            with open(path, "xb") as file:
                os.posix_fallocate(file.fileno(), 0, size)
        yield paths


def measure(work, folder, rounds, only=""):
    """Gives each contender's medians in GB/s, and pyxfer's ratios, in the order of `TITLES`."""
    rates = collections.defaultdict(lambda: collections.defaultdict(list))
    with contextlib.ExitStack() as stack:
        turns = [
            (name, turn)
            for name, turn in contenders(work, stack)
            if any(part.strip() in name for part in only.split(","))
        ]
        for direct in False, True:
            for number in range(rounds):
                first = number % len(turns)
                for name, turn in turns[first:] + turns[:first]:
                    with new_files(folder, work.files, work.file_size) as paths:
                        rates[name][direct].append(turn(paths, direct))
    rows = {name: np.median([*own.values()], axis=1).ravel() / 1e9 for name, own in rates.items()}
    for other in "nixl", "fio":
        theirs = [rows[name] for name in rates if name.startswith(other)]
        if theirs and "pyxfer io_uring" in rows:
            rows[f"io_uring / best of {other}"] = rows["pyxfer io_uring"] / np.max(theirs, axis=0)
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--piece", type=int, default=PIECE)
    parser.add_argument("--size", type=int, default=SIZE)
    parser.add_argument("--files", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    parser.add_argument("--huge", action="store_true", help="memory of huge pages, but for fio")
    parser.add_argument("--only", default="", help="a comma list of parts of contenders' names")
    args = parser.parse_args()
    work = Work(args.size, args.piece, args.files, args.huge)
    rows = measure(work, args.folder, args.rounds, args.only)
    print(f"{'GB/s':<28}", *(f"{title:>15}" for title in TITLES))
    for name, row in rows.items():
        print(f"{name:<28}", *(f"{figure:>15.2f}" for figure in row))


if __name__ == "__main__":
    main()
