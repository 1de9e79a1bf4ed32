"""CUDA IPC while the connection with the control messages lags behind."""

import contextlib

import numpy as np
import pytest

import pyxfer
from harness import MIB, NEW, SETTLE, eventually
from relay import Relay, message

REVOKE_REGION = message(13)


def test_a_read_fails_though_it_hears_of_the_unregister_only_after_its_copy(stack, make_node):
    reader, owner = (make_node(transports="cuda", gpu_unmap_timeout=0.1) for _ in range(2))
    for node in reader, owner:
        node.register("kv", MIB)
    relay = stack.enter_context(Relay(owner.address))
    reader.connect(relay.address)
    reader.move("read", "kv", "kv")
    reader.call(lambda here: setattr(here, "remote", here.peer.region("kv")))

    def start(here):
        here.transfer = here.peer.read(here.regions["kv"], here.remote)
        assert not here.transfer.wait(SETTLE)

    def unregister_and_refill(here):
        address = here.regions["kv"].address
        eventually(lambda: here.engine.stats()["counters"]["bytes_sent"] == 2 * MIB)
        with contextlib.suppress(pyxfer.StillMappedError):
            here.regions["kv"].unregister()
        here.gpu.upload(address, np.full(MIB, NEW, np.uint8))

    owner.freeze()
    reader.call(start)
    reader.freeze()
    relay.catch(REVOKE_REGION)
    owner.thaw()
    owner.call(unregister_and_refill)
    reader.thaw()
    with pytest.raises(pyxfer.RevokedError):
        reader.call(lambda here: here.transfer.wait(SETTLE))
        relay.release_all()
        reader.finish()
