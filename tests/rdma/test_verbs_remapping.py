"""A NIC keeps the pages that it was given, whatever a sleep mode maps there later."""

import time

import numpy as np
import pytest
from gpu.gpus import CHUNK, HARSH, GpuNode

import cuda_double
import pyxfer
from harness import KIB, MIB, eventually

CHUNKS = 12  # more than a sweep looks at
LAST = (CHUNKS - 1) * CHUNK
directions = pytest.mark.parametrize("direction", ["write", "read"])


@pytest.fixture
def fabric(make_mesh):
    return make_mesh(dmabuf=1)


@pytest.fixture
def make_nodes(fabric, stack):
    def make(**double):
        env = fabric.environment(cuda_double.environment(habits=HARSH, **double))
        arguments = {"double": {}, "env": env, "transports": "rdma,tcp", "workers": 1}
        return [stack.enter_context(GpuNode(devices=end, **arguments)) for end in "ab"]

    return make


@pytest.fixture
def pools(make_nodes):
    """The initiator's is full of ones, and the target's of twos."""
    nodes = initiator, target = make_nodes()
    for byte, node in enumerate(nodes, 1):
        node.register_pool(CHUNKS, byte)
    initiator.connect(target.address)
    initiator.call(lambda here: setattr(here, "remote", here.peer.region("kv")))
    for direction in "write", "read":
        assert initiator.move(direction, "kv", "kv", 0, 0, 1) == ["rdma"]
    return nodes


def move(here, direction, **options):
    """One short slice at the end, so that a sweep seldom comes first."""
    pieces = here.regions["kv"], here.remote, LAST, LAST, 64 * KIB
    getattr(here.peer, direction)(*pieces, **options).wait()


def remap_last_chunk(here):
    here.pool.sleep([CHUNKS - 1])
    here.pool.wake(3, [CHUNKS - 1])


def moved(node):
    return set(node.call(lambda here: here.gpu.download(here.pool.address + LAST, 64 * KIB)))


def gpu_registrations(fabric, nic):
    calls = (fabric.log(nic, word) for word in ("register", "deregister"))
    made, undone = (sum(call["gpu"] for call in each) for each in calls)
    return made - undone - 3  # the engine's own buffers


@directions
def test_the_initiators_new_pages_are_used_at_once(pools, direction):
    initiator, target = pools
    initiator.call(lambda here: remap_last_chunk(here) or move(here, direction))
    assert moved(initiator) == moved(target) == {3 if direction == "write" else 2}
    assert "register it again" in initiator.route("kv")["rdma"]


@directions
def test_a_transfer_that_used_the_targets_old_pages_fails_and_the_next_works(pools, direction):
    initiator, target = pools
    options = {"notify": b"sent"} if direction == "write" else {}
    initiator.call(move, direction)  # which also imports this file there, and that is slow
    target.call(remap_last_chunk)
    try:
        initiator.call(move, direction, **options)
    except (pyxfer.RevokedError, pyxfer.StaleError):  # unless a sweep was first
        assert target.call(lambda here: here.engine.next_notification(0.1)) is None
        initiator.call(move, direction)
    assert moved(initiator) == moved(target) == {1 if direction == "write" else 3}


def test_nics_let_go_of_a_sleepers_pages_and_get_the_new_ones_on_registering(fabric, pools):
    initiator, target = pools
    target.call(lambda here: here.pool.sleep())
    eventually(lambda: gpu_registrations(fabric, "b0") == target.count("handles") == 0)
    with pytest.raises(pyxfer.DeviceError, match="asleep"):
        initiator.call(move, "write")

    def wake_and_register(here):
        here.pool.wake(0)
        here.regions["kv"].unregister()
        here.regions["kv"] = here.engine.register_address(here.pool.address, here.pool.nbytes, "kv")

    target.call(wake_and_register)
    launches = target.counting("cuLaunchKernel", "cuMemcpyAsync")
    assert initiator.move("write", "kv", "kv") == ["rdma"]
    assert moved(target) == {1} and launches() == [0, 0]


def test_a_transfer_of_many_slices_checks_each_chunk_once(pools):
    began, offsets = time.monotonic(), np.tile(np.arange(0, LAST, 256 * KIB), 2)
    checks = [node.counting("cuMemRetainAllocationHandle") for node in pools]
    pools[0].move("write", "kv", "kv", offsets, offsets, 256 * KIB)
    counts = [count()[0] for count in checks]
    sweeps = 2 + (time.monotonic() - began) / 0.2
    assert all(CHUNKS <= count <= CHUNKS * (1 + sweeps) for count in counts)


def test_the_context_gets_a_flag_only_for_memory_that_has_none_of_its_own(make_nodes):
    node, _ = make_nodes()
    node.register("plain", MIB)
    assert node.count("cuCtxSetFlags") == 0
    node.register_pool(1, 0)
    assert node.count("cuCtxSetFlags") == 1


@directions
def test_a_slow_flush_holds_up_no_worker(make_nodes, make_engine, direction):
    nodes = initiator, target = make_nodes(without=["ordering"])
    for node in nodes:
        node.register("kv", MIB)
    initiator.connect(target.address)
    flusher = nodes[direction == "write"]
    flusher.delay("flush", 1000)
    initiator.start_move(direction, "kv", "kv", timeout=0.5)
    eventually(lambda: flusher.count("cuFlushGPUDirectRDMAWrites"))
    assert make_engine(transports="tcp").connect(flusher.address).ping().wait()
    with pytest.raises(pyxfer.TimedOutError):
        initiator.finish()
    flusher.kill()
