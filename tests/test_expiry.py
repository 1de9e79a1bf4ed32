"""A write that has timed out is dropped when its frozen target resumes."""

import time

import numpy as np
import pytest

import pyxfer
from harness import KIB, MIB, eventually, pattern


@pytest.mark.parametrize("nbytes", [4 * KIB, 16 * MIB])
@pytest.mark.parametrize(
    ("limits", "error"),
    [({"timeout": 2}, pyxfer.TimedOutError), ({"peer_timeout": 2}, pyxfer.PeerLostError)],
)
def test_a_write_that_has_timed_out_is_dropped(make_engine, node, transport, nbytes, limits, error):
    node.register("pool", nbytes, fill=7)
    node.register("other", 8 * MIB)
    engine = make_engine(**limits)
    peer, local = engine.connect(node.address, timeout=60), engine.register(pattern(16 * MIB, 1))
    pool, other = peer.region("pool", timeout=60), peer.region("other", timeout=60)
    peer.write(local, other, 0, 0, 8 * MIB, timeout=60).wait()  # brings the rails up
    node.freeze()
    with pytest.raises(error):
        peer.write(local, pool, 0, 0, nbytes).wait()
    node.thaw()
    # A later write starts only when the target has dealt with all of the one before.
    peer.write(local, peer.region("other", timeout=60), 0, 0, 1, timeout=60).wait()
    assert (node.memory("pool") == 7).all()


def test_a_slice_that_expires_early_is_sent_again(make_node, transport):
    """A sender that is stopped counts no missed heartbeats, so its transfer has not failed."""
    sender, target = make_node(peer_timeout=2), make_node(peer_timeout=60)
    sender.register("source", 32 * MIB, seed=1)
    target.register("pool", 32 * MIB)
    sender.connect(target.address)

    def start(here):
        here.transfer = here.peer.write(here.regions["source"], here.pool, timeout=60)

    sender.call(lambda here: setattr(here, "pool", here.peer.region("pool")))
    sender.call(lambda here: here.peer.write(here.regions["source"], here.pool, 0, 0, 1).wait())
    target.freeze()
    sender.call(start)
    sender.call(lambda here: eventually(lambda: here.transfer.stats()["transports"]))
    sender.freeze()
    time.sleep(2.1)
    target.thaw()
    sender.thaw()
    assert sender.call(lambda here: here.transfer.wait())
    assert np.array_equal(target.memory("pool"), pattern(32 * MIB, 1))
