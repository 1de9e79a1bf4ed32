"""Queue pairs are slow to make and pin memory, so only those are made that are needed."""

import errno
import time

import numpy as np
import pytest

import pyxfer
from harness import KIB, MIB, SETTLE, Node, eventually, pattern
from rdma.pairs import rdma_report

FOR_EVER = 600_000


def made(fabric, end="a"):
    return sum(len(fabric.log(nic, "create_qp")) for nic in fabric.nics if nic.startswith(end))


def start_over(pair, rails):
    pair.wait_until_up(rails)
    pair.peer.disconnect()
    for engine in pair.initiator, pair.target:
        eventually(lambda: not rdma_report(engine.stats())["queue_pairs"])  # noqa: B023


def test_neither_connecting_nor_pinging_makes_a_queue_pair(make_mesh, make_engine):
    fabric = make_mesh(2)
    engines = [make_engine(devices=end, transports="rdma,tcp") for end in "ab"]
    for engine in engines:
        engine.register(bytearray(64), "pool")
    peer = engines[0].connect(engines[1].address)
    peer.ping().wait()
    time.sleep(SETTLE)
    assert (made(fabric), peer.transport) == (0, "rdma")


@pytest.mark.parametrize("nic", ["a1", "b1"])
def test_making_a_queue_pair_holds_up_no_worker(make_mesh, make_pair, nic):
    fabric, pair = make_mesh(2), make_pair(MIB, workers=1)
    start_over(pair, 2)
    fabric.set(nic, firmware_ms=FOR_EVER)
    try:
        pair.move()
        eventually(lambda: fabric.log(nic, "firmware"))
        pair.move()
    finally:
        fabric.set(nic, firmware_ms=None)


@pytest.mark.parametrize("nic", ["a1", "b1"])
def test_destroying_one_holds_up_the_retry_and_no_worker(make_mesh, make_pair, nic):
    fabric, pair = make_mesh(2), make_pair(workers=1)
    pair.wait_until_up(2)
    fabric.set(nic, stop_ms=FOR_EVER)
    fabric.set("b1", cut=1)
    try:
        stuck = pair.peer.write(pair.local, pair.remote, MIB, MIB, 3 * MIB)
        eventually(lambda: fabric.log(nic, "stopping"))
        pair.peer.read(pair.local, pair.remote, 0, 0, MIB).wait()
        assert not pyxfer.wait_any([stuck], timeout=SETTLE)
    finally:
        fabric.set(nic, stop_ms=None)
    assert stuck.wait() and stuck.stats()["retries"]


@pytest.mark.parametrize("end", "ab")
def test_slow_firmware_does_not_look_like_a_dead_pair(make_mesh, make_pair, end):
    fabric = make_mesh(4)
    pair = make_pair(MIB, transports="rdma,tcp")
    start_over(pair, 4)
    before = made(fabric)
    fabric.set(*(f"{end}{i}" for i in range(4)), firmware_ms=250)
    assert pair.move()["transports"] == ["rdma"]
    pair.wait_until_up(4)
    assert made(fabric) - before == 4
    fabric.set(*fabric.nics, firmware_ms=None)


@pytest.fixture
def make_crowd(make_engine):
    """One engine's peers and their arrays, each with a session of its own to one target."""

    def make(count, nbytes, **settings):
        hub = make_engine(devices="a", transports="rdma", **settings)
        target = make_engine(devices="b", transports="rdma", **settings)
        theirs = np.zeros((count, nbytes), np.uint8)
        target.register(theirs, "pool")
        return hub, [hub.connect(target.address) for _ in range(count)], theirs

    return make


