"""The kernel really refuses the driver double's device memory, so RDMA must stage it."""

import numpy as np
from gpu.gpus import GpuNode, check_move

from harness import KIB, MIB


def test_gpu_memory_that_the_nics_refuse_is_staged(stack, transport):
    nodes = initiator, target = [
        stack.enter_context(GpuNode(double={}, transports=transport, devices=host, gpu_buffers=2))
        for host in "ab"
    ]
    for seed, node in enumerate(nodes):
        node.register("kv", 3 * MIB, seed=seed)
        assert "stag" in node.route("kv")["rdma"]
    initiator.connect(target.address)
    lengths = [MIB + 1, *np.arange(1, 100), *[4 * KIB] * 50]
    for seed, direction in enumerate(["write", "read"]):
        assert check_move(initiator, target, direction, lengths, seed=seed) == ["rdma"]
