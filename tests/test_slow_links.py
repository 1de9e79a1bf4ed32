"""Slow is not dead: links that are slow, silent or lossy, between two network namespaces."""

import socket
import time

import numpy as np
import pytest

import pyxfer
from harness import KIB, MIB, SETTLE, eventually, flood, pattern
from rdma.links import Links
from rdma.pairs import bytes_by_nic, rails

SO_SNDBUFFORCE = 32


def move(sender, direction="write", **options):
    def run(here):
        transfer = getattr(here, direction)(**options)
        transfer.wait()
        return transfer.stats()

    return sender.call(run)


def errors(sender):
    return sum(rail["errors"] for rail in sender.stats()["peers"][0]["rails"])


def link_is_up(sender, link):
    return (f"link{link}", f"link{link}") in rails(sender.stats(), "up", "tcp")


def two_links(stack, megabits=(1000, 1000), nbytes=MIB, **options):
    links = stack.enter_context(Links(megabits))
    sender, receiver = links.pair(nbytes, workers=2, **options)
    eventually(lambda: link_is_up(sender, 0) and link_is_up(sender, 1))
    return links, sender, receiver


@pytest.mark.parametrize("direction", ["write", "read"])
@pytest.mark.parametrize(("megabits", "queue"), [(4, "100ms"), (1, "3s")])
def test_a_slow_link_carries_each_byte_once(stack, direction, megabits, queue):
    """The transfer takes longer than `peer_timeout`, and than a rail may be silent."""
    nbytes, links = megabits * 400_000, stack.enter_context(Links([megabits], queue))
    sender, receiver = links.pair(nbytes, workers=2, peer_timeout=2)
    assert not move(sender, direction)["retries"] and not errors(sender)
    assert np.array_equal(receiver.memory("pool"), sender.memory("data"))
    assert links.bytes_on_wire(0) < 1.5 * nbytes


def test_many_senders_share_a_slow_link(stack):
    def write_from_each(here, address):
        transfers = []
        for i in range(16):
            engine = pyxfer.Engine(transports="tcp", secret="links", peer_timeout=2, workers=1)
            here.engines.append(engine)
            peer = engine.connect(address)
            transfers.append((peer, engine.register(pattern(MIB, i)), peer.region("pool"), i))
        started = [peer.write(*ends, 0, i * MIB, MIB) for peer, *ends, i in transfers]
        return all(transfer.wait() for transfer in started)

    links = stack.enter_context(Links([40], "100ms"))
    senders, receiver = links.node(0), links.node(1, peer_timeout=2)
    receiver.register("pool", 16 * MIB)
    senders.call(lambda here: setattr(here, "engines", []))
    assert senders.call(write_from_each, receiver.address)
    assert np.array_equal(receiver.memory("pool"), np.hstack([pattern(MIB, i) for i in range(16)]))


def test_a_much_slower_link_gets_no_part_of_a_short_transfer(stack):
    _, sender, receiver = two_links(stack, (2000, 2))
    for _ in range(5):
        move(sender)
    before = bytes_by_nic(sender.stats(), transport="tcp")
    for _ in range(20):
        move(sender)
    carried = bytes_by_nic(sender.stats(), transport="tcp") - before
    assert carried["link1"] <= 64 * KIB, "a few slices measure it again"
    assert np.array_equal(receiver.memory("pool"), pattern(MIB, 1))


@pytest.mark.parametrize("direction", ["write", "read"])
@pytest.mark.parametrize("link", [0, 1], ids=["with the messages", "without"])
def test_a_silent_link_is_found_by_its_missing_acknowledgements(stack, link, direction):
    """And not by the timer of seconds that stands behind that."""
    links, sender, receiver = two_links(stack)
    move(sender, direction)
    links.cut(link)
    eventually(lambda: move(sender, direction, notify=b"!") and not link_is_up(sender, link))
    rail = rails(sender.stats(), transport="tcp")[f"link{link}", f"link{link}"]
    assert "nothing is acknowledged on it" in rail["reason"]
    assert np.array_equal(receiver.memory("pool"), sender.memory("data"))


