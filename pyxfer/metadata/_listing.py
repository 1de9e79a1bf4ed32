"""Reads the store's list for all of an engine's watches, and only while one of them asks."""

import contextlib
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

from pyxfer._threads import Job
from pyxfer.metadata._record import Record
from pyxfer.metadata._thread import StoreThread

_INTERVAL = 0.25
_RECORDS_PER_SECOND = 400  # that one engine reads, at most
_MOST_BUSY = 0.2  # of the store thread's time


class Listing(NamedTuple):
    taken: float
    records: dict[str, Record]  # of the other engines, whether they are leaving or not
    may_lack_some: bool  # the store has lost records, which their engines will publish again


def readable(held: Mapping[str, bytes]) -> dict[str, Record]:
    records = {}
    for name, data in held.items():
        with contextlib.suppress(ValueError):
            records[name] = Record.decode(data)
    return records


class Lister:
    def __init__(
        self, thread: StoreThread, read: Callable[[], dict[str, bytes]], own_name: str, ttl: float
    ) -> None:
        self._thread, self._read, self._own_name, self._ttl = thread, read, own_name, ttl
        self._job: Job[None] | None = None
        self._listing: Listing | None = None
        self._due = self._doubted_until = self._last_spent = 0.0
        self._has_doubt = self._lacked_own = False
        self.refusal: str | None = None  # of the login

    def latest(self) -> Listing | None:
        """This never waits."""
        if time.monotonic() >= self._due and (not self._job or self._job.done):
            self._job = self._thread.submit(self._take)
        return self._listing

    def doubt(self) -> None:
        """The store has failed us, so it may have dropped the records of running engines too."""
        self._has_doubt = True

    def _take(self) -> None:
        taken, pause = time.monotonic(), 4 * _INTERVAL
        try:
            records = readable(self._read())
        except Exception as error:  # the renewals log an outage
            self.refusal = str(error) if isinstance(error, PermissionError) else None
            self.doubt()
        else:
            lacks_own = records.pop(self._own_name, None) is None
            if self._has_doubt or (lacks_own and not self._lacked_own):
                self._doubted_until = time.monotonic() + self._ttl
            self._has_doubt, self._lacked_own, self.refusal = False, lacks_own, None
            self._listing = Listing(taken, records, taken < self._doubted_until)
            # One slow reading, as while etcd elects a leader, is no sign of load.
            now_spent = time.monotonic() - taken
            spent, self._last_spent = min(now_spent, self._last_spent), now_spent
            pause = max(_INTERVAL, len(records) / _RECORDS_PER_SECOND, spent / _MOST_BUSY - spent)
        self._due = time.monotonic() + pause
