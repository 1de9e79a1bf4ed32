"""The transfers and arrivals of an engine that Python has not yet seen end."""

import contextlib
import logging
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from pyxfer import _native
from pyxfer._connection import Connection
from pyxfer._native import PENDING, lib

_log = logging.getLogger("pyxfer")


class Running:
    """Freeing a handle or its peer cancels it, so both are kept here even if the object is dropped.

    A weak reference reports the drop. `__del__` would swallow a Ctrl-C that came while it ran.
    """

    def __init__(self) -> None:
        # By a weak reference to the Transfer or Arrival, whose callback is `on_drop`.
        self.handles: dict[Any, tuple[Any, Connection | None]] = {}
        self.dropped: deque[Any] = deque()
        self.on_drop: Callable[[Any], None] = self.dropped.append

    def transfers(self, wanted: Callable[[Connection], bool]) -> Iterator[tuple[Any, Connection]]:
        """The handle and the connection of each unfinished transfer on a `wanted` connection."""
        verdicts: dict[Connection, bool] = {}
        for handle, connection in self.handles.copy().values():
            if connection and connection not in verdicts:
                verdicts[connection] = wanted(connection)
            if connection and verdicts[connection] and lib.pyxfer_wait(handle, 0.0) == PENDING:
                yield handle, connection

    def free_dropped(self, count: int) -> None:
        """Look at `count` dropped ones, in turn, and free those that have ended."""
        for _ in range(count):
            with contextlib.suppress(IndexError, ValueError):  # another thread was quicker
                key = self.dropped[0]
                entry = self.handles.get(key)
                status = lib.pyxfer_wait(entry[0], 0.0) if entry else 0
                if status == PENDING:
                    self.dropped.rotate(-1)
                    continue
                error = _native.error(status) if status not in (0, lib.PYXFER_CLOSED) else None
                if self.handles.pop(key, None) and error:
                    _log.warning("a transfer that nobody waited for failed: %s", error)
                self.dropped.remove(key)

    def clear(self) -> None:
        """For a closed engine, all of whose work has ended."""
        self.free_dropped(len(self.dropped))
        self.handles.clear()
