"""An engine's part in a cluster with a store: holding its own name, and finding the others'."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import random
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from typing import TypeVar

import pyxfer
from pyxfer import _native
from pyxfer.metadata import Store
from pyxfer.metadata._directory import Directory, is_address
from pyxfer.metadata._keeper import Keeper
from pyxfer.metadata._record import NewerRecordError, Record

T = TypeVar("T")

_log = logging.getLogger("pyxfer")

_ANSWER_TIMEOUT = 2.0  # a name's holder that is silent this long counts as dead
_PATIENCE = 0.25  # the wait for a lookup when there is an address to try without it
_RELEASE_TIMEOUT = 1.0


class Membership(Directory):
    def __init__(
        self,
        engine: pyxfer.Engine,
        store: Store,
        label: str,
        close_store: Callable[[], None] = lambda: None,
    ) -> None:
        super().__init__(engine)
        report = engine.stats()
        settings = {setting["name"]: setting["value"] for setting in report["settings"]}
        self._timeout: float = settings["timeout"]
        self._ttl: float = settings["peer_timeout"]
        self._own = Record(engine.name, engine.address, int(report["generation"]))
        self._store, self._label, self._close_store = store, label, close_store
        # Where names are labels shaped like addresses, another engine may hold a label's port.
        self.names_only = is_address(engine.name) and engine.name != engine.address
        self._pid = os.getpid()
        self._closed = threading.Event()
        self._joined = False
        self._trouble: Exception | None = None  # why the last renewal failed
        self._addresses: dict[str, str] = {}  # as last looked up
        self._lookups: weakref.WeakKeyDictionary[pyxfer.Peer, futures.Future[None]]
        self._lookups = weakref.WeakKeyDictionary()
        self._dialled: weakref.WeakKeyDictionary[pyxfer.Peer, float] = weakref.WeakKeyDictionary()
        self._keeper = Keeper(self._renew, self._ttl / 3)
        try:
            self._ask(self._claim, self._deadline(min(self._timeout, self._ttl)))
        except BaseException:
            self.close()
            raise
        self._joined = True

    def close(self) -> None:
        if self._closed.is_set() or self._pid != os.getpid():  # the name is the parent's
            return
        self._closed.set()
        self._keeper.submit(lambda: self._swap(self._own.encode(), None))
        self._keeper.submit(self._close_store)
        self._keeper.stop()
        if self._joined and threading.current_thread() is not self._keeper.thread:
            self._keeper.thread.join(_RELEASE_TIMEOUT)

    # The engine's own name. These run on the keeper's thread.

    def _swap(self, old: bytes | None, new: bytes | None) -> bool:
        return self._store.swap(self._own.name, old, new, self._ttl)

    def _claim(self) -> None:
        held = self._store.get(self._own.name)
        if held is not None and held != self._own.encode():
            self._refuse_live_holder(held)
        if not self._swap(held, self._own.encode()):
            raise ConnectionError("another engine claimed the name in the same moment")

    def _refuse_live_holder(self, held: bytes) -> None:
        name = self._own.name
        try:
            holder = Record.decode(held)
        except NewerRecordError as error:
            raise pyxfer.ExistsError(f"{self._label} has a record for {name!r}: {error}") from None
        except ValueError as error:
            _log.warning("replacing the record for %r in %s: %s", name, self._label, error)
            return
        # After a restart on a fixed port, the engine that would answer there is this one.
        if holder.address != self._own.address and self._answering([holder], _ANSWER_TIMEOUT):
            raise pyxfer.ExistsError(
                f"the name {name!r} in {self._label} belongs to a running engine at "
                f"{holder.address}: stop it, or choose another name or namespace"
            )
        _log.info("taking the name %r over from a dead engine at %s", name, holder.address)

    def _renew(self) -> float:
        if self._joined and not self._closed.is_set():
            trouble = None
            try:
                if not self._store.renew(self._own.name, self._own.encode(), self._ttl):
                    self._claim()
            except Exception as error:
                trouble = error.with_traceback(None)
            if not trouble and self._trouble:
                _log.warning("%s holds the name %r again", self._label, self._own.name)
            elif trouble and _is_outage(trouble) != _is_outage(self._trouble):
                _log.warning(
                    "cannot keep the name %r in %s: %s; transfers go on, and this is retried",
                    *(self._own.name, self._label, trouble),
                )
            self._trouble = trouble
        # The jitter parts engines that started together.
        return min(self._ttl / 3, 1 if self._trouble else self._ttl) * _jitter.uniform(0.7, 1)

    # Other engines' names.

    def connect(self, name: str, timeout: float | None) -> pyxfer.Peer:
        deadline = self._deadline(timeout)
        may_be_address = is_address(name) and not self.names_only
        if name in self._addresses or may_be_address:
            brief = time.monotonic() + self._patience(timeout, 4 * _PATIENCE)
            with contextlib.suppress(pyxfer.TimedOutError):
                self._ask(functools.partial(self._look_up, name), brief)
        else:
            self._ask(functools.partial(self._look_up, name), deadline)
        if address := self._addresses.get(name):
            peer = self._engine._dial(address, name)
        elif may_be_address:
            return self._engine._dial(name, None)
        else:
            raise pyxfer.NotFoundError(
                f"{self._label} has no engine called {name!r}; if it is still starting, "
                "call engine.wait_for_peers() first"
            )
        self._dialled[peer] = time.monotonic()
        peer._refresh = functools.partial(self._refresh, name)
        return peer

    def peers(self, timeout: float | None) -> list[str]:
        return sorted(set(self._ask(self._store.names, self._deadline(timeout))) - {self._own.name})

    def wait_for_peers(self, peers: int | Iterable[str], timeout: float | None) -> list[str]:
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
                    listed = set(self._ask(self._store.names, deadline)) - {self._own.name}
                records = list(self._records(listed - found, deadline))
            except pyxfer.TimedOutError as error:
                outage = f"; {error}" if self._ailing() or not listed else ""
                break
            # A record outlives a killed engine, so only an answer counts.
            found |= self._answering(records, min(_ANSWER_TIMEOUT, deadline - time.monotonic()))
            if len(found) >= count:
                return sorted(found)
        missing = ", ".join(map(repr, sorted(listed - found)[:20]))
        raise pyxfer.TimedOutError(
            f"{len(found)} of {count} peers answered in time"
            + (missing and f"; not listed, or silent: {missing}")
            + outage
        )

    def _records(self, names: set[str], deadline: float) -> Iterator[Record]:
        """One unreadable record must not keep a whole cluster waiting."""
        for name in names:
            with contextlib.suppress(pyxfer.InvalidError):
                if record := self._ask(functools.partial(self._look_up, name), deadline):
                    yield record

    def _refresh(self, name: str, peer: pyxfer.Peer, timeout: float | None) -> float | None:
        """Before a transfer reconnects, see whether its peer has moved. Return the time left."""
        if peer.connected or self._closed.is_set() or self._pid != os.getpid():
            return timeout
        started, patience = time.monotonic(), self._patience(timeout, _PATIENCE)
        if started < self._dialled.pop(peer, 0) + _PATIENCE:  # connect() has just looked it up
            return timeout
        lookup = self._lookups.get(peer)
        if not lookup or lookup.done():

            def follow() -> None:
                # Kept in the future, an exception's traceback would keep the peer alive for ever.
                with contextlib.suppress(Exception):
                    if record := self._look_up(name):
                        peer._set_address(record.address)

            lookup = self._lookups[peer] = self._keeper.submit(follow)
        futures.wait([lookup], patience)
        return timeout and max(timeout - (time.monotonic() - started), timeout / 2)

    def _look_up(self, name: str) -> Record | None:
        held = self._store.get(name)
        if held is None:  # the last address stays: the store may just have lost its data
            return None
        try:
            record = Record.decode(held)
        except ValueError as error:
            raise pyxfer.InvalidError(f"{self._label} has a record for {name!r}: {error}") from None
        self._addresses[name] = record.address
        return record

    def _answering(self, records: list[Record], timeout: float) -> set[str]:
        """The names of those whose address leads to an engine of that name."""
        names = set()
        with contextlib.ExitStack() as stack:
            probes = {}
            for record in records:
                with contextlib.suppress(pyxfer.InvalidError):
                    peer = self._engine._dial(record.address, record.name)
                    stack.callback(peer.close)
                    probes[record.name] = peer.ping(timeout=max(timeout, 0.001))
            for name, probe in probes.items():
                try:
                    probe.wait()
                except (pyxfer.UnauthenticatedError, pyxfer.NoPathError):
                    pass  # no friend of ours, but alive
                except (pyxfer.RefusedError, pyxfer.TimedOutError, pyxfer.PeerLostError):
                    continue
                names.add(name)
        return names

    # Waiting for the store.

    def _deadline(self, timeout: float | None) -> float:
        return time.monotonic() + min(_native.deadline(timeout) or self._timeout, 1e9)

    def _ailing(self) -> bool:
        return bool(_is_outage(self._trouble)) or self._keeper.busy_for() > _PATIENCE

    def _patience(self, timeout: float | None, most: float) -> float:
        """How long a caller that can do without the store may wait for it."""
        return 0 if self._ailing() else min(most, (timeout or self._timeout) / 4)

    def _attempts(self, deadline: float) -> Iterator[None]:
        """Yield at once, and then less and less often until the deadline."""
        pause = 0.02
        while True:
            if self._pid != os.getpid() or self._closed.is_set():
                raise pyxfer.ClosedError("the engine is closed")
            yield
            self._closed.wait(min(pause, deadline - time.monotonic()))
            if time.monotonic() >= deadline:
                return
            pause = min(pause * 1.5, 0.5)

    def _ask(self, job: Callable[[], T], deadline: float) -> T:
        """Run a job on the keeper's thread, again after each outage until the deadline."""
        cause: BaseException | None = self._trouble if _is_outage(self._trouble) else None
        for _ in self._attempts(deadline):
            future = self._keeper.submit(job)
            if not futures.wait([future], max(deadline - time.monotonic(), 0)).done:
                future.cancel()
                break
            cause = future.exception()
            if isinstance(cause, PermissionError):
                raise pyxfer.UnauthenticatedError(f"{self._label} refused the login: {cause}")
            if not _is_outage(cause):
                return future.result()
        raise pyxfer.TimedOutError(
            f"the metadata store {self._label} did not answer in time"
            + (f": {cause}" if cause else "")
        )


def _is_outage(error: BaseException | None) -> bool | None:
    """Whether the store failed, rather than gave an unwelcome answer. None for no error."""
    return None if error is None else not isinstance(error, pyxfer.Error)


_jitter = random.SystemRandom()  # the host program's own sequence is left alone
