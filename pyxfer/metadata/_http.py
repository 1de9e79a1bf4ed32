"""Mooncake's HTTP store, which has no leases and cannot list keys.

So engines keep a roster under one more key, and each has a pulse: a key that changes whenever it
renews its record.
"""

import hashlib
import os
import re
import time
from collections.abc import Iterable, Iterator
from urllib.parse import quote

from pyxfer.metadata._backend import StoreSettings
from pyxfer.metadata._http_keys import Keys
from pyxfer.metadata._http_roster import Roster


def _digest(record: bytes) -> bytes:
    return hashlib.sha256(record).hexdigest()[:16].encode()


class Client:
    def __init__(self, location: StoreSettings) -> None:
        self._location = location
        self._keys = Keys(location)
        self._roster = Roster(self._keys, location)
        self._pulses: dict[str, tuple[bytes, float]] = {}  # each with when it was first seen
        self._outages = 0  # of the keys, when those were
        self._last_beat: tuple[float, str, bytes, float] | None = None  # when, and its arguments

    @property
    def has_answered(self) -> bool:
        return self._keys.has_answered

    def get(self, name: str) -> bytes | None:
        return self._keys.get(self._location.key(name))

    def swap(self, name: str, old: bytes | None, new: bytes | None, ttl: float) -> bool:
        key = self._location.key(name)
        if old is not None and self.get(name) != old:
            return False
        if old != new:
            if old is not None and not self._keys.delete(key):
                return False
            if new is not None and not self._keys.put(key, new):
                return False
        if new is None:
            self._last_beat = None
            self._keys.delete(self._pulse_key(name))
            self._roster.drop(name)
        else:
            self._beat(name, new, ttl)
            self._roster.add(name)
        return True

    def renew(self, name: str, record: bytes, ttl: float) -> bool:
        held, self._last_beat = self.get(name) == record, None
        if held:
            self._beat(name, record, ttl)
            self._roster.mend(name)
        return held

    def names(self) -> list[str]:
        return list(self.records())

    def records(self) -> dict[str, bytes]:
        found = {name: self.get(name) for name in self._beating(self._roster.read())}
        self._roster.gone = {name for name, record in found.items() if record is None}
        if self._outages != self._keys.outages:  # nobody could renew
            self._outages, self._pulses = self._keys.outages, {}
        self._pulses = {name: seen for name, seen in self._pulses.items() if found.get(name)}
        return {
            name: record
            for name in self._beating(found)
            if (record := found[name]) is not None and not self._has_expired(name, record)
        }

    def close(self) -> None:
        """Each request has its own connection."""

    def _pulse_key(self, name: str) -> str:
        # Not the name itself: one that contains "rpc_meta" would make a key that cannot change.
        return (
            f"{self._location.root}pulse/{_digest(quote(name, errors='replace').encode()).decode()}"
        )

    def _beat(self, name: str, record: bytes, ttl: float) -> None:
        pulse = b"%b %.3f %b" % (_digest(record), ttl, os.urandom(8).hex().encode())
        self._keys.put(self._pulse_key(name), pulse)
        self._last_beat = time.monotonic(), name, record, ttl

    def _beating(self, names: Iterable[str]) -> Iterator[str]:
        """No renewal runs during a listing, which on a busy store may outlast the lease."""
        for name in names:
            if (last := self._last_beat) and time.monotonic() > last[0] + last[-1] / 2:
                self._beat(*last[1:])
            yield name

    def _has_expired(self, name: str, record: bytes) -> bool:
        """By our own clock, since no two hosts' agree. The first release has no pulse."""
        asked = time.monotonic()
        pulse = self._keys.get(self._pulse_key(name)) or b""
        if not (parts := re.fullmatch(_digest(record) + rb" (\d+\.\d+) \w+", pulse)):
            return False
        if self._pulses.get(name, (None,))[0] != pulse:
            self._pulses[name] = pulse, time.monotonic()
        return asked > self._pulses[name][1] + float(parts[1])
