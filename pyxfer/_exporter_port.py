"""One listening socket for all ranks of a server.

Whichever binds the port hands the socket to the rest, and all accept on it. A frozen rank accepts
nothing, so it holds up no scrape.
"""

import contextlib
import ctypes
import errno
import hashlib
import os
import selectors
import socket
import struct
import time
from pathlib import Path

from pyxfer import _monitor

_SO_ATTACH_REUSEPORT_CBPF = 51
_BPF_RETURN = 0x06
_LISTENING = "0A"


class SharedPort:
    def __init__(self, host: str, port: int) -> None:
        self._host, self._port = host, port
        self._kind = "exporter-" + hashlib.sha256(f"{host}:{port}".encode()).hexdigest()[:16]
        self.listener: socket.socket | None = None
        self.askers: socket.socket | None = None  # where other ranks ask for the listener

    def open(self) -> None:
        """Raises OSError if the port cannot be had now."""
        try:
            self.listener = self._bind(beside_frozen=False)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
            self.listener = self._borrow()
            if not self.listener:
                raise
        self.listener.setblocking(False)
        self.askers = socket.socket(socket.AF_UNIX)
        self.askers.setblocking(False)
        self.askers.bind(f"\0{_monitor.prefix(self._kind)}{os.urandom(8).hex()}")
        self.askers.listen()

    def lend(self) -> None:
        """Answer a rank that asks."""
        assert self.askers and self.listener
        with contextlib.suppress(BlockingIOError, ConnectionError), self.askers.accept()[0] as rank:
            if _monitor.is_our_user(rank):
                socket.send_fds(rank, [b"."], [self.listener.fileno()])

    def shut(self) -> None:
        """For every rank, or frozen ones would keep a port that nobody serves. The rest reopen."""
        if listener := self.listener:
            with contextlib.suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        for own in self.askers, self.listener:
            if own:
                own.close()
        self.askers = self.listener = None

    def _bind(self, beside_frozen: bool) -> socket.socket:
        family, *_, address = socket.getaddrinfo(self._host, self._port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family)
        try:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, beside_frozen)
            listener.bind(address)
            listener.listen()
            # Only now, so that the first to bind is alone until another means to go beside it.
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
            if beside_frozen:
                _take_all_connections(listener)
        except OSError:
            listener.close()
            raise
        return listener

    def _borrow(self) -> socket.socket | None:
        with contextlib.ExitStack() as stack, selectors.DefaultSelector() as selector:
            is_any_frozen = False
            for name in (asked := _monitor.listeners(self._kind)):
                rank = stack.enter_context(socket.socket(socket.AF_UNIX))
                rank.setblocking(False)
                status = rank.connect_ex(b"\0" + name)
                is_any_frozen |= status == errno.EAGAIN
                if status == 0 and _monitor.is_our_user(rank):
                    selector.register(rank, selectors.EVENT_READ, rank)
            deadline = time.monotonic() + _monitor.REPLY_TIMEOUT
            while selector.get_map() and (ready := selector.select(deadline - time.monotonic())):
                selector.unregister(rank := ready[0][0].data)
                with contextlib.suppress(ConnectionError):
                    for fd in socket.recv_fds(rank, 1, 1)[1]:
                        os.set_inheritable(fd, False)
                        return socket.socket(fileno=fd)
            is_any_frozen |= bool(selector.get_map())
        is_any_new = set(_monitor.listeners(self._kind)) - set(asked)
        return self._bind(beside_frozen=True) if is_any_frozen and not is_any_new else None


def _take_all_connections(listener: socket.socket) -> None:
    """The kernel would share them among the sockets on one port. Ours is the last of those."""
    table = "tcp6" if listener.family == socket.AF_INET6 else "tcp"
    rows = [line.split() for line in Path(f"/proc/net/{table}").read_text().splitlines()[1:]]
    places = {row[9]: row[1] for row in rows if row[3] == _LISTENING}  # addresses, by inode
    count = list(places.values()).count(places.get(str(os.fstat(listener.fileno()).st_ino), ""))
    code = ctypes.create_string_buffer(struct.pack("HBBI", _BPF_RETURN, 0, 0, max(count - 1, 0)))
    program = struct.pack("HP", 1, ctypes.addressof(code))
    listener.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_REUSEPORT_CBPF, program)
