"""`Weights` while ranks die, freeze or change under a reader."""

import asyncio
import threading
import time

import numpy as np
import pytest

import pyxfer
from harness import MIB, PATIENCE, SETTLE, eventually, pattern
from pyxfer._weights import _receive, _send
from pyxfer._weights._route import Mover

SIZE = 8 * MIB


def open_weights(here, seed, **arguments):
    here.array = pattern(SIZE, seed)
    here.weights = pyxfer.Weights(here.engine, {"w": here.array}, **arguments)
    return here.array.ctypes.data


def stall(here, after):
    """Hold back all chunks but the first few that this rank moves, until `here.gate` is set."""

    async def move(mover, *arguments, move=Mover.move):
        here.started += 1
        if here.started > after:
            while not here.gate.is_set():
                await asyncio.sleep(0.005)
        await move(mover, *arguments)
        here.moved += 1

    here.gate, here.started, here.moved, Mover.move = threading.Event(), 0, 0, move


def stop_before(here, last):
    """Stop the whole update just before it reads that chunk, until `here.gate` is set."""

    async def move(mover, chunk, move=Mover.move):
        if chunk == last:
            await asyncio.sleep(SETTLE)  # for the chunks before it
            here.is_waiting = True
            here.gate.wait()
        await move(mover, chunk)

    here.gate, here.is_waiting, Mover.move = threading.Event(), False, move


def be_patient(here, module, *names):
    """So that a busy machine cannot change who reads from whom."""
    vars(module).update(dict.fromkeys(names, PATIENCE))


def expect(here, version):
    here.operation = here.weights.expect(version)


def send(here, addresses, version):
    here.operation = here.weights.send([here.engine.connect(one) for one in addresses], version)


def fetch(here, addresses):
    here.operation = here.weights.fetch([here.engine.connect(one) for one in addresses])


def finish(here):
    return here.operation.wait() and here.weights.version


@pytest.fixture
def make(make_node):
    def make(seed, **arguments):
        node = make_node(timeout=PATIENCE, peer_timeout=5)
        at = node.call(open_weights, seed, **arguments)
        node.holds = lambda seed: np.array_equal(node.peek(at, SIZE), pattern(SIZE, seed))
        node.bytes = lambda: node.peek(at, SIZE)
        return node

    return make


def start_half_way(trainer, replicas, version):
    """Every replica has some of the version, and the trainer holds the rest back."""
    trainer.call(stall, 20)
    trainer.call(be_patient, _send, "_SURVEY", "_LINE_UP")
    for replica in replicas:
        replica.call(expect, version)
    trainer.call(send, [replica.address for replica in replicas], version)
    eventually(lambda: trainer.call(lambda here: here.moved) == 20)
    eventually(lambda: replicas[-1].call(lambda here: here.operation.stats()["bytes"]) > 2 * MIB)


@pytest.mark.parametrize(
    ("fault", "victim"), [("kill", 0), ("kill", 1), ("freeze", 0), ("freeze", 1)]
)
def test_a_replica_that_fails_in_a_pipeline_is_passed_over_and_named(make, fault, victim):
    trainer, replicas = make(1), [make(2) for _ in range(4)]
    start_half_way(trainer, replicas, 7)
    getattr(lost := replicas.pop(victim), fault)()
    trainer.call(lambda here: here.gate.set())
    for replica in replicas:
        assert replica.call(finish) == 7 and replica.holds(1)
    with pytest.raises(
        (pyxfer.PeerLostError, pyxfer.TimedOutError, pyxfer.RefusedError)
    ) as failure:
        trainer.call(finish)
    assert f"1 of 4 peers. {lost.name!r}" in str(failure.value)
    assert trainer.call(lambda here: [one.name for one in here.operation.lacking]) == [lost.name]
    assert trainer.call(lambda here: here.operation.stats()["bytes"]) < 2 * SIZE
    if fault == "freeze":
        lost.thaw()
        with pytest.raises(pyxfer.Error):
            lost.call(finish)
        assert lost.call(lambda here: here.weights.version) is None


def test_a_replica_that_was_frozen_before_is_left_out(make):
    trainer, replicas = make(1), [make(2) for _ in range(2)]
    for replica in replicas:
        replica.call(expect, 7)
    replicas[0].freeze()

    def send_to_frozen(here, addresses):
        here.operation = here.weights.send(
            [here.engine.connect(a, wait=False) for a in addresses], 7
        )

    trainer.call(send_to_frozen, [replica.address for replica in replicas])
    assert replicas[1].call(finish) == 7 and replicas[1].holds(1)
    with pytest.raises(pyxfer.Error, match=f"1 of 2 peers. '{replicas[0].address}':"):
        trainer.call(finish)


@pytest.mark.parametrize("staged", [False, True])
def test_a_trainer_that_dies_leaves_no_version_unless_the_update_was_staged(make, staged):
    trainer, replicas = make(1), [make(2, version=6, staged=staged) for _ in range(2)]
    start_half_way(trainer, replicas, 7)
    wanted = 6 if staged else None
    assert replicas[1].call(lambda here: here.weights.version) == wanted
    trainer.kill()
    for replica in replicas:
        with pytest.raises(pyxfer.PeerLostError, match=trainer.name):
            replica.call(finish)
        assert replica.call(lambda here: here.weights.version) == wanted
        assert replica.holds(2) == staged
        with pytest.raises(pyxfer.InvalidError, match="no version is staged"):
            replica.call(lambda here: here.weights.commit())
        replica.call(expect, 7)
    (successor := make(3)).call(send, [replica.address for replica in replicas], 7)
    for replica in replicas:
        replica.call(lambda here: here.operation.wait() and staged and here.weights.commit())
        assert replica.call(finish) == 7 and replica.holds(3)
    successor.call(finish)


