"""The one thread that talks to an engine's store, so that nothing else waits on it unbounded."""

import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


class Keeper:
    """Runs jobs in order, and `chore` whenever it is due. `chore` returns the next interval."""

    def __init__(self, chore: Callable[[], float], interval: float) -> None:
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]
        self._jobs = queue.SimpleQueue()
        self._busy_since: float | None = None
        # A daemon, which an executor's threads are not: a hung store must not hold up the exit.
        self.thread = threading.Thread(
            target=self._run, args=(chore, interval), name="pyxfer-metadata", daemon=True
        )
        self.thread.start()

    def submit(self, job: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._jobs.put((job, future))
        return future

    def stop(self) -> None:
        """End the thread after the jobs submitted so far."""
        self._jobs.put(None)

    def busy_for(self) -> float:
        """How long the call under way has taken."""
        since = self._busy_since
        return 0 if since is None else time.monotonic() - since

    def _run(self, chore: Callable[[], float], interval: float) -> None:
        due = time.monotonic() + interval
        while True:
            self._busy_since = None
            try:
                item = self._jobs.get(timeout=max(due - time.monotonic(), 0))
            except queue.Empty:
                self._busy_since = time.monotonic()
            else:
                if item is None:
                    return
                self._busy_since = time.monotonic()
                _fulfil(*item)
                del item  # a job may refer to an engine, which this thread must not keep alive
            if time.monotonic() >= due:
                interval = chore()
                due = time.monotonic() + interval


def _fulfil(job: Callable[[], T], future: Future[T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(job())
        except Exception as error:
            future.set_exception(error)
