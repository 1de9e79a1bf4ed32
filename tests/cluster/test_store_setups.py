"""Stores as operators have set them up: each works, or fails at once and names the cause."""

import json
import socket
import subprocess
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import pytest
import redis

import pyxfer
from cluster import stores
from harness import PATIENCE, eventually
from pyxfer.metadata import _http_keys, _http_roster, _proxy, _redis
from pyxfer.metadata._location import parse


def refusal(url):
    """With deadlines that the test would not outlive."""
    with pytest.raises(pyxfer.RefusedError, match="cannot use the metadata store") as caught:
        pyxfer.Engine("a", metadata=url, timeout=600, peer_timeout=600)
    return str(caught.value)


def test_ranks_that_start_together_log_in_once_each(tmp_path, stack, member):
    """The front end stands for etcd's cores: it hashes one password at a time, for every caller,
    even one that has given up. That takes longer in all than a request or a start is given."""
    server, cores, logins = stack.enter_context(stores.etcd(tmp_path)), threading.Lock(), []
    stores.lock_etcd(server)

    def answer(method, path, headers, body):
        if path.endswith("authenticate"):
            with cores:
                logins.append(time.sleep(0.4))
        return stores.forward(server, method, path, headers, body)

    url = f"etcd://root:p%40ss@127.0.0.1:{stores.web_server(stack, answer)}"
    with ThreadPoolExecutor(8) as pool:
        ranks = list(pool.map(lambda i: member(f"rank-{i}", url, peer_timeout=3), range(8)))
    assert len(logins) == 8
    assert len(ranks[0].engine.wait_for_peers(7)) == 7


def test_one_slow_answer_costs_no_login(tmp_path, stack):
    server, paths = stack.enter_context(stores.etcd(tmp_path)), []
    stores.lock_etcd(server)
    (running := threading.Event()).set()

    def answer(method, path, headers, body):
        paths.append(path)
        running.wait(PATIENCE)
        return stores.forward(server, method, path, headers, body)

    client = parse(f"etcd://root:p%40ss@127.0.0.1:{stores.web_server(stack, answer)}").open()
    stack.callback(client.close)
    assert client.get("a") is None
    running.clear()
    client._patience = 0.1
    with pytest.raises(ConnectionError, match="timed out"):
        client.get("a")
    running.set()
    client._patience = PATIENCE
    assert client.get("a") is None and paths.count("/v3/auth/authenticate") == 1


@pytest.mark.parametrize(("version", "root"), [("3.3.25", "/v3beta/"), ("3.2.26", "/v3alpha/")])
def test_older_etcds(tmp_path, stack, member, version, root):
    server = stack.enter_context(stores.etcd(tmp_path))
    stores.lock_etcd(server)

    def answer(method, path, headers, body):
        if path == "/version":
            return 200, json.dumps({"etcdserver": version}).encode()
        if not path.startswith(root):
            return 404, b"404 page not found\n"
        token = headers["Grpc-Metadata-Token" if version < "3.3" else "Authorization"]
        path = path.replace(root, "/v3/")
        return stores.forward(server, method, path, {"Authorization": token}, body)

    url = f"etcd://root:p%40ss@127.0.0.1:{stores.web_server(stack, answer)}"
    a, b = member("a", url), member("b", url)
    a.deliver(a.engine.connect("b"), b)


def test_etcd_without_its_gateway(tmp_path):
    server = stores.etcd(tmp_path)
    server.command.append("--enable-grpc-gateway=false")
    with server:
        assert "--enable-grpc-gateway=true" in refusal(server.url)


def test_etcd_whose_certificate_is_for_a_server_only(tmp_path):
    authority = stores.Certificate(tmp_path)
    only = types.SimpleNamespace(cert=tmp_path / "server.crt", key=tmp_path / "server.key")
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /O=etcd"
    for extension in "subjectAltName=IP:127.0.0.1", "extendedKeyUsage=serverAuth":
        command += f" -addext {extension}"
    command += f" -CA {authority.cert} -CAkey {authority.key} -out {only.cert} -keyout {only.key}"
    subprocess.run(command.split(), check=True, capture_output=True)
    server = stores.etcd(tmp_path, only)
    server.command.append(f"--trusted-ca-file={authority.cert}")
    with server:
        cause = refusal(f"{server.url}?{authority.query}")
        assert "gateway" in cause and "clientAuth" in cause
        assert "cert_file" in refusal(f"{server.url}?ca_file={authority.cert}")
        assert "ca_file" in refusal(server.url)
        assert "belong together" in refusal(f"{server.url}?{authority.query}&key_file={only.key}")
        assert "write etcds://" in refusal(server.url.replace("etcds", "etcd"))


def test_tls_that_the_store_does_not_speak(server, monkeypatch):
    monkeypatch.setattr(_redis, "REQUEST_TIMEOUT", 0.2)  # Redis leaves a TLS hello unanswered
    scheme = server.url.partition(":")[0]
    assert f"write {scheme}://" in refusal(server.url.replace("://", "s://"))


def test_a_wrong_kind_or_path(tmp_path, stack):
    server = stack.enter_context(stores.http(tmp_path))
    assert "write http://" in refusal(f"127.0.0.1:{server.port}")
    assert "as a rule /metadata" in refusal(f"{server.url}/v1")


@pytest.mark.parametrize(
    ("options", "path", "words"),
    [
        ((), "/99", "MC_REDIS_DB_INDEX"),
        (("--cluster-enabled", "yes", "--cluster-port", "{}"), "", "not a Cluster"),
        (("--rename-command", "EVAL", ""), "", "allows EVAL"),
    ],
)
def test_redis_set_ups(tmp_path, options, path, words):
    (spare,) = stores.free_ports(1)
    with stores.redis(tmp_path, *(option.format(spare) for option in options)) as server:
        assert words in refusal(server.url + path)


