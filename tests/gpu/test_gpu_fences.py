"""The contract on GPU memory: nothing lands, and nothing succeeds, after a withdrawal."""

import contextlib
import time

import numpy as np
import pytest
from gpu.gpus import HARSH

import pyxfer
from harness import MIB, eventually, pattern

NBYTES = 24 * MIB


def refill(here, byte):
    here.gpu.upload(here.address, np.full(NBYTES, byte, np.uint8))


@pytest.fixture
def pair(make_pair, transport):
    """The rails are up, and `here.address` is the region's, even once it is unregistered."""
    nodes = make_pair(NBYTES, gpu_unmap_timeout=0.1, habits=HARSH)
    for node in nodes:
        node.call(lambda here: setattr(here, "address", here.regions["kv"].address))
    nodes[0].move("write", "kv", "kv", 0, 0, 1)
    nodes[0].move("read", "kv", "kv", 0, 0, 1)
    nodes[0].call(lambda here: setattr(here, "remote", here.peer.region("kv")))
    return nodes


def start_long_write(here, **options):
    """Write the region over and over, so that the transfer is sure to be caught in the middle."""
    offsets = np.zeros(20_000, np.uint64)
    here.transfer = here.peer.write(
        here.regions["kv"], here.remote, offsets, offsets, NBYTES, **options
    )


def is_receiving(node):
    return node.stats()["counters"]["bytes_received"] > MIB


@pytest.mark.parametrize("withdrawal", ["revoke", "unregister"])
def test_a_frozen_senders_bytes_never_land_after_a_withdrawal(pair, withdrawal):
    sender, owner = pair
    owner.call(lambda here: setattr(here, "arrival", here.engine.expect(7)))
    sender.call(start_long_write, request=7)
    eventually(lambda: is_receiving(owner))
    sender.freeze()
    if withdrawal == "revoke":
        assert owner.call(lambda here: here.arrival.revoke())
    else:
        with contextlib.suppress(pyxfer.StillMappedError):
            owner.call(lambda here: here.regions["kv"].unregister())
    owner.call(refill, 0x11)
    sender.thaw()
    with pytest.raises((pyxfer.RevokedError, pyxfer.StaleError)):
        sender.finish()
    owner.register("next", NBYTES)
    sender.move("write", "kv", "next")
    assert np.array_equal(owner.memory("next"), pattern(NBYTES, 0))
    assert (owner.memory("kv") == 0x11).all()


def test_a_read_that_overlaps_a_withdrawal_fails(pair, transport):
    reader, owner = pair
    sent = owner.stats()["counters"]["bytes_sent"]
    owner.freeze()
    reader.call(lambda h: setattr(h, "transfer", h.peer.read(h.regions["kv"], h.remote)))
    assert not reader.call(lambda here: here.transfer.wait(0.1))
    reader.freeze()
    owner.thaw()
    if transport == "cuda":  # all the references are out, and the owner has no more to do
        eventually(lambda: owner.stats()["counters"]["bytes_sent"] >= sent + NBYTES)
    else:
        time.sleep(0.1)  # the pipe fills
    with contextlib.suppress(pyxfer.StillMappedError):
        owner.call(lambda here: here.regions["kv"].unregister())
    owner.call(refill, 0x11)
    reader.thaw()
    with pytest.raises((pyxfer.RevokedError, pyxfer.StaleError)):
        reader.finish()


def test_a_cancelled_write_never_commits_what_its_source_holds_later(pair):
    sender, owner = pair
    owner.freeze()

    def write_and_cancel(here):
        transfer = here.peer.write(here.regions["kv"], here.remote, notify=b"cancelled")
        assert not transfer.wait(0.1) and transfer.cancel()

    sender.call(write_and_cancel)
    sender.call(refill, 0x22)
    owner.thaw()
    sender.move("write", "kv", "kv", notify=b"next")
    assert owner.call(lambda here: here.engine.next_notification(10).data) == b"next"
    assert owner.call(lambda here: here.engine.next_notification(0)) is None


def test_a_sender_that_dies_fails_the_arrival(pair):
    sender, owner = pair
    owner.call(lambda here: setattr(here, "arrival", here.engine.expect(7)))
    sender.call(start_long_write, request=7)
    eventually(lambda: is_receiving(owner))
    sender.kill()
    with pytest.raises((pyxfer.SenderFailedError, pyxfer.PeerLostError)):
        owner.call(lambda here: here.arrival.wait())
