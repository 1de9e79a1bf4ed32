"""The engine's own time for a CUDA IPC write, on the driver double with a kernel that takes none.

python benchmarks/gpu_cpu_cost.py
"""

import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from gpu.gpus import GpuNode

from harness import ROOT
from release import COMMIT
from shell import run

POOL = 256 << 20
SHAPES = [(2, 4096), (16384, 256), (8192, 1152), (2048, 32768)]
ROUNDS, WRITES = 5, 100


def build_release():
    """Variables under which Python imports it. The tests' own build of it is not optimised."""
    site = ROOT / "build/released" / f"{COMMIT}-optimised"
    site.parent.mkdir(parents=True, exist_ok=True)
    if not site.exists():
        with tempfile.TemporaryDirectory(dir=site.parent) as scratch:
            run("git", "archive", "--prefix=source/", f"--output={scratch}/tar", COMMIT, cwd=ROOT)
            run("tar", "xf", "tar", cwd=scratch)
            install = "-m pip install --no-index --no-deps --no-build-isolation --target site"
            run(sys.executable, *install.split(), "./source", cwd=scratch)
            os.rename(f"{scratch}/site", site)
    return {"PYTHONPATH": str(site), "_PYXFER_LIBRARY": ""}


def register(here):
    here.regions["kv"] = here.engine.register_address(here.gpu.allocate(POOL), POOL, "kv")
    here.gpu.driver.double_skip_kernels()  # only now, as the kernel has to pass its self-test


def time_writes(here, count, size):
    rng, remote, times = np.random.default_rng(0), here.peer.region("kv"), []
    ours, theirs = (2 * size * rng.permutation(count) for _ in range(2))
    for _ in range(WRITES):
        start = time.perf_counter()
        transfer = here.peer.write(here.regions["kv"], remote, ours, theirs, size)
        transfer.wait()
        times.append(time.perf_counter() - start)
    assert transfer.stats()["transports"] == ["cuda"]
    return times


def measure(env):
    with GpuNode(double={}, env=env) as sender, GpuNode(double={}, env=env) as receiver:
        for node in sender, receiver:
            node.call(register)
        sender.connect(receiver.address)
        return [sender.call(time_writes, *shape) for shape in SHAPES]


if __name__ == "__main__":
    rounds = [[measure(env) for env in (build_release(), {})] for _ in range(ROUNDS)]
    print("pieces x bytes: median us of the release, and of this checkout")
    for (count, size), (old, new) in zip(SHAPES, np.median(rounds, (0, 3)).T * 1e6, strict=True):
        print(f"{count} x {size}: {old:.0f}, {new:.0f}")
