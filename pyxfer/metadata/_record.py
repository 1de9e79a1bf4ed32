"""What a store holds for a name. docs/metadata.md specifies it."""

import json
from typing import NamedTuple

VERSION = 1
MAX_SIZE = 65536


class NewerRecordError(ValueError):
    """A sound record that only a later release can read."""


class Record(NamedTuple):
    name: str
    address: str
    generation: int

    def encode(self) -> bytes:
        # The generation is text because many JSON readers round numbers above 2^53.
        members = {"version": VERSION, **self._asdict(), "generation": str(self.generation)}
        return json.dumps(members, separators=(",", ":")).encode()

    @classmethod
    def decode(cls, data: bytes) -> "Record":
        try:
            members = json.loads(data) if len(data) <= MAX_SIZE else None
        except (ValueError, RecursionError):
            members = None
        match members:
            case {"version": int(version)} if version > VERSION:
                raise NewerRecordError(
                    f"it has version {version}, and this release reads {VERSION}: upgrade pyxfer"
                )
            case {"version": 1, "name": str(name), "address": str(at), "generation": str(number)}:
                if number.isdecimal():
                    return cls(name, at, int(number))
        raise ValueError(f"it is no pyxfer record: {data[:60]!r}")
