"""Deadlines, cancelling, and the three fences: revoke, unregister and disconnect."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pyxfer
from harness import KIB, MIB, NEW, OLD, PATIENCE, SETTLE, eventually, flood, pattern

pytestmark = pytest.mark.usefixtures("transport")

POOL = 16 * MIB


@pytest.fixture
def pool(engine):
    """This process's pages, which peers know as "pool"."""
    pages = np.zeros(POOL, np.uint8)
    return pages, engine.register(pages, "pool")


@pytest.fixture
def make_sender(make_node, engine, pool):
    """A connected node whose "data" holds OLD bytes, with `here.local` and `here.remote` set."""

    def prepare(here):
        here.local, here.remote = here.regions["data"], here.peer.region("pool")

    def make(**settings):
        sender = make_node(**settings)
        sender.register("data", POOL, fill=OLD)
        sender.connect(engine.address)
        sender.call(prepare)
        return sender

    return make


def start_flood(node, direction="write", **options):
    def start(here):
        here.transfer = flood(getattr(here.peer, direction), here.local, here.remote, **options)

    node.call(start)


def write_page(node, page, **options):
    """Start to write one page, and keep the transfer as `here.transfer`."""

    def start(here):
        offset = page * 4 * KIB
        here.transfer = here.peer.write(here.local, here.remote, 0, offset, 4 * KIB, **options)

    node.call(start)


def finish(node):
    return node.call(lambda here: here.transfer.wait())


def written_pages(pages):
    return np.flatnonzero(pages.reshape(-1, 4 * KIB).any(axis=1)).tolist()


@pytest.mark.parametrize("fence", ["revoke", "deadline", "unregister", "disconnect", "close"])
def test_a_sender_frozen_in_mid_write_writes_nothing_after_a_fence(
    engine, pool, make_sender, fence
):
    pages, region = pool
    sender = make_sender()
    start_flood(sender, request=7)
    arrival = engine.expect(7, timeout=1 if fence == "deadline" else 600)
    eventually(pages.any)
    sender.freeze()

    if fence == "revoke":
        assert arrival.revoke() is True
    elif fence == "deadline":
        with pytest.raises(pyxfer.TimedOutError):
            arrival.wait()
    elif fence == "unregister":
        region.unregister()
    elif fence == "disconnect":
        engine.disconnect(sender.name)
    else:
        engine.close()
    pages[:] = NEW
    sender.thaw()

    told = pyxfer.PeerLostError if fence in ("disconnect", "close") else pyxfer.RevokedError
    with pytest.raises((told, pyxfer.RevokedError) if fence == "close" else told):
        finish(sender)
    time.sleep(SETTLE)
    assert (pages == NEW).all()
    with pytest.raises(pyxfer.Error):
        arrival.wait()


def test_revoking_a_running_sender_again_and_again(engine, pool, make_sender):
    pages, _ = pool
    sender = make_sender()
    for request in range(10):
        pages[:] = 0
        with engine.expect(request):
            start_flood(sender, request=request)
            eventually(pages.any)
        pages[:] = NEW
        with pytest.raises(pyxfer.RevokedError):
            finish(sender)
        assert (pages == NEW).all()


@pytest.mark.parametrize("fence", ["revoke", "unregister", "disconnect"])
def test_a_read_that_overlaps_a_fence_fails(engine, pool, make_sender, fence):
    reader = make_sender()
    arrival = engine.expect(7)
    start_flood(reader, "read", request=7)
    eventually(lambda: not reader.memory("data", 0, KIB).any())
    {
        "revoke": arrival.revoke,
        "unregister": pool[1].unregister,
        "disconnect": lambda: engine.disconnect(reader.name),
    }[fence]()
    with pytest.raises(pyxfer.PeerLostError if fence == "disconnect" else pyxfer.RevokedError):
        finish(reader)


def test_other_requests_go_on_after_a_revoke(engine, pool, make_sender):
    other = np.zeros(POOL, np.uint8)
    engine.register(other, "other")
    sender = make_sender()
    revoked, spared = engine.expect(1), engine.expect(2)
    start_flood(sender, request=1)
    eventually(pool[0].any)

    def start_other(here):
        here.other = here.peer.write(here.local, here.peer.region("other"), request=2)

    sender.call(start_other)
    revoked.revoke()
    assert spared.wait() and sender.call(lambda here: here.other.wait())
    assert (other == OLD).all()
    assert spared.revoke() is False


