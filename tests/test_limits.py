"""Batches and tables far beyond real use work, and input past a stated limit is refused."""

import numpy as np
import pytest

import pyxfer
from harness import KIB, MIB, pattern


def test_four_million_pieces(engine, node, peer, transport):
    count = 4 * MIB
    node.register("pool", 4 * count)
    ours, back = pattern(4 * count, 1).view(np.uint32), np.zeros(count, np.uint32)
    remote, ranks = peer.region("pool"), np.arange(count)
    shuffled = ranks * 1_000_003 % count
    peer.write(engine.register(ours), remote, 4 * ranks, 4 * shuffled, 4, timeout=100).wait()
    assert np.array_equal(node.memory("pool").view(np.uint32)[shuffled], ours)
    field = pyxfer.Field(engine.register(back), remote, 4)
    peer.read_grid([field], ranks, shuffled, timeout=100).wait()
    assert np.array_equal(back, ours)


def test_a_hundred_thousand_regions(engine, make_engine):
    count, target = 100_000, make_engine()
    early, pages = engine.connect(target.address), np.zeros(count, np.uint64)
    for index in range(count):
        target.register_address(pages.ctypes.data + 8 * index, 8, f"page-{index}", owner=pages)
    assert early.region(f"page-{count - 1}").nbytes == 8

    late, ours = engine.connect(target.address), np.arange(count)
    local = engine.register(ours)
    fields = [pyxfer.Field(local, page, 8, 8 * at) for at, page in enumerate(late.regions())]
    late.write_grid(fields, [0], [0]).wait()
    assert np.array_equal(pages, ours)


def test_past_a_limit_is_refused_with_the_limit(engine):
    local = engine.register(bytearray(KIB), "n" * 255)
    myself = engine.connect(engine.address)
    remote = myself.region("n" * 255)
    with pytest.raises(pyxfer.LimitError, match="255"):
        engine.register(bytearray(1), "\u00e9" * 128)
    with pytest.raises(pyxfer.LimitError, match="65536"):
        myself.notify(bytes(64 * KIB + 1))
    with pytest.raises(pyxfer.LimitError, match="67108864"):
        myself.write_grid([pyxfer.Field(local, remote, 1)] * 65, [0] * MIB, [0] * MIB)
