"""RDMA cannot be encrypted, so `encrypt` leaves it out unless `transports` names it."""

import numpy as np
import pytest

import pyxfer
from harness import MIB, pattern
from rdma.pairs import rdma_report
from relay import Capture


@pytest.fixture
def settings(make_mesh):
    make_mesh()
    return {"secret": "correct-horse-battery-staple"}


def write(caller, listener, address=None):
    """Gives the transports that carried a write and a read, and the reason for them."""
    listener.register(pages := np.zeros(MIB, np.uint8), "pool")
    peer = caller.connect(address or listener.address)
    transfer = peer.write(caller.register(pattern(MIB, 1)), peer.region("pool"))
    assert transfer.wait() and np.array_equal(pages, pattern(MIB, 1))
    read = peer.read(caller.register(back := np.zeros(MIB, np.uint8)), peer.region("pool"))
    assert read.wait() and np.array_equal(back, pages)
    assert read.stats()["transports"] == transfer.stats()["transports"]
    return transfer.stats()["transports"], caller.stats()["peers"][0]["reason"]


@pytest.mark.parametrize("end", ["caller", "listener"])
def test_it_is_left_out_and_stats_say_why(make_engine, end):
    encrypting = make_engine(devices="a", encrypt=True)
    other = make_engine(devices="b", transports="rdma,tcp")
    transports, reason = write(*[encrypting, other][:: 1 if end == "caller" else -1])
    assert transports == ["tcp"] and "`encrypt`" in reason and "`transports`" in reason
    report = rdma_report(encrypting.stats())
    assert not report["available"] and "`encrypt`" in report["reason"]


def test_a_peer_that_has_only_rdma_has_no_path(make_engine):
    with pytest.raises(pyxfer.NoPathError, match="`encrypt`"):
        write(make_engine(devices="a", encrypt=True), make_engine(devices="b", transports="rdma"))


@pytest.mark.parametrize("encrypt", [True, False])
def test_once_named_it_is_used_and_its_keys_cross_tcp_encrypted(make_engine, stack, encrypt):
    caller, listener = (
        make_engine(devices=devices, transports=" RDMA, tcp,", encrypt=encrypt) for devices in "ab"
    )
    capture = stack.enter_context(Capture(listener.address))
    transports, reason = write(caller, listener, capture.address)
    assert transports == ["rdma"] and ("not encrypted" in reason) == encrypt
    # The name of the transport comes before its offer, its keys and each queue pair's address.
    assert capture.holds(b"\4\0\0\0rdma") != encrypt
