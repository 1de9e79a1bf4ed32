"""Serves `await` from an engine's event descriptors, on any number of event loops."""

import asyncio
import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from pyxfer import _native
from pyxfer._native import ffi, lib
from pyxfer._notifications import Inbox, Notification
from pyxfer._threads import Daemon, Job

T = TypeVar("T")

_NOTIFICATIONS = "notifications"  # the key of their waiters; a transfer's is its tag


def _resolve(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)


async def in_thread(function: Callable[[], T]) -> T:
    """As `asyncio.to_thread`, whose few threads a hung store would use up, and hold at exit."""
    loop, job = asyncio.get_running_loop(), Job(function)
    future = loop.create_future()

    def run() -> None:
        job.run()
        with contextlib.suppress(RuntimeError):  # the loop has been closed
            loop.call_soon_threadsafe(_resolve, future)

    Daemon("pyxfer-await").start(run)
    await future
    return job.result()


class Events:
    """A loop watches a descriptor only while one of its tasks waits on that queue."""

    def __init__(self, engine_handle: Any, inbox: Inbox) -> None:
        self._handle, self._inbox = engine_handle, inbox
        self._lock = threading.RLock()  # collecting an abandoned task enters it again
        self._fds: dict[int, int] = {}  # by queue
        self._watchers: dict[tuple[asyncio.AbstractEventLoop, int], int] = {}
        self._futures: dict[Hashable, set[asyncio.Future[None]]] = {}
        self._turns: weakref.WeakValueDictionary[asyncio.AbstractEventLoop, asyncio.Lock]
        self._turns = weakref.WeakValueDictionary()
        inbox.on_put_back.append(functools.partial(_wake, self._futures, _NOTIFICATIONS))

    def completion(self, transfer: Any) -> asyncio.Future[None]:
        """A future of the running loop, which is done when the transfer has ended."""
        tag = int(ffi.cast("uintptr_t", transfer))
        future = asyncio.get_running_loop().create_future()
        self._add_waiter(future, lib.PYXFER_COMPLETIONS, tag, self._wake_completed)
        future.add_done_callback(lambda _: self._remove_waiter(future, lib.PYXFER_COMPLETIONS, tag))
        lib.pyxfer_watch(transfer, tag)  # another task may be watching it already
        return future

    async def next_notification(self) -> Notification:
        """A loop's tasks queue on a lock, so a notification wakes only the first of them."""
        loop = asyncio.get_running_loop()
        async with self._turns.setdefault(loop, asyncio.Lock()):
            while (notification := self._inbox.take(0)) is None:
                future, queue = loop.create_future(), lib.PYXFER_NOTIFICATIONS
                self._add_waiter(future, queue, _NOTIFICATIONS, functools.partial(_resolve, future))
                try:
                    if not self._inbox.returned:
                        await future
                finally:
                    self._remove_waiter(future, queue, _NOTIFICATIONS)
            return notification

    def _add_waiter(
        self, future: asyncio.Future[None], queue: int, key: Hashable, on_ready: Callable[[], None]
    ) -> None:
        loop = future.get_loop()
        if queue not in self._fds:
            self._fds[queue] = _native.event_fd(self._handle, queue)
        if not (others := self._watchers.get((loop, queue), 0)):
            loop.add_reader(self._fds[queue], on_ready)
        self._watchers[loop, queue] = others + 1
        with self._lock:
            self._futures.setdefault(key, set()).add(future)

    def _remove_waiter(self, future: asyncio.Future[None], queue: int, key: Hashable) -> None:
        with self._lock:
            self._futures[key].remove(future)
            if not self._futures[key]:
                del self._futures[key]
        loop = future.get_loop()
        self._watchers[loop, queue] -= 1
        if not self._watchers[loop, queue]:
            del self._watchers[loop, queue]
            loop.remove_reader(self._fds[queue])

    def _wake_completed(self) -> None:
        tag = ffi.new("uint64_t *")
        while not lib.pyxfer_next_completion(self._handle, tag):
            _wake(self._futures, tag[0], asyncio.get_running_loop())


def _wake(
    futures: dict[Hashable, set[asyncio.Future[None]]],
    key: Hashable,
    running: asyncio.AbstractEventLoop | None = None,
) -> None:
    for future in futures.get(key, set()).copy():
        if (loop := future.get_loop()) is running:
            _resolve(future)
        else:
            with contextlib.suppress(RuntimeError):  # that loop has been closed
                loop.call_soon_threadsafe(_resolve, future)
