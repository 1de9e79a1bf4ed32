"""Bytes and messages that the network delivers late, twice, never, or changed."""

import contextlib
import os
import re
import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest

import pyxfer
from harness import KIB, MIB, NEW, OLD, PATIENCE, SETTLE, eventually
from relay import Relay, message
from slow_page import SlowPage

PAGE = 4 * KIB
LATER_CLOCK = ["unshare", "-T" if os.geteuid() == 0 else "-rT", "--monotonic=1000"]
OLD_BYTES = re.escape(bytes([OLD]) * 64)
REQUEST_TO_SEND, COMMIT, FENCE, REVOKE_REGION = map(message, [3, 4, 6, 13])


@pytest.fixture
def settings():
    """Several lanes, and no timeout that passes during a test."""
    return {"transports": "tcp", "workers": 4, "timeout": 600, "peer_timeout": 600}


class Path:
    """An initiator that reaches the target's `pages` through a relay, on several lanes."""

    def __init__(self, engine, target, relay):
        self.relay, self.pages = relay, np.zeros(MIB, np.uint8)
        self.region = target.register(self.pages, "pool")
        self.peer = engine.connect(relay.address)
        self.remote = self.peer.region("pool")
        self.sources = {byte: engine.register(np.full(MIB, byte, np.uint8)) for byte in (OLD, NEW)}

        def lanes_up():
            self.peer.write(self.sources[NEW], self.remote).wait()
            rails = engine.stats()["peers"][0]["rails"]
            return sum(rail["transport"] == "tcp" and rail["state"] == "up" for rail in rails)

        eventually(lambda: lanes_up() > 1)
        self.pages[:] = 0
        self.page = self.pages[:PAGE]

    def write(self, byte, remote=None, at=0, **options):
        return self.peer.write(self.sources[byte], remote or self.remote, 0, at, PAGE, **options)

    def write_and_hold(self, **options):
        """Gives a write of OLD bytes, and the stream in which they wait."""
        caught = self.relay.catch(OLD_BYTES)
        return self.write(OLD, **options), caught()


@pytest.fixture
def path(stack, engine, target):
    return Path(engine, target, stack.enter_context(Relay(target.address)))


def test_a_cancelled_write_never_overwrites_a_later_one(path):
    cancelled, late = path.write_and_hold()
    assert cancelled.cancel()
    later = path.write(NEW)
    later.wait(SETTLE)
    late.deliver_and_close()
    assert later.wait() and (path.page == NEW).all()


def test_a_write_on_a_broken_connection_is_never_copied_after_its_retry(path):
    """The initiator has seen the break. The target has not, and hears of it late."""
    transfer, late = path.write_and_hold()
    path.relay.catch(FENCE)
    late.cut_off_sender()
    if transfer.wait(SETTLE):
        path.page[:] = NEW
        late.deliver_and_close()
        assert (path.page == NEW).all()
    else:
        path.relay.release_all()
        assert transfer.wait() and (path.page == OLD).all()


def test_a_write_of_a_lost_session_never_overwrites_one_of_the_next(path):
    lost, late = path.write_and_hold()
    for stream in list(path.relay.streams):
        stream.hold()
    path.peer.disconnect()
    assert lost.exception()
    path.write(NEW).wait()
    late.deliver_and_close()
    assert (path.page == NEW).all()


@pytest.mark.parametrize("lost", ["rail", "session", "two sessions"])
def test_nothing_succeeds_while_the_target_still_copies_what_was_lost(stack, path, target, lost):
    slow = SlowPage()
    stack.callback(slow.release)
    target.register(slow.array, "slow")
    remote = path.peer.region("slow")
    slow.arm()
    transfer, stream = path.write_and_hold(remote=remote)
    stream.release()
    slow.wait_for_a_copy()
    if lost == "rail":
        transfer.cancel()
        stream.cut()
    else:
        path.peer.disconnect()
    if lost == "two sessions":
        path.peer.ping()
        eventually(lambda: path.peer.connected)
        path.peer.disconnect()
    later = path.write(NEW)  # elsewhere, or the page would stop it too
    assert not later.wait(SETTLE)
    slow.release()
    assert later.wait() and (path.page == NEW).all()


