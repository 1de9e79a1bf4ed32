"""Batched writes over one pair of Soft-RoCE NICs, beside Mooncake and through its API.

The emulator is the bound, so only the ratios mean anything.
"""

import importlib
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))

from harness import KIB, MIB, ROOT, Child, pattern

ENGINES = {"Mooncake": "mooncake.engine", "pyxfer": "pyxfer.compat.mooncake"}
BATCHES = {64 * KIB: 64, 256: 4096}  # bytes in a piece: pieces
NBYTES, ROUNDS, REPEATS = 8 * MIB, 5, 3


def start(here, module, device):
    here.engine = importlib.import_module(module).TransferEngine()
    here.array = np.zeros(NBYTES, np.uint8)
    assert here.engine.initialize("127.0.0.1", "P2PHANDSHAKE", "rdma", device) == 0
    assert here.engine.register_memory(here.array.ctypes.data, NBYTES) == 0
    return f"127.0.0.1:{here.engine.get_rpc_port()}", here.array.ctypes.data


def write(here, target, base, length, count, seed):
    here.array[:] = pattern(NBYTES, seed)
    offsets = 2 * length * np.arange(count)
    lists = (offsets + here.array.ctypes.data).tolist(), (offsets + base).tolist(), [length] * count
    seconds = []
    for _ in range(REPEATS):
        began = time.perf_counter()
        assert here.engine.batch_transfer_sync_write(target, *lists) == 0
        seconds.append(time.perf_counter() - began)
    return seconds


def measure(children):
    """Each engine has its turn in each round, while the other is frozen: Mooncake polls."""
    targets, seconds = {}, {(name, length): [] for name in ENGINES for length in BATCHES}
    for name, (sender, receiver) in children.items():
        sender.call(start, ENGINES[name], "a0")
        targets[name] = receiver.call(start, ENGINES[name], "b0")
        sender.freeze(), receiver.freeze()
    for seed in range(ROUNDS):
        for name, (sender, receiver) in children.items():
            sender.thaw(), receiver.thaw()
            for length, count in BATCHES.items():
                seconds[name, length] += sender.call(write, *targets[name], length, count, seed)
                size = 2 * length * count
                copies = receiver.peek(targets[name][1], size), pattern(size, seed)
                assert np.array_equal(*(copy.reshape(count, -1)[:, :length] for copy in copies))
            sender.freeze(), receiver.freeze()
    for length, count in BATCHES.items():
        rates = [
            length * count / MIB / statistics.median(seconds[name, length]) for name in ENGINES
        ]
        figures = (f"{name} {rate:.2f} MiB/s" for name, rate in zip(ENGINES, rates, strict=True))
        print(f"{count} x {length} B: {', '.join(figures)}, ratio {rates[1] / rates[0]:.2f}")


def main():
    preload = ROOT / "build/finite-retry.so"
    if "SOFTROCE_GUEST" not in os.environ:
        source, rig = Path(__file__).with_name("finite-retry.c"), ROOT / "tests/softroce"
        subprocess.run(["cc", "-shared", "-fPIC", "-o", preload, source], check=True)
        command = [rig / "softroce-run", "--", rig / "softroce-fabric", "mesh", "1", "--"]
        sys.exit(subprocess.run([*command, sys.executable, __file__]).returncode)
    env = {"PYXFER_TRANSPORTS": "rdma", "MC_LOG_LEVEL": "ERROR", "LD_PRELOAD": str(preload)}
    children = {name: [Child(env), Child(env)] for name in ENGINES}
    try:
        measure(children)
    finally:
        for pair in children.values():
            for child in pair:
                child.kill()


if __name__ == "__main__":
    main()
