"""One rank writes GPU memory to 1,024 engines: its queue pairs and pinned memory, on the doubles.

The rank's host has eight GPUs, each beside a bond of two ports. Its NICs' firmware takes a
millisecond over each command. The peers write nothing, so their regions are host memory.
"""

import argparse
import contextlib
import os
import resource
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))

from gpu.gpus import GpuNode
from verbs_double import Fabric

import cuda_double
import pyxfer
from harness import ISOLATED, KIB, MIB, Child, eventually, pattern
from rdma.pairs import rdma_report
from rdma.sysfs_trees import Host

NBYTES, PORTS, ENGINES_IN_A_PROCESS = 256 * KIB, 2, 128
SETTINGS = {"transports": "rdma", "peer_timeout": 120, "timeout": 600}


def open_peers(here, count, device):
    here.arrays = np.zeros((count, NBYTES), np.uint8)
    here.engines = [pyxfer.Engine(devices=device, workers=1, **SETTINGS) for _ in range(count)]
    here.regions = [e.register(a, "kv") for e, a in zip(here.engines, here.arrays, strict=True)]
    return [engine.address for engine in here.engines]


def write_to_all(here, addresses):
    here.peers = [here.engine.connect(address) for address in addresses]
    remotes = [peer.region("kv") for peer in here.peers]
    start = time.monotonic()
    writes = [p.write(here.regions["kv"], r) for p, r in zip(here.peers, remotes, strict=True)]
    assert all(write.wait() and write.stats()["transports"] == ["rdma"] for write in writes)
    return time.monotonic() - start


def is_probing(here):
    peers = here.engine.stats()["peers"]
    return any(rail["state"] == "probing" for peer in peers for rail in peer["rails"])


def measure(stack, count, firmware_ms):
    host = Host(stack.enter_context(tempfile.TemporaryDirectory()))
    gpus, ours = [], [f"mlx5_bond_{i}" for i in range(8)]
    for i, name in enumerate(ours):
        gpus.append(host.gpu((i, "switch"), i // 4))
        host.nic(name, (i, "switch"), i // 4, bond=PORTS)
    host.nic("far", bond=PORTS)
    fabric = Fabric(host, dmabuf=1)
    children, addresses = [], []
    for first in range(0, count, ENGINES_IN_A_PROCESS):
        children.append(Child(fabric.environment()))
        stack.callback(children[-1].kill)
        addresses += children[-1].call(open_peers, min(ENGINES_IN_A_PROCESS, count - first), "far")
    env = fabric.environment(cuda_double.environment(gpus))
    rank = GpuNode(double={"pci": gpus}, env=env, devices="mlx5", **SETTINGS)
    stack.callback(rank.kill)
    rank.register("kv", NBYTES, seed=1)
    trials = sum(len(fabric.log(nic, "create_qp")) for nic in ours)
    fabric.set(*ours, firmware_ms=firmware_ms)
    rank.start(write_to_all, addresses)
    seconds = rank.result(600)
    eventually(lambda: not rank.call(is_probing), 600)
    for child in children:
        assert child.call(lambda here: (here.arrays == pattern(NBYTES, 1)).all())

    held = rdma_report(rank.stats())["queue_pairs"]
    made = sum(len(fabric.log(nic, "create_qp")) for nic in ours) - trials
    pinned = sum(map(fabric.pinned, ours))
    staging = rank.count("pinned")
    on_gpu = sum(entry["bytes"] for entry in rdma_report(rank.stats())["gpu_buffers"])
    print(f"{count} peers had their first write after {seconds:.1f} s")
    print(f"queue pairs: {made} made, {held} held, {held / count / PORTS:.2f} for each port in use")
    print(f"pinned for them: {pinned / MIB:.0f} MiB")
    print(f"pinned for the GPU's copies: {staging / MIB:.0f} MiB, and {on_gpu / MIB:.0f} MiB on it")
    return held <= 2 * PORTS * count and pinned + staging + on_gpu <= 512 * MIB


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=int, default=1024)
    parser.add_argument("--firmware-ms", type=int, default=1)
    options = parser.parse_args()
    if "MANY_PEERS_ISOLATED" not in os.environ:
        command = [*ISOLATED, sys.executable, *sys.argv]
        os.execvpe(command[0], command, os.environ | {"MANY_PEERS_ISOLATED": "1"})
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]  # the double takes four for a queue pair
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with contextlib.ExitStack() as stack:
        return not measure(stack, options.peers, options.firmware_ms)


if __name__ == "__main__":
    sys.exit(main())
