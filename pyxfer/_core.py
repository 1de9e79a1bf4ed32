"""An open engine, and all that must last until it has closed."""

from __future__ import annotations

import logging
import os
import select
import weakref
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Protocol

from pyxfer import _native
from pyxfer._native import check, encode, ffi, lib, text
from pyxfer._notifications import Inbox
from pyxfer._running import Running
from pyxfer._threads import Daemon

if TYPE_CHECKING:
    from pyxfer._events import Events

logger = logging.getLogger("pyxfer")

# Owners of GPU memory that a peer may still map. Freeing it is undefined, so it is never freed.
_still_mapped: list[Any] = []


class HasCore(Protocol):
    """An `Engine`, as the modules below it see it. Regions, peers and transfers keep it alive."""

    _core: Core


def _log_settings() -> dict[str, object]:
    level = logger.getEffectiveLevel()
    least = "debug" if level <= logging.DEBUG else "info" if level <= logging.INFO else "warning"
    defaults = {"log": "queue", "log_level": least}
    return {
        name: value
        for name, value in defaults.items()
        if not os.environ.get(f"PYXFER_{name.upper()}", "").strip()
    }


class Core:
    """Refers to no `Engine`, so that dropping the last user of an engine closes it at once."""

    def __init__(self, settings: Mapping[str, object]) -> None:
        """Call `start` next, and `close` if that fails. Until then, dropping this frees all."""
        given = {name: value for name, value in settings.items() if value is not None}
        self.name = self.address = ""
        self.closed = False
        self.owners: dict[int, Any] = {}  # of each registered region's memory, by key
        self.gpu_regions: dict[int, Any] = {}  # torch's device, or None, by key
        self.running = Running()
        # These run first, in the process that opened the engine. Each must bear being repeated.
        self.on_close: list[Callable[[], None]] = []
        self._pid = os.getpid()
        self._events: list[Events] = []  # racing threads all use the first
        self._log_thread = Daemon("pyxfer-log")
        self._closer: Callable[[], Any] = lambda: None
        pairs, free = _native.setting_pairs(_log_settings() | given), lib.pyxfer_engine_free
        self.handle = _native.create("pyxfer_engine", free, lib.pyxfer_engine_open, pairs)

    def make_closer(self) -> Any:
        """Dropping the result closes the engine. Unlike a finalizer it runs no Python, so Ctrl-C
        cannot stop it. The log thread then does the rest."""
        closer = ffi.gc(self.handle, lib.pyxfer_engine_close)
        self._closer = weakref.ref(closer)
        return closer

    def start(self) -> None:
        self.name = text(lib.pyxfer_engine_name(self.handle))
        self.address = text(lib.pyxfer_engine_address(self.handle))
        self.inbox = Inbox(self.handle)
        fd = _native.event_fd(self.handle, lib.PYXFER_LOG_RECORDS)
        self._drain_log()
        self._log_thread.start(lambda: self._forward_log(fd))

    def _forward_log(self, fd: int) -> None:
        poller = select.poll()
        poller.register(fd, select.POLLIN)
        while self._drain_log() != lib.PYXFER_CLOSED:
            poller.poll()
        if not self.closed:  # Ctrl-C cut a dropped engine's finalizer short
            self.close()

    def _drain_log(self) -> int:
        record = _native.struct("pyxfer_log_record")
        while not (status := lib.pyxfer_next_log(self.handle, record)):
            logger.log(record.level, "%s", text(record.text))
        return int(status)

    def take_log(self) -> list[str]:
        """What opening has logged, for a caller that does not `start` it."""
        record, lines = _native.struct("pyxfer_log_record"), []
        while not lib.pyxfer_next_log(self.handle, record):
            lines.append(text(record.text))
        return lines

    def events(self) -> Events:
        if not self._events:
            from pyxfer._events import Events  # asyncio is slow to import

            self._events.append(Events(self.handle, self.inbox))
        return self._events[0]

    def report(self) -> dict[str, Any]:
        return _native.take_json(lib.pyxfer_engine_report, self.handle)

    def disconnect(self, name: str) -> None:
        check(lib.pyxfer_disconnect(self.handle, encode(name, "the peer's name")))

    def unregister(self, key: int) -> None:
        """Let go of a region's memory only once nothing can reach it."""
        owner = self.owners.get(key)
        status = _native.call(lib.pyxfer_unregister, self.handle, key)
        if status == lib.PYXFER_STILL_MAPPED:
            _still_mapped[:0] = [owner]  # not a call, which Ctrl-C could follow
        if status in (lib.PYXFER_OK, lib.PYXFER_STILL_MAPPED):
            self.owners.pop(key, None)
            self.gpu_regions.pop(key, None)
        if status not in (lib.PYXFER_STALE, lib.PYXFER_CLOSED):
            check(status)

    def close(self) -> None:
        try:
            self._close()
        except BaseException:  # finish first, as every step can be repeated
            self._close()
            raise

    def _close(self) -> None:
        opened_here = os.getpid() == self._pid
        self.closed = True
        try:
            for step in self.on_close[::-1] if opened_here else ():
                step()
            self.on_close.clear()
        finally:
            if lib.pyxfer_engine_close(self.handle) == lib.PYXFER_STILL_MAPPED:
                _still_mapped.extend(map(self.owners.get, list(self.gpu_regions)))
        if (closer := self._closer()) is not None:
            ffi.gc(closer, None)  # in a cycle of garbage, the handle might be freed before it
        self.running.clear()
        self.owners.clear()
        if opened_here:
            self._drain_log()
            self._log_thread.join(1)  # it may be waiting for a logging lock that we hold
