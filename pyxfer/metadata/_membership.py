"""An engine's part in a cluster with a store: holding its own name, and finding the others'."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from pyxfer import _errors as errors
from pyxfer import _native
from pyxfer._connection import Connection
from pyxfer._core import Core
from pyxfer._threads import Job
from pyxfer.metadata._backend import Backend, StoreSettings
from pyxfer.metadata._claim import ANSWER_TIMEOUT, Claim, answering, is_outage, jitter, release
from pyxfer.metadata._directory import Directory, is_address
from pyxfer.metadata._listing import Lister, Listing, readable
from pyxfer.metadata._record import Record
from pyxfer.metadata._thread import StoreThread

T = TypeVar("T")

_LOOKUP_WAIT = 0.25  # the wait for a lookup when there is an address to try without it
_RELEASE_TIMEOUT = 1.0
_FOLLOW_INTERVAL = 0.25  # between lookups of a name that a transfer waits to connect to
_FOLLOW_RATE = 50  # such lookups a second, at most


def join(
    core: Core, store: Backend, labels: dict[str, str], location: StoreSettings | None = None
) -> Membership:
    """Claim the engine's name in the store, and hold it until the engine closes."""
    membership = Membership(core, store, labels, location)
    core.on_close.append(membership.close)
    membership.start()
    return membership


