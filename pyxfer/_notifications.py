"""The notifications that an engine has received."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from pyxfer import _native
from pyxfer._native import NULL, PENDING, check, ffi, lib, text


class Notification(NamedTuple):
    """What a peer sent with `notify`."""

    sender: str
    data: bytes


def _copy(notification: Any) -> Notification:
    data = ffi.buffer(notification.data, notification.length)[:]
    return Notification(text(notification.sender), data)


class Inbox:
    """The C library's queue, and before it those that an interrupted call has put back."""

    def __init__(self, engine_handle: Any) -> None:
        self._handle = engine_handle
        self._taken_all = 0  # how many had been received when `take_all` last ran
        self.returned: deque[Notification] = deque()
        self.on_put_back: list[Callable[[], None]] = []

    def take(self, timeout: float | None) -> Notification | None:
        out = ffi.new("pyxfer_notification **")
        taken: list[Notification] = []

        def poll(seconds: float) -> int:
            if self.returned:
                with contextlib.suppress(IndexError):  # another thread was quicker
                    taken.append(_native.call(self.returned.popleft))
                    return 0
            return int(lib.pyxfer_next_notification(self._handle, seconds, out))

        def collect() -> None:
            if notification := out[0]:
                if not taken:
                    taken.append(_copy(notification))
                out[0] = NULL
                lib.pyxfer_free(notification)

        try:
            # In short waits on any thread, since C does not see what is put back.
            if (status := _native.wait(poll, timeout, _native.SIGNAL_INTERVAL)) == PENDING:
                return None
            check(status)
            collect()
        except BaseException:
            collect()
            self.put_back(taken)
            raise
        return taken[0]

    def take_all(self) -> list[Notification]:
        """Those that are queued now. A sender who keeps sending does not prolong this."""
        taken: list[Notification] = []
        counters = _native.struct("pyxfer_counters")
        check(lib.pyxfer_engine_counters(self._handle, counters))
        try:
            for _ in range(counters.notifications - self._taken_all + len(self.returned)):
                if not (notification := self.take(0)):
                    break
                taken.append(notification)
        except BaseException:
            self.put_back(taken)
            raise
        self._taken_all = counters.notifications
        return taken

    def put_back(self, notifications: Iterable[Notification]) -> None:
        """Make these, given oldest first, the next to be taken."""
        self.returned.extendleft(reversed(list(notifications)))
        for wake in self.on_put_back if self.returned else ():
            wake()
