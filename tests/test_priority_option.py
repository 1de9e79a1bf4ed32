"""`priority=` reaches the C library from every call that starts a transfer."""

import numpy as np
import pytest

import pyxfer
from pyxfer import _submit
from pyxfer._native import lib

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
        flags.append(options.flags)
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
