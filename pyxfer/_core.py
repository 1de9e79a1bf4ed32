"""An open engine, and all that must last until it has closed."""

import contextlib
import logging
import os
import select
import threading
from collections import deque
from collections.abc import Mapping
from typing import Any

from pyxfer import _native
from pyxfer._native import PENDING, check, ffi, lib, text

logger = logging.getLogger("pyxfer")

# Owners of GPU memory that a peer may still map. Freeing it is undefined, so it is never freed.
_still_mapped: list[Any] = []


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
        given = {name: value for name, value in settings.items() if value is not None}
        out = ffi.new("pyxfer_engine **")
        check(lib.pyxfer_engine_open(_native.setting_pairs(_log_settings() | given), out))
        self.handle: Any = ffi.gc(out[0], lib.pyxfer_engine_free)
        self.closed = False
        self.owners: dict[int, Any] = {}  # of each registered region's memory, by key
        self.gpu_regions: set[int] = set()
        self.on_close = contextlib.ExitStack()  # runs first, in the process that opened the engine
        self._pid = os.getpid()
        self._orphans: deque[tuple[Any, Any]] = deque()
        self._log_thread = threading.Thread(
            target=self._forward_log,
            args=[self.event_fd(lib.PYXFER_LOG_RECORDS)],
            name="pyxfer-log",
            daemon=True,
        )
        self._drain_log()
        self._log_thread.start()

    def event_fd(self, queue: int) -> int:
        fd = ffi.new("int *")
        check(lib.pyxfer_event_fd(self.handle, queue, fd))
        return int(fd[0])

    def _forward_log(self, fd: int) -> None:
        poller = select.poll()
        poller.register(fd, select.POLLIN)
        while not self.closed:
            poller.poll()
            self._drain_log()

    def _drain_log(self) -> None:
        record = _native.struct("pyxfer_log_record")
        while not lib.pyxfer_next_log(self.handle, record):
            logger.log(record.level, "%s", text(record.text))

    def unregister(self, key: int) -> None:
        """Let go of a region's memory only once nothing can reach it."""
        status = lib.pyxfer_unregister(self.handle, key)
        if status in (lib.PYXFER_OK, lib.PYXFER_STILL_MAPPED):
            self.gpu_regions.discard(key)
            owner = self.owners.pop(key, None)
            if status:
                _still_mapped.append(owner)
        if status not in (lib.PYXFER_STALE, lib.PYXFER_CLOSED):
            check(status)

    def adopt(self, transfer: Any, peer: Any) -> None:
        """Let a dropped transfer run to its end. Each adoption looks at two older ones."""
        self._reap(2)
        self._orphans.append((transfer, peer))

    def _reap(self, count: int) -> None:
        for _ in range(count):
            try:
                orphan = self._orphans.popleft()
            except IndexError:
                return
            status = lib.pyxfer_wait(orphan[0], 0.0)
            if status == PENDING:
                self._orphans.append(orphan)
                continue
            if status and status != lib.PYXFER_CLOSED:
                logger.warning(
                    "a transfer that nobody waited for failed: %s", _native.error(status)
                )
            lib.pyxfer_transfer_free(orphan[0])

    def close(self) -> None:
        opened_here = os.getpid() == self._pid
        first, self.closed = not self.closed, True
        try:
            if first and opened_here:
                self.on_close.close()
        finally:
            if lib.pyxfer_engine_close(self.handle) == lib.PYXFER_STILL_MAPPED:
                _still_mapped.extend(map(self.owners.get, list(self.gpu_regions)))
        self._reap(len(self._orphans))
        self.owners.clear()
        if first and opened_here:
            self._drain_log()
            if threading.current_thread() is not self._log_thread:
                self._log_thread.join(1)  # it may be waiting for a logging lock that we hold
