"""Names, against each kind of store."""

import gc
import os
import socket
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pyxfer
from cluster import stores
from cluster.stores import DictStore, reaches
from harness import PATIENCE, eventually
from pyxfer.compat.mooncake import TransferEngine
from pyxfer.metadata._location import parse


@pytest.mark.parametrize("name", ["decode-0", "127.0.0.1:1", 'é "x"/[*]?&key=%20+#'])
def test_a_peer_is_reached_by_its_name(url, member, name):
    a, b = member("a", url), member(name, url)
    assert (a.engine.peers(), b.engine.peers()) == ([name], ["a"])
    a.deliver(a.engine.connect(name), b)


def test_an_address_still_works_and_an_unknown_name_is_said_to_be(url, member):
    a, b = member("a", url), member("b", None)
    a.deliver(a.engine.connect(b.engine.address), b)
    with pytest.raises(pyxfer.NotFoundError, match="no engine called 'b'"):
        a.engine.connect("b")


def test_namespaces_do_not_meet(url, member):
    a, _, _ = member("a", url), member("a", url + "x"), member("b", url + "x")
    assert a.engine.peers() == []


def test_a_live_holder_keeps_its_name(url, member):
    a, b = member("a", url), member("b", url)
    with pytest.raises(pyxfer.ExistsError, match=b.engine.address):
        member("b", url)
    with pytest.raises(pyxfer.ExistsError):
        member("b", url, secret="another")
    a.deliver(a.engine.connect("b"), b)


def test_one_of_many_claimants_wins(url, member):
    with ThreadPoolExecutor(6) as pool:
        claims = [pool.submit(member, "b", url) for _ in range(6)]
    winners = [claim.result() for claim in claims if not claim.exception()]
    assert sum(isinstance(claim.exception(), pyxfer.ExistsError) for claim in claims) == 5
    a = member("a", url)
    a.deliver(a.engine.connect("b"), *winners)


def test_a_dead_holder_is_replaced_and_found_again(url, member, make_node):
    first, a = make_node("b", metadata=url, peer_timeout=60), member("a", url)
    peer = a.engine.connect("b")
    peer.ping().wait()
    first.kill()
    eventually(lambda: not peer.connected)
    with pytest.raises(pyxfer.TimedOutError, match="silent: 'b'"):
        a.engine.wait_for_peers(["b"], timeout=0.5)
    b = member("b", url)
    eventually(lambda: reaches(peer))
    a.deliver(peer, b)


@pytest.mark.parametrize("start", ["transfer", "dropped transfer", "connect", "mooncake"])
def test_a_transfer_that_connects_to_a_silent_holder_follows_its_replacement(url, stack, start):
    def publish(address):
        record = f'{{"version":1,"name":"b","address":"{address}","generation":"1"}}'
        assert client.swap("b", client.get("b"), record.encode(), 60)

    def by_mooncake():
        engine = TransferEngine()
        assert engine.initialize("127.0.0.1:1", url, "tcp", "") == 0
        assert engine.transfer_sync_write("b", ours.ctypes.data, theirs.ctypes.data, 8) == 0
        assert theirs.all()

    def by_dropped_transfer():
        a.connect("b", wait=False).notify(b"hello")
        assert b.next_notification(PATIENCE).data == b"hello"

    client, ours, theirs = parse(url).open(), np.ones(8, np.uint8), np.zeros(8, np.uint8)
    stack.callback(client.close)
    a = stack.enter_context(pyxfer.Engine("a", metadata=url, peer_timeout=600))
    (b := stack.enter_context(pyxfer.Engine("b"))).register(theirs)
    starts = {
        "transfer": lambda: a.connect("b", wait=False).ping().wait(),
        "dropped transfer": by_dropped_transfer,
        "connect": lambda: a.connect("b"),
        "mooncake": by_mooncake,
    }
    with ThreadPoolExecutor(1) as pool, socket.create_server(("127.0.0.1", 0)) as silent:
        publish(f"127.0.0.1:{silent.getsockname()[1]}")
        outcome = pool.submit(starts[start])
        silent.settimeout(PATIENCE)
        with silent.accept()[0]:
            time.sleep(0.1)  # past the lookup that precedes a transfer
            publish(b.address)
            outcome.result(PATIENCE)


def test_a_peer_without_transfers_is_not_looked_up(member):
    store, lookups = DictStore(), []
    a, b = member("a", store, peer_timeout=0.6), member("b", store)
    peer = a.engine.connect("b")
    b.engine.close()
    eventually(lambda: not reaches(peer) and store.names() == ["a"])
    a.engine.peers()  # the lookups so far are over
    store.get = lambda name, get=store.get: lookups.append(name) or get(name)
    time.sleep(0.6)
    assert "b" not in lookups


