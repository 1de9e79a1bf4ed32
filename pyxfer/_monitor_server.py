"""Sends this process's reports to `pyxfer top` and the Prometheus exporter.

A process with an open engine listens on one abstract unix socket, and answers any process of the
same user that connects. Its thread sleeps in between. It also keeps a card with its engines'
names in a memfd, which others can read through /proc when it is frozen.
"""

from __future__ import annotations

import contextlib
import ctypes
import io
import json
import logging
import os
import socket
import threading
import time
from typing import TYPE_CHECKING

from pyxfer import _monitor
from pyxfer._core import Core
from pyxfer._extras import require
from pyxfer._threads import Daemon

if TYPE_CHECKING:
    from pyxfer._exporter import Exporter

_log = logging.getLogger("pyxfer")
# Pythons that were built for an old glibc, as conda's are, have no os.memfd_create.
_memfd_create, _MFD_CLOEXEC = ctypes.CDLL(None, use_errno=True).memfd_create, 1

_lock = threading.RLock()  # the collector may close an engine inside any locked section
_server: _Server | None = None


def add(core: Core) -> None:
    """Report on an engine until it closes."""
    global _server
    core.on_close.append(lambda: _remove(core))
    with _lock:
        _monitor.open_engines.add(core)
        if _server and not _server.stopped:
            _server.write_card()
            return
        _server = None
        try:
            _server = _Server()
            _server.start()
        except BaseException as error:
            if _server:
                _server.stop()
            if not isinstance(error, OSError | RuntimeError):  # out of descriptors or threads
                raise
            _log.warning("`pyxfer top` and Prometheus will not see this process: %s", error)


def _remove(core: Core) -> None:
    global _server
    with _lock:
        _monitor.open_engines.discard(core)
        if not (server := _server):
            return
        if _monitor.open_engines:
            server.write_card()
            return
        server.stop()
        _server = None
    server.thread.join(_monitor.REPLY_TIMEOUT)


class _Server:
    def __init__(self) -> None:
        self.exporter: Exporter | None = None
        if setting := os.environ.get("PYXFER_PROMETHEUS", "").strip():
            require("prometheus_client", "prometheus", "PYXFER_PROMETHEUS")
            from pyxfer import _exporter

            self.exporter = _exporter.Exporter(setting)
        self.stopped = False
        self.socket = socket.socket(socket.AF_UNIX)
        self.thread = Daemon("pyxfer-monitor")
        self.card: io.FileIO | None = None
        self._is_started = False

    def start(self) -> None:
        # Both names have it, so a reader can tell that it has found the right process.
        tag = os.urandom(8).hex()
        # No Python runs between the two calls, so Ctrl-C cannot leak the descriptor.
        made = map(_memfd_create, [f"pyxfer-card-{tag}".encode()], [_MFD_CLOEXEC])
        try:
            [self.card] = map(io.FileIO, made, ["w"])
        except ValueError:  # it gave -1
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno())) from None
        self.write_card()
        self.socket.bind(f"\0{_monitor.prefix()}{os.getpid()}-{self.card.fileno()}-{tag}")
        self.socket.settimeout(None)
        self.socket.listen()
        self.thread.start(self._run)
        self._is_started = True

    def write_card(self) -> None:
        cores = _monitor.open_engines.copy()
        engines = [{"name": core.name, "address": core.address} for core in cores]
        card = {"exporter": self.exporter and self.exporter.address, "silent_engines": engines}
        if self.card and not self.stopped:
            with contextlib.suppress(OSError):
                self.card.truncate(os.pwrite(self.card.fileno(), json.dumps(card).encode(), 0))

    def stop(self) -> None:
        self.stopped = True
        if self.card:
            self.card.close()
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)  # wakes accept()
        if not self._is_started:
            self.socket.close()

    def _run(self) -> None:
        if self.exporter:
            self.exporter.start()
        while not self.stopped:
            try:
                self._answer(self.socket.accept()[0])
            except OSError:  # stopped, out of descriptors, or the reader left
                time.sleep(0 if self.stopped else 0.1)
        self.socket.close()
        if self.exporter:
            self.exporter.stop()

    def _answer(self, connection: socket.socket) -> None:
        with connection:
            connection.settimeout(None)  # whatever default the program has set
            if _monitor.is_our_user(connection) and not _has_left(connection):
                reply = {
                    "pid": os.getpid(),
                    "exporter": self.exporter and self.exporter.address,
                    "time": time.monotonic(),
                    "engines": _monitor.own_reports(),
                }
                connection.settimeout(_monitor.REPLY_TIMEOUT)
                # Unlike `dumps`, this lets other threads have the GIL.
                connection.sendall("".join(json.JSONEncoder().iterencode(reply)).encode())


def _has_left(connection: socket.socket) -> bool:
    """As have all the readers that came while this process was frozen."""
    with contextlib.suppress(BlockingIOError):
        return not connection.recv(1, socket.MSG_DONTWAIT)
    return False


def _forget_parent() -> None:
    """A forked child has neither the engines nor the threads, and must not hold their sockets."""
    global _lock, _server
    if _server:
        _server.socket.close()
        if _server.card:
            _server.card.close()
        if _server.exporter:
            _server.exporter.abandon()
    _lock, _server = threading.RLock(), None
    _monitor.open_engines.clear()


os.register_at_fork(after_in_child=_forget_parent)
