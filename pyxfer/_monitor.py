"""Lets `pyxfer top` and the Prometheus exporter read the reports of this host's engines.

A process with an open engine listens on one abstract unix socket, and sends its reports to any
process of the same user that connects. Its thread sleeps in between.
"""

from __future__ import annotations

import contextlib
import json
import logging
import os
import re
import socket
import struct
import threading
import time
import weakref
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyxfer
from pyxfer._extras import require

if TYPE_CHECKING:
    from pyxfer._exporter import Exporter

_log = logging.getLogger("pyxfer")
_PATIENCE = 2.0  # for a process that is stopped, or slow to read or write

_lock = threading.RLock()  # the collector may close an engine inside any locked section
_attached: set[Attachment] = set()
_server: _Server | None = None


class Attachment:
    def __init__(self, engine: pyxfer.Engine) -> None:
        self.engine = weakref.ref(engine)

    def close(self) -> None:
        global _server
        with _lock:
            _attached.discard(self)
            if _attached or not _server:
                return
            server, _server = _server, None
        server.stop()


def attach(engine: pyxfer.Engine) -> Attachment:
    global _server
    attachment = Attachment(engine)
    with _lock:
        _attached.add(attachment)
        try:
            _server = _server or _Server()
        except (OSError, RuntimeError) as error:  # out of descriptors or threads
            _log.warning("`pyxfer top` and Prometheus will not see this process: %s", error)
        except BaseException:
            _attached.discard(attachment)
            raise
    return attachment


def own_reports() -> list[dict[str, Any]]:
    """The reports of this process's engines."""
    reports = []
    for attachment in _attached.copy():
        if engine := attachment.engine():
            with contextlib.suppress(pyxfer.Error):  # closed meanwhile
                reports.append(engine.stats())
    return reports


def read_host() -> list[dict[str, Any]]:
    """The reply of each of this user's processes that answers."""
    processes = []
    with contextlib.ExitStack() as stack:
        connections = []
        for name in listeners():
            connection = stack.enter_context(socket.socket(socket.AF_UNIX))
            connection.setblocking(False)
            if connection.connect_ex(b"\0" + name) == 0 and _is_our_user(connection):
                connections.append(connection)
        deadline = time.monotonic() + _PATIENCE
        for connection in connections:
            connection.settimeout(max(deadline - time.monotonic(), 0.05))
            with contextlib.suppress(OSError, ValueError), connection.makefile("rb") as stream:
                processes.append(json.load(stream))
    return processes


def listeners() -> list[bytes]:
    """The sockets of this user's processes, in this network namespace."""
    sockets = Path("/proc/net/unix").read_bytes()
    return sorted(set(re.findall(rb" @(%b[\w-]+)$" % _prefix().encode(), sockets, re.MULTILINE)))


def _prefix() -> str:
    return f"pyxfer-monitor-1-{os.geteuid()}-"


def _is_our_user(connection: socket.socket) -> bool:
    """An abstract socket has no permissions, so both ends check."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return bool(struct.unpack("iII", credentials)[1] == os.geteuid())


class _Server:
    def __init__(self) -> None:
        self.exporter: Exporter | None = None
        if setting := os.environ.get("PYXFER_PROMETHEUS", "").strip():
            require("prometheus_client", "prometheus", "PYXFER_PROMETHEUS")
            from pyxfer import _exporter

            self.exporter = _exporter.Exporter(setting)
        self._stopped = threading.Event()
        self.socket = socket.socket(socket.AF_UNIX)
        self._thread = threading.Thread(target=self._run, name="pyxfer-monitor", daemon=True)
        try:
            self.socket.bind(f"\0{_prefix()}{os.getpid()}-{os.urandom(8).hex()}")
            self.socket.listen()
            self._thread.start()
        except BaseException:
            self.socket.close()
            raise

    def stop(self) -> None:
        self._stopped.set()
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)  # wakes accept()
        if threading.current_thread() is not self._thread:
            self._thread.join(_PATIENCE)

    def _run(self) -> None:
        with self.socket:
            while not self._stopped.is_set():
                self.socket.settimeout(self.exporter.start() if self.exporter else None)
                try:
                    self._answer(self.socket.accept()[0])
                except TimeoutError:
                    pass
                except OSError:  # stopped, out of descriptors, or the reader left
                    self._stopped.wait(0.1)
        if self.exporter:
            self.exporter.stop()

    def _answer(self, connection: socket.socket) -> None:
        with connection:
            if _is_our_user(connection):
                reply = {
                    "pid": os.getpid(),
                    "exporter": self.exporter and self.exporter.address,
                    "time": time.monotonic(),
                    "engines": own_reports(),
                }
                connection.settimeout(_PATIENCE)
                connection.sendall(json.dumps(reply).encode())


def _forget_parent() -> None:
    """A forked child has neither the engines nor the threads, and must not hold their sockets."""
    global _lock, _server
    if _server:
        _server.socket.close()
        if _server.exporter:
            _server.exporter.abandon()
    _lock, _server = threading.RLock(), None
    _attached.clear()


os.register_at_fork(after_in_child=_forget_parent)
