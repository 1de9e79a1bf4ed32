"""Small pieces between GPUs: a kernel gathers them, the NIC writes megabytes, a kernel scatters."""

import time

import numpy as np
import pytest
from gpu.gpus import HARSH, GpuNode, check_move, copied

import cuda_double
import pyxfer
from harness import KIB, MIB, SETTLE, eventually, pattern
from rdma.pairs import rdma_report

NBYTES, LENGTH = 10 * MIB, 1152
OFFSETS = np.arange(NBYTES // (2 * LENGTH)) * 2 * LENGTH
FEW = OFFSETS[:500]
OUT_OF_MEMORY = 2
FOR_EVER = 600
directions = pytest.mark.parametrize("direction", ["write", "read"])


@pytest.fixture
def fabric(make_mesh):
    return make_mesh(2, dmabuf=1, acks_early=1)


@pytest.fixture
def make_node(fabric, stack):
    seeds = iter(range(100))

    def make(nic, *, peer=None, env=None, without=(), habits=(), prepare=None, **settings):
        double = cuda_double.environment(habits=habits, without=without)
        env = fabric.environment(double | (env or {}))
        settings = {"transports": "rdma", "peer_timeout": FOR_EVER, "devices": nic} | settings
        node = stack.enter_context(GpuNode(double={}, env=env, **settings))
        if prepare:
            prepare(node)
        node.seed = next(seeds)
        node.register("kv", NBYTES, seed=node.seed)
        if peer:
            node.connect(peer.address)
            node.move("read", "kv", "kv", NBYTES - 1, NBYTES - 1, 1)
        return node

    return make


@pytest.fixture
def make_nodes(make_node):
    def make(first=(), second=(), **both):
        target = make_node("b0", **both | dict(second))
        return make_node("a0", peer=target, **both | dict(first)), target

    return make


def move_pieces(nodes, direction, offsets=OFFSETS, length=LENGTH):
    check_move(*nodes, direction, length, offsets=(offsets, offsets[::-1].copy()))


def totals(fabric, initiator):
    """What all NICs were given, once the initiator's queue pairs have gone."""
    initiator.call(lambda here: here.engine.close())
    nics = [nic for nic in fabric.nics if fabric.log(nic, "create_qp")]
    eventually(
        lambda: all(
            len(fabric.log(n, "destroy_qp")) == len(fabric.log(n, "create_qp")) for n in nics
        )
    )
    counts = [fabric.posted(nic) for nic in nics]
    return {name: sum(count[name] for count in counts) for name in counts[0]}


@directions
def test_few_requests_carry_them_and_no_cpu_copies_them(fabric, make_nodes, direction):
    nodes = make_nodes(habits=HARSH, without=["ordering"])
    destination = nodes[direction == "write"]
    count = destination.counting("cuFlushGPUDirectRDMAWrites", "cuLaunchKernel", "copied narrowly")
    for length in 576, 656, 1152, 4000:
        move_pieces(nodes, direction, np.arange(NBYTES // (2 * length)) * 2 * length, length)
    flushes, launches, narrow_bytes = count()
    assert flushes == launches >= 4 * 2 and narrow_bytes < 4 * KIB
    check_move(*nodes, direction, np.arange(1, 3000))
    posted = totals(fabric, nodes[0])
    assert posted["requests"] < 40
    assert posted["ring_bytes"] < MIB  # the descriptors, of 24 MiB


def test_a_gpu_region_that_cannot_be_read_is_flushed_by_way_of_its_gpu(fabric, make_nodes):
    initiator, target = make_nodes()
    target.register("inbox", MIB, access="write")
    for start in 0, MIB:  # the second time by the keys of a NIC that was reset
        initiator.move("write", "kv", "inbox", start, 0, MIB)
        assert np.array_equal(target.memory("inbox"), initiator.memory("kv")[start : start + MIB])
        if not start:
            fabric.reset("b0")
            eventually(lambda: fabric.log("b0", "close"))
    assert totals(fabric, initiator)["ring_bytes"] < MIB


def test_a_few_pieces_are_not_worth_two_kernels(fabric, make_nodes):
    nodes = make_nodes()
    count = nodes[0].counting("cuLaunchKernel")
    move_pieces(nodes, "write", OFFSETS[:200])
    move_pieces(nodes, "write", np.arange(1000) * 8 * KIB, 4 * KIB)
    assert count() == [0]


def test_one_buffer_each_serves_two_peers_both_ways_among_other_transfers(make_node):
    hub = make_node("b0", rdma_gpu_buffers=1, gpu_buffers=1, habits=HARSH)
    hub.register("host", MIB, kind="host")
    nodes = [make_node(nic, peer=hub, rdma_gpu_buffers=1, gpu_buffers=1) for nic in ("a0", "a1")]
    before = [node.memory("kv") for node in (hub, *nodes)]
    shares = np.array_split(OFFSETS, 8)

    def start(here, mine):
        local, remote, host = here.regions["kv"], here.peer.region("kv"), here.peer.region("host")
        here.transfers = []
        for offsets in mine:
            here.transfers += [
                here.peer.write(local, remote, offsets, offsets, LENGTH),
                here.peer.write(local, host, FEW, FEW // 2, 100),
                here.peer.read(local, remote, offsets + LENGTH, offsets + LENGTH, LENGTH),
            ]

    for index, node in enumerate(nodes):
        node.call(start, shares[index::2])
    expected = before[0]
    for index, node in enumerate(nodes):
        assert node.call(lambda here: all(transfer.wait() for transfer in here.transfers))
        mine = np.concatenate(shares[index::2])
        read = copied(before[1 + index], before[0], mine + LENGTH, mine + LENGTH, LENGTH)
        assert np.array_equal(node.memory("kv"), read)
        expected = copied(expected, before[1 + index], mine, mine, LENGTH)
    assert np.array_equal(hub.memory("kv"), expected)
    assert [entry["bytes"] // MIB for entry in rdma_report(hub.stats())["gpu_buffers"]] == [8]


@pytest.mark.parametrize("end", ["revoke", "unregister", "expire"])
def test_nothing_is_scattered_after_a_fence_and_the_buffers_come_back(fabric, make_nodes, end):
    nodes = sender, owner = make_nodes(rdma_gpu_buffers=3)
    owner.call(lambda here: setattr(here, "arrival", here.engine.expect(7)))
    launches = owner.counting("cuLaunchKernel")
    owner.delay("launch", 1)
    options = {"timeout": 0.5} if end == "expire" else {"request": 7}
    sender.start_move("write", "kv", "kv", OFFSETS, OFFSETS, LENGTH, **options)
    eventually(lambda: launches()[0])
    if end == "revoke":
        owner.call(lambda here: here.arrival.revoke())
    elif end == "unregister":
        owner.call(lambda here: here.regions["kv"].unregister())
    with pytest.raises(pyxfer.TimedOutError if end == "expire" else pyxfer.RevokedError):
        sender.finish()
    owner.delay("launch", 0)
    fenced = owner.memory("kv")
    time.sleep(1 + SETTLE)
    assert np.array_equal(owner.memory("kv"), fenced)
    owner.register("next", NBYTES)
    sender.move("write", "kv", "next", OFFSETS, OFFSETS, LENGTH)
    expected = copied(np.zeros(NBYTES, np.uint8), sender.memory("kv"), OFFSETS, OFFSETS, LENGTH)
    assert np.array_equal(owner.memory("next"), expected)
    assert totals(fabric, nodes[0])["ring_bytes"] < MIB


def test_a_frozen_peer_that_keeps_the_buffers_delays_no_other(fabric, make_node):
    frozen, other = make_node("b0"), make_node("b1")
    sender = make_node("a0", peer=frozen, rdma_gpu_buffers=1)
    launches = sender.counting("cuLaunchKernel")
    sender.call(lambda here: setattr(here, "remote", here.peer.region("kv")))
    frozen.freeze()

    def start(here):
        here.stuck = here.peer.write(here.regions["kv"], here.remote, FEW, FEW, LENGTH), here.peer

    sender.call(start)
    eventually(lambda: launches()[0])
    sender.connect(other.address)
    move_pieces((sender, other), "write")
    assert sender.call(lambda here: here.stuck[0].cancel())
    frozen.thaw()
    sender.call(lambda here: setattr(here, "peer", here.stuck[1]))
    for _ in range(10):  # which would exhaust them if the cancelled write kept one
        sender.move("write", "kv", "kv", FEW, FEW, LENGTH)
    move_pieces((sender, frozen), "write")
    assert 4 * MIB < totals(fabric, sender)["ring_bytes"] < 5.5 * MIB


def test_a_buffer_is_not_given_again_while_a_late_write_can_reach_it(fabric, make_node):
    length = 576  # gathered even in the small slices with which a rail among several starts
    fabric.separate("a0", "b1"), fabric.separate("a1", "b0")
    fabric.set("b0", acks_early=None)
    owner = make_node("b", rdma_gpu_buffers=1)
    late, other = (make_node(nic, peer=owner) for nic in ("a0", "a1"))
    fabric.set("b0", hold=1, stop_ms=FOR_EVER * 1000)
    try:
        late.start_move("write", "kv", "kv", FEW, FEW, length)
        eventually(lambda: fabric.log("b0", "held") and fabric.log("b0", "stopping"))
        late.kill()
        launches = owner.counting("cuLaunchKernel")
        owner.delay("launch", 0.5)
        other.start_move("write", "kv", "kv", FEW, FEW, length)
        eventually(lambda: launches()[0])
        fabric.set("b0", hold=None)
        other.finish()
    finally:
        fabric.set("b0", hold=None, stop_ms=None)
    expected = copied(pattern(NBYTES, owner.seed), other.memory("kv"), FEW, FEW, length)
    assert np.array_equal(owner.memory("kv"), expected)
    # The only buffer was still taken, so the pieces went through the ring.
    other.call(lambda here: here.engine.close())
    eventually(lambda: len(fabric.log("a1", "destroy_qp")) == len(fabric.log("a1", "create_qp")))
    assert fabric.posted("a1")["ring_bytes"] > len(FEW) * length


@directions
def test_they_move_to_another_rail_and_a_reset_nic_takes_them_again(fabric, make_node, direction):
    target = make_node("b")
    nodes = make_node("a", peer=target), target
    move_pieces(nodes, direction)
    fabric.set("b0", cut=1)
    move_pieces(nodes, direction)
    fabric.set("b0", cut=None)
    fabric.down("b1"), fabric.reset("b0")
    move_pieces(nodes, direction, OFFSETS + LENGTH)
    assert totals(fabric, nodes[0])["ring_bytes"] < 2 * MIB


@pytest.mark.parametrize("end", ["first", "second"])
def test_a_gpu_with_no_room_for_them_says_so_and_does_without(fabric, make_nodes, end):
    def fill_gpu(node):
        node.call(lambda here: setattr(here, "spare", here.gpu.allocate(KIB)))
        node.fail("cuMemAlloc_v2", OUT_OF_MEMORY)
        node.call(lambda here: here.engine.register_address(here.spare, KIB).unregister())
        node.fail("cuMemAlloc_v2", 0)

    nodes = make_nodes(**{end: {"prepare": fill_gpu}})
    (entry,) = rdma_report(nodes[end == "second"].stats())["gpu_buffers"]
    assert not entry["bytes"] and "`rdma_gpu_buffers`" in entry["reason"]
    for direction in "write", "read":
        move_pieces(nodes, direction, FEW)
        move_pieces(nodes, direction, FEW, 576)
    assert totals(fabric, nodes[0])["requests"] >= 2 * len(FEW)


def test_nics_that_refuse_them_say_why(fabric, make_nodes):
    fabric.set("b0", dmabuf=None)
    nodes = make_nodes()
    entries = [rdma_report(node.stats())["gpu_buffers"][0] for node in nodes]
    assert entries[0]["route"] == "dmabuf" and "modprobe nvidia-peermem" in entries[1]["reason"]
    for direction in "write", "read":
        move_pieces(nodes, direction, FEW)


@pytest.mark.parametrize("end", ["first", "second"])
def test_a_released_peer_is_sent_none(fabric, make_nodes, released, end):
    fabric.set("a0", "b0", acks_early=None)
    nodes = make_nodes(**{end: {"env": released}})
    for direction in "write", "read":
        move_pieces(nodes, direction, FEW)
        move_pieces(nodes, direction, FEW, 576)
