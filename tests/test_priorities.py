"""Urgent and small transfers do not queue behind others, and those are not starved."""

import numpy as np
import pytest

import pyxfer
from harness import KIB, MIB, eventually, flood, pattern
from pyxfer import _submit
from pyxfer._native import lib
from rdma.links import Links

HIGH, LOW = lib.PYXFER_HIGH_PRIORITY, lib.PYXFER_LOW_PRIORITY


@pytest.fixture
def calls(engine, target):
    """Each way to start a transfer. Each takes the options, and returns the transfer."""
    target.register(bytearray(16), "pool")
    peer = engine.connect(target.address)
    ends = engine.register(bytearray(16)), peer.region("pool")
    cache, _theirs = (pyxfer.KVCache(one, np.zeros((1, 2, 2, 2, 2))) for one in (engine, target))
    return [
        lambda **options: peer.write(*ends, **options),
        lambda **options: peer.write(*ends, 0, 0, 8, **options),
        lambda **options: peer.read(*ends, [0], [8], 8, **options),
        lambda **options: peer.write_grid([pyxfer.Field(*ends, 8)], [0], [1], **options),
        lambda **options: peer.read_grid([pyxfer.Field(*ends, 8)], [0], [1], **options),
        lambda **options: peer.notify(b"", **options),
        lambda **options: cache.send(peer, [0], [1], **options),
        lambda **options: cache.fetch(peer, [0], [1], **options),
    ]


def test_each_spelling_sets_its_flag(calls, target, monkeypatch):
    def fill(options, *arguments, real=_submit.fill, **keywords):
        kept = real(options, *arguments, **keywords)
        if options.flags & lib.PYXFER_HAS_REQUEST:  # and so not a cache's read of a layout
            flags.append(options.flags & ~lib.PYXFER_PIECES_LATER)
        return kept

    flags = []
    monkeypatch.setattr(_submit, "fill", fill)
    for call in calls:
        for priority, flag in {"high": HIGH, " Low\r\n": LOW, "NORMAL": 0, None: 0}.items():
            arrival = target.expect(7)
            assert call(priority=priority, request=7).wait() and arrival.wait()
            assert flags[-1] == flag | lib.PYXFER_HAS_REQUEST


@pytest.mark.parametrize(
    ("priority", "error"),
    [("urgent", ValueError), ("", ValueError), (0, TypeError), (b"high", TypeError)],
)
def test_anything_else_is_refused_with_the_choices(calls, priority, error):
    for call in calls:
        with pytest.raises(error, match='must be "high", "normal" or "low"') as caught:
            call(priority=priority)
        assert isinstance(caught.value, pyxfer.InvalidError)


@pytest.mark.parametrize("receivers", [1, 2], ids=["one peer", "two peers"])
@pytest.mark.parametrize(
    ("urgent", "other", "move"),
    [("high", "normal", "write"), ("normal", "low", "write"), ("high", "low", "read")],
)
def test_the_more_urgent_takes_most_of_a_link(stack, receivers, urgent, other, move):
    def share_of_the_other(here, addresses):
        def moved():
            counters = here.engine.stats()["counters"]
            return counters["bytes_sent"] + counters["bytes_received"]

        first, second = (here.engine.connect(address) for address in addresses)
        local, pool = here.regions["data"], second.region("pool")
        background = flood(getattr(first, move), local, first.region("pool"), priority=other)
        eventually(lambda: moved() > MIB)
        before = moved()
        getattr(second, move)(local, pool, priority=urgent).wait()
        share = (moved() - before) / local.nbytes - 1
        background.cancel()
        return share

    links = stack.enter_context(Links([50]))
    sender, others = links.node(0, workers=2), [links.node(1, workers=2) for _ in range(receivers)]
    sender.register("data", 4 * MIB, seed=1)
    for node in others:
        node.register("pool", 4 * MIB)
    assert 0.02 < sender.call(share_of_the_other, [others[0].address, others[-1].address]) < 0.5


def small_lane(engine):
    return [rail for rail in engine.stats()["peers"][0]["rails"] if rail["lane"] == 255]


@pytest.mark.parametrize("target", ["this release", "the last release"])
def test_small_transfers_get_a_lane_once_they_meet_large_ones(
    request, transport, engine, make_node, target
):
    node = make_node(env=request.getfixturevalue("released") if "last" in target else None)
    node.register("large", 4 * MIB)
    node.register("small", 4 * KIB)
    peer, ours = engine.connect(node.address), pattern(4 * KIB, 1)
    small = engine.register(ours), peer.region("small")
    large = engine.register(pattern(4 * MIB, 2)), peer.region("large")
    for ends in small, large, small:
        peer.write(*ends).wait()
    assert not small_lane(engine)

    background = flood(peer.write, *large)
    eventually(lambda: peer.write(*small).wait() and small_lane(engine)[0]["bytes_sent"])
    before = small_lane(engine)[0]["bytes_sent"]
    for seed in range(20):
        ours[:] = pattern(4 * KIB, seed)
        peer.write(*small).wait()
        assert np.array_equal(node.memory("small"), ours)
    assert 0 < small_lane(engine)[0]["bytes_sent"] - before <= 20 * 4 * KIB
    assert background.cancel()
