"""Engines as they come and go.

A watch keeps no queue that could grow: it compares the latest listing with what it has told so far.
"""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

from pyxfer import _native
from pyxfer._errors import ClosedError
from pyxfer.metadata._listing import Listing
from pyxfer.metadata._record import Record

_TICK = 0.02  # between looks at the listing, which cost the store nothing


class PeerEvent(NamedTuple):
    """An engine has joined the list, or left it. A restart is one of each."""

    kind: Literal["joined", "left"]
    name: str
    address: str
    labels: dict[str, str]


class PeerWatch:
    """Gives a `PeerEvent` for each engine that is listed now, and then for each change.

    Use `for`, `async for` or `next`. A loop ends when the watch or its engine is closed.
    """

    def __init__(
        self, engine: object, latest: Callable[[], Listing | None], labels: Mapping[str, str]
    ) -> None:
        self._engine = engine  # which stays open while it is watched
        self._latest, self._labels = latest, labels
        self._lock = threading.Lock()
        self._as_of = time.monotonic()  # an earlier listing is out of date
        self._known: dict[str, Record] = {}
        self._events: deque[PeerEvent] = deque()
        self._closed = False

    def next(self, timeout: float | None = None) -> PeerEvent | None:
        """Take the next event. Returns None if there is none after `timeout` seconds."""
        wait = math.inf if timeout is None else _native.deadline(timeout or None)
        end = time.monotonic() + wait
        while not (event := self._take()) and (left := end - time.monotonic()) > 0:
            time.sleep(min(left, _TICK))
        return event

    def close(self) -> None:
        self._closed, self._engine = True, None

    def _take(self) -> PeerEvent | None:
        if self._closed:
            raise ClosedError("the watch is closed")
        listing = self._latest()
        with self._lock:
            if listing and listing.taken > self._as_of and not self._events:
                self._compare(listing)
            return self._events.popleft() if self._events else None

    def _compare(self, listing: Listing) -> None:
        old, records = self._known, listing.records
        new = {name: one for name, one in records.items() if one.is_listed(self._labels)}
        if listing.may_lack_some:
            new |= {name: one for name, one in old.items() if name not in records}
        events = [_event("left", name, old[name]) for name in _only_in(old, new)]
        events += [_event("joined", name, new[name]) for name in _only_in(new, old)]
        self._as_of, self._known, self._events = listing.taken, new, deque(events)

    def __iter__(self) -> "PeerWatch":
        return self

    def __next__(self) -> PeerEvent:
        try:
            while not (event := self._take()):
                time.sleep(_TICK)
        except ClosedError:
            raise StopIteration from None
        return event

    def __aiter__(self) -> "PeerWatch":
        return self

    async def __anext__(self) -> PeerEvent:
        """Cancelling the task loses no event."""
        import asyncio  # slow to import

        try:
            while not (event := self._take()):
                await asyncio.sleep(_TICK)
        except ClosedError:
            raise StopAsyncIteration from None
        return event

    def __enter__(self) -> "PeerWatch":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _only_in(these: Mapping[str, Record], those: Mapping[str, Record]) -> list[str]:
    return sorted(name for name, record in these.items() if those.get(name) != record)


def _event(kind: Literal["joined", "left"], name: str, record: Record) -> PeerEvent:
    return PeerEvent(kind, name, record.address, dict(record.labels))
