"""A request sent in several transfers arrives only if none of them failed, however early."""

import time

import numpy as np
import pytest

import pyxfer
from harness import KIB, PATIENCE, pattern

pytestmark = pytest.mark.usefixtures("transport")

PART = 4 * KIB


@pytest.fixture
def receiver(make_engine):
    receiver = make_engine()
    receiver.register(np.zeros(3 * PART, np.uint8), "pool")
    return receiver


@pytest.fixture
def send(engine, receiver):
    """Starts one of a request's three parts."""
    local, peer = engine.register(pattern(3 * PART, 1)), engine.connect(receiver.address)
    remote = peer.region("pool")

    def send(part, request=7, **options):
        offset = part * PART
        return peer.write(
            local, remote, offset, offset, PART, request=request, more=part < 2, **options
        )

    send.peer, send.ends = peer, (local, remote)
    return send


@pytest.mark.parametrize("rest", ["is sent before", "is sent after"])
@pytest.mark.parametrize("first", ["is cancelled", "times out"])
def test_a_part_that_fails_before_the_grant_fails_the_request(receiver, send, first, rest):
    failing = send(0, timeout=0.05 if first == "times out" else PATIENCE)
    later = [send(1), send(2)] if rest == "is sent before" else []
    if first == "is cancelled":
        failing.cancel()
    with pytest.raises((pyxfer.CancelledError, pyxfer.TimedOutError)):
        failing.wait()
    later = later or [send(1), send(2)]
    arrival = receiver.expect(7)
    for transfer in later:
        with pytest.raises((pyxfer.SenderFailedError, pyxfer.RevokedError)):
            transfer.wait()
    assert not arrival.done() or arrival.exception()


def test_a_part_lost_with_its_connection_fails_the_request(engine, receiver, send):
    failing = send(0)
    send.peer.ping().wait()
    receiver.disconnect(engine.name)
    with pytest.raises(pyxfer.PeerLostError):
        failing.wait()
    send.peer.ping().wait()
    arrival = receiver.expect(7)
    with pytest.raises(pyxfer.SenderFailedError, match="earlier transfer of request 7"):
        send(2).wait()
    with pytest.raises(pyxfer.SenderFailedError):
        arrival.wait()


@pytest.mark.parametrize("first_handle", ["stays open", "is closed"])
def test_a_failed_part_fails_the_last_on_another_handle(engine, receiver, send, first_handle):
    failing = send(0)
    send.peer.close() if first_handle == "is closed" else failing.cancel()
    last = engine.connect(receiver.address).notify(b"", request=7)
    arrival = receiver.expect(7)
    with pytest.raises(pyxfer.SenderFailedError):
        last.wait()
    assert not arrival.done() or arrival.exception()


def test_other_requests_are_not_failed_with_it(receiver, send):
    send(0).cancel()
    arrival = receiver.expect(8)
    assert all(transfer.wait() for transfer in [send(part, request=8) for part in range(3)])
    assert arrival.wait()


@pytest.mark.parametrize("repeats", ["not", "half", "in halves"])
@pytest.mark.parametrize("cause", [{"timeout": 0}, {"notify": bytes(65537)}], ids=["Python", "C"])
def test_a_part_that_raises_must_be_made_up_for(receiver, send, cause, repeats):
    arrival, half = receiver.expect(7), PART // 2
    with pytest.raises(pyxfer.InvalidError):
        send(0, **cause)
    for offset in {"not": [], "half": [half], "in halves": [half, 0]}[repeats]:
        send.peer.write(*send.ends, offset, offset, half, request=7, more=True).wait()
    send(1).wait()
    for operation in (send(2), arrival):
        if repeats == "in halves":
            assert operation.wait()
        else:
            with pytest.raises(pyxfer.SenderFailedError, match="was refused"):
                operation.wait()


def test_a_part_whose_pieces_are_unreadable_fails_the_request(receiver, send):
    arrival = receiver.expect(7)
    with pytest.raises(pyxfer.InvalidError):
        send.peer.write(*send.ends, [0, 1], [0], PART, request=7, more=True)
    send(1), send(2)
    with pytest.raises(pyxfer.SenderFailedError):
        arrival.wait()


def test_a_text_request_remembers_a_refused_part_past_the_timeout(make_engine, receiver):
    peer = (engine := make_engine(timeout=0.01)).connect(receiver.address, timeout=PATIENCE)
    ends = engine.register(bytearray(8)), peer.region("pool", timeout=PATIENCE)
    arrival = receiver.expect("a")
    with pytest.raises(pyxfer.OutOfRangeError):
        peer.write(*ends, 0, 0, 9, request="a", more=True)
    time.sleep(0.05)
    peer.notify(b"", request="a", timeout=PATIENCE)
    with pytest.raises(pyxfer.SenderFailedError):
        arrival.wait()
