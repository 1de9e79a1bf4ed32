"""Regions that share bytes, and lists whose pieces lie in several regions."""

import numpy as np
import pytest

import pyxfer
from harness import KIB, pattern

pytestmark = pytest.mark.usefixtures("transport")

PAGE = 4 * KIB


def test_overlapping_is_refused_unless_asked_for(engine):
    pool = np.zeros(4 * PAGE, np.uint8)
    first = engine.register(pool[: 2 * PAGE])
    with pytest.raises(pyxfer.OverlapError):
        engine.register(pool[PAGE:])
    engine.register(pool[PAGE:], overlap=True)
    first.unregister()
    with pytest.raises(pyxfer.OverlapError):
        engine.register(pool[3 * PAGE :])
    engine.register(pool[:PAGE])


@pytest.mark.parametrize("connects", ["before", "after"])
@pytest.mark.parametrize("gone", range(4))
def test_shared_bytes_stay_open_through_each_region(engine, target, connects, gone):
    pool, spans = np.zeros(4 * PAGE, np.uint8), [(0, 4), (0, 4), (0, 2), (1, 3)]
    peer = engine.connect(target.address) if connects == "before" else None
    regions = [
        target.register(pool[start * PAGE : stop * PAGE], str(index), overlap=True)
        for index, (start, stop) in enumerate(spans)
    ]
    peer = peer or engine.connect(target.address)
    remotes = peer.regions()
    assert [remote.name for remote in remotes] == list("0123")
    assert len(target.stats()["regions"]) == 4
    regions[gone].unregister()
    for index, remote in enumerate(remotes):
        before, local = pool.copy(), engine.register(source := pattern(PAGE, index))
        transfer = peer.write(local, remote, 0, (1 - spans[index][0]) * PAGE, PAGE)
        if index == gone:
            with pytest.raises(pyxfer.StaleError):
                transfer.wait()
        else:
            transfer.wait()
            before[PAGE : 2 * PAGE] = source
        assert np.array_equal(pool, before)


def test_each_region_keeps_its_own_access(engine, target):
    pool = pattern(2 * PAGE, 1)
    target.register(pool, "all", access="read")
    target.register(pool[PAGE:], "tail", overlap=True)
    local, peer = engine.register(np.zeros(PAGE, np.uint8)), engine.connect(target.address)
    with pytest.raises(pyxfer.DeniedError):
        peer.write(local, peer.region("all"), 0, PAGE, PAGE).wait()
    peer.write(local, peer.region("tail")).wait()
    assert pool[:PAGE].any() and not pool[PAGE:].any()


@pytest.mark.parametrize("order", [1, -1])
def test_an_address_finds_the_region_that_holds_and_allows_its_piece(engine, target, order):
    pool, source = np.zeros(4 * PAGE, np.uint8), pattern(2 * PAGE, 1)
    views = [(pool, "read"), (pool[: 2 * PAGE], "write"), (pool[PAGE : 3 * PAGE], "write")]
    for view, access in views[::order]:
        target.register(view, access=access, overlap=True)
    local, peer = engine.register(source), engine.connect(target.address)
    peer.write(local, None, 0, pool.ctypes.data + PAGE, 2 * PAGE).wait()
    assert np.array_equal(pool[PAGE : 3 * PAGE], source)
    with pytest.raises(pyxfer.DeniedError):
        peer.write(local, None, 0, pool.ctypes.data + 3 * PAGE, PAGE).wait()


@pytest.mark.parametrize("direction", ["write", "read"])
def test_a_list_of_addresses_spans_regions(engine, target, direction):
    ours, theirs = ([pattern(8 * PAGE, seed + n) for n in range(3)] for seed in (0, 3))
    here = np.array([engine.register(array).address for array in ours])
    there = np.array([target.register(array).address for array in theirs])
    wanted = [np.stack(side) for side in (ours, theirs)]
    slots = [np.divmod(np.random.default_rng(end).permutation(24)[:15], 8) for end in (0, 1)]
    to = direction == "write"
    pages = [side.reshape(3, 8, PAGE) for side in wanted]
    pages[to][slots[to]] = pages[not to][slots[not to]]
    here, there = (at[n] + page * PAGE for at, (n, page) in zip((here, there), slots, strict=True))
    getattr(engine.connect(target.address), direction)(None, None, here, there, PAGE).wait()
    assert np.array_equal([ours, theirs], wanted)


def test_an_address_outside_every_region_moves_nothing(engine, target):
    pool, source = np.zeros(2 * PAGE, np.uint8), pattern(2 * PAGE, 1)
    here, there = engine.register(source[:PAGE]).address, target.register(pool[:PAGE]).address
    peer = engine.connect(target.address)
    with pytest.raises(pyxfer.OutOfRangeError, match=r"piece 1: .* in no local region"):
        peer.write(None, None, [here, here + PAGE], [there, there], 8)
    with pytest.raises(pyxfer.OutOfRangeError, match=r"piece 1: .* that the peer has opened"):
        peer.write(None, None, [here, here], [there, there + PAGE], 8).wait()
    with pytest.raises(pyxfer.InvalidTypeError, match="give addresses"):
        peer.write(None, None)
    assert not pool.any()
