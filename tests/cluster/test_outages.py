"""A store that is absent, frozen, wiped or without its leader."""

import contextlib
import http.server
import threading

import pytest
import redis

import pyxfer
from cluster import stores
from cluster.stores import reaches
from harness import eventually
from pyxfer.metadata._location import parse

KINDS = ["etcd", "redis", "http"]


@pytest.mark.parametrize("kind", KINDS)
def test_an_absent_store_fails_the_start_and_is_named(kind, member):
    address = f"127.0.0.1:{stores.free_ports(1)[0]}"
    with pytest.raises(pyxfer.TimedOutError, match=f"(?i){address}.*refused") as caught:
        member("a", f"{kind}://me:hunter2@{address}", timeout=1)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("kind", KINDS)
def test_a_wiped_store_disturbs_nothing_and_heals(kind, tmp_path, stack, member, caplog):
    server = stack.enter_context(stores.KINDS[kind](tmp_path))
    member("first", server.url).engine.close()  # the store is ready
    a, b = (member(name, server.url, peer_timeout=2) for name in "ab")
    peer = a.engine.connect("b")
    server.kill()
    eventually(lambda: "cannot keep the name 'b'" in caplog.text)
    a.deliver(peer, b)
    peer.disconnect()
    a.deliver(peer, b)  # reconnecting needs no store
    a.deliver(a.engine.connect("b"), b)  # nor does a name that has been seen
    server.start()
    newcomer = member("c", server.url)
    assert newcomer.engine.wait_for_peers(2) == ["a", "b"]
    newcomer.deliver(newcomer.engine.connect("b"), b)
    eventually(lambda: "holds the name 'b' again" in caplog.text)
    assert caplog.text.count("cannot keep the name 'b'") == 1


class HungStore:
    """Once told to, it never answers, so whatever waits for it never ends."""

    def __init__(self, store):
        self.store, self.running = store, threading.Event()
        self.running.set()

    def _call(self, method, *arguments):
        self.running.wait()
        return getattr(self.store, method)(*arguments)

    def get(self, *arguments):
        return self._call("get", *arguments)

    def swap(self, *arguments):
        return self._call("swap", *arguments)

    def renew(self, *arguments):
        return self._call("renew", *arguments)

    def names(self):
        return self._call("names")


def test_nothing_waits_for_a_hung_store_beyond_its_deadline(stack, member):
    shared = stores.DictStore()
    hung = HungStore(shared)
    stack.callback(hung.running.set)
    a, b, c = member("a", hung), member("b", shared), member("c", shared)
    peer = a.engine.connect("b")
    hung.running.clear()
    for call in (
        lambda: a.engine.connect("c", timeout=0.1),
        lambda: a.engine.peers(timeout=0.1),
        lambda: a.engine.wait_for_peers(2, timeout=0.1),
        lambda: member("d", hung, timeout=0.1),
    ):
        with pytest.raises(pyxfer.TimedOutError, match="HungStore did not answer"):
            call()
    peer.disconnect()
    a.deliver(peer, b)
    a.deliver(a.engine.connect(c.engine.address), c)

    b.engine.close()
    moved = member("b", shared)
    eventually(lambda: not peer.connected)
    assert not reaches(peer)
    hung.running.set()
    eventually(lambda: reaches(peer))
    a.deliver(peer, moved)
    eventually(lambda: "d" not in shared.names())
    hung.running.clear()
    a.engine.close()


def test_an_engine_that_lost_its_name_says_so_and_regains_it(member, caplog):
    store = stores.DictStore()
    old, rival = member("b", store, peer_timeout=2), stores.DictStore()
    own, new = store.get("b"), member("b", rival)
    store.records["b"] = rival.get("b")
    eventually(lambda: f"running engine at {new.engine.address}" in caplog.text)
    assert store.get("b") == rival.get("b")
    new.engine.close()
    eventually(lambda: store.get("b") == own)
    assert old.engine.peers() == []


def test_the_http_roster_is_mended(tmp_path, stack, member):
    server = stack.enter_context(stores.mooncake(tmp_path))
    a, _ = member("a", server.url), member("b", server.url, peer_timeout=2)
    assert stores.ask_http(server, "PUT", "pyxfer/default/roster", b"a\ngone")[0] == 200
    eventually(lambda: a.engine.peers() == ["b"])


@pytest.mark.parametrize(
    ("body", "missing"),
    [(b'{"error":{"grpc_code":14,"message":"etcdserver: no leader"}}', 0), (b'{"res', 9), (b"", 0)],
    ids=["error in a stream", "cut short", "no JSON"],
)
def test_any_bad_reply_leads_to_the_next_etcd_member(body, missing, tmp_path, stack, member):
    class Ailing(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(200)
            self.send_header("Content-Length", len(body) + missing)
            self.end_headers()
            self.wfile.write(body)

    ailing = stack.enter_context(http.server.HTTPServer(("127.0.0.1", 0), Ailing))
    threading.Thread(target=ailing.serve_forever, args=[0.05]).start()
    stack.callback(ailing.shutdown)
    server = stack.enter_context(stores.etcd(tmp_path))
    member("first", server.url).engine.close()  # the store is ready
    client = parse(f"{server.url},127.0.0.1:{ailing.server_port}").open()
    stack.callback(client.close)
    assert client.swap("a", None, b"record", 60)
    client._members.rotate()
    assert client.renew("a", b"record", 60)


def test_a_redis_that_was_demoted_is_connected_to_anew(tmp_path, stack):
    """After a failover, its host name leads to the new primary."""
    server = stack.enter_context(stores.redis(tmp_path))
    client, admin = parse(server.url).open(), redis.Redis("127.0.0.1", server.port)
    stack.callback(client.close)
    assert client.swap("a", None, b"record", 60)
    connection = client._call("CLIENT", "ID")
    admin.execute_command("REPLICAOF", "127.0.0.1", *stores.free_ports(1))
    with pytest.raises(redis.RedisError, match="read only"):
        client.renew("a", b"record", 60)
    assert client._call("CLIENT", "ID") != connection


@pytest.mark.parametrize("harm", ["kill", "freeze"])
def test_etcd_loses_its_leader(harm, tmp_path, stack, member):
    cluster = stores.etcd_members(tmp_path, 3)
    for server in cluster:
        stack.callback(server.kill)
        server.spawn()

    def leads(server):
        with contextlib.suppress(OSError):
            status = stores.ask_etcd(server, "maintenance/status")
            return status.get("leader") == status["header"]["member_id"]

    (leader,) = eventually(lambda: list(filter(leads, cluster))[:1])
    cluster.sort(key=lambda server: server is not leader)
    url = "etcd://" + ",".join(f"127.0.0.1:{server.port}" for server in cluster)
    a, b = member("a", url), member("b", url)
    peer = a.engine.connect("b")
    getattr(leader, harm)()
    a.deliver(peer, b)
    newcomer = member("c", url, peer_timeout=30)
    assert newcomer.engine.wait_for_peers(2) == ["a", "b"]
    a.deliver(a.engine.connect("c"), newcomer)