def test_a_transfer_waits_for_its_grant(engine, pool, make_sender):
    sender = make_sender()
    write_page(sender, 3, request=2**64 - 1)
    assert sender.call(lambda here: here.transfer.wait(SETTLE)) is False
    assert not pool[0].any()
    arrival = engine.expect(2**64 - 1)
    assert arrival.wait() and finish(sender)
    assert written_pages(pool[0]) == [3]


def test_a_sender_that_starts_after_the_revoke_moves_nothing(engine, pool, make_sender):
    sender = make_sender()
    engine.expect(0).revoke()
    write_page(sender, 3, request=0, timeout=SETTLE)
    with pytest.raises(pyxfer.TimedOutError):
        finish(sender)
    sender.call(lambda here: here.peer.ping().wait())  # the receiver now knows that it failed
    assert not pool[0].any()
    # Nothing is remembered: the id serves a new request, and the old transfer stays dead.
    arrival = engine.expect(0)
    write_page(sender, 4, request=0)
    assert arrival.wait()
    assert written_pages(pool[0]) == [4]


def test_a_request_id_is_granted_once_at_a_time(engine):
    with engine.expect(5) as arrival, pytest.raises(pyxfer.ExistsError):
        engine.expect(5)
    assert isinstance(arrival.exception(), pyxfer.RevokedError)
    with pytest.raises(pyxfer.TimedOutError):
        engine.expect(5, timeout=0.01).wait()


def test_an_arrival_counts_senders_and_their_last_transfers(engine, pool, make_sender):
    first, second = make_sender(), make_sender()
    arrival = engine.expect(7, senders=2)
    for sender, page, more in [(first, 0, True), (second, 1, True), (first, 2, False)]:
        write_page(sender, page, request=7, more=more)
        finish(sender)
        assert not arrival.done()
    second.call(lambda here: here.peer.notify(b"all sent", request=7).wait())
    assert arrival.wait()
    assert written_pages(pool[0]) == [0, 1, 2]


def test_an_arrival_waits_for_a_large_transfer_before_the_last(engine, pool, make_sender):
    def send(here):
        here.peer.write(here.local, here.remote, 0, 4 * KIB, POOL - 4 * KIB, request=7, more=True)
        here.peer.write(here.local, here.remote, 0, 0, 4 * KIB, request=7)

    make_sender().call(send)
    assert engine.expect(7).wait()
    assert (pool[0][::-1] == OLD).all()


@pytest.mark.parametrize("fault", ["cancels", "times out", "is out of range", "closes its peer"])
def test_the_receiver_hears_that_a_sender_failed(engine, pool, make_sender, fault):
    sender = make_sender()
    arrival = engine.expect(7, senders=2, timeout=600)
    if fault == "is out of range":
        write_page(sender, POOL, request=7)
    else:
        start_flood(sender, request=7, timeout=1 if fault == "times out" else 600)
        eventually(pool[0].any)
    if fault == "cancels":
        sender.call(lambda here: here.transfer.cancel())
    elif fault == "closes its peer":
        sender.call(lambda here: here.peer.close())
    lost = [pyxfer.PeerLostError] if fault == "closes its peer" else []
    with pytest.raises((pyxfer.SenderFailedError, *lost)):
        arrival.wait(PATIENCE)
    pool[0][:] = NEW
    time.sleep(SETTLE)
    assert (pool[0] == NEW).all()


@pytest.mark.parametrize("moment", ["in mid-write", "between transfers"])
def test_the_receiver_hears_that_a_sender_died(engine, pool, make_sender, moment):
    sender = make_sender()
    arrival = engine.expect(7, timeout=600)
    if moment == "in mid-write":
        start_flood(sender, request=7)
        eventually(pool[0].any)
    else:
        write_page(sender, 0, request=7, more=True)
        finish(sender)
    sender.kill()
    with pytest.raises(pyxfer.PeerLostError):
        arrival.wait(PATIENCE)


