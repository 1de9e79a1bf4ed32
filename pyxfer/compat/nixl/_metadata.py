"""An agent's metadata: who and where it is, how to get in, and a snapshot of its regions."""

from __future__ import annotations

import json
import struct
import zlib
from array import array
from typing import Any, NamedTuple

from pyxfer._native import ffi
from pyxfer.compat.nixl._errors import nixlMismatchError
from pyxfer.compat.nixl._lists import as_bytes

#: A pyxfer_snapshot_entry, big-endian so that entries sort as bytes.
ENTRY = struct.Struct(">5Q")

_MARK = b"pyxfer-nixl-1\n"
_NIXLS_MARK = b"nixlSerDes|"


class Snapshot:
    """Sorted entries. It never changes, so any thread may use it."""

    __slots__ = ("_in_c", "entries")

    def __init__(self, entries: bytes = b"") -> None:
        self.entries = entries
        self._in_c: tuple[Any, Any] | None = None

    def in_c(self) -> tuple[Any, Any]:
        """A pyxfer_snapshot, and what it points to."""
        if self._in_c is None:
            words = array("L", self.entries)
            words.byteswap()
            table = ffi.from_buffer("pyxfer_snapshot_entry[]", words)
            self._in_c = ffi.new("pyxfer_snapshot *", (len(table), table)), table
        return self._in_c

    def __or__(self, other: Snapshot) -> Snapshot:
        both = set(ENTRY.iter_unpack(self.entries + other.entries))
        return Snapshot(b"".join(ENTRY.pack(*entry) for entry in sorted(both)))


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
