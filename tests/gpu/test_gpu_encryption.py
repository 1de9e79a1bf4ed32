"""GPU memory that is staged over TCP is encrypted like any other."""

import numpy as np
import pytest
from gpu.gpus import check_move

from harness import KIB, MIB, pattern
from relay import Capture


@pytest.mark.parametrize("encrypt", [True, False])
def test_a_capture_holds_staged_payloads_only_without_it(make_node, stack, encrypt):
    settings = {"transports": "tcp", "secret": "correct-horse-battery-staple", "encrypt": encrypt}
    nodes = initiator, target = make_node(**settings), make_node(**settings)
    capture = stack.enter_context(Capture(target.address))
    for seed, node in enumerate(nodes):
        node.register("kv", 12 * MIB, seed=seed)
    initiator.connect(capture.address)
    initiator.call(lambda here: here.peer.write(here.regions["kv"], here.peer.region("kv")).wait())
    assert capture.holds(bytes(pattern(64, 0))) != encrypt
    for seed, direction in enumerate(["write", "read"]):
        lengths = [5 * MIB + 3, 17, *np.full(300, 4 * KIB)]
        assert check_move(initiator, target, direction, lengths, seed=seed) == ["tcp"]
