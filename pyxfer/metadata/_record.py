"""What a store holds for a name. docs/metadata.md specifies it."""

import json
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

VERSION = 1
MAX_SIZE = 65536


class NewerRecordError(ValueError):
    """A sound record that only a later release can read."""


class Record(NamedTuple):
    name: str
    address: str
    generation: int
    labels: Mapping[str, str] = MappingProxyType({})
    leaving: bool = False
    release: str = ""  # of pyxfer. The first one does not say

    def is_listed(self, labels: Mapping[str, str]) -> bool:
        """Whether it belongs in a list of the engines that have these labels."""
        return not self.leaving and labels.items() <= self.labels.items()

    def encode(self) -> bytes:
        members = {"version": VERSION, "name": self.name, "address": self.address}
        # The generation is text because many JSON readers round numbers above 2^53.
        members["generation"] = str(self.generation)
        optional = {"labels": dict(self.labels), "leaving": self.leaving, "release": self.release}
        members |= {key: value for key, value in optional.items() if value}
        return json.dumps(members, separators=(",", ":")).encode()

    @classmethod
    def decode(cls, data: bytes) -> "Record":
        try:
            members: Any = json.loads(data) if len(data) <= MAX_SIZE else None
        except (ValueError, RecursionError):
            members = None
        match members:
            case {"version": int(version)} if version > VERSION:
                raise NewerRecordError(
                    f"it has version {version}, and this release reads {VERSION}: upgrade pyxfer"
                )
            case {"version": 1, "name": str(name), "address": str(at), "generation": str(number)}:
                if number.isdecimal():
                    return cls(name, at, int(number), *_optional(members))
        raise ValueError(f"it is no pyxfer record: {data[:60]!r}")


def _optional(members: Mapping[str, Any]) -> tuple[dict[str, str], bool, str]:
    """The first release ignores these members, so a record opens whatever they hold."""
    labels, release = members.get("labels"), members.get("release")
    pairs = labels.items() if isinstance(labels, dict) else ()
    return (
        {key: value for key, value in pairs if isinstance(value, str)},
        members.get("leaving") is True,
        release if isinstance(release, str) else "",
    )
