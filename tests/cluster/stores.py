"""Real metadata servers on loopback, which a test can kill, freeze and restart."""

import contextlib
import json
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.request
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pyxfer
from cluster.commands import PYXFER
from harness import eventually


def reaches(peer):
    """On a loaded machine, the lookup may come too late for the first attempt."""
    try:
        return peer.ping().wait()
    except pyxfer.RefusedError:
        return False


def free_ports(count):
    with contextlib.ExitStack() as stack:
        servers = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [server.getsockname()[1] for server in servers]


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Server:
    def __init__(self, folder, scheme, port, command):
        self.folder, self.port, self.command = folder, port, [str(word) for word in command]
        self.url = f"{scheme}://127.0.0.1:{port}"
        self.process = None

    def spawn(self):
        """Start it with no data."""
        shutil.rmtree(self.folder / "data", ignore_errors=True)
        self.folder.mkdir(parents=True, exist_ok=True)
        with open(self.folder / "log", "ab") as log:
            self.process = subprocess.Popen(self.command, cwd=self.folder, stdout=log, stderr=log)

    def start(self):
        if not self.process:
            self.spawn()
        eventually(lambda: listens(self.port) or self.process.poll() is not None)
        assert self.process.poll() is None, (self.folder / "log").read_text()
        return self

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()
        self.process = None

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    __enter__ = start

    def __exit__(self, *exception):
        self.kill()


def etcd_members(folder, count, tls=None):
    ports = free_ports(2 * count)
    peers = [f"http://127.0.0.1:{port}" for port in ports[count:]]
    members = []
    for i, port in enumerate(ports[:count]):
        client = f"{'https' if tls else 'http'}://127.0.0.1:{port}"
        options = {
            "name": f"m{i}",
            "data-dir": "data",
            "listen-client-urls": client,
            "advertise-client-urls": client,
            "listen-peer-urls": peers[i],
            "initial-advertise-peer-urls": peers[i],
            "initial-cluster": ",".join(f"m{j}={url}" for j, url in enumerate(peers)),
            "heartbeat-interval": 50,
            "election-timeout": 500,
            "bcrypt-cost": 4,
        }
        if tls:
            options |= {"cert-file": tls.cert, "key-file": tls.key, "trusted-ca-file": tls.cert}
            options["client-cert-auth"] = "true"
        command = ["etcd", *(f"--{name}={value}" for name, value in options.items())]
        members.append(Server(folder / f"etcd{i}", "etcds" if tls else "etcd", port, command))
    return members


def etcd(folder, tls=None):
    return etcd_members(folder, 1, tls)[0]


def ask_etcd(server, method, **request):
    url = f"http://127.0.0.1:{server.port}/v3/{method}"
    with urllib.request.urlopen(url, json.dumps(request).encode(), timeout=20) as response:
        return json.load(response)


def redis(folder, *options, tls=None):
    (port,) = free_ports(1)
    command = ["redis-server", "--bind", "127.0.0.1", "--save", "", "--port", 0 if tls else port]
    if tls:
        command += ["--tls-port", port, "--tls-cert-file", tls.cert, "--tls-key-file", tls.key]
        command += ["--tls-ca-cert-file", tls.cert]
    return Server(folder / "redis", "rediss" if tls else "redis", port, [*command, *options])


def _http(folder, command):
    (port,) = free_ports(1)
    server = Server(folder, "http", port, [*command, "--host", "127.0.0.1", "--port", port])
    server.url += "/metadata"
    return server


def http(folder):
    return _http(folder / "http", [*PYXFER, "metadata-server"])


def mooncake(folder):
    return _http(folder / "mooncake", [sys.executable, "-m", "mooncake.http_metadata_server"])


def ask_http(server, method, key, body=None):
    request = urllib.request.Request(f"{server.url}?key={key}", body, method=method)
    try:
        response = urllib.request.urlopen(request, timeout=20)
    except urllib.error.HTTPError as error:
        response = error
    with response:
        return response.status, response.read()


KINDS = {"etcd": etcd, "redis": redis, "http": http, "mooncake": mooncake}


class DictStore:
    """A store as a user might write one."""

    def __init__(self):
        self.records, self.lock = {}, threading.Lock()

    def get(self, name):
        return self.records.get(name)

    def swap(self, name, old, new, ttl):
        with self.lock:
            if matched := self.get(name) == old:
                self.records[name] = new
            return matched

    def renew(self, name, record, ttl):
        return self.get(name) == record

    def names(self):
        return [name for name, record in self.records.copy().items() if record]


class Certificate:
    """A self-signed one for 127.0.0.1, which serves as authority, server and client."""

    def __init__(self, folder):
        folder.mkdir(exist_ok=True)
        self.cert, self.key = folder / "cert.pem", folder / "key.pem"
        command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
        command += " -subj /O=test -addext subjectAltName=IP:127.0.0.1"
        files = ["-out", self.cert, "-keyout", self.key]
        subprocess.run([*command.split(), *files], check=True, capture_output=True)
        self.query = f"ca_file={self.cert}&cert_file={self.cert}&key_file={self.key}"


class Member:
    """An engine with an inbox that peers write to."""

    def __init__(self, name, metadata, **settings):
        self.engine = pyxfer.Engine(name, metadata=metadata, **settings)
        self.inbox, self.outbox = bytearray(64), bytearray(64)
        self.engine.register(self.inbox, name="inbox")
        self.local = self.engine.register(self.outbox)

    def deliver(self, peer, other, **options):
        """Write fresh bytes through `peer`, and see that `other` has them."""
        self.outbox[:8] = time.monotonic_ns().to_bytes(8, "little")
        peer.write(self.local, peer.region("inbox"), **options).wait()
        assert other.inbox == self.outbox


def web_server(stack, answer, host="127.0.0.1"):
    """Serve `answer(method, path, headers, body) -> (status, body)`, and return the port."""

    class Handler(BaseHTTPRequestHandler):
        def reply(self):
            sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, body = answer(self.command, self.path, self.headers, sent)
            with contextlib.suppress(ConnectionError):
                self.send_response(status)
                self.send_header("Content-Length", len(body))
                self.end_headers()
                self.wfile.write(body)

        do_GET = do_PUT = do_POST = do_DELETE = reply

        def log_message(self, *arguments):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 128

    server = stack.enter_context(Server((host, 0), Handler))
    threading.Thread(target=server.serve_forever, args=[0.05]).start()
    stack.callback(server.shutdown)
    return server.server_port


def forward(server, method, path, headers, body):
    """Pass a request of `web_server` on to a real store."""
    with contextlib.closing(HTTPConnection("127.0.0.1", server.port, timeout=20)) as link:
        token = headers["Authorization"]
        link.request(method, path, body, {"Authorization": token} if token else {})
        reply = link.getresponse()
        return reply.status, reply.read()


def lock_etcd(server):
    """Turn authentication on, for root:p@ss."""
    pyxfer.Engine("first", metadata=server.url).close()  # the store is ready
    ask_etcd(server, "auth/user/add", name="root", password="p@ss")
    ask_etcd(server, "auth/role/add", name="root")
    ask_etcd(server, "auth/user/grant", user="root", role="root")
    ask_etcd(server, "auth/enable")
