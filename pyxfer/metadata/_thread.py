"""The one thread that talks to an engine's store, so that nothing else waits on it unbounded."""

import queue
import time
from collections.abc import Callable
from typing import Any, TypeVar

from pyxfer._threads import Daemon, Job

T = TypeVar("T")


class StoreThread:
    """Runs jobs in order, and `periodic` whenever it is due, which returns the next interval."""

    def __init__(self, interval: float) -> None:
        self._jobs: queue.SimpleQueue[Job[Any] | None] = queue.SimpleQueue()
        self._busy_since: float | None = None
        self._due = time.monotonic() + interval
        # A daemon, which an executor's threads are not: a hung store must not hold up the exit.
        self._daemon = Daemon("pyxfer-metadata")

    def start(self, periodic: Callable[[], float]) -> None:
        self._daemon.start(lambda: self._run(periodic))

    def submit(self, function: Callable[[], T]) -> Job[T]:
        self._jobs.put(job := Job(function))
        return job

    def run_periodic_within(self, seconds: float) -> None:
        """Only for jobs, since the thread does not wake for it."""
        self._due = min(self._due, time.monotonic() + seconds)

    def stop(self) -> None:
        """End the thread after the jobs submitted so far."""
        self._jobs.put(None)

    def join(self, timeout: float) -> None:
        self._daemon.join(timeout)

    def busy_for(self) -> float:
        """How long the call under way has taken."""
        since = self._busy_since
        return 0 if since is None else time.monotonic() - since

    def _run(self, periodic: Callable[[], float]) -> None:
        while True:
            self._busy_since = None
            try:
                job = self._jobs.get(timeout=max(self._due - time.monotonic(), 0))
            except queue.Empty:
                self._busy_since = time.monotonic()
            else:
                if job is None:
                    return
                self._busy_since = time.monotonic()
                job.run()
                del job  # its error's traceback may come to refer to an engine
            if time.monotonic() >= self._due:
                interval = periodic()
                self._due = time.monotonic() + interval