class Membership(Directory):
    may_block = True

    def __init__(
        self, core: Core, store: Backend, labels: dict[str, str], location: StoreSettings | None
    ) -> None:
        super().__init__(core, labels)
        report = core.report()
        settings = {setting["name"]: setting["value"] for setting in report["settings"]}
        self._timeout: float = settings["timeout"]
        self._ttl: float = settings["peer_timeout"]
        self._store, self._label = store, str(location or store)
        # Where names are labels shaped like addresses, another engine may hold a label's port.
        self.names_only = is_address(core.name) and core.name != core.address
        self._pid = os.getpid()
        self._closed = self._joined = False
        self._addresses: dict[str, str] = {}  # as last looked up
        self._lookups: weakref.WeakKeyDictionary[Connection, Job[None]]
        self._lookups = weakref.WeakKeyDictionary()
        self._recheck: Job[None] | None = None
        self._renewal_due = time.monotonic() + self._ttl / 3
        self._thread = StoreThread(self._ttl / 3)
        self._lister = Lister(self._thread, store.records, core.name, self._ttl)
        generation = int(report["generation"])
        record = Record(core.name, core.address, generation, labels, release=report["version"])
        self._own = Claim(core, record, store, location, self._ttl, self._lister.doubt)

    def start(self) -> None:
        self._thread.start(self._maintain)
        latest = self._deadline(None)
        try:
            self._ask(self._own.claim_first, self._deadline(min(self._timeout, self._ttl)))
        except errors.TimedOutError:
            # As when many ranks log in at once.
            if not self._store.has_answered or time.monotonic() >= latest:
                raise
            self._ask(self._own.claim_first, latest)
        self._joined = True

    def leave(self, timeout: float | None) -> None:
        deadline = self._deadline(timeout)
        # After a failure, a renewal publishes it.
        self._own.record = self._own.record._replace(leaving=True)
        with contextlib.suppress(errors.ExistsError):  # the name on the list is another's by now
            self._ask(self._own.claim, deadline)

    def close(self) -> None:
        """Give the name up. If this is repeated, the thread ends before the second round."""
        self._closed = True
        # A job that is never run must not refer to this object, which holds it.
        self._thread.submit(functools.partial(release, self._store, self._own.record, self._ttl))
        self._thread.submit(self._store.close)
        self._thread.stop()
        if self._joined:
            self._thread.join(_RELEASE_TIMEOUT)

    def _maintain(self) -> float:
        """The store thread's periodic job."""
        if time.monotonic() >= self._renewal_due:
            if self._joined and not self._closed:
                self._own.renew()
            self._renewal_due = time.monotonic() + self._own.interval()
        return min(self._follow_connecting(), self._renewal_due - time.monotonic())

    # Other engines' names.

    def connect(self, name: str, timeout: float | None) -> Connection:
        deadline = self._deadline(timeout)
        may_be_address = is_address(name) and not self.names_only
        if name in self._addresses or may_be_address:
            brief = time.monotonic() + self._lookup_wait(timeout, 4 * _LOOKUP_WAIT)
            with contextlib.suppress(errors.TimedOutError):
                self._ask(functools.partial(self._look_up, name), brief)
        else:
            self._ask(functools.partial(self._look_up, name), deadline)
        now = time.monotonic()
        if address := self._addresses.get(name):
            connection = Connection(self._core.handle, address, name)
        elif may_be_address:
            return Connection(self._core.handle, name)
        else:
            raise self._not_found(name)
        connection.refresh, connection.looked_up = self._refresh, now
        return connection

    def _not_found(self, name: str) -> errors.NotFoundError:
        return errors.NotFoundError(
            f"{self._label} has no engine called {name!r}; if it is still starting, "
            "call engine.wait_for_peers() first"
        )

    def _others(self, deadline: float) -> dict[str, bytes]:
        """The other engines' records as they are stored, by name."""
        held = self._ask(self._store.records, deadline)
        return {name: data for name, data in held.items() if name != self._core.name}

    def peers(self, labels: dict[str, str], timeout: float | None) -> list[str]:
        records = readable(held := self._others(self._deadline(timeout)))
        return sorted(
            name
            for name in held
            if (records[name].is_listed(labels) if name in records else not labels)
        )

    def record_of(self, name: str, timeout: float | None) -> Record:
        if record := self._ask(functools.partial(self._look_up, name), self._deadline(timeout)):
            return record
        raise self._not_found(name)

    def latest_listing(self) -> Listing | None:
        self._check_open()
        listing = self._lister.latest()
        if refusal := self._lister.refusal:
            raise errors.UnauthenticatedError(f"{self._label} refused the login: {refusal}")
        return listing

    def wait_for_peers(
        self, peers: int | Iterable[str], labels: dict[str, str], timeout: float | None
    ) -> list[str]:
        deadline = self._deadline(timeout)
        if not isinstance(peers, Iterable):
            wanted, count = None, _native.unsigned(peers, "the number of peers")
        else:
            wanted = {name.strip() for name in ([peers] if isinstance(peers, str) else peers)}
            count = len(wanted)
        found: set[str] = set()
        listed = wanted or set()
        outage = ""
        for _ in self._attempts(deadline):
            try:
                if wanted is None:
                    everyone = readable(self._others(deadline))
                    listed = {name for name, one in everyone.items() if one.is_listed(labels)}
                    found -= everyone.keys() - listed  # those that have left meanwhile
                records = [
                    one for one in self._records(listed - found, deadline) if one.is_listed(labels)
                ]
            except errors.TimedOutError as error:
                outage = f"; {error}" if self._is_failing() or not listed else ""
                break
            # A record outlives a killed engine, so only an answer counts.
            found |= answering(self, records, min(ANSWER_TIMEOUT, deadline - time.monotonic()))
            if len(found) >= count:
                return sorted(found)
        missing = ", ".join(map(repr, sorted(listed - found)[:20]))
        raise errors.TimedOutError(
            f"{len(found)} of {count} peers answered in time"
            + (missing and f"; not listed, or silent: {missing}")
            + outage
        )

    def _records(self, names: set[str], deadline: float) -> Iterator[Record]:
        """One unreadable record must not keep a whole cluster waiting."""
        for name in names:
            with contextlib.suppress(errors.InvalidError):
                if record := self._ask(functools.partial(self._look_up, name), deadline):
                    yield record

    def _refresh(self, connection: Connection, timeout: float | None) -> float | None:
        """Before a transfer reconnects, see whether its peer has moved. Return the time left."""
        looked_up, connection.looked_up = connection.looked_up, -math.inf
        if connection.connected or self._closed:
            return timeout
        started, wait = time.monotonic(), self._lookup_wait(timeout, _LOOKUP_WAIT)
        if started > looked_up + _LOOKUP_WAIT:
            lookup = self._lookups.get(connection)
            if not lookup or lookup.done:
                lookup = self._thread.submit(functools.partial(self._follow, [connection]))
                self._lookups[connection] = lookup
            lookup.wait(wait)
        if not self._recheck or self._recheck.done:
            soon = functools.partial(self._thread.run_periodic_within, _FOLLOW_INTERVAL)
            self._recheck = self._thread.submit(soon)
        return timeout and max(timeout - (time.monotonic() - started), timeout / 2)

    def _follow(self, connections: list[Connection]) -> None:
        """Give connections to one name the address of its present holder."""
        with contextlib.suppress(Exception):  # the last address stays
            if record := self._look_up(str(connections[0].required_name)):
                for connection in connections:
                    with contextlib.suppress(errors.ClosedError):
                        connection.set_address(record.address)

    def _follow_connecting(self) -> float:
        """Look up the names that transfers wait to connect to, and return when to do so again.

        A silent address never fails, so only the store can tell that its engine was replaced.
        """
        waiting: dict[str | None, set[Connection]] = {}
        for _, connection in self._core.running.transfers(
            lambda connection: bool(connection.refresh) and not connection.connected
        ):
            waiting.setdefault(connection.required_name, set()).add(connection)
        # In random order, so that each gets its turn even if a slow store cuts the round short.
        end = time.monotonic() + _LOOKUP_WAIT
        for connections in jitter.sample(list(waiting.values()), len(waiting)):
            if time.monotonic() < end and not self._closed:
                self._follow(list(connections))
        return max(_FOLLOW_INTERVAL, len(waiting) / _FOLLOW_RATE) if waiting else math.inf

    def _look_up(self, name: str) -> Record | None:
        held = self._store.get(name)
        if held is None:  # the last address stays: the store may just have lost its data
            return None
        try:
            record = Record.decode(held)
        except ValueError as error:
            raise errors.InvalidError(f"{self._label} has a record for {name!r}: {error}") from None
        self._addresses[name] = record.address
        return record

    # Waiting for the store.

    def _deadline(self, timeout: float | None) -> float:
        return time.monotonic() + min(_native.deadline(timeout) or self._timeout, 1e9)

    def _is_failing(self) -> bool:
        return bool(is_outage(self._own.trouble)) or self._thread.busy_for() > _LOOKUP_WAIT

    def _lookup_wait(self, timeout: float | None, most: float) -> float:
        """How long a caller that can do without the store may wait for it."""
        return 0 if self._is_failing() else min(most, (timeout or self._timeout) / 4)

    def _check_open(self) -> None:
        if self._pid != os.getpid() or self._closed:
            raise errors.ClosedError("the engine is closed")

    def _attempts(self, deadline: float) -> Iterator[None]:
        """Yield at once, and then less and less often until the deadline."""
        pause = 0.02
        while True:
            self._check_open()
            yield
            time.sleep(max(min(pause, deadline - time.monotonic()), 0))
            if time.monotonic() >= deadline:
                return
            pause = min(pause * 1.5, 0.5)

    def _ask(self, function: Callable[[], T], deadline: float) -> T:
        """Run a job on the store thread, again after each outage until the deadline."""
        cause: BaseException | None = self._own.trouble if is_outage(self._own.trouble) else None
        for _ in self._attempts(deadline):
            job = self._thread.submit(function)
            if not job.wait(deadline - time.monotonic()):
                job.cancel()
                break
            cause = job.error
            if isinstance(cause, PermissionError):
                raise errors.UnauthenticatedError(f"{self._label} refused the login: {cause}")
            if not is_outage(cause):
                return job.result()
        raise errors.TimedOutError(
            f"the metadata store {self._label} did not answer in time"
            + (f": {cause}" if cause else "")
        )
