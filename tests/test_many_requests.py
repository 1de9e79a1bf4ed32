"""Among many requests that are under way, each deadline, grant and failure finds its own."""

import random

import numpy as np
import pytest

import pyxfer
from harness import MIB, PATIENCE


@pytest.fixture
def peer(engine, target):
    return engine.connect(target.address)


@pytest.mark.parametrize("seed", range(3))
def test_deadlines_pass_in_their_own_order(engine, peer, seed):
    rng = random.Random(seed)
    timeouts = [rng.choice([rng.uniform(0.001, 0.2), rng.uniform(600, 900)]) for _ in range(2000)]
    started = [
        engine.expect(n, timeout=timeout) if n % 2 else peer.notify(b"", request=n, timeout=timeout)
        for n, timeout in enumerate(timeouts)
    ]
    ended = set(rng.sample(range(len(started)), 700))
    for n in rng.sample(sorted(ended), len(ended)):
        started[n].revoke() if n % 2 else started[n].cancel()
    short = [n for n, timeout in enumerate(timeouts) if timeout < 1 and n not in ended]
    for n in short:
        with pytest.raises(pyxfer.TimedOutError):
            started[n].wait(PATIENCE)
        assert started[n].stats()["elapsed"] >= timeouts[n]
    assert {n for n, each in enumerate(started) if each.done()} == ended.union(short)


@pytest.mark.parametrize("seed", range(3))
def test_interleaved_requests_share_no_fate(target, peer, seed):
    rng = random.Random(seed)
    order = rng.sample(range(200), 5 * 200, counts=[5] * 200)
    parts = {request: [] for request in range(200)}
    for request in order:
        sent = parts[request]
        sent.append(peer.notify(b"%d" % request, request=request, more=len(sent) < 4))
    peer.ping().wait()
    broken = set(rng.sample(range(200), 60))
    for request in broken:
        parts[request][0].cancel()
    for request in broken:
        for later in parts[request][1:]:
            with pytest.raises(pyxfer.SenderFailedError):
                later.wait()
    peer.ping().wait()
    arrivals = {request: target.expect(request) for request in rng.sample(range(200), 200)}
    for request in set(parts) - broken:
        assert arrivals[request].wait() and all(part.wait() for part in parts[request])
    assert all(arrivals[request].revoke() for request in broken)
    heard = [int(each.data) for each in iter(lambda: target.next_notification(0), None)]
    assert sorted(heard) == sorted(request for request in order if request not in broken)


def test_many_requests_time_out_in_mid_write(engine, target, transport):
    pages, peer = np.zeros(8 * MIB, np.uint8), engine.connect(target.address)
    target.register(pages, "pages")
    local, remote = engine.register(np.ones_like(pages)), peer.region("pages")
    again = np.zeros(1000, int)
    writes = [peer.write(local, remote, again, again, 8 * MIB, request=n) for n in range(500)]
    peer.ping().wait()
    arrivals = [target.expect(n, timeout=0.3) for n in range(500)]
    for arrival in arrivals:
        with pytest.raises(pyxfer.TimedOutError):
            arrival.wait()
    pages[:] = 2
    for write in writes:
        with pytest.raises(pyxfer.RevokedError):
            write.wait()
    assert (pages == 2).all()
