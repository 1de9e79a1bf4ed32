"""The two ends of `--listen` and `--peer`, which talk through their engines alone.

The client sends a command as a notification, and reads the reply under a request id that the
listener grants once the reply is ready. So only the listener has to be reachable.
"""

import argparse
import contextlib
import json
import multiprocessing
import secrets
import signal
import sys
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

import pyxfer
from pyxfer._cli._pool import Pool

Entry = dict[str, Any]

PORT = 17575
_REPLY = 1024  # bytes at the start of the mailbox; the client's result follows them
_MAILBOX = 4 << 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    ends = parser.add_mutually_exclusive_group()
    ends.add_argument(
        "--listen",
        nargs="?",
        const="0.0.0.0",
        type=_address,
        metavar="HOST[:PORT]",
        help=f"wait for one run of --peer (default: every interface, port {PORT})",
    )
    ends.add_argument(
        "--peer", type=_address, metavar="HOST[:PORT]", help="the host that runs --listen"
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def _address(text: str) -> str:
    text = text.strip()
    if not text or text.isdecimal() or "/" in text:
        raise argparse.ArgumentTypeError(f"{text!r} is no HOST or HOST:PORT, such as 10.0.0.5")
    if text.count(":") > 1 and not text.startswith("["):
        text = f"[{text}]"
    return text if ":" in text.rpartition("]")[2] else f"{text}:{PORT}"


def open_engine(name: str, listen: str = "127.0.0.1", **settings: Any) -> pyxfer.Engine:
    """An engine that keeps out of the cluster, whatever name and store the environment gives."""
    return pyxfer.Engine(name, listen=listen, metadata="P2PHANDSHAKE", labels={}, **settings)


class Listener:
    def __init__(self, engine: pyxfer.Engine, memory: str, length: int) -> None:
        self._engine = engine
        self._pool = Pool(memory, length)
        self._mailbox = bytearray(_MAILBOX)
        engine.register(self._pool.buffer, name="pool")
        engine.register(self._mailbox, name="mailbox")

    def serve(self, wanted: Callable[[], bool] = lambda: True) -> Entry:
        """Obey the first client until it sends its result."""
        client = None
        while wanted():
            notification = self._engine.next_notification(timeout=0.5)
            if notification is None:
                if client and not self._is_connected(client):
                    break
                continue
            if (client := client or notification.sender) != notification.sender:
                continue
            request, command, *arguments = json.loads(notification.data)
            if command == "finish":
                return dict(json.loads(self._mailbox[_REPLY : _REPLY + arguments[0]]))
            reply = json.dumps(self._obey(command, arguments)).encode()
            self._mailbox[:_REPLY] = reply.ljust(_REPLY)
            self._engine.expect(request).wait()
        raise pyxfer.PeerLostError("the other end left before it had finished")

    def _obey(self, command: str, arguments: list[int]) -> object:
        match command:
            case "fill" | "clear" | "checksum":
                return getattr(self._pool, command)(*arguments)
        return pyxfer.__version__

    def _is_connected(self, name: str) -> bool:
        peers = self._engine.stats()["peers"]
        return any(peer["name"] == name and peer["state"] == "connected" for peer in peers)


def listen(command: str, address: str, memory: str, length: int, **settings: Any) -> Entry:
    """Serve one run of `--peer`, and return its result."""
    with open_engine(f"pyxfer-{command}", address, **settings) as engine:
        listener = Listener(engine, memory, length)
        print(f"Waiting for: pyxfer {command} --peer {engine.address}", file=sys.stderr, flush=True)
        return listener.serve()


@contextlib.contextmanager
def local_listener(command: str, memory: str, length: int, **settings: Any) -> Iterator[str]:
    """Run the listener in a second process, and give its address."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    child = context.Process(target=_listen_here, args=(theirs, command, memory, length, settings))
    child.start()
    theirs.close()
    try:
        try:
            address = ours.recv()
        except EOFError:
            raise ChildProcessError("the second process ended before it listened") from None
        if isinstance(address, Exception):
            raise address
        yield address
    finally:
        ours.close()
        child.join(5)
        child.kill()


def _listen_here(parent: Connection, command: str, memory: str, length: int, settings: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent says when to stop
    try:
        with open_engine(f"pyxfer-{command}", advertise="127.0.0.1", **settings) as engine:
            listener = Listener(engine, memory, length)
            parent.send(engine.address)
            listener.serve(wanted=lambda: not parent.poll())
    except (pyxfer.Error, OSError, MemoryError) as error:
        with contextlib.suppress(OSError):
            parent.send(error)


class Client:
    """Holds the local pool, and stands for the listener's with `fill`, `clear` and `checksum`."""

    def __init__(self, command: str, address: str, memory: str, length: int, **settings: Any):
        self.pool = Pool(memory, length)
        self.engine = open_engine(f"pyxfer-{command}-{secrets.token_hex(4)}", **settings)
        self.local = self.engine.register(self.pool.buffer, access="local")
        self._mailbox = bytearray(_MAILBOX)
        self._local_mailbox = self.engine.register(self._mailbox, access="local")
        self._ends: tuple[pyxfer.Region, pyxfer.RemoteRegion] | None = None
        self.peer = self.engine._connect_to(address, f"pyxfer-{command}")

    def greet(self) -> None:
        self._ends = self._local_mailbox, self.peer.region("mailbox")
        self.remote = self.peer.region("pool")
        try:
            version = self._call("version")
        except pyxfer.TimedOutError as error:
            raise pyxfer.TimedOutError(f"{error}; is the listener serving another run?") from None
        if version != pyxfer.__version__:
            raise ValueError(
                f"the listener runs pyxfer {version}, and this is {pyxfer.__version__}"
            )

    def fill(self, span: int) -> None:
        self._call("fill", span)

    def clear(self, span: int) -> None:
        self._call("clear", span)

    def checksum(self, span: int, size: int) -> int:
        return int(self._call("checksum", span, size))

    def finish(self, result: Entry) -> None:
        """Let the listener show the result too. It leaves at once, maybe before acknowledging."""
        data = json.dumps(result).encode()
        if not self._ends or len(data) > _MAILBOX - _REPLY:
            return
        self._mailbox[_REPLY : _REPLY + len(data)] = data
        command = json.dumps([0, "finish", len(data)]).encode()
        with contextlib.suppress(pyxfer.Error):
            self.peer.write(
                *self._ends, _REPLY, _REPLY, len(data), notify=command, timeout=5
            ).wait()

    def _call(self, *command: object) -> Any:
        request = secrets.randbits(63)
        self.peer.notify(json.dumps([request, *command]).encode()).wait()
        assert self._ends
        self.peer.read(*self._ends, 0, 0, _REPLY, request=request).wait()
        return json.loads(self._mailbox[:_REPLY])
