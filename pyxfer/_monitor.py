"""Reads the reports of this process's engines, and of this host's. See `_monitor_server`."""

import contextlib
import json
import os
import re
import socket
import struct
import time
from pathlib import Path
from typing import Any

from pyxfer._core import Core
from pyxfer._errors import Error

REPLY_TIMEOUT = 2.0  # for a process that is stopped, or slow to read or write

open_engines: set[Core] = set()


def own_reports() -> list[dict[str, Any]]:
    """The reports of this process's engines."""
    reports = []
    for core in open_engines.copy():
        with contextlib.suppress(Error):  # closed meanwhile
            reports.append(core.report())
    return reports


def read_host() -> list[dict[str, Any]]:
    """The reply of each of this user's processes that answers."""
    processes = []
    with contextlib.ExitStack() as stack:
        connections = []
        for name in listeners():
            connection = stack.enter_context(socket.socket(socket.AF_UNIX))
            connection.setblocking(False)
            if connection.connect_ex(b"\0" + name) == 0 and is_our_user(connection):
                connections.append(connection)
        deadline = time.monotonic() + REPLY_TIMEOUT
        for connection in connections:
            connection.settimeout(max(deadline - time.monotonic(), 0.05))
            with contextlib.suppress(OSError, ValueError), connection.makefile("rb") as stream:
                processes.append(json.load(stream))
    return processes


def listeners() -> list[bytes]:
    """The sockets of this user's processes, in this network namespace."""
    sockets = Path("/proc/net/unix").read_bytes()
    return sorted(set(re.findall(rb" @(%b[\w-]+)$" % prefix().encode(), sockets, re.MULTILINE)))


def prefix() -> str:
    return f"pyxfer-monitor-1-{os.geteuid()}-"


def is_our_user(connection: socket.socket) -> bool:
    """An abstract socket has no permissions, so both ends check."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return bool(struct.unpack("iII", credentials)[1] == os.geteuid())