def test_one_failed_sender_fences_the_others(engine, pool, make_sender):
    failing, flooding = make_sender(), make_sender()
    arrival = engine.expect(7, senders=2)
    start_flood(flooding, request=7)
    eventually(pool[0].any)
    write_page(failing, POOL, request=7)
    with pytest.raises(pyxfer.SenderFailedError):
        arrival.wait()
    pool[0][:] = NEW
    with pytest.raises(pyxfer.RevokedError):
        finish(flooding)
    assert (pool[0] == NEW).all()


@pytest.mark.parametrize("end", ["cancel", "deadline", "unregister", "close"])
def test_a_read_that_has_ended_writes_nothing_more(engine, pool, node, peer, end):
    pages, local = pool
    node.register("data", POOL, fill=OLD)
    remote = peer.region("data")
    transfer = flood(peer.read, local, remote, timeout=1 if end == "deadline" else 600)
    eventually(pages.any)
    node.freeze()
    if end == "cancel":
        assert transfer.cancel() is True
    elif end == "unregister":
        local.unregister()
    elif end == "close":
        peer.close()
    errors = {"deadline": pyxfer.TimedOutError, "unregister": pyxfer.RevokedError}
    with pytest.raises(errors.get(end, pyxfer.CancelledError)):
        transfer.wait()
    pages[:] = NEW
    node.thaw()
    time.sleep(SETTLE)
    assert (pages == NEW).all()


@pytest.mark.parametrize("end", ["cancel", "deadline"])
def test_a_write_that_has_ended_sends_nothing_more(engine, pool, node, peer, end):
    pages, local = pool
    node.register("data", POOL)
    remote = peer.region("data")
    pages[:] = OLD
    node.freeze()
    transfer = flood(peer.write, local, remote, timeout=0.3, notify=b"never")
    if end == "cancel":
        transfer.wait(0.05)
        transfer.cancel()
    with pytest.raises((pyxfer.TimedOutError, pyxfer.CancelledError)):
        transfer.wait()
    pages[:] = NEW  # the pages now hold another user's data
    node.thaw()
    peer.ping().wait()
    time.sleep(SETTLE)
    assert not (node.memory("data") == NEW).any()
    assert node.call(lambda here: here.engine.next_notification(0)) is None

    pages[:] = pattern(POOL, 1)
    peer.write(local, remote).wait()
    assert np.array_equal(node.memory("data"), pages)


def test_success_waits_for_the_target(engine, pool, node, peer):
    node.register("data", POOL)
    remote = peer.region("data")
    node.freeze()
    transfer = peer.write(pool[1], remote, 0, 0, 8)
    assert transfer.wait(SETTLE) is False
    assert not transfer.done() and transfer.exception() is None
    node.thaw()
    assert transfer.wait()
    assert transfer.cancel() is False and transfer.wait()


def test_a_disconnected_peer_may_come_back(engine, pool, make_sender):
    sender = make_sender()
    handle = engine.connect(sender.address)
    start_flood(sender)
    eventually(pool[0].any)
    handle.disconnect()
    pool[0][:] = 0
    with pytest.raises(pyxfer.PeerLostError):
        finish(sender)
    write_page(sender, 2)
    assert finish(sender) and handle.ping().wait()
    assert written_pages(pool[0]) == [2]
    with pytest.raises(pyxfer.NotFoundError):
        engine.disconnect("an unknown name")


@pytest.mark.parametrize("reused", ["request", "memory"])
def test_a_frozen_sender_gains_nothing_from_a_new_grant(engine, pool, make_sender, reused):
    pages, region = pool
    sender, arrival = make_sender(), engine.expect(7)
    start_flood(sender, request=7)
    eventually(pages.any)
    sender.freeze()
    if reused == "request":
        arrival.revoke()
        arrival = engine.expect(7)
    else:
        region.unregister()
        engine.register(pages, "pool")
    pages[:] = NEW
    sender.thaw()
    with pytest.raises(pyxfer.RevokedError):
        finish(sender)
    time.sleep(SETTLE)
    assert (pages == NEW).all()
    assert reused == "memory" or not arrival.done()


def test_a_read_that_races_a_revoke_never_succeeds_with_the_new_bytes(engine, pool, make_sender):
    def read(here, request):
        try:
            here.peer.read(here.local, here.remote, request=request, timeout=0.3).wait()
        except (pyxfer.RevokedError, pyxfer.TimedOutError):
            return True
        return (here.arrays["data"] == request).all()

    pages, reader = pool[0], make_sender()
    for request, pause in enumerate(np.geomspace(0.001, 0.03, 20), start=1):
        pages[:] = request
        with engine.expect(request):
            reader.start(read, request)
            time.sleep(pause)
        pages[::-1] = 0xFF
        assert reader.result()


