"""Labels, watches, and leaving the list."""

import asyncio
import threading
import time

import pytest

import pyxfer
from cluster import stores
from cluster.stores import DictStore
from harness import PATIENCE, eventually
from pyxfer.metadata import PeerEvent, _listing

DECODE = {"role": "decode"}
QUIET = 0.8  # several readings of the list
EACH_CLIENT = pytest.mark.parametrize("server", ["etcd", "redis", "http"], indirect=True)


def take(watch, count=1):
    return [watch.next(PATIENCE)[:2] for _ in range(count)]


def test_labels_choose_peers(url, member):
    odd = {"role": "decode", 'zone "é"': "a=b,c", "rank": 3}
    a, b = member("a", url).engine, member("b", url, labels=odd).engine
    member("c", url, labels=DECODE), member("d", url, labels={"role": "prefill"})
    assert a.labels_of("b") == b.labels == odd | {"rank": "3"} and a.labels == {}
    assert a.peers(labels=DECODE) == a.wait_for_peers(2, labels="role=decode") == ["b", "c"]
    assert a.peers(labels=odd) == ["b"] and a.peers() == ["b", "c", "d"]
    with pytest.raises(pyxfer.TimedOutError, match="'d'"):
        a.wait_for_peers(["d"], labels=DECODE, timeout=0.3)
    with pytest.raises(pyxfer.NotFoundError):
        a.labels_of("e")


def test_the_variable_gives_labels_unless_the_argument_does(make_engine, monkeypatch):
    monkeypatch.setenv("PYXFER_LABELS", " role = decode ,zone=a,\r\n\r\nspare=,")
    assert make_engine().labels == {"role": "decode", "zone": "a", "spare": ""}
    assert make_engine(labels={}).labels == {}


@pytest.mark.parametrize(
    ("labels", "words"),
    [
        ("decode", "KEY=VALUE"),
        ("a=1 b=2", "between commas"),
        ("a=1,a=2", "two values"),
        ({" ": "x"}, "without a key"),
        ({"a": None}, "text to text"),
        (["a"], "not a list"),
        ({"a": "x" * 5000}, "may take 4096"),
    ],
)
def test_bad_labels_are_explained(labels, words):
    with pytest.raises(pyxfer.InvalidError, match=words):
        pyxfer.Engine(labels=labels)


@EACH_CLIENT
def test_a_watch_sees_engines_come_and_go(url, member, make_node):
    a, b = member("a", url).engine, member("b", url, labels=DECODE).engine
    watch = a.watch_peers(labels=DECODE)
    assert watch.next(PATIENCE) == PeerEvent("joined", "b", b.address, DECODE)
    member("prefill", url)
    b.close()
    b = member("b", url, labels=DECODE).engine  # a restart that no reading may have seen
    assert take(watch, 2) == [("left", "b"), ("joined", "b")]
    b.leave()
    assert take(watch) == [("left", "b")]
    assert watch.next(0) is None
    c = make_node("c", metadata=url, labels=DECODE, peer_timeout=2)
    assert take(watch) == [("joined", "c")]
    c.kill()
    assert take(watch) == [("left", "c")]


@EACH_CLIENT
def test_an_engine_that_has_left_finishes_its_work(url, member):
    a, b = member("a", url), member("b", url, peer_timeout=2)
    b.engine.leave(), b.engine.leave()
    assert a.engine.peers() == [] and b.engine.peers() == ["a"]
    with pytest.raises(pyxfer.TimedOutError):
        a.engine.wait_for_peers(1, timeout=QUIET)  # past a renewal
    a.deliver(a.engine.connect("b"), b)
    b.deliver(b.engine.connect("a"), a)
    with pytest.raises(pyxfer.ExistsError):
        member("b", url)
    b.engine.close()
    eventually(lambda: a.engine._directory._store.get("b") is None)


