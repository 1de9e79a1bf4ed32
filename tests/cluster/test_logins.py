"""Passwords and TLS, and the routes of the HTTP server."""

import base64
import http.server
import ssl
import threading

import pytest

import pyxfer
from cluster import stores
from pyxfer.metadata import _etcd


def exchange(member, url):
    a, b = member("a", url), member("b", url)
    a.deliver(a.engine.connect("b"), b)
    assert a.engine.peers() == ["b"]


def with_login(url, login):
    return url.replace("://", f"://{login}@")


def check_logins(member, url, login):
    for wrong in url, with_login(url, f"{login}x"):
        with pytest.raises(pyxfer.UnauthenticatedError, match="refused the login") as caught:
            member("a", wrong)
        assert "p@ss" not in str(caught.value)
    exchange(member, with_login(url, login))


def test_etcd_password(tmp_path, stack, member):
    server = stack.enter_context(stores.etcd(tmp_path))
    member("early", with_login(server.url, "root:p@ss")).engine.close()  # none is needed yet
    stores.lock_etcd(server)
    check_logins(member, server.url, "root:p%40ss")

    engine = member("c", with_login(server.url, "root:p@ss")).engine
    engine._directory._store._members[0].session.headers["Authorization"] = "expired.1"
    assert engine.peers() == ["a", "b"]


def test_a_netrc_does_not_replace_etcds_token(tmp_path, stack, member, monkeypatch):
    server = stack.enter_context(stores.etcd(tmp_path))
    stores.lock_etcd(server)
    (tmp_path / "netrc").write_text("default login anonymous password guest\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    exchange(member, with_login(server.url, "root:p@ss"))


def test_a_token_from_before_etcd_was_restored_is_given_up(tmp_path, stack, member, monkeypatch):
    """A token names a place in etcd's log, and etcd answers only once it has got that far."""
    server = stack.enter_context(stores.etcd(tmp_path))
    monkeypatch.setattr(_etcd, "_MOST_PATIENCE", _etcd.REQUEST_TIMEOUT)
    for _ in range(30):
        member("first", server.url).engine.close()
    stores.lock_etcd(server)
    engine = member("a", with_login(server.url, "root:p@ss"), peer_timeout=600).engine
    server.kill()
    stores.lock_etcd(server.start())
    member("b", with_login(server.url, "root:p@ss"))
    assert engine.peers() == ["b"]


def test_redis_password_and_database(tmp_path, stack, member, monkeypatch):
    server = stack.enter_context(stores.redis(tmp_path, "--requirepass", "p@ss"))
    check_logins(member, server.url + "/3", ":p@ss")
    monkeypatch.setenv("MC_REDIS_PASSWORD", "p@ss")
    assert member("c", server.url).engine.peers() == []
    monkeypatch.setenv("MC_REDIS_DB_INDEX", "3")
    assert member("c", server.url).engine.peers() == ["a", "b"]


def https(folder, tls, stack):
    """The HTTP store behind a proxy that wants a certificate and a password."""
    store = stack.enter_context(stores.http(folder))

    class Proxy(http.server.BaseHTTPRequestHandler):
        def forward(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, reply = 401, b""
            if self.headers["Authorization"] == f"Basic {base64.b64encode(b'me:p@ss').decode()}":
                status, reply = stores.ask_http(store, self.command, self.path.split("=")[1], body)
            self.send_response(status)
            self.send_header("Content-Length", len(reply))
            self.end_headers()
            self.wfile.write(reply)

        do_GET = do_PUT = do_DELETE = forward

    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=tls.cert)
    context.load_cert_chain(tls.cert, tls.key)
    context.verify_mode = ssl.CERT_REQUIRED
    proxy = stack.enter_context(http.server.ThreadingHTTPServer(("127.0.0.1", 0), Proxy))
    proxy.socket = context.wrap_socket(proxy.socket, server_side=True)
    threading.Thread(target=proxy.serve_forever, args=[0.05]).start()
    stack.callback(proxy.shutdown)
    return f"https://127.0.0.1:{proxy.server_port}/metadata"


@pytest.mark.parametrize("kind", ["etcd", "redis", "http"])
def test_tls_with_certificates_both_ways(kind, tmp_path, stack, member):
    tls = stores.Certificate(tmp_path / "tls")
    if kind == "http":
        url = https(tmp_path, tls, stack)
        check_logins(member, f"{url}?{tls.query}", "me:p@ss")
    else:
        url = stack.enter_context(stores.KINDS[kind](tmp_path, tls=tls)).url
        exchange(member, f"{url}?{tls.query}")
    stranger = stores.Certificate(tmp_path / "stranger")
    with pytest.raises(pyxfer.Error, match="CERTIFICATE_VERIFY_FAILED"):
        member("c", f"{url}?{tls.query}&ca_file={stranger.cert}", timeout=1)


@pytest.mark.parametrize("kind", ["http", "mooncake"])
def test_both_http_servers_answer_alike(kind, tmp_path, stack):
    server = stack.enter_context(stores.KINDS[kind](tmp_path))
    for method, key, body, status, reply in [
        ("GET", "k", None, 404, None),
        ("PUT", "k", b"first", 200, None),
        ("PUT", "%20k", b"\xff\0", 200, None),
        ("GET", "k", None, 200, b"\xff\0"),
        ("PUT", "a/rpc_meta/b", b"first", 200, None),
        ("PUT", "a/rpc_meta/b", b"second", 400, None),
        ("GET", "a/rpc_meta/b", None, 200, b"first"),
        ("DELETE", "k", None, 200, None),
        ("DELETE", "k", None, 404, None),
        ("GET", "%20", None, 400, None),
        ("POST", "k", b"", 405, None),
    ]:
        answer = stores.ask_http(server, method, key, body)
        assert answer == (status, reply or answer[1]), (method, key)
