"""Peers that die, freeze, restart or fall behind."""

import time

import numpy as np
import pytest

import pyxfer
from harness import KIB, MIB, PATIENCE, eventually, flood, pattern

pytestmark = pytest.mark.usefixtures("transport")


@pytest.mark.parametrize("direction", ["write", "read"])
def test_a_killed_peer_is_lost(engine, node, peer, direction):
    node.register("pool", 4 * MIB, fill=1)
    ours = np.zeros(4 * MIB, np.uint8)
    transfer = flood(getattr(peer, direction), engine.register(ours), peer.region("pool"))
    eventually(lambda: ours[0] == node.memory("pool", 0, 1)[0])
    node.kill()
    with pytest.raises(pyxfer.PeerLostError, match=node.address):
        transfer.wait(PATIENCE)
    assert not peer.connected
    with pytest.raises(pyxfer.RefusedError):
        peer.ping().wait()


def test_heartbeats_find_a_silent_peer_and_it_may_return(make_engine, node):
    engine = make_engine(peer_timeout=1)
    peer = engine.connect(node.address)
    node.register("pool", KIB)
    local, remote = engine.register(pattern(KIB, 1)), peer.region("pool")
    node.freeze()
    with pytest.raises(pyxfer.PeerLostError):
        peer.ping(timeout=600).wait(PATIENCE)
    node.thaw()
    peer.write(local, remote).wait()  # the same process, so the handle is still good
    assert np.array_equal(node.memory("pool"), pattern(KIB, 1))


def test_the_receiver_finds_a_silent_sender(make_engine, node):
    engine = make_engine(peer_timeout=1)
    arrival = engine.expect(7, timeout=600)
    node.connect(engine.address)
    node.call(lambda here: here.peer.notify(b"", request=7, more=True).wait())
    node.freeze()
    with pytest.raises(pyxfer.PeerLostError):
        arrival.wait(PATIENCE)


def test_an_idle_peer_is_not_silent(make_engine, node):
    engine = make_engine(peer_timeout=1)  # the node's own is ten times that
    transfer = engine.connect(node.address).notify(b"", request=7)
    assert transfer.wait(2) is False
    assert node.call(lambda here: here.engine.expect(7).wait()) and transfer.wait()


def test_time_spent_stopped_does_not_count_towards_the_peer_timeout(engine, make_node):
    def start(here):
        here.transfer = here.peer.notify(b"", request=7)

    sleeper = make_node(peer_timeout=1)
    sleeper.connect(engine.address)
    sleeper.call(start)
    sleeper.freeze()
    time.sleep(1.5)
    sleeper.thaw()
    assert engine.expect(7).wait()
    assert sleeper.call(lambda here: here.transfer.wait())


def test_a_restarted_peer_is_reached_again_but_old_handles_are_stale(engine, node, peer, make_node):
    node.register("pool", KIB)
    local, old = engine.register(pattern(KIB, 1)), peer.region("pool")
    node.kill()
    eventually(lambda: not peer.connected)
    reborn = make_node(listen=node.address)
    reborn.register("pool", KIB)
    with pytest.raises(pyxfer.StaleError):
        peer.write(local, old).wait()
    assert not reborn.memory("pool").any()
    peer.write(local, peer.region("pool")).wait()
    assert np.array_equal(reborn.memory("pool"), pattern(KIB, 1))


def test_one_peers_handle_means_nothing_to_another(engine, node, peer, make_engine):
    other, pages = make_engine(), np.zeros(KIB, np.uint8)
    other.register(pages, "pool")
    node.register("pool", KIB)
    with pytest.raises(pyxfer.StaleError):
        local = engine.register(pattern(KIB, 1))
        engine.connect(other.address).write(local, peer.region("pool")).wait()
    assert not pages.any()


def test_a_frozen_peer_delays_no_other(make_engine, node, make_node):
    engine, healthy = make_engine(workers=1, peer_timeout=600), make_node()
    local, peers = engine.register(pattern(4 * MIB, 1)), {}
    for each in (node, healthy):
        each.register("pool", 4 * MIB)
        peers[each] = engine.connect(each.address)
    remote = peers[node].region("pool")
    node.freeze()
    stuck = flood(peers[node].write, local, remote), engine.connect(node.address, wait=False).ping()
    peers[healthy].write(local, peers[healthy].region("pool")).wait()
    assert np.array_equal(healthy.memory("pool"), pattern(4 * MIB, 1))
    assert pyxfer.wait_any(stuck, timeout=0) is None


def test_all_that_was_held_for_a_peer_is_freed(node, make_node):
    def holdings():
        with open(f"/proc/{node.pid}/maps") as maps:
            return node.descriptors(), node.threads(), sum("memfd:" in line for line in maps)

    def write(here):
        here.peer.write(here.regions["data"], here.peer.region("pool")).wait()

    node.register("pool", 8 * MIB)
    before = holdings()
    for _ in range(2):
        visitor = make_node()
        visitor.register("data", 8 * MIB)
        visitor.connect(node.address)
        visitor.call(write)
        assert holdings() > before
        visitor.kill()
        eventually(lambda: holdings() == before and not node.stats()["peers"])


def test_connections_do_not_multiply(engine, node, peer):
    node.register("pool", 8 * MIB)
    local, remote = engine.register(pattern(8 * MIB, 1)), peer.region("pool")
    before = node.descriptors()
    transfers = [peer.write(local, remote, at, at, 4 * KIB) for at in range(0, 8 * MIB, 4 * KIB)]
    assert all(transfer.wait() for transfer in transfers)
    assert node.descriptors() <= before + 16
    assert np.array_equal(node.memory("pool"), pattern(8 * MIB, 1))


def test_a_full_queue_pushes_back(make_engine, node):
    peer = make_engine(max_pending=8).connect(node.address)
    node.freeze()
    waiting = [peer.ping() for _ in range(8)]
    with pytest.raises(pyxfer.BusyError, match="max_pending"):
        peer.ping()
    waiting.pop().cancel()
    waiting.append(peer.ping())
    node.thaw()
    assert all(transfer.wait() for transfer in waiting)


def test_unread_notifications_are_bounded_and_none_is_lost(engine, make_engine):
    receiver, message, accepted = make_engine(), bytes(64 * KIB), 0
    peer = engine.connect(receiver.address)
    with pytest.raises(pyxfer.BusyError):
        while accepted < 16 * KIB:  # a gibibyte
            peer.notify(message).wait()
            accepted += 1
    assert sum(1 for _ in iter(lambda: receiver.next_notification(0), None)) == accepted
    assert peer.notify(message).wait()
