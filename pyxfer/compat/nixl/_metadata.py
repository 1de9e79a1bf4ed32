"""An agent's metadata: who and where it is, how to get in, and a snapshot of its regions."""

from __future__ import annotations

import json
import struct
import zlib
from array import array
from typing import Any, NamedTuple

from pyxfer._native import check, ffi, lib
from pyxfer.compat._text import as_bytes
from pyxfer.compat.nixl._errors import nixlMismatchError

#: A pyxfer_snapshot_entry, big-endian so that entries sort as bytes.
ENTRY = struct.Struct(">5Q")
_WHOLE_ENTRY = struct.Struct(f"{ENTRY.size}s")

_MARK = b"pyxfer-nixl-1\n"
_NIXLS_MARK = b"nixlSerDes|"


class Snapshot:
    """Sorted entries. It never changes, so any thread may use it."""

    __slots__ = ("_in_c", "entries")

    def __init__(self, entries: bytes = b"") -> None:
        self.entries = entries
        self._in_c: tuple[Any, ...] = ()

    def in_c(self) -> tuple[Any, ...]:
        """A pyxfer_snapshot, and what it points to."""
        if not self._in_c:
            words = array("L", self.entries)
            words.byteswap()
            table = ffi.from_buffer("pyxfer_snapshot_entry[]", words)
            members = len(table), table, ffi.new("uint32_t[]", len(table))
            check(lib.pyxfer_index_snapshot(snapshot := ffi.new("pyxfer_snapshot *", members)))
            self._in_c = snapshot, members
        return self._in_c

    def __or__(self, other: Snapshot) -> Snapshot:
        """An entry of the older one must not pass for a region that only the newer one knows."""
        parts = [part for part in (self, other) if part.entries]
        entries = {entry for part in parts for entry in _WHOLE_ENTRY.iter_unpack(part.entries)}
        both = Snapshot(b"".join(entry for (entry,) in sorted(entries)))
        both.in_c()[0].newest_key = min((part.in_c()[0].newest_key for part in parts), default=0)
        return both


class Contact(NamedTuple):
    """One life of an agent."""

    name: str
    address: str
    generation: int
    secret: str | None  # its own. A cluster's is never handed out

    def __repr__(self) -> str:
        return f"the agent {self.name!r} at {self.address}"


class Metadata(NamedTuple):
    contact: Contact
    version: int  # grows with each change of the agent's registrations
    is_partial: bool
    snapshot: Snapshot


def encode(metadata: Metadata) -> bytes:
    head = metadata.contact._asdict() | {"version": metadata.version, "part": metadata.is_partial}
    body = b"%s%s\n%s" % (_MARK, json.dumps(head).encode(), metadata.snapshot.entries)
    return body + zlib.crc32(body).to_bytes(4, "big")


def decode(data: bytes) -> Metadata:
    data = as_bytes(data)
    if data.startswith(_NIXLS_MARK):
        raise nixlMismatchError(
            "this metadata is from NIXL itself, and pyxfer does not speak UCX: start that "
            "agent's program under `pyxfer run --nixl` too"
        )
    body = data[:-4]
    if body.startswith(_MARK) and zlib.crc32(body).to_bytes(4, "big") == data[-4:]:
        text, _, entries = body[len(_MARK) :].partition(b"\n")
        try:
            head = json.loads(text)
            secret = head["secret"] and str(head["secret"])
            contact = Contact(str(head["name"]), str(head["address"]), head["generation"], secret)
            if 0 < contact.generation < 1 << 64 and not len(entries) % ENTRY.size:
                return Metadata(contact, int(head["version"]), head["part"], Snapshot(entries))
        except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
            pass
    raise nixlMismatchError("these bytes are not from get_agent_metadata(), or were damaged")
