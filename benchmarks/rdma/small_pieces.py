"""What 32 MiB of small scattered pieces between two GPUs cost a NIC and a CPU, on the doubles.

All that a CPU copies goes through the rails' rings. With no payload among it, that is the
descriptors: 8 bytes a piece.
"""

import contextlib
import sys
import tempfile
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))

from gpu.gpus import GpuNode, check_move
from verbs_double import Fabric

import cuda_double
from harness import MIB, eventually
from rdma.sysfs_trees import Host

NBYTES = 32 * MIB


def measure(stack, direction, length, **settings):
    host = Host(stack.enter_context(tempfile.TemporaryDirectory()))
    gpus = [host.gpu((0, "switch"), 0)]
    host.nic("a0", (0, "switch"), 0), host.nic("b0", (0, "switch"), 0)
    fabric = Fabric(host, dmabuf=1)
    env = fabric.environment(cuda_double.environment(gpus))
    nodes = []
    for seed, nic in enumerate(fabric.nics):
        node = GpuNode(double={"pci": gpus}, env=env, devices=nic, transports="rdma", **settings)
        nodes.append(stack.enter_context(node))
        node.register("kv", 2 * NBYTES, seed=seed)
    nodes[0].connect(nodes[1].address)
    count, random = NBYTES // length, np.random.default_rng(0)
    offsets = [random.permutation(count) * 2 * length for _ in nodes]
    check_move(*nodes, direction, length, offsets=offsets)
    nodes[0].call(lambda here: here.engine.close())
    eventually(lambda: len(fabric.log("b0", "destroy_qp")) == len(fabric.log("b0", "create_qp")))
    # The first queue pair of each NIC tried whether it reaches the GPU.
    rails = [counts for nic in fabric.nics for counts in fabric.log(nic, "destroy_qp")[1:]]
    return [sum(rail[name] for rail in rails) for name in ("requests", "ring_bytes")], count


def main():
    meets_target = True
    for length in 576, 656, 1152:
        for direction, buffers in ("write", 8), ("read", 8), ("write", 0):
            with contextlib.ExitStack() as stack:
                (requests, copied), count = measure(
                    stack, direction, length, rdma_gpu_buffers=buffers
                )
            print(
                f"{direction:5} {length:4} B x {count}, {buffers} buffers: {requests:5} requests, "
                f"{copied / count:5.1f} B of each piece copied by a CPU"
            )
            meets_target &= not buffers or (requests <= 64 and copied < 9 * count)
    return not meets_target


if __name__ == "__main__":
    sys.exit(main())