@pytest.mark.parametrize("victim", [0, 1], ids=["the head", "a follower"])
def test_nothing_is_written_after_a_revoke(make, transport, victim):
    trainer, replicas = make(1), [make(2) for _ in range(2)]
    start_half_way(trainer, replicas, 7)
    revoked = replicas.pop(victim)
    trainer.freeze()
    assert revoked.call(lambda here: here.operation.revoke())
    revoked.call(lambda here: here.array.fill(0))
    trainer.thaw()
    trainer.call(lambda here: here.gate.set())
    assert replicas[0].call(finish) == 7 and replicas[0].holds(1)
    with pytest.raises(pyxfer.RevokedError, match=f"1 of 2 peers. '{revoked.name}'"):
        trainer.call(finish)
    assert not revoked.bytes().any() and revoked.call(lambda here: here.weights.version) is None


def test_a_follower_keeps_nothing_that_it_read_after_its_source_had_moved_on(make):
    trainer, head, follower = make(1), make(2), make(2)
    follower.call(stop_before, 63)
    trainer.call(be_patient, _send, "_SURVEY", "_LINE_UP")
    head.call(be_patient, _receive, "LINGER")
    for replica in head, follower:
        replica.call(expect, 7)
    trainer.call(send, [head.address, follower.address], 7)
    eventually(lambda: follower.call(lambda here: here.is_waiting))
    assert not head.call(lambda here: here.operation.done() or here.operation.revoke())
    assert head.call(finish) == 7
    head.call(lambda here: here.array.fill(0))
    follower.call(lambda here: here.gate.set())
    assert follower.call(finish) == 7 and follower.holds(1)


@pytest.mark.parametrize("fault", ["kill", "freeze"])
def test_fetch_goes_on_with_the_other_replicas(make, fault):
    sources, newcomer = [make(1, version=6) for _ in range(2)], make(2)
    newcomer.call(stall, 2)
    newcomer.call(fetch, [source.address for source in sources])
    eventually(lambda: newcomer.call(lambda here: here.moved == 2 and here.started > 4))
    getattr(sources[1], fault)()
    newcomer.call(lambda here: here.gate.set())
    assert newcomer.call(finish) == 6 and newcomer.holds(1)


@pytest.mark.parametrize("updated", [1, 2])
def test_fetch_never_mixes_two_versions(make, updated):
    trainer, sources, newcomer = make(3), [make(1, version=6) for _ in range(2)], make(2)
    newcomer.call(stop_before, 7)
    newcomer.call(fetch, [source.address for source in sources])
    eventually(lambda: newcomer.call(lambda here: here.is_waiting))
    for source in sources[-updated:]:
        source.call(expect, 7)
    trainer.call(send, [source.address for source in sources[-updated:]], 7)
    trainer.call(finish)
    assert not newcomer.call(lambda here: here.operation.wait(SETTLE))
    newcomer.call(lambda here: here.gate.set())
    assert newcomer.holds({6: 1, 7: 3}[newcomer.call(finish)])


def test_ranks_that_run_at_their_own_pace_never_see_a_torn_version(make_node):
    """Two senders, three replicas and a newcomer that fetches all the while."""
    versions = range(1, 16)

    def describe(here, number):
        here.rng, rows = np.random.default_rng(number), 256 if number < 2 else 512
        here.state = {"w": np.zeros((rows, 1024), np.int32), "step": np.zeros((), np.int64)}
        shards = {"w": (256 * (number == 1), (512, 1024))}
        here.weights = pyxfer.Weights(here.engine, here.state, shards=shards, version=0)

    def check(here):
        assert all((one == here.weights.version).all() for one in here.state.values())

    def train(here, addresses):
        peers = [here.engine.connect(address) for address in addresses]
        for version in versions:
            for array in here.state.values():
                array[...] = version
            time.sleep(here.rng.exponential(0.01))
            here.weights.send(peers, version).wait()

    def serve(here, staged):
        for version in versions:
            time.sleep(here.rng.exponential(0.02))
            here.weights.expect(version, staged=staged).wait()
            assert (here.weights.commit() if staged else here.weights.version) == version
            check(here)

    def keep_fetching(here, addresses):
        peers = [here.engine.connect(address) for address in addresses]
        while here.weights.version != versions[-1]:
            here.weights.fetch(peers).wait()
            check(here)

    nodes = [make_node(timeout=PATIENCE) for _ in range(6)]
    for number, node in enumerate(nodes):
        node.call(describe, number)
    addresses = [node.address for node in nodes[2:5]]
    for node in nodes[:2]:
        node.start(train, addresses)
    for number, node in enumerate(nodes[2:5]):
        node.start(serve, number == 1)
    nodes[5].start(keep_fetching, addresses)
    for node in nodes:
        node.result()
