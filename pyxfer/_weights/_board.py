"""Small records that one rank posts and others follow, using only reads and request ids.

Notifications are the application's, and a replica may have no way to connect to its trainer. So a
rank posts in a region, and others read that. To wait for a change, a reader starts an empty
transfer under the text id of the next edition. Posting ends that id, and so the transfer.
"""

from __future__ import annotations

import asyncio
import contextlib
import json
import struct
import threading
import time
import zlib
from typing import TYPE_CHECKING, Any

from pyxfer import _native
from pyxfer._errors import InvalidError, LimitError, RevokedError, SenderFailedError, StaleError
from pyxfer._native import ffi, lib
from pyxfer._submit import EMPTY, READ, WRITE, Submitter
from pyxfer._weights._work import ENDLESS, Future, Group, random_id

if TYPE_CHECKING:
    from pyxfer._engine import Engine
    from pyxfer._options import Options
    from pyxfer._peer import Peer
    from pyxfer._region import Region

Record = dict[str, Any]

_FORMAT = 1
_HEADER = struct.Struct("<4IQ")  # checksum of the rest, format, length, edition, the board's id
_CAPACITY = 512 << 10
_LONGEST_PAUSE = 0.05


def _bell(board: int, edition: int) -> str:
    return f"pyxfer.Weights:{board:x}:{edition}"


def whereabouts(region: Region) -> list[int]:
    """What `Link.read` takes."""
    return [region._key, 0, region.nbytes]


class Board:
    def __init__(self, engine: Engine, name: str, /, **record: Any) -> None:
        self.id, self.record = random_id(), record
        self._engine, self.edition, self._lock = engine, 0, threading.Lock()
        self._memory = bytearray(_CAPACITY)
        self.post()
        self.region = engine.register(self._memory, name, access="read")

    def post(self, **changes: Any) -> None:
        with self._lock:
            text = json.dumps(record := self.record | changes).encode()
            if _HEADER.size + len(text) > _CAPACITY:
                raise LimitError("too many ranks send to this one")
            self.record, self.edition = record, (self.edition + 1) % (1 << 32)
            rest = _HEADER.pack(0, _FORMAT, len(text), self.edition, self.id)[4:] + text
            self._memory[: 4 + len(rest)] = struct.pack("<I", zlib.crc32(rest)) + rest
            lib.pyxfer_decline(self._engine._handle, _bell(self.id, self.edition).encode())

    def close(self) -> None:
        self.region.unregister()
        self.post()  # its readers find that it is gone


class Link:
    """Transfers to one peer. `patience` is how long it may take over a small one."""

    def __init__(self, peer: Peer, patience: float) -> None:
        self.peer, self.patience = peer, patience
        self.round_trip = patience  # the quickest read so far
        flags = lib.PYXFER_UNCOUNTED | lib.PYXFER_ALLOW_UNREGISTERED
        self.submitter = Submitter(peer._engine, peer._connection, flags)

    @property
    def label(self) -> str:
        name, address = self.peer.name, self.peer.address
        return f"{name!r} at {address}" if name and address not in (name, "") else repr(address)

    async def read(self, key: int, offset: int, size: int, timeout: float = ENDLESS) -> bytes:
        memory = ffi.new("char[]", size)
        piece = 0, int(ffi.cast("uintptr_t", memory)), key, offset, size
        started = time.monotonic()
        await self.submitter.submit(READ, piece, {"timeout": timeout})
        self.round_trip = min(self.round_trip, time.monotonic() - started)
        return bytes(ffi.buffer(memory))

    async def write(self, data: bytes, key: int, offset: int, options: Options) -> None:
        piece = 0, int(ffi.cast("uintptr_t", ffi.from_buffer(data))), key, offset, len(data)
        await self.submitter.submit(WRITE, piece, options)

    async def signal(self, options: Options) -> None:
        await self.submitter.submit(WRITE, EMPTY, options)

    def find(self, name: str) -> int:
        """A region's key as last heard, or 0."""
        info, c_name = _native.struct("pyxfer_region_info"), _native.encode(name, "name")
        return 0 if lib.pyxfer_peer_find_region(self.peer._handle, c_name, info) else int(info.key)


class Watch:
    """Follows a peer's board. Its waits are tasks of `group`, and raise that group's failures."""

    def __init__(self, link: Link, name: str, group: Group) -> None:
        self.link, self._name, self._group = link, name, group
        self.record: Record = {}  # empty while the peer has no such board
        self._size, self._pause = 1024, 0.0
        self._next_bell = ""
        self._ringing: Future | None = None

    async def read(self) -> Record:
        """The record as it was at some moment after this call."""
        while True:
            if not (key := self.link.find(self._name)):
                await self.link.signal({"timeout": self.link.patience})
                key = self.link.find(self._name)
            if not key:
                self.record, self._next_bell = {}, ""
                return self.record
            with contextlib.suppress(StaleError, RevokedError):  # it was closed just now
                if self._take(await self.link.read(key, 0, self._size, self.link.patience)):
                    return self.record

    def _take(self, data: bytes) -> bool:
        checksum, version, length, edition, board = _HEADER.unpack_from(data)
        if version != _FORMAT:
            raise InvalidError(
                f"the weights of {self.link.label} are described in format {version}, and these "
                f"in format {_FORMAT}: run the same pyxfer on both"
            )
        end = _HEADER.size + length
        self._size = min(2 * end, _CAPACITY)
        if end > len(data) or zlib.crc32(data[4:end]) != checksum:
            return False  # it has grown, or was being written
        if (bell := _bell(board, (edition + 1) % (1 << 32))) != self._next_bell:
            self.record = json.loads(data[_HEADER.size : end]) | {"id": board}
            self._next_bell, self._pause = bell, 0.0
        return True

    async def wait(self, *others: Future, timeout: float | None = None) -> None:
        """Until the record may have changed since it was read, or one of `others` is done."""
        if not self._ringing:
            self._ringing = self._group.start(self._ring(self._next_bell, self._pause))
            self._pause = min(2 * self._pause or 0.001, _LONGEST_PAUSE)
        await self._group.wait(self._ringing, *others, timeout=timeout)
        if self._ringing.done():
            self._ringing = None

    async def _ring(self, bell: str, pause: float) -> None:
        """A reader that gives up ends the id for all, who are then left with polling."""
        if pause or not bell:
            await asyncio.sleep(pause)
        if bell:
            with contextlib.suppress(RevokedError, SenderFailedError):
                await self.link.signal({"request": bell, "timeout": ENDLESS})

    async def next(self) -> Record:
        await self.wait()
        return await self.read()
