"""`Weights` on NumPy arrays: what moves, what is refused, and what `version` says."""

import asyncio
import os
import threading
import time
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import pyxfer
from harness import KIB, MIB, PATIENCE, SETTLE, eventually, pattern
from pyxfer._threads import Daemon
from pyxfer._weights import _boxes, _receive, _route, _send


def model(seed, **shapes):
    rng = np.random.default_rng(seed)
    shapes = shapes or {"a": (64, 48), "b": (48,)}
    return {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def same(first, second):
    return first.keys() == second.keys() and all(
        np.array_equal(first[name], second[name]) for name in first
    )


@pytest.fixture
def make(make_engine, stack, monkeypatch):
    """Makes `Weights` on a new engine. They get `engine`, `state` and `to(*others)`."""
    # So that a busy machine cannot change who sends what.
    for name in "LINGER", "SILENCE", "_KNOWN_SENDERS", "_MISSING_SENDERS":
        monkeypatch.setattr(_receive, name, PATIENCE / 4)
    monkeypatch.setattr(_send, "_SURVEY", PATIENCE / 4)

    def make(state, engine=None, **arguments):
        engine = engine or make_engine(timeout=PATIENCE)
        weights = stack.enter_context(pyxfer.Weights(engine, state, **arguments))
        weights.engine, weights.state = engine, state
        weights.to = lambda *others: [engine.connect(other.engine.address) for other in others]
        return weights

    return make


def update(trainers, replicas, version):
    """Returns the bytes that each trainer rank has sent."""
    sendings = [one.send(one.to(*replicas), version=version) for one in trainers]
    for operation in [*(one.expect(version) for one in replicas), *sendings]:
        assert operation.wait()
    return [sending.stats()["bytes"] for sending in sendings]


def test_each_rank_sends_what_both_hold(make, transport):
    full = model(1, w=(10, 8))["w"]
    trainers = [
        make({"w": full[start:stop].copy()}, shards={"w": (start, full.shape)})
        for start, stop in [(0, 7), (7, 10), (10, 10)]
    ]
    replicas = [
        make({"w": np.zeros((10, 4), np.float32)}, shards={"w": ([0, start], [10, 8])})
        for start in (0, 4)
    ]
    assert replicas[0].version is None
    assert update(trainers, replicas, 7) == [7 * 8 * 4, 3 * 8 * 4, 0]
    assert np.array_equal(np.hstack([one.state["w"] for one in replicas]), full)
    assert [one.version for one in replicas] == [7, 7]


def test_senders_share_out_what_they_all_hold_even_after_one_was_late(make):
    trainers, replica = (
        [make(model(1, w=(512, 512))) for _ in range(4)],
        make(model(2, w=(512, 512))),
    )
    assert sum(update(trainers[:3], [replica], 1)) == MIB
    late = trainers[3].send(trainers[3].to(replica), 1)
    assert late.wait() and late.stats()["bytes"] == 0
    arrival = replica.expect(2)
    sendings = [one.send(one.to(replica), 2) for one in trainers]
    assert arrival.wait() and same(replica.state, trainers[0].state)
    assert [one.wait() and one.stats()["bytes"] for one in sendings] == [MIB // 4] * 4


def test_a_plan_is_made_once(make, monkeypatch):
    trainer, replica = make(model(1)), make(model(2))
    update([trainer], [replica], 1)
    monkeypatch.delattr(_boxes, "share")
    monkeypatch.delattr(_route.Route, "__init__")
    trainer.state["a"] += 1
    update([trainer], [replica], 2)
    assert same(trainer.state, replica.state)


def test_differences_are_listed_before_any_byte_moves(make):
    ours = model(1, a=(4, 4), b=(4,), c=(2,), fine=(3,)) | {"steps": np.array(3)}
    theirs = model(2, a=(4, 5), b=(4,), d=(2,), fine=(3,)) | {"steps": np.array(3, np.int32)}
    trainer, odd = make(ours), make(theirs, version=1)
    good = make({name: np.zeros_like(array) for name, array in ours.items()}, version=1)
    before, arrivals = {n: a.copy() for n, a in theirs.items()}, [odd.expect(2), good.expect(2)]
    sending = trainer.send(peers := trainer.to(good, odd), 2)
    for operation in sending, arrivals[0]:
        with pytest.raises(pyxfer.InvalidError) as refusal:
            operation.wait()
        for words in [
            "'a' has the shape (4, 4) at the sender but (4, 5) at the replica",
            "'c' is only at the sender",
            "'d' is only at the replica",
            "'steps' is int64 at the sender but int32 at the replica",
        ]:
            assert words in str(refusal.value)
        assert "fine" not in str(refusal.value)
    assert sending.lacking == peers and arrivals[1].revoke()
    assert same(theirs, before) and not any(array.any() for array in good.state.values())
    assert odd.version == good.version == 1
    with pytest.raises(pyxfer.InvalidError, match="'c' is only here"):
        trainer.fetch(trainer.to(odd)).wait()


def test_pipeline_stages_hold_only_some_names(make):
    full = model(1, a=(4,), b=(5,), c=(6,))
    trainers = [make({n: full[n] for n in names}, partial=True) for names in ("ab", "c")]
    replicas = [make({n: full[n] * 0 for n in names}, partial=True) for names in ("a", "bc")]
    assert update(trainers, replicas, 1) == [9 * 4, 6 * 4]
    assert same(replicas[0].state | replicas[1].state, full)


def test_an_update_with_a_hole_names_it_and_leaves_no_version(make, monkeypatch):
    monkeypatch.setattr(_receive, "_MISSING_SENDERS", 0)
    half = make({"a": np.ones((32, 48), np.float32)}, shards={"a": (0, (64, 48))})
    replica = make(model(2, a=(64, 48)), version=1)
    peers = half.to(replica)
    arrival, sending = replica.expect(2, timeout=4), half.send(peers, 2)
    assert sending.wait() and replica.version is None
    with pytest.raises(pyxfer.TimedOutError, match="none has all of 'a'"):
        arrival.wait()
    assert replica.version is None


@pytest.mark.parametrize("staged", [False, True])
def test_trainer_ranks_may_send_in_turn_and_replicas_still_relay(make, monkeypatch, staged):
    monkeypatch.setattr(_send, "_LINE_UP", PATIENCE)
    for name in "_KNOWN_SENDERS", "_MISSING_SENDERS":  # no other sender can come meanwhile
        monkeypatch.setattr(_receive, name, 0)
    full = np.zeros((600, 512), np.float32)
    trainers = [
        make({"w": full[:, start:stop]}, shards={"w": ((0, start), full.shape)})
        for start, stop in [(0, 100), (100, 100), (100, 512)]
    ]
    replicas = [make({"w": full.astype(np.float16)}, version=0, staged=staged) for _ in "123"]
    for version in 1, 2:
        full[:] = model(version, w=full.shape)["w"]
        arrivals, sent = [replica.expect(version) for replica in replicas], 0
        for trainer in trainers:
            assert not any(arrival.done() for arrival in arrivals)
            (sending := trainer.send(trainer.to(*replicas), version)).wait()
            sent += sending.stats()["bytes"]
            assert not sending.lacking
            if trainer is not trainers[-1]:
                assert {one.version for one in replicas} == {version - 1 if staged else None}
        assert sent == full.nbytes // 2
        for replica in replicas:
            assert (replica.commit() if staged else replica.version) == version
            assert np.array_equal(replica.state["w"], full.astype(np.float16))
        monkeypatch.setattr(_boxes, "share", None)  # the plans are kept


def test_a_follower_whose_senders_came_in_another_order_does_not_mix_up_their_parts(
    make, monkeypatch
):
    async def push_late(*arguments, push=_send._Delivery._push):
        await asyncio.sleep(SETTLE)  # so that the head lacks what the follower would read
        await push(*arguments)

    monkeypatch.setattr(_send._Delivery, "_push", push_late)
    monkeypatch.setattr(_send, "_LINE_UP", PATIENCE)
    for name in "_UNKNOWN_SENDERS", "_MISSING_SENDERS":
        monkeypatch.setattr(_receive, name, 0)
    full = model(1, w=(64, 64))["w"]
    halves = [make({"w": full[at : at + 32]}, shards={"w": (at, full.shape)}) for at in (0, 32)]
    head, follower, *others = replicas = [make(model(2, w=(64, 64))) for _ in range(4)]
    arrivals = [replica.expect(1) for replica in replicas]
    for half, peers in [
        (halves[0], [head, others[0]]),
        (halves[1], [head, follower]),
        (halves[1], others),
        (halves[0], [follower, others[1]]),
    ]:
        assert half.send(half.to(*peers), 1).wait()
    assert all(arrival.wait() for arrival in arrivals)
    assert all(np.array_equal(replica.state["w"], full) for replica in replicas)


def test_a_replica_is_free_as_soon_as_its_sender_has_ended(make, monkeypatch):
    def end_late(work, end=_receive.Receive.end):
        time.sleep(SETTLE)
        end(work)

    monkeypatch.setattr(_receive.Receive, "end", end_late)
    trainer, replica = make(model(1)), make(model(2), staged=True)
    replica.expect(1)
    assert trainer.send(trainer.to(replica), 1).wait() and replica.commit() == 1


def test_only_updates_that_fail_count_as_failures(make, caplog):
    def failures():
        return [one.engine.stats()["counters"]["failures"] for one in (trainer, replica)]

    trainer, replica = make(model(1)), make(model(2))
    update([trainer], [replica], 1)
    assert replica.expect(2).revoke() and trainer.send(trainer.to(replica), 2).cancel()
    assert failures() == [0, 0]
    arrival = replica.expect(2)
    with pytest.raises(pyxfer.TimedOutError, match="to expect version 3, but it expects 2"):
        trainer.send(trainer.to(replica), 3, timeout=2).wait()
    assert arrival.revoke()
    with pytest.raises(pyxfer.TimedOutError):
        replica.expect(2, timeout=0.01).wait()
    assert failures() == [1, 1]
    eventually(lambda: "an update of weights: timed out on version 2" in caplog.text)


def test_many_updates_leave_nothing_behind(make):
    def resources():
        eventually(lambda: not any(one.name == "pyxfer-weights" for one in threading.enumerate()))
        reports = [one.engine.stats() for one in (trainer, replica)]
        counts = [len(report[key]) for report in reports for key in ("regions", "grants")]
        return *counts, len(os.listdir("/proc/self/fd"))

    def run(versions):
        for version in versions:
            arrival = replica.expect(version)
            assert trainer.send(peers, version).wait() and arrival.wait()
            assert replica.commit() == version and replica.expect(0).revoke()

    trainer, replica = make(model(1)), make(model(2), staged=True)
    peers = trainer.to(replica)
    run(range(1, 4))
    before = resources()
    run(range(4, 50))
    assert all(now <= then for now, then in zip(resources(), before, strict=True))


def test_tied_tensors_move_once_and_must_be_equal_at_the_sender(make):
    ours, theirs = np.arange(256.0), np.zeros(256)
    replica = make({"embed": theirs, "head": theirs})
    assert update([make({"embed": ours, "head": ours})], [replica], 1) == [ours.nbytes]
    assert update([make({"embed": ours + 1})], [replica], 2) == [ours.nbytes]
    untied = make({"embed": ours + 2, "head": ours + 2})
    update([untied], [replica], 3)
    untied.state["head"][5] = -1
    with pytest.raises(pyxfer.InvalidError, match="'embed' and 'head' are tied at the replica"):
        untied.send(untied.to(replica), 4).wait()
    assert replica.version == 3 and np.array_equal(theirs, ours + 2)


def test_a_fused_tensor_may_be_named_beside_its_parts(make):
    def fused(array):
        return {"qkv": array, "q": array[:, :8], "kv": array[:, 8:]}

    ours = model(1, w=(512, 64))["w"]
    replica = make(fused(np.zeros_like(ours)))
    update([make(fused(ours)), make(fused(ours))], [replica], 1)
    assert np.array_equal(replica.state["qkv"], ours)


@pytest.mark.parametrize(("dtype", "most"), [(ml_dtypes.bfloat16, 4 * MIB), (np.float32, 0)])
def test_only_casting_takes_memory_and_no_more_than_the_buffer(make, dtype, most):
    trainer = make(model(1, w=(2048, 4096)), buffer=4 * MIB)
    replica = make({"w": np.zeros((2048, 4096), dtype)})
    tracemalloc.start()
    try:
        update([trainer], [replica], 1)
        assert tracemalloc.get_traced_memory()[1] < most + MIB
    finally:
        tracemalloc.stop()
    assert np.array_equal(replica.state["w"], trainer.state["w"].astype(dtype))


def test_a_staged_version_is_served_only_after_commit(make):
    trainer, replica = make(model(1)), make(model(2), version=1, staged=True)
    with pytest.raises(pyxfer.InvalidError, match="no version is staged"):
        replica.commit()
    update([trainer], [replica], 2)
    assert replica.version == 1 and same(replica.state, model(2))
    newcomer = make(model(3))
    assert newcomer.fetch(newcomer.to(replica)).wait() and same(newcomer.state, model(2))
    assert replica.commit() == replica.version == 2 and same(replica.state, model(1))
    with pytest.raises(pyxfer.InvalidError, match="no version is staged"):
        replica.commit()

    arrival = newcomer.expect(2, staged=True)
    assert trainer.send(trainer.to(newcomer), 2).wait() and arrival.wait()
    assert newcomer.version == 1 and newcomer.commit() == 2 and same(newcomer.state, model(1))


def test_replicas_relay_so_the_trainer_sends_once(make, transport, caplog, monkeypatch):
    trainer, replicas = (
        make(model(1, w=(1024, 1024))),
        [make(model(2, w=(1024, 1024))) for _ in "12345"],
    )
    monkeypatch.setattr(_send, "_LINE_UP", PATIENCE)
    arrivals = [replica.expect(1) for replica in replicas]
    sending = trainer.send(trainer.to(*replicas), 1)
    assert sending.wait() and sending.stats()["bytes"] == 4 * MIB and sending.lacking == []
    for arrival, replica in zip(arrivals, replicas, strict=True):
        assert arrival.wait() and same(replica.state, trainer.state)
        assert replica.engine.stats()["counters"]["bytes_sent"] < 5 * MIB
    assert not any(one.engine.stats()["counters"]["errors"] for one in [trainer, *replicas])
    assert not caplog.records


def test_a_replica_that_expects_late_holds_up_no_other(make):
    trainer, late, early = make(model(1)), make(model(2)), make(model(3))
    sending = trainer.send(peers := trainer.to(late, early), 1)
    assert early.expect(1).wait() and not sending.wait(SETTLE) and sending.lacking == peers[:1]
    early.state["a"][:] = 0  # which nobody reads any more
    assert late.expect(1).wait() and sending.wait() and same(late.state, trainer.state)


def test_sending_again_reaches_only_those_that_lack_it(make):
    trainer, first, second = make(model(1)), make(model(2)), make(model(3))
    peers = trainer.to(first, second)
    arrival, sending = first.expect(1), trainer.send(peers, 1, timeout=5)
    with pytest.raises(pyxfer.TimedOutError, match="it to expect version 1") as failure:
        sending.wait()
    assert second.engine.name in str(failure.value) and first.engine.name not in str(failure.value)
    assert arrival.wait() and sending.lacking == peers[1:]
    arrival = second.expect(1)
    assert trainer.send(peers, 1).wait() and arrival.wait() and same(second.state, trainer.state)


def test_an_older_version_can_be_sent_again(make):
    trainer, replica = make(model(1)), make(model(2))
    for version in 1, 2, 1:
        trainer.state["b"][:] = version
        sending = trainer.send(trainer.to(replica), version)
        assert not sending.wait(SETTLE) and replica.expect(version).wait() and sending.wait()
        assert replica.version == version and same(trainer.state, replica.state)


def test_a_replica_may_close_as_soon_as_it_has_the_version(make):
    trainer, replicas = make(model(1)), [make(model(2)) for _ in range(3)]
    arrivals = {replica.expect(1): replica for replica in replicas}
    sending = trainer.send(trainer.to(*replicas), 1)
    for arrival, replica in arrivals.items():
        assert pyxfer.wait_any([arrival]) is arrival and arrival.wait(0)
        replica.engine.close()
    assert sending.wait() and all(same(replica.state, trainer.state) for replica in replicas)


def test_it_shares_an_engine_and_leaves_notifications_alone(make, engine, target):
    pool = np.zeros((2, 4, 16, 2, 8), np.float16)
    cache = pyxfer.KVCache(target, pool)
    target.register(np.zeros(8), "weights")
    names = "weights", "draft"
    trainers = [make(model(seed), engine, name=name) for seed, name in enumerate(names)]
    replicas = [make(model(9), target, name=name) for name in names]
    target.register(replicas[0].state["a"], "also here")
    peer = engine.connect(target.address)
    peer.notify(b"before").wait()
    operations = [target.expect(1), cache.expect("1"), *(one.expect(1) for one in replicas)]
    operations += [one.send([peer], 1) for one in trainers]
    assert all(operation.wait() for operation in operations[2:])
    assert not any(operation.done() for operation in operations[:2])
    assert all(
        same(ours.state, theirs.state) for ours, theirs in zip(trainers, replicas, strict=True)
    )
    assert target.next_notification(0).data == b"before"
    assert target.next_notification(0) is None and engine.next_notification(0) is None
    with pytest.raises(pyxfer.ExistsError, match="Weights named 'draft'"):
        pyxfer.Weights(target, model(1), name="draft")


def test_updates_can_be_awaited_and_cancelled(make):
    trainer, replica = make(model(1)), make(model(2))

    async def main():
        await asyncio.gather(replica.expect(1), trainer.send(trainer.to(replica), 1))
        for operation in replica.expect(2), trainer.send(trainer.to(replica), 3):
            with pytest.raises(asyncio.TimeoutError):
                await asyncio.wait_for(operation, 0.05)
            assert isinstance(operation.exception(), pyxfer.RevokedError | pyxfer.CancelledError)
        async with replica.expect(4) as arrival:
            pass
        assert arrival.stats()["status"] == "revoked"

    asyncio.run(main())
    assert replica.version == 1 and same(trainer.state, replica.state)


def test_a_sender_that_gives_up_fails_the_arrival(make):
    half = make({"a": np.ones((32, 48), np.float32)}, shards={"a": (0, (64, 48))})
    replica = make(model(2, a=(64, 48)), version=1)
    arrival, sending = replica.expect(2), half.send(half.to(replica), 2)
    eventually(lambda: "none has all" in arrival._work.waits_for)
    assert sending.cancel()
    with pytest.raises(pyxfer.SenderFailedError, match=half.engine.name):
        arrival.wait()
    assert replica.version == 1


def test_an_interrupted_call_is_undone(make, monkeypatch):
    def interrupted(thread, target, start=Daemon.start):
        if has_started:
            start(thread, target)
        raise KeyboardInterrupt

    trainer, replica = make(model(1)), make(model(2))
    for has_started in False, True:  # noqa: B007
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Daemon, "start", interrupted)
            replica.expect(1)
    update([trainer], [replica], 1)
    assert same(trainer.state, replica.state)


@pytest.mark.parametrize("what", ["weights", "engine"])
def test_closing_ends_updates_and_leaves_nothing(make, what):
    trainer, replica = make(model(1)), make(model(2), staged=True)
    update([trainer], [replica], 1)
    arrival, sending = replica.expect(2), trainer.send(trainer.to(replica), 3)
    with pytest.raises(pyxfer.BusyError):
        replica.expect(3)
    eventually(lambda: "expects 2" in sending._work.deliveries[0]._waits_for)  # it has seen them
    (replica if what == "weights" else replica.engine).close()
    assert isinstance(arrival.exception(), pyxfer.RevokedError | pyxfer.ClosedError)
    with pytest.raises(pyxfer.Error):
        sending.wait()
    with pytest.raises(pyxfer.ClosedError):
        replica.expect(4)
    trainer.close()
    assert trainer.engine.stats()["regions"] == []
    eventually(lambda: not any(one.name == "pyxfer-weights" for one in threading.enumerate()))


def test_fetch_reads_from_all_that_have_the_highest_version(make, transport):
    shape, full = {"w": (1024, 512)}, model(1, w=(1024, 512))["w"]
    halves = [
        make({"w": full[:, at : at + 256].copy()}, shards={"w": ((0, at), full.shape)}, version=5)
        for at in (0, 256)
    ]
    sources = [make(model(1, **shape), version=5), *halves, make(model(2, **shape), version=4)]
    lone = make({"w": full[:9] * 0}, shards={"w": (0, full.shape)}, version=6)
    newcomer = make({"w": np.zeros((1024, 512), np.float64)})
    fetching = newcomer.fetch(newcomer.to(*sources, lone))
    assert fetching.wait() and fetching.stats()["bytes"] == full.nbytes
    assert newcomer.version == 5 and np.array_equal(newcomer.state["w"], full)

    def have_sent():  # one-sided reads are counted late
        return [one.engine.stats()["counters"]["bytes_sent"] > 256 * KIB for one in sources]

    eventually(lambda: have_sent() == [True, True, True, False])


def test_fetch_waits_for_an_update_but_not_for_peers_that_have_nothing(make, target):
    trainer, replica, newcomer = make(model(1)), make(model(2)), make(model(3))
    with pytest.raises(pyxfer.NotFoundError, match="has no version"):
        newcomer.fetch(newcomer.to(replica)).wait()
    with pytest.raises(pyxfer.NotFoundError, match="no Weights named 'weights'"):
        newcomer.fetch(newcomer.engine.connect(target.address)).wait()
    arrival, fetching = replica.expect(1), newcomer.fetch(newcomer.to(replica))
    assert not fetching.wait(SETTLE) and trainer.send(trainer.to(replica), 1).wait()
    assert arrival.wait() and fetching.wait() and same(newcomer.state, trainer.state)


@pytest.mark.parametrize(
    ("state", "arguments", "words"),
    [
        ({}, {}, "empty"),
        (np.zeros(3), {}, "state_dict must be a dict"),
        ({1: np.zeros(3)}, {}, "must be str"),
        ({"a": 3}, {}, "'a': a int holds no memory"),
        ({"a": np.zeros(3)}, {"shards": {"b": (0, 3)}}, "lacks: 'b'"),
        (
            {"a": np.zeros(3)},
            {"shards": {"a": (2, [4])}},
            r"'a'.* at \(2,\) does not fit in \(4,\)",
        ),
        ({"a": np.zeros(3)}, {"shards": {"a": ((0, 0), (3, 3))}}, "does not fit"),
        ({"a": np.zeros(3)}, {"shards": {"a": (-1, [4])}}, "offset is -1"),
        ({"a": np.zeros(3)}, {"shards": {"a": 5}}, r"must be \(offset, full_shape\)"),
        ({"a": np.zeros(3)}, {"buffer": 1}, "at least 256"),
        ({"a": np.zeros(3)}, {"version": "7"}, "must be an integer"),
    ],
)
def test_bad_descriptions_are_refused_and_leave_nothing(engine, state, arguments, words):
    with pytest.raises(pyxfer.InvalidError, match=words):
        pyxfer.Weights(engine, state, **arguments)
    assert engine.stats()["regions"] == []


def test_memory_that_cannot_be_written_can_only_be_sent(make):
    frozen = {"a": np.frombuffer(pattern(64, 1).tobytes(), np.uint8), "n": np.int64(5)}
    state = frozen | {"b": np.broadcast_to(np.arange(3.0), (2, 3))}
    trainer, replica = make(state), make({name: np.zeros_like(one) for name, one in state.items()})
    update([trainer], [replica], 1)
    assert same(state, replica.state)
    with pytest.raises(pyxfer.DeniedError, match="'a' is read-only"):
        trainer.expect(2)
    repeated = np.lib.stride_tricks.as_strided(np.zeros(3), (2, 3), (0, 8))
    with pytest.raises(pyxfer.InvalidError, match="'b' is broadcast"):
        make({"b": repeated}).expect(2)
    for peers in ["127.0.0.1:1"], replica.to(trainer):
        with pytest.raises(pyxfer.InvalidError, match="connect"):
            trainer.send(peers, 2)
