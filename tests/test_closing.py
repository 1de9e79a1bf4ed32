"""What peers see of an engine that closes, and secrets that would be cut short."""

import gc
import weakref

import numpy as np
import pytest

import pyxfer


def test_a_receiver_may_close_as_soon_as_it_has_its_arrival(engine, make_node, transport):
    def serve(here):
        with pyxfer.Engine(transports=transport) as brief:
            brief.register(np.zeros(64, np.uint8), "pool")
            here.engine.connect(address).notify(brief.address.encode()).wait()
            brief.expect(7).wait()

    node, address, local = make_node(), engine.address, engine.register(np.ones(64, np.uint8))
    for _ in range(30):
        node.start(serve)
        with engine.connect(engine.next_notification().data.decode()) as peer:
            assert peer.write(local, peer.region("pool"), request=7).wait()
        node.result()


def test_a_binary_secret_is_refused_rather_than_cut_short(tmp_path):
    (tmp_path / "secret").write_bytes(b"a\0" + bytes(range(1, 31)))
    with pytest.raises(pyxfer.InvalidError, match="must hold text"):
        pyxfer.Engine(secret_file=tmp_path / "secret")


def test_a_closed_engine_in_a_cycle_of_garbage_is_not_used_once_freed():
    """`make proof` runs this under AddressSanitizer, which sees the use."""
    with pyxfer.Engine(transports="tcp") as engine:
        cycle, alive = [engine], weakref.ref(engine)
        cycle.append(cycle)
    del engine, cycle
    gc.collect()
    assert alive() is None