def test_the_probes_of_a_whole_engine_are_bounded(make_mesh, make_crowd):
    fabric = make_mesh(2)
    hub, peers, theirs = make_crowd(50, 64)
    local = hub.register(np.ones(64, np.uint8))
    fabric.set("b0", "b1", firmware_ms=FOR_EVER)
    try:
        writes = [p.write(local, p.region("pool"), 0, 64 * i, 64) for i, p in enumerate(peers)]
        eventually(lambda: made(fabric) >= 64)
        time.sleep(SETTLE)
        assert made(fabric) == 64
    finally:
        fabric.set("b0", "b1", firmware_ms=None)
    assert all(write.wait() for write in writes) and theirs.all()


def test_with_many_peers_each_pins_little(make_mesh, make_crowd):
    fabric, nbytes = make_mesh(), 200 * KIB
    hub, peers, theirs = make_crowd(110, nbytes)
    ours = np.zeros(nbytes, np.uint8)
    local, pinned = hub.register(ours), []
    for peer in peers:
        peer.write(local, peer.region("pool"), 0, 0, 1).wait()
        pinned.append(peer is peers[-11] and fabric.pinned("a0"))
    assert fabric.pinned("a0") - max(pinned) < 10 * 96 * KIB
    remote, start = peers[-1].region("pool"), 109 * nbytes
    for seed, length in enumerate([100, 1025]):  # through the small ring, and past the short queue
        offsets = np.arange(nbytes // (length + 1)) * (length + 1)
        ours[:] = sent = pattern(nbytes, seed)
        peers[-1].write(local, remote, offsets, offsets + start, length).wait()
        ours[:] = 0
        peers[-1].read(local, remote, offsets, offsets + start, length).wait()
        moved = (offsets[:, None] + np.arange(length)).ravel()
        assert np.array_equal(theirs[-1][moved], sent[moved])
        assert np.array_equal(ours[moved], sent[moved])


def test_separate_rails_are_probed_once_and_again_only_while_transfers_come(
    host, make_fabric, make_pair
):
    """The pair nearest to the memory is on two different rails."""
    for name in (f"{end}{i}" for end in "ab" for i in range(4)):
        host.nic(name, gids={3: f"10.{name[1]}.0.{1 + (name[0] == 'b')}"})
    fabric = make_fabric(host)
    crossings = [(f"a{i}", f"b{k}") for i in range(4) for k in range(4) if i != k]
    for nics in crossings:
        fabric.separate(*nics, resolve_ms=20)
    rows = (f'"cpu:{n}": [["a0", "b2"], {["a1", "a2", "a3", "b0", "b1", "b3"]}]' for n in range(8))
    pair = make_pair(4 * KIB, nic_matrix="{" + ", ".join(rows).replace("'", '"') + "}")
    pair.move()
    eventually(lambda: not pair.rails("probing") and not time.sleep(SETTLE))
    first = made(fabric)
    time.sleep(2.5)
    assert made(fabric) == first <= 10
    fabric.separate("a0", "b2", resolve_ms=0)
    eventually(lambda: pair.move() and ("a0", "b2") in pair.rails("up"))


@pytest.mark.parametrize(
    ("fault", "settled"), [({"switch_mtu": 1400}, "MTU 1024"), (None, "GID 1 (fe80::1)")]
)
def test_a_worse_choice_is_not_kept_once_a_better_one_works(make_mesh, make_pair, fault, settled):
    fabric = make_mesh(**fault or {})
    if not fault:
        fabric.separate("a0", "b0", indexes=[3])
    pair = make_pair(MIB)
    pair.move()
    assert settled in pair.rails()["a0", "b0"]["detail"]
    fabric.set("a0", "b0", switch_mtu=None)
    fabric.join("a0", "b0")

    def is_best():
        assert pair.move()["retries"] == 0
        return (
            pair.rails()["a0", "b0"]["detail"] == "GID 3 (10.0.0.1) to GID 3 (10.0.0.2), MTU 4096"
        )

    eventually(is_best)


@pytest.mark.parametrize("access", ["read-write", "write"])
@pytest.mark.parametrize("length", [1, 3 * MIB])
def test_a_write_that_succeeds_is_in_memory(make_mesh, make_engine, access, length):
    make_mesh(acks_early=1)
    initiator, target = (make_engine(devices=end, transports="rdma") for end in "ab")
    theirs = np.zeros(length, np.uint8)
    target.register(theirs, "pool", access=access)
    peer = initiator.connect(target.address)
    peer.write(initiator.register(np.ones(length, np.uint8)), peer.region("pool")).wait()
    assert theirs.all()


@pytest.mark.parametrize(("access", "early"), [("read-write", 1), ("write", 0)])
def test_the_same_at_a_released_target(make_mesh, make_engine, stack, released, access, early):
    """It gives nothing to read for a region that may only be written: that read is empty."""
    fabric = make_mesh(acks_early=early)
    node = Node(env=fabric.environment(released), devices="b", transports="rdma")
    stack.enter_context(node).register("pool", 2 * MIB, access=access)
    with make_engine(devices="a", transports="rdma") as engine:
        peer = engine.connect(node.address)
        peer.write(engine.register(np.ones(2 * MIB, np.uint8)), peer.region("pool")).wait()
        assert node.memory("pool").all()
    assert fabric.posted("a0")["reads"] == fabric.posted("a0")["writes"] > 0


def test_a_released_writer_skips_what_the_keys_have_gained(make_mesh, make_engine, stack, released):
    """Those of a region that may only be written end with a trailer."""
    fabric = make_mesh(2)
    node = stack.enter_context(
        Node(env=fabric.environment(released), devices="a", transports="rdma")
    )
    node.register("pool", 2 * MIB, seed=1)
    target, theirs = make_engine(devices="b", transports="rdma"), np.zeros(2 * MIB, np.uint8)
    target.register(theirs, "pool", access="write")
    node.connect(target.address)
    node.call(lambda here: here.peer.write(here.regions["pool"], here.peer.region("pool")).wait())
    assert np.array_equal(theirs, pattern(2 * MIB, 1))
    node.call(lambda here: here.engine.close())
    assert sum(c["bytes"] for n in ("a0", "a1") for c in fabric.log(n, "destroy_qp")) == 2 * MIB


def test_running_out_of_descriptors_names_the_limit(make_mesh, make_pair):
    make_mesh().set("a0", fail_create_comp_channel=errno.EMFILE)
    with pytest.raises(pyxfer.NoPathError, match="raise `ulimit -n`"):
        make_pair(KIB).move()


@pytest.mark.parametrize("nic", ["a0", "b0"])
def test_a_nic_is_opened_again_after_it_has_failed(make_mesh, make_pair, nic, caplog):
    fabric = make_mesh(max_mr_size=MIB)
    pair = make_pair(transports="rdma,tcp")
    pair.move()
    for resets in 1, 2:
        fabric.set(nic, fail_open_device=5)
        fabric.reset(nic)
        eventually(lambda: len(fabric.log(nic, "close")) == resets)  # noqa: B023
        assert "tcp" in pair.move()["transports"]
        fabric.set(nic, fail_open_device=None)
        eventually(lambda: pair.move()["transports"] == ["rdma"])
        assert pair.move("read")["retries"] == pair.move()["retries"] == 0
    # Another region at the same address has keys of its own.
    pair.region.unregister()
    pair.target.register(pair.theirs, "pool")
    pair.remote = pair.peer.region("pool")
    assert pair.move()["retries"] == 0
    pair.close()
    assert fabric.posted("a0")["ring_bytes"] < MIB
    assert f"{nic} is open again" in caplog.text


def test_an_engine_closes_while_a_nic_stays_failed(make_mesh, make_pair):
    fabric, pair = make_mesh(), make_pair(transports="rdma,tcp")
    pair.move()
    fabric.set("a0", fail_open_device=5)
    fabric.reset("a0")
    eventually(lambda: fabric.log("a0", "close"))
    pair.initiator.register(np.zeros(KIB)).unregister()
    assert "tcp" in pair.move()["transports"]
    pair.close()
    assert not fabric.is_held("a0")
