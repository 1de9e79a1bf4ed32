"""Work requests a second through a whole engine on one core, to a NIC that does nothing."""

import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))

from verbs_double import Fabric

from harness import KIB, Node
from rdma.sysfs_trees import Host

PAGES, PAGE, PIECES, ROUNDS = 4096, 4 * KIB, 1 << 20, 9


def measure(here, direction):
    """No two pieces are neighbours, so that each is a request."""
    rng = np.random.default_rng(0)
    offsets = [2 * PAGE * rng.integers(0, PAGES, PIECES, np.uint64) for _ in range(2)]
    move, ends = getattr(here.peer, direction), (here.regions["pool"], here.peer.region("pool"))
    seconds = []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        move(*ends, *offsets, PAGE).wait()
        seconds.append(time.perf_counter() - start)
    return PIECES / statistics.median(seconds)


def main():
    with tempfile.TemporaryDirectory() as directory:
        host = Host(directory)
        host.nic("a")
        host.nic("b")
        fabric = Fabric(host, null=1)
        common = {"env": fabric.environment(), "transports": "rdma"}
        one_core = ["taskset", "-c", str(min(os.sched_getaffinity(0)))]
        with Node(devices="a", prefix=one_core, **common) as a, Node(devices="b", **common) as b:
            for node in a, b:
                node.register("pool", 2 * PAGES * PAGE)
            a.connect(b.address)
            for direction in "write", "read":
                print(f"{direction}: {a.call(measure, direction) / 1e6:.1f} million a second")
        posted, pieces = fabric.posted("a"), 2 * ROUNDS * PIECES
        assert posted["bytes"] // PAGE >= pieces and posted["requests"] >= pieces


if __name__ == "__main__":
    main()