@pytest.mark.parametrize("old", [0, 1], ids=["old-to-new", "new-to-old"])
def test_a_link_fails_and_returns_beside_a_released_peer(stack, released, old):
    environments = [released if end == old else None for end in (0, 1)]
    links, sender, receiver = two_links(stack, environments=environments)
    links.cut(0)
    eventually(lambda: move(sender, notify=b"!") and not link_is_up(sender, 0))
    assert np.array_equal(receiver.memory("pool"), pattern(MIB, 1))
    links.heal(0)
    eventually(lambda: move(sender, notify=b"!") and link_is_up(sender, 0))


def write_for(here, seconds, nbytes):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        here.write(0, 0, nbytes).wait()


@pytest.mark.parametrize("nbytes", [256, 16 * MIB])
def test_no_link_is_blamed_for_a_peer_that_pauses(stack, nbytes):
    """Its kernel then delays some acknowledgements, and not others."""
    _, sender, receiver = two_links(stack, nbytes=nbytes)
    sender.start(write_for, 2, nbytes)
    for pause in [0.06] * 12 + [2 * SETTLE]:
        time.sleep(0.05)
        receiver.freeze()
        time.sleep(pause)
        receiver.thaw()
    sender.result()
    assert not errors(sender)


@pytest.mark.parametrize("end", [0, 1])
def test_no_link_is_blamed_for_a_lost_packet(stack, end):
    links, sender, _ = two_links(stack)
    links.lose(end, one_in=499)
    sender.call(write_for, 2, 4 * KIB)
    assert not errors(sender)


def test_a_window_recovers_behind_a_queue_that_others_have_filled(stack):
    def sink(here):
        here.sink = socket.socket(type=socket.SOCK_DGRAM)
        here.sink.bind(("10.78.0.2", 7000))

    def fill(here):
        """TCP would keep its own host's queue short. This blocks when it has queued 1 MiB."""
        with socket.socket(type=socket.SOCK_DGRAM) as sender:
            sender.setsockopt(socket.SOL_SOCKET, SO_SNDBUFFORCE, MIB)
            for _ in range(1_000_000):
                sender.sendto(bytes(1400), ("10.78.0.2", 7000))

    links = stack.enter_context(Links([200], "60ms"))
    sender, _ = links.pair(4 * MIB, workers=1)
    move(sender)
    links.child(1).call(sink)
    before = links.bytes_on_wire(0)
    links.child(0).start(fill)
    eventually(lambda: links.bytes_on_wire(0) > before + 16 * MIB)
    move(sender)
    before = links.bytes_on_wire(0)
    move(sender)
    assert links.bytes_on_wire(0) - before < 24 * 4 * MIB


def test_the_small_lane_keeps_off_a_much_slower_link(stack):
    def lane_beside_bulk(here):
        bulk = flood(here.peer.write, here.regions["data"], here.peer.region("pool"))
        for _ in range(100):
            here.write(0, 0, 16 * KIB).wait()
        bulk.cancel()
        return [rail for rail in here.engine.stats()["peers"][0]["rails"] if rail["lane"] == 255]

    _, sender, _ = two_links(stack, (1000, 8), 4 * MIB)
    assert [rail["local"] for rail in sender.call(lane_beside_bulk)] == ["link0"]


def test_a_link_that_drops_large_packets_stays_out_until_it_is_mended(stack):
    links, sender, receiver = two_links(stack)
    links.drop_large_packets(1)
    eventually(lambda: move(sender)["retries"])
    end = time.monotonic() + 1.5
    while time.monotonic() < end:
        assert not move(sender)["retries"] and not link_is_up(sender, 1)
    links.heal(1)
    eventually(lambda: link_is_up(sender, 1))
    assert np.array_equal(receiver.memory("pool"), pattern(MIB, 1))
