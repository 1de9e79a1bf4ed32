"""Serves `await` from an engine's event descriptors, on any number of event loops."""

import asyncio
import contextlib
import threading
from collections.abc import Callable, Hashable
from typing import Any

from pyxfer._core import Core
from pyxfer._native import PENDING, ffi, lib


def _resolve(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)


class Events:
    """A loop watches a descriptor only while one of its tasks waits on that queue."""

    def __init__(self, core: Core) -> None:
        self._core = core
        self._lock = threading.RLock()  # collecting an abandoned task enters it again
        self._watchers: dict[tuple[asyncio.AbstractEventLoop, int], int] = {}
        # By a transfer's tag, or for notifications by loop.
        self._futures: dict[Hashable, list[asyncio.Future[None]]] = {}

    async def completion(self, transfer: Any) -> None:
        """Return when the transfer is final."""
        tag = int(ffi.cast("uintptr_t", transfer))

        def watch() -> bool:
            lib.pyxfer_watch(transfer, tag)  # another task may be watching it already
            return bool(lib.pyxfer_wait(transfer, 0.0) == PENDING)

        while lib.pyxfer_wait(transfer, 0.0) == PENDING:
            await self._sleep(lib.PYXFER_COMPLETIONS, tag, self._wake_completed, watch)

    async def notification(self) -> None:
        """Return when a notification may be queued, or the engine is closed."""
        loop = asyncio.get_running_loop()
        await self._sleep(lib.PYXFER_NOTIFICATIONS, loop, lambda: self._wake(loop), lambda: True)

    async def _sleep(
        self, queue: int, key: Hashable, on_readable: Callable[[], None], arm: Callable[[], bool]
    ) -> None:
        loop, fd = asyncio.get_running_loop(), self._core.event_fd(queue)
        future = loop.create_future()
        with self._lock:
            self._futures.setdefault(key, []).append(future)
        others = self._watchers.get((loop, fd), 0)
        self._watchers[loop, fd] = others + 1
        try:
            if not others:
                loop.add_reader(fd, on_readable)
            if arm():
                await future
        finally:
            with self._lock:
                self._futures[key].remove(future)
                if not self._futures[key]:
                    del self._futures[key]
            self._watchers[loop, fd] -= 1
            if not self._watchers[loop, fd]:
                del self._watchers[loop, fd]
                loop.remove_reader(fd)

    def _wake_completed(self) -> None:
        tag = ffi.new("uint64_t *")
        while not lib.pyxfer_next_completion(self._core.handle, tag):
            self._wake(tag[0])
        if self._core.closed:
            for key in list(self._futures):
                self._wake(key)

    def _wake(self, key: Hashable) -> None:
        with self._lock:
            futures = list(self._futures.get(key, ()))
        for future in futures:
            if (loop := future.get_loop()) is asyncio.get_running_loop():
                _resolve(future)
            else:
                with contextlib.suppress(RuntimeError):  # that loop has been closed
                    loop.call_soon_threadsafe(_resolve, future)
