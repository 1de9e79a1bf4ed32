"""The agents whose metadata has been loaded, and the connections to them."""

from __future__ import annotations

import threading
import time

import pyxfer
from pyxfer._connection import Connection
from pyxfer._native import SIGNAL_INTERVAL, lib
from pyxfer._submit import EMPTY, WRITE, Submitter
from pyxfer.compat.nixl import _errors as errors
from pyxfer.compat.nixl._metadata import Contact, Metadata, Snapshot
from pyxfer.compat.nixl._registry import Registry

#: The engine drops a removed agent's connections far sooner. This is for the handle.
_KEEP_REMOVED = 60.0


class Remote:
    """One loading of an agent. After its removal, lists and handles that refer to it are void."""

    def __init__(
        self, engine: pyxfer.Engine, registry: Registry, contact: Contact, connection: Connection
    ) -> None:
        self.registry: Registry | None = registry  # of the agent that loaded it, until the removal
        self.contact, self.connection = contact, connection
        self.submitter = Submitter(engine, connection, lib.PYXFER_LENIENT)
        self._notifier = Submitter(engine, connection, lib.PYXFER_LENIENT | lib.PYXFER_DETACHED)
        self.lock = threading.RLock()
        self._probe: pyxfer.Transfer | None = None
        self._snapshot = Snapshot()
        self._whole_version = self._part_version = -1  # the newest that were loaded

    @property
    def snapshot(self) -> Snapshot:
        return self._snapshot

    def learn(self, metadata: Metadata) -> None:
        """Whole metadata also tells what is gone. What is older than that has no news."""
        with self.lock:
            if metadata.version <= self._whole_version:
                return
            if metadata.is_partial:
                self._snapshot |= metadata.snapshot
                self._part_version = max(self._part_version, metadata.version)
            elif metadata.version < self._part_version:
                self._snapshot |= metadata.snapshot
            else:
                self._snapshot, self._whole_version = metadata.snapshot, metadata.version

    def check_reachable(self) -> None:
        """Raise if the agent is known to be gone. A silent one costs one short wait, in all."""
        if self.connection.connected:
            self._probe = None
            return
        probe = self._probe
        if probe is None or probe.done():
            self._probe = probe = self.submitter.submit(WRITE, EMPTY)
            probe._cancel_when_dropped()
            probe.wait(SIGNAL_INTERVAL)

    def notify(self, message: bytes) -> None:
        try:
            self.check_reachable()
            self._notifier.submit(WRITE, EMPTY, {"notify": message})
        except pyxfer.Error as error:
            raise errors.of_transfer(error) from None


class Itself(Remote):
    @property
    def snapshot(self) -> Snapshot:
        return self.registry.snapshot if self.registry else Snapshot()


class Remotes:
    """It has no lock: Ray's finalisers, which run at any time, take locks that its callers hold."""

    def __init__(self, engine: pyxfer.Engine, registry: Registry, own: Contact) -> None:
        self._engine, self._registry, self._own = engine, registry, own
        self._loaded: dict[str, Remote] = {}
        # Ray removes and loads a peer for each object, and connecting takes up to tens of ms.
        self._removed: dict[Contact, tuple[float, Connection]] = {}

    def find(self, name: str) -> Remote | None:
        if name == self._own.name and name not in self._loaded:
            connection = self._engine._own_peer()._connection
            self._loaded.setdefault(
                name, Itself(self._engine, self._registry, self._own, connection)
            )
        return self._loaded.get(name)

    def require(self, name: str) -> Remote:
        if not (remote := self.find(name)):
            raise errors.nixlNotFoundError(f"no agent called {name!r} has been loaded")
        return remote

    def load(self, metadata: Metadata) -> None:
        contact = metadata.contact
        if contact.name == self._own.name:
            raise errors.nixlInvalidParamError(f"{contact.name!r} is this agent's own name")
        try:
            if not (remote := self._loaded.get(contact.name)):
                (remote := self._connect(contact)).learn(metadata)
                remote = self._loaded.setdefault(contact.name, remote)
            if remote.contact != contact:
                raise errors.nixlNotAllowedError(
                    f"another agent called {contact.name!r} is loaded: call remove_remote_agent()"
                )
            remote.learn(metadata)
        except pyxfer.Error as error:
            raise errors.nixlBackendError(f"cannot load {contact}: {error}") from None

    def _connect(self, contact: Contact) -> Remote:
        _, connection = self._removed.pop(contact, (0, None))
        connection = connection or Connection(
            self._engine._handle, contact.address, None, (contact.generation, contact.secret)
        )
        remote = Remote(self._engine, self._registry, contact, connection)
        remote.check_reachable()
        return remote

    def remove(self, name: str) -> None:
        """The agent's own transfers to this one go on, and so do our notifications."""
        if name == self._own.name or not (remote := self._loaded.pop(name, None)):
            return
        remote.registry = None
        lib.pyxfer_peer_rest(remote.connection.handle)
        now = time.monotonic()
        for contact, (removed, connection) in self._removed.copy().items():
            if removed > now - _KEEP_REMOVED:
                break
            if not connection.connected:
                self._removed.pop(contact, None)
        self._removed[remote.contact] = now, remote.connection