def test_another_engine_at_the_holders_address_is_not_the_holder(url, member):
    client, other = parse(url).open(), member("other", None).engine
    for name, address in ("b", other.address), ("c", "no address"):
        record = f'{{"version":1,"name":"{name}","address":"{address}","generation":"1"}}'
        assert client.swap(name, None, record.encode(), 60)
    assert client.swap("d", None, b"rubbish", 60)
    assert client.swap("e", None, b'{"version":2}', 60)
    client.close()
    a = member("a", url)
    with pytest.raises(pyxfer.RefusedError):
        a.engine.connect("b").ping().wait()
    for name in "bcd":
        successor = member(name, url)
        a.deliver(a.engine.connect(name), successor)
    with pytest.raises(pyxfer.ExistsError, match="upgrade"):
        member("e", url)
    with pytest.raises(pyxfer.InvalidError, match="upgrade"):
        a.engine.connect("e")
    assert a.engine.wait_for_peers(3) == ["b", "c", "d"]


def test_closing_dropping_and_exiting_all_give_the_name_up(url, member, make_node):
    a = member("a", url).engine
    threads, process = set(threading.enumerate()), make_node("b", metadata=url, peer_timeout=60)
    closed, dropped = pyxfer.Engine("c", metadata=url), pyxfer.Engine("d", metadata=url)
    dropped.connect("a").ping().wait()
    assert a.wait_for_peers(3) == ["b", "c", "d"]
    closed.close()
    del dropped
    gc.collect()
    process.close()
    eventually(lambda: a.peers() == [] and set(threading.enumerate()) <= threads)
    with pytest.raises(pyxfer.ClosedError):
        closed.peers()


def test_waiting_for_peers(url, member):
    a = member("a", url).engine
    with pytest.raises(pyxfer.TimedOutError, match=r"0 of 2 peers.*'b', 'c'"):
        a.wait_for_peers(["c", "b"], timeout=0.3)
    with ThreadPoolExecutor() as pool:
        waits = [pool.submit(a.wait_for_peers, wanted) for wanted in (2, ["c", " b"], "c")]
        member("b", url), member("c", url)
    assert [wait.result() for wait in waits] == [["b", "c"], ["b", "c"], ["c"]]
    assert a.wait_for_peers([]) == []
    with pytest.raises(pyxfer.InvalidError, match="timeout"):
        a.peers(timeout=float("nan"))


def test_a_lease_ends_with_its_holder_and_no_sooner(url, member, make_node):
    a, process = member("a", url, peer_timeout=1), make_node("b", metadata=url, peer_timeout=1)
    b = member("c", url)
    assert b.engine.wait_for_peers(2) == ["a", "b"]
    process.kill()
    eventually(lambda: b.engine.peers() == ["a"])
    b.deliver(b.engine.connect("a"), a)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_leaves_the_name_alone(url, member):
    a, b = member("a", url), member("b", url)
    if (child := os.fork()) == 0:
        try:
            with pytest.raises(pyxfer.ClosedError):
                b.engine.peers()
            b.engine.close()
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    a.deliver(a.engine.connect("b"), b)


def test_a_store_of_the_users_own(member):
    store = DictStore()
    a, b = member("a", store), member("b", store)
    a.deliver(a.engine.connect("b"), b)
    b.engine.close()
    eventually(lambda: store.names() == ["a"])
    with pytest.raises(TypeError, match="get, swap, renew and names"):
        member("c", {})


def test_a_label_is_never_taken_for_an_address(member):
    a, bystander = member("127.0.0.1:1", DictStore()), member("bystander", None)
    with pytest.raises(pyxfer.NotFoundError):
        a.engine.connect(bystander.engine.address)


def test_a_failed_lookup_keeps_no_engine_alive(member):
    store = DictStore()
    engine, b = pyxfer.Engine("a", metadata=store), member("b", store)
    assert engine.wait_for_peers(np.int64(1)) == ["b"]
    held = [engine.connect("b")]
    b.engine.close()
    eventually(lambda: not held[0].connected)
    store.get = lambda name: 1 / 0
    assert not reaches(held.pop())
    dropped = weakref.ref(engine)
    del engine
    eventually(lambda: (gc.collect(), dropped() is None)[1])


def test_a_restart_on_the_same_port_does_not_mistake_itself_for_the_holder(member):
    store, listen = DictStore(), f"127.0.0.1:{stores.free_ports(1)[0]}"
    first = member("b", store, listen=listen)
    record = store.get("b")
    first.engine.close()
    eventually(lambda: not store.names())
    store.records["b"] = record
    member("b", store, listen=listen)
    assert store.get("b") not in (None, record)


@pytest.mark.parametrize("metadata", [None, "", " p2phandshake "])
def test_without_a_store_a_name_is_explained(member, metadata):
    engine = member("a", metadata).engine
    for call in lambda: engine.connect("decode-0"), engine.peers:
        with pytest.raises(pyxfer.InvalidError, match="metadata="):
            call()


def test_the_variable_is_used_unless_the_argument_is_given(member, monkeypatch):
    monkeypatch.setenv("PYXFER_METADATA", "zookeeper://a")
    member("a", "P2PHANDSHAKE")
    with pytest.raises(pyxfer.InvalidError, match="PYXFER_METADATA"):
        member("a", None)


def test_a_missing_client_is_named_with_its_extra(member, monkeypatch):
    monkeypatch.setitem(sys.modules, "etcd3gw", None)
    with pytest.raises(ModuleNotFoundError, match=r"pip install 'pyxfer\[etcd\]'"):
        member("a", "etcd://127.0.0.1:1")
