"""Text ids, and that either end hears at once when the other gives a request up.

Every deadline here is longer than a test may run, so nothing passes by timing out.
"""

import numpy as np
import pytest

import pyxfer
from harness import KIB, MIB, PATIENCE, eventually, flood, pattern

PART = 4 * KIB
LONG = 20 * PATIENCE
either_id = pytest.mark.parametrize("request_id", [7, "chatcmpl-7"])


@pytest.fixture
def pool():
    return np.zeros(3 * PART, np.uint8)


@pytest.fixture
def receiver(transport, make_engine, pool):
    receiver = make_engine(timeout=LONG)
    receiver.register(pool, "pool")
    return receiver


@pytest.fixture
def make_sender(make_engine, receiver):
    """Gives a function that starts one of a request's three parts."""

    def make(**settings):
        engine = make_engine(timeout=LONG, **settings)
        local, peer = engine.register(pattern(3 * PART, 1)), engine.connect(receiver.address)
        remote = peer.region("pool")

        def send(part, request, **options):
            offset, options = part * PART, {"request": request, "more": part < 2} | options
            return peer.write(local, remote, offset, offset, PART, **options)

        send.peer, send.engine, send.local, send.remote = peer, engine, local, remote
        return send

    return make


@pytest.fixture
def send(make_sender):
    return make_sender()


def fails(operation, error, words=None):
    with pytest.raises(error, match=words):
        operation.wait(PATIENCE)


@pytest.mark.parametrize("text", ["7", " é\n'\"", "x" * 255])
def test_a_text_id_is_its_own_request(receiver, send, pool, text):
    others = [receiver.expect(other) for other in (7, 0, text[:-1] + "?")]
    transfers = [send(part, text) for part in range(3)]
    send.peer.ping().wait()
    assert not pool.any()
    arrival = receiver.expect(text)
    assert arrival.wait() and all(transfer.wait() for transfer in transfers)
    assert np.array_equal(pool, pattern(3 * PART, 1))
    assert arrival.stats()["bytes"] == 3 * PART
    assert not any(other.done() for other in others)


def test_a_text_id_names_one_request_for_good(receiver, send):
    arrival = receiver.expect("a")
    with pytest.raises(pyxfer.ExistsError, match="'a' is expected already"):
        receiver.expect("a")
    assert send(2, "a").wait() and arrival.wait()
    with pytest.raises(pyxfer.ExistsError, match="cannot be used again"):
        receiver.expect("a")
    fails(send(2, "a"), pyxfer.RevokedError, "already had all of request 'a'")


@either_id
def test_a_revoke_between_parts_fails_all_the_rest(receiver, send, pool, request_id):
    arrival = receiver.expect(request_id)
    send(0, request_id).wait()
    assert arrival.revoke()
    for part in (1, 2):
        fails(send(part, request_id), pyxfer.RevokedError)
    assert not pool[PART:].any()


@either_id
def test_a_revoke_between_parts_fails_those_sent_together(receiver, send, request_id):
    arrival = receiver.expect(request_id)
    send(0, request_id).wait()
    assert arrival.revoke()
    for transfer in [send(part, request_id) for part in (1, 1, 1, 2)]:
        fails(transfer, pyxfer.RevokedError)


@pytest.mark.parametrize("end", ["revoked", "timed out"])
def test_a_sender_that_starts_after_the_end_hears_of_it(receiver, send, pool, end):
    arrival = receiver.expect("a", timeout=LONG if end == "revoked" else 0.01)
    arrival.revoke() if end == "revoked" else eventually(arrival.done)
    fails(send(2, "a"), pyxfer.RevokedError, "timed out" if end != "revoked" else "has revoked")
    assert not pool.any()


def test_a_number_can_be_used_again_after_a_revoke(receiver, send):
    for hears in (False, True):
        arrival = receiver.expect(7)
        send(0, 7).wait()
        arrival.revoke()
        if hears:
            fails(send(2, 7), pyxfer.RevokedError)
        arrival = receiver.expect(7)
        assert all(send(part, 7).wait() for part in range(3)) and arrival.wait()


@either_id
@pytest.mark.parametrize("sent", [0, 1])
def test_an_abort_fails_the_arrival(receiver, send, request_id, sent):
    arrival, other = receiver.expect(request_id), receiver.expect(8)
    assert all(send(part, request_id).wait() for part in range(sent))
    send.peer.abort(request_id).wait()
    fails(arrival, pyxfer.SenderFailedError, "aborted")
    assert send(2, 8).wait() and other.wait()


@either_id
def test_an_abort_cancels_the_transfers_under_way(receiver, send, request_id):
    receiver.register(pool := np.zeros(4 * MIB, np.uint8), "large")
    local, arrival = send.engine.register(pattern(4 * MIB, 1)), receiver.expect(request_id)
    transfer = flood(send.peer.write, local, send.peer.region("large"), request=request_id)
    waiting = send(0, "another")
    eventually(pool.any)
    send.peer.abort(request_id)
    fails(transfer, pyxfer.CancelledError, "aborted")
    fails(arrival, pyxfer.SenderFailedError)
    assert not waiting.done()


def test_an_abort_before_the_expect_is_remembered(receiver, send, make_sender):
    other = make_sender()
    waiting = other(0, "a")
    other.peer.ping().wait()
    send.peer.abort("a").wait()
    fails(waiting, pyxfer.RevokedError, "aborted")
    fails(receiver.expect("a", senders=2), pyxfer.SenderFailedError, "aborted")


@either_id
def test_one_senders_abort_reaches_another_between_its_parts(
    receiver, send, make_sender, request_id
):
    arrival = receiver.expect(request_id, senders=2)
    send(0, request_id).wait()
    make_sender().peer.abort(request_id).wait()
    fails(arrival, pyxfer.SenderFailedError)
    fails(send(1, request_id), pyxfer.RevokedError, "aborted")


def test_an_abort_is_not_held_to_max_pending(receiver, make_sender):
    send = make_sender(max_pending=1)
    waiting, arrival = send(0, "a"), receiver.expect("b")
    with pytest.raises(pyxfer.BusyError):
        send(0, "b")
    send.peer.abort("b").wait()
    fails(arrival, pyxfer.SenderFailedError)
    assert not waiting.done()


def test_a_number_can_be_used_again_after_an_abort(receiver, send):
    arrival = receiver.expect(7)
    transfer = send(0, 7)
    send.peer.abort(7).wait()
    fails(arrival, pyxfer.SenderFailedError)
    assert transfer.done()
    arrival = receiver.expect(7)
    assert all(send(part, 7).wait() for part in range(3)) and arrival.wait()


def test_only_the_last_ended_ids_are_remembered(engine):
    most = 65536
    for number in range(most):
        engine.expect(str(number)).revoke()
    with pytest.raises(pyxfer.ExistsError):
        engine.expect("0")
    engine.expect("one more").revoke()
    with pytest.raises(pyxfer.ExistsError):
        engine.expect("1")
    assert engine.expect("0").revoke()
