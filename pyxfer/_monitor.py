"""Reads the reports of this process's engines, and of this host's. See `_monitor_server`."""

import contextlib
import errno
import json
import os
import re
import selectors
import socket
import struct
import time
from pathlib import Path
from typing import Any

from pyxfer._core import Core
from pyxfer._errors import Error

REPLY_TIMEOUT = 2.0  # for a process that hangs, or is slow to read or write

open_engines: set[Core] = set()


def own_reports() -> list[dict[str, Any]]:
    """The reports of this process's engines."""
    reports = []
    for core in open_engines.copy():
        with contextlib.suppress(Error):  # closed meanwhile
            reports.append(core.report())
    return reports


def read_host() -> list[dict[str, Any]]:
    """The reply of each of this user's processes.

    For one that gives none, `frozen` says why, and `silent_engines` has their names and addresses.
    """
    processes = []
    with contextlib.ExitStack() as stack:
        pending: dict[socket.socket, bytes] = {}
        for name in listeners():
            if _is_stopped(name) and _read_card(name):
                processes.append(_frozen(name, "it is stopped"))
                continue
            connection = stack.enter_context(socket.socket(socket.AF_UNIX))
            connection.setblocking(False)
            status = connection.connect_ex(b"\0" + name)
            if status == 0 and is_our_user(connection):
                pending[connection] = name
            elif status == errno.EAGAIN and _read_card(
                name
            ):  # its backlog is full of earlier readers
                processes.append(_frozen(name, "it does not answer"))
        replies = _read_all(list(pending))
    for connection, name in pending.items():
        if connection not in replies:
            processes.append(_frozen(name, "it does not answer"))
            continue
        with contextlib.suppress(ValueError):  # it has ended meanwhile
            processes.append(json.loads(replies[connection]))
    return processes


def _read_all(connections: list[socket.socket]) -> dict[socket.socket, bytearray]:
    """Side by side, as a process that waits for us to read would give up before a frozen one."""
    received = {connection: bytearray() for connection in connections}
    with selectors.DefaultSelector() as selector:
        for connection in connections:
            selector.register(connection, selectors.EVENT_READ, connection)
        deadline = time.monotonic() + REPLY_TIMEOUT
        while selector.get_map() and (ready := selector.select(deadline - time.monotonic())):
            for key, _ in ready:
                chunk = b""
                with contextlib.suppress(OSError):
                    chunk = key.data.recv(1 << 20)
                received[key.data] += chunk
                if not chunk:
                    selector.unregister(key.data)
        for key in selector.get_map().values():
            del received[key.data]
    return received


def _parts(name: bytes) -> list[str]:
    """A socket's name goes on with its process's id, its card's descriptor, and a tag."""
    return name.decode().removeprefix(prefix()).split("-")


def _is_stopped(name: bytes) -> bool:
    with contextlib.suppress(OSError):
        stat = Path(f"/proc/{_parts(name)[0]}/stat").read_bytes()
        return stat.rpartition(b") ")[2].startswith(b"T")
    return False


def _read_card(name: bytes) -> dict[str, Any]:
    """Empty for a process in another PID namespace, or of the first release."""
    with contextlib.suppress(OSError, ValueError):
        pid, fd, tag = _parts(name)
        card = Path(f"/proc/{pid}/fd/{fd}")
        is_card = os.readlink(card).startswith(f"/memfd:pyxfer-card-{tag}")
        if is_card and card.stat().st_uid == os.geteuid():
            return dict(json.loads(card.read_bytes()))
    return {}


def _frozen(name: bytes, reason: str) -> dict[str, Any]:
    pid = _parts(name)[0]
    card = _read_card(name) or {"exporter": None, "silent_engines": []}
    return card | {"pid": int(pid) if pid.isdecimal() else None, "frozen": reason, "engines": []}


def listeners(kind: str = "monitor") -> list[bytes]:
    """The sockets of this user's processes, in this network namespace."""
    sockets = Path("/proc/net/unix").read_bytes()
    pattern = rb" @(%b[\w-]+)$" % prefix(kind).encode()
    return sorted(set(re.findall(pattern, sockets, re.MULTILINE)))


def prefix(kind: str = "monitor") -> str:
    return f"pyxfer-{kind}-1-{os.geteuid()}-"


def is_our_user(connection: socket.socket) -> bool:
    """An abstract socket has no permissions, so both ends check."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return bool(struct.unpack("iII", credentials)[1] == os.geteuid())