@pytest.mark.parametrize("held", ["the whole frame", "half the payload"])
@pytest.mark.parametrize("fence", ["revoke", "unregister", "disconnect"])
def test_bytes_in_the_network_are_dropped_after_a_fence(engine, target, path, fence, held):
    """Not even if the request id, the region's name and its memory are all in use again."""
    arrival = target.expect(7)
    transfer, late = path.write_and_hold(request=7 if fence == "revoke" else None)
    if held == "half the payload":
        late.release(keep=PAGE // 2)
        eventually(path.page.any)
    if fence == "revoke":
        arrival.revoke()
        target.expect(7)
    elif fence == "unregister":
        path.region.unregister()
        target.register(path.pages, "pool")
    else:
        target.disconnect(engine.name)
    path.page[:] = NEW
    late.deliver_and_close()
    assert (path.page == NEW).all()
    with pytest.raises(pyxfer.Error):
        transfer.wait()


@pytest.mark.parametrize("direction", ["write", "read"])
def test_disconnect_fences_a_peer_in_its_handshake(stack, make_engine, direction):
    """The destination's owner disconnects a peer that has not yet given its name."""
    initiator, target = make_engine("the initiator"), make_engine("the target")
    ours, theirs = np.full(PAGE, OLD, np.uint8), np.full(PAGE, NEW, np.uint8)
    target.register(theirs, "pool")
    with initiator.connect(target.address) as peer:
        regions = initiator.register(ours), peer.region("pool")
    owner, other = (target, initiator) if direction == "write" else (initiator, target)
    relay = stack.enter_context(Relay(target.address))
    caught = relay.catch(other.name.encode())
    transfer = getattr(initiator.connect(relay.address, wait=False), direction)(*regions)
    handshake = caught()
    with contextlib.suppress(pyxfer.NotFoundError):
        owner.disconnect(other.name)
    handshake.release()
    with pytest.raises(pyxfer.Error):
        transfer.wait()
    assert (ours == OLD).all() and (theirs == NEW).all()


@pytest.mark.parametrize("others", [0, 1100], ids=["remembered", "crowded out"])
@pytest.mark.parametrize("clock", ["shared", "its own"])
def test_disconnect_fences_a_peer_that_is_cut_off(stack, target, make_node, clock, others):
    """Its connection reaches the owner only after the call. What it submits later still works."""
    pages = np.zeros((2, PAGE), np.uint8)
    target.register(pages, "pool")
    writer = make_node(prefix=LATER_CLOCK if clock == "its own" else ())
    writer.register("data", PAGE, fill=OLD)
    relay = stack.enter_context(Relay(target.address, started=False))

    def connect(here, direct, relayed):
        here.remote = here.engine.connect(direct).region("pool")
        here.peer, here.transfers = here.engine.connect(relayed, wait=False), []

    def write(here, at):
        here.transfers.append(here.peer.write(here.regions["data"], here.remote, 0, at, PAGE))

    writer.call(connect, target.address, relay.address)
    writer.call(write, 0)
    for name in [writer.name, *map(str, range(others))]:
        with contextlib.suppress(pyxfer.NotFoundError):
            target.disconnect(name)
    time.sleep(SETTLE)  # the stamp's delay counts against it, if the clocks differ
    writer.call(write, PAGE)
    relay.start()
    with pytest.raises(pyxfer.PeerLostError, match="has disconnected this engine"):
        writer.call(lambda here: here.transfers[0].wait())
    assert writer.call(lambda here: here.transfers[1].wait())
    assert not pages[0].any() and (pages[1] == OLD).all()


def test_disconnect_fences_a_released_peer_in_its_handshake(stack, target, make_node, released):
    def write(here, direct, relayed):
        remote = here.engine.connect(direct).region("pool")
        here.transfer = here.engine.connect(relayed, wait=False).write(here.regions["data"], remote)

    page, writer = np.zeros(PAGE, np.uint8), make_node("the writer", env=released)
    target.register(page, "pool")
    writer.register("data", PAGE, fill=OLD)
    relay = stack.enter_context(Relay(target.address))
    caught = relay.catch(b"the writer")
    writer.call(write, target.address, relay.address)
    handshake = caught()
    with contextlib.suppress(pyxfer.NotFoundError):
        target.disconnect(writer.name)
    handshake.release()
    with pytest.raises(pyxfer.Error):
        writer.call(lambda here: here.transfer.wait())
    assert not page.any()


def test_an_arrival_waits_for_a_part_that_is_late_on_another_handle(engine, target, path):
    """The target does not even know of that part yet."""
    arrival, caught = target.expect(7), path.relay.catch(REQUEST_TO_SEND)
    first = path.write(OLD, request=7, more=True)
    late = caught()
    last = engine.connect(target.address).notify(b"", request=7)
    if not arrival.wait(SETTLE):
        late.release()
    assert arrival.wait() and (path.page == OLD).all()
    assert first.wait() and last.wait()


def test_a_write_that_the_target_dropped_fails_before_the_writer_is_told_why(target, path):
    transfer, late = path.write_and_hold()
    path.relay.catch(REVOKE_REGION)
    with ThreadPoolExecutor(1) as thread:
        late.release(keep=PAGE // 2)
        eventually(path.page.any)
        unregistering = thread.submit(path.region.unregister)
        eventually(lambda: not target.stats()["regions"])
        late.release()
        with pytest.raises(pyxfer.RevokedError):
            transfer.wait(PATIENCE)
        path.relay.release_all()
    unregistering.result()


def test_a_commit_that_comes_after_the_revoke_notifies_nobody(target, path):
    arrival, caught = target.expect(7), path.relay.catch(COMMIT)
    transfer = path.write(OLD, request=7, notify=b"in place")
    commit = caught()
    if arrival.revoke():  # or it has come another way
        commit.release()
        with pytest.raises(pyxfer.RevokedError):
            transfer.wait()
        path.peer.ping().wait()
        assert target.next_notification(0) is None


@pytest.mark.parametrize("lost", ["the message", "its answer"])
def test_a_notification_comes_once_though_its_connection_breaks(target, path, lost):
    caught = path.relay.catch(b"just once")
    transfer = path.peer.notify(b"just once")
    stream = caught()
    if lost == "its answer":
        stream.reverse.hold()
        stream.release()
        eventually(lambda: target.stats()["counters"]["notifications"])
    stream.cut()
    assert transfer.wait(PATIENCE) and path.peer.notify(b"the next").wait()
    heard = [notification.data for notification in iter(lambda: target.next_notification(0), None)]
    assert heard == [b"just once", b"the next"]


def test_the_sender_hears_of_its_success_though_the_receiver_closes_as_the_answer_is_lost(
    target, path
):
    arrival, caught = target.expect(7), path.relay.catch(COMMIT)
    transfer = path.write(OLD, request=7)
    commit = caught()
    commit.reverse.hold()
    commit.release()
    assert arrival.wait()
    with ThreadPoolExecutor(1) as thread:
        began, closing = time.monotonic(), thread.submit(target.close)
        wait([closing], 0.02)
        commit.cut()
        error = eventually(transfer.done) and transfer.exception()
        assert not error or time.monotonic() - began > 0.2  # as long as `close` is said to wait


def test_a_peer_knows_of_an_unregister_once_it_has_returned(path):
    caught = path.relay.catch(REVOKE_REGION)
    delay = threading.Timer(0.02, lambda: caught().release())
    began = time.monotonic()
    delay.start()
    path.region.unregister()
    if time.monotonic() - began < 0.2:  # as long as it is said to wait
        with pytest.raises(pyxfer.StaleError):
            path.write(NEW).wait()
    delay.join()


@pytest.mark.parametrize("forgery", ["offset", "region"])
def test_the_target_checks_each_slice_itself(target, path, forgery):
    at, memory = 0x12340, np.zeros(3 * MIB, np.uint8)
    piece = struct.pack("<IIQ", 1, PAGE, at)  # follows the region's key
    target.register(memory[:MIB], "open")
    target.register(memory[2 * MIB :], "read-only", access="read")

    def start_and_hold(move, name):
        caught = path.relay.catch(re.escape(piece))
        transfer = move(path.sources[NEW], path.peer.region(name), 0, at, PAGE)
        stream = caught()
        key_at = stream.held.index(piece) - 8
        return transfer, stream, slice(key_at, key_at + 8)

    read, stream, key = start_and_hold(path.peer.read, "read-only")
    forbidden = stream.held[key]
    stream.release()
    read.wait()
    memory[:] = OLD
    write, stream, key = start_and_hold(path.peer.write, "open")
    if forgery == "offset":
        struct.pack_into("<Q", stream.held, key.stop + 8, MIB - PAGE + 1)
    else:
        stream.held[key] = forbidden
    stream.release()
    with pytest.raises(pyxfer.OutOfRangeError if forgery == "offset" else pyxfer.DeniedError):
        write.wait()
    assert (memory == OLD).all()


def test_a_region_is_usable_though_its_announcement_is_late(engine, target, path):
    caught, page = path.relay.catch(message(8)), np.zeros(PAGE, np.uint8)
    target.register(page, "new")
    announcement, remote = caught(), engine.connect(target.address).region("new")
    transfer = path.write(OLD, remote)
    assert not transfer.wait(SETTLE)
    announcement.release()
    assert transfer.wait() and (page == OLD).all()