def test_leaving_during_an_outage_takes_effect_after_it(member):
    store = DictStore()
    a, b = member("a", store).engine, member("b", store, peer_timeout=1).engine
    store.swap = lambda *arguments: 1 / 0
    with pytest.raises(pyxfer.TimedOutError):
        b.leave(timeout=0.1)
    del store.swap
    eventually(lambda: a.peers() == [])
    assert b"leaving" in store.get("b")


@pytest.mark.parametrize("harm", ["outage", "wipe"])
def test_a_store_that_fails_makes_nobody_leave(member, harm):
    store = DictStore()
    a, _ = member("a", store, peer_timeout=600).engine, member("b", store, peer_timeout=600)
    c, watch = member("c", store, peer_timeout=600).engine, a.watch_peers()
    assert take(watch, 2) == [("joined", "b"), ("joined", "c")]
    if harm == "outage":
        store.names = lambda: 1 / 0
        eventually(lambda: watch.next(0) or a._directory._lister._has_doubt)
        del store.records["b"], store.names  # its lease has ended meanwhile
    else:
        store.records = {}
    assert watch.next(QUIET) is None
    c.leave()
    assert take(watch) == [("left", "c")]


def test_what_a_wiped_store_never_regains_leaves_in_the_end(member):
    store = DictStore()
    a, _ = member("a", store, peer_timeout=1).engine, member("b", store, peer_timeout=600)
    watch = a.watch_peers()
    assert take(watch) == [("joined", "b")]
    store.records = {}
    assert take(watch) == [("left", "b")]


@pytest.mark.parametrize("closed", ["watch", "engine"])
def test_a_loop_ends_with_its_watch_or_its_engine(member, closed):
    store, seen = DictStore(), []
    a, _ = member("a", store).engine, member("b", store)
    watch = a.watch_peers()
    (thread := threading.Thread(target=lambda: [seen.append(e.name) for e in watch])).start()
    eventually(lambda: seen)
    (watch if closed == "watch" else a).close()
    thread.join(PATIENCE)
    assert seen == ["b"] and not thread.is_alive()
    with pytest.raises(pyxfer.ClosedError):
        watch.next(0)


def test_async_for_survives_cancellation_and_a_hung_store(member, stack):
    store, running = DictStore(), threading.Event()
    a, b = member("a", store).engine, member("b", store).engine
    store.names = lambda names=store.names: running.wait() and names()
    stack.callback(running.set)

    async def follow():
        with a.watch_peers() as watch:
            with pytest.raises(asyncio.TimeoutError):
                await asyncio.wait_for(anext(watch), 0.1)
            running.set()
            async for event in watch:
                yield event.kind
                (b if event.kind == "joined" else a).close()

    async def kinds():
        return [kind async for kind in follow()]

    assert asyncio.run(kinds()) == ["joined", "left"]


def test_one_slow_reading_does_not_put_the_next_off(member):
    store = DictStore()
    a, b = member("a", store).engine, member("b", store)
    store.names = lambda names=store.names: time.sleep(0.3) or names()
    assert take(a.watch_peers()) == [("joined", b.engine.name)]
    lister = a._directory._lister
    eventually(lambda: lister._job.done)
    assert lister._due < time.monotonic() + _listing._INTERVAL


def test_without_a_store_there_is_nothing_to_watch_or_leave(engine):
    engine.leave()
    with pytest.raises(pyxfer.InvalidError, match="metadata="):
        engine.watch_peers()


def test_the_release_and_this_version_share_a_store(url, member, make_node, released):
    old = make_node("old", metadata=url, env=released)
    new = member("new", url, labels=DECODE).engine
    assert new.watch_peers().next(PATIENCE) == PeerEvent("joined", "old", old.address, {})
    assert old.call(lambda here: here.engine.wait_for_peers(1)) == ["new"]
    new.leave()
    old.connect("new")
    new.connect("old")


def test_a_running_engine_that_cannot_encrypt_keeps_its_name(tmp_path, stack, make_node, released):
    url = stack.enter_context(stores.redis(tmp_path)).url
    make_node("old", metadata=url, secret="s", env=released)
    with pytest.raises(pyxfer.ExistsError):
        pyxfer.Engine("old", metadata=url, secret="s", encrypt=True)