def test_a_retry_is_not_overwritten_by_the_write_that_timed_out(make_engine, make_node):
    engine, node = make_engine(workers=8), make_node(workers=8)  # so that there are several lanes
    node.register("pool", POOL)
    ours, peer = pattern(POOL, 0), engine.connect(node.address)
    local, remote = engine.register(ours), peer.region("pool")
    offsets = np.arange(0, POOL, 4 * KIB)
    peer.write(local, remote).wait()
    for _ in range(20):
        node.freeze()
        with pytest.raises(pyxfer.TimedOutError):
            peer.write(local, remote, offsets, offsets, 4 * KIB, timeout=0.02).wait()
        retry = peer.write(local, remote, offsets, offsets, 4 * KIB)
        node.thaw()
        retry.wait()
        peer.ping().wait()
        assert np.array_equal(node.memory("pool"), ours)


def test_either_of_two_threads_that_unregister_may_reuse_the_memory(engine, pool, make_sender):
    pages, region = pool
    sender, line = make_sender(), threading.Barrier(2)

    def unregister_and_refill(half):
        line.wait(PATIENCE)
        region.unregister()
        half[:] = NEW

    for _ in range(10):
        pages[:] = 0
        start_flood(sender)
        eventually(pages.any)
        with ThreadPoolExecutor(2) as threads:
            list(threads.map(unregister_and_refill, pages.reshape(2, -1)))
        with pytest.raises(pyxfer.RevokedError):
            finish(sender)
        assert (pages == NEW).all()
        region = engine.register(pages, "pool")
        sender.call(lambda here: setattr(here, "remote", here.peer.region("pool")))


def test_a_connection_that_ends_while_a_batch_is_checked(engine, pool, node, peer):
    """The batch then holds regions of a session that is gone, and must not pass on the next."""
    pages, local = pool
    node.register("theirs", POOL)
    remote, offsets = peer.region("theirs"), np.arange(POOL // 16) * 16
    lengths = np.where(np.arange(len(offsets)) % 2, 16, 0)  # unequal, so that checking is slow
    for turn in range(1, 13):
        pages[:] = turn
        peer.ping().wait()
        cut = threading.Timer(turn / 1000, peer.disconnect)
        cut.start()
        try:
            peer.write(local, remote, offsets, offsets, lengths, timeout=PATIENCE).wait()
        except (pyxfer.CancelledError, pyxfer.PeerLostError):
            pass
        else:
            assert (node.memory("theirs").reshape(-1, 32)[:, 16:] == turn).all()
        cut.join()
    assert peer.write(local, remote).wait() and (node.memory("theirs") == turn).all()


@pytest.mark.parametrize("side", ["local", "remote"])
def test_a_region_that_is_unregistered_while_a_batch_is_checked(make_engine, target, side):
    """The request is granted only afterwards, so nothing may be sent."""
    engine = make_engine(rdma_pack_below=0)  # so that a NIC would be given the stale key
    peer = engine.connect(target.address)
    ours, theirs = np.full(POOL, OLD, np.uint8), np.zeros(POOL, np.uint8)
    offsets = np.arange(POOL // 16) * 16
    lengths = np.where(np.arange(len(offsets)) % 2, 16, 0)  # unequal, so that checking is slow

    def write(request):
        return peer.write(local, remote, offsets, offsets, lengths, request=request)

    with engine.register(ours) as local, target.register(theirs, "pool"):
        remote, began = peer.region("pool"), time.monotonic()
        write(0).cancel()
        duration = time.monotonic() - began
    for request in range(1, 13):
        with engine.register(ours) as local, target.register(theirs, "pool") as region:
            remote, going = peer.region("pool"), local if side == "local" else region
            unregistering = threading.Timer(duration * request / 12, going.unregister)
            unregistering.start()
            with pytest.raises((pyxfer.StaleError, pyxfer.RevokedError)):
                transfer = write(request)
                unregistering.join()
                with target.expect(request):
                    transfer.wait()
            unregistering.join()
    assert not theirs.any() and not engine.stats()["counters"]["retries"]