def test_a_start_outlasts_a_failover_of_redis(tmp_path, stack, member):
    replica = stores.redis(tmp_path, "--replicaof", "127.0.0.1", *stores.free_ports(1))
    admin = stack.enter_context(redis.Redis("127.0.0.1", stack.enter_context(replica).port))
    with pytest.raises(pyxfer.TimedOutError, match="name the primary"):
        member("a", replica.url, timeout=0.5)
    admin.config_resetstat()
    with ThreadPoolExecutor() as pool:
        starting = pool.submit(member, "b", replica.url)
        eventually(lambda: admin.info("errorstats"))
        admin.replicaof("NO", "ONE")
        assert starting.result().engine.peers() == []


def test_etcd_is_listed_again_only_after_a_change(tmp_path, stack, member):
    server, listings = stack.enter_context(stores.etcd(tmp_path)), []

    def answer(method, path, headers, body):
        listings.append(b"range_end" in body)
        return stores.forward(server, method, path, headers, body)

    a = member("a", f"etcd://127.0.0.1:{stores.web_server(stack, answer)}", peer_timeout=600).engine
    b = member("b", server.url, peer_timeout=600).engine
    assert [a.peers() for _ in range(3)] == [["b"]] * 3 and sum(listings) == 1
    b.leave()
    assert a.peers() == []


def test_a_slow_listing_does_not_end_the_readers_lease(tmp_path, stack):
    server, pulses = stack.enter_context(stores.http(tmp_path)), []

    def answer(method, path, headers, body):
        pulses.append(method == "PUT" and "pulse" in path)
        return stores.forward(server, method, path, headers, body)

    client = parse(f"http://127.0.0.1:{stores.web_server(stack, answer)}").open()
    assert client.swap("a", None, b"x", 0.001) and sum(pulses) == 1
    assert client.names() == ["a"] and sum(pulses) > 1


@pytest.fixture
def proxy(stack, monkeypatch):
    """The environment's proxy, which leads to `proxy.store`. Here it is meant for loopback too."""
    state = types.SimpleNamespace(store=None, status=503, requests=0)

    def answer(method, url, headers, body):
        state.requests += 1
        if not state.store:
            return state.status, b"not found"
        path = urlsplit(url)._replace(scheme="", netloc="").geturl()
        return stores.forward(state.store, method, path, headers, body)

    for name in "no_proxy", "NO_PROXY":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv(
        "http_proxy", f"http://me:hunter2@127.0.0.1:{stores.web_server(stack, answer)}"
    )
    monkeypatch.setattr(_proxy, "is_loopback", lambda host: False)
    return state


@pytest.mark.parametrize("kind", ["etcd", "http"])
def test_a_proxy_is_used_only_for_a_store_out_of_reach(kind, proxy, tmp_path, stack, member):
    server = stack.enter_context(stores.KINDS[kind](tmp_path))
    member("first", server.url).engine.close()  # the store is ready
    proxy.requests = 0
    a = member("a", server.url)
    assert proxy.requests == 0
    unreachable = stack.enter_context(socket.socket())
    unreachable.bind(("127.0.0.1", 0))
    url = server.url.replace(str(server.port), str(unreachable.getsockname()[1]))
    for proxy.status in 503, 404, 403:
        with pytest.raises(
            pyxfer.TimedOutError, match=r"refused.*proxy .* of http_proxy"
        ) as caught:
            member("b", url, timeout=0.5)
        assert "hunter2" not in str(caught.value)
    proxy.store = server
    b = member("b", url)
    b.deliver(b.engine.connect("a"), a)


def test_a_store_behind_a_proxy_costs_one_silent_try(proxy, tmp_path, stack, member, monkeypatch):
    proxy.store, tries = stack.enter_context(stores.http(tmp_path)), []
    request = _http_keys.Keys._request

    def through_a_firewall(keys, opener, *arguments):
        if opener is keys._ways.get(""):
            raise TimeoutError(tries.append(arguments))
        return request(keys, opener, *arguments)

    monkeypatch.setattr(_http_keys.Keys, "_request", through_a_firewall)
    assert member("a", proxy.store.url).engine.peers() == [] and len(tries) == 1


@pytest.mark.parametrize("kind", ["http", "mooncake"])
def test_the_http_roster_has_all_that_start_together(kind, tmp_path, stack):
    server = stack.enter_context(stores.KINDS[kind](tmp_path))
    names = [f"10.0.0.{i}:1 é rpc_meta" for i in range(32)]
    clients = {name: parse(server.url).open() for name in names}
    with ThreadPoolExecutor(32) as pool:
        assert all(pool.map(lambda name: clients[name].swap(name, None, b"x", 600), names))
        assert sorted(clients[names[0]].names()) == sorted(names)
        assert all(pool.map(lambda name: clients[name].swap(name, b"x", None, 600), names[1:]))
    for _ in range(3):  # what was left behind in the crowd is dropped by those that stay
        assert clients[names[0]].names() == names[:1]
        assert clients[names[0]].renew(names[0], b"x", 600)
    assert len(stores.ask_http(server, "GET", "pyxfer/default/roster")[1].split()) == 1


def test_a_lock_that_a_killed_engine_left_is_broken(tmp_path, stack, member, monkeypatch):
    monkeypatch.setattr(_http_roster, "_ABANDONED", 1)
    server = stack.enter_context(stores.http(tmp_path))
    assert stores.ask_http(server, "PUT", "pyxfer/default/rpc_meta.lock", b"dead")[0] == 200
    with ThreadPoolExecutor(4) as pool:
        started = list(pool.map(lambda name: member(name, server.url), "abcd"))
    assert started[0].engine.peers() == ["b", "c", "d"]
