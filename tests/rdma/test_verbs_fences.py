"""What a NIC could still do after its engine has stopped looking."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

import pyxfer
from harness import KIB, Node, eventually
from rdma.pairs import fork_a_sleeper


@pytest.mark.parametrize("fence", ["revoke", "unregister"])
def test_a_fence_covers_a_rail_that_only_the_target_still_holds(make_mesh, make_pair, fence):
    """The writer has given the rail up, and so has nothing left to drain. Its write is still in
    the network, and the target's NIC is slow to stop."""
    fabric, pair = make_mesh(), make_pair(4 * KIB)
    pair.move()
    arrival = pair.target.expect(7)
    fabric.set("b0", hold=1, stop_ms=600_000)

    def fence_and_reuse():
        arrival.revoke() if fence == "revoke" else pair.region.unregister()
        pair.theirs[:] = 0

    with ThreadPoolExecutor(1) as pool:
        try:
            transfer = pair.peer.write(pair.local, pair.remote, request=7)
            eventually(lambda: fabric.log("b0", "held") and fabric.log("b0", "stopping"))
            fencing = pool.submit(fence_and_reuse)
            wait([fencing], 0.5)
            fabric.set("b0", hold=None)
            eventually(lambda: fabric.log("b0", "released"))
        finally:
            fabric.set("b0", hold=None, stop_ms=None)
    fencing.result()
    assert not pair.theirs.any()
    with pytest.raises(pyxfer.RevokedError):
        transfer.wait()


def test_a_forked_child_does_not_keep_its_parents_nic_open(make_mesh, make_engine, stack):
    fabric = make_mesh()
    node = stack.enter_context(Node(transports="rdma", devices="b0"))
    node.register("pool", 4 * KIB)
    stack.callback(os.kill, node.call(fork_a_sleeper), signal.SIGKILL)

    engine = make_engine(transports="rdma", devices="a0")
    peer = engine.connect(node.address)
    peer.write(engine.register(bytearray(b"x" * 4 * KIB)), peer.region("pool")).wait()
    assert node.memory("pool").all() and fabric.is_held("b0")
    node.kill()
    eventually(lambda: not fabric.is_held("b0"), 10)
