"""Threads and their results, safe from Ctrl-C.

An interrupt can leave the lock of a `threading.Condition` held for ever. `Thread.start`, `Event`
and `Future` all use one, and the other thread would then hang.
"""

import _thread
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class Job(Generic[T]):
    """A call that one thread runs and others wait for."""

    _result: T

    def __init__(self, function: Callable[[], T]) -> None:
        self._function: Callable[[], T] | None = function
        self._unfinished = threading.Lock()
        self._unfinished.acquire()
        self.done = False
        self.error: Exception | None = None

    def run(self) -> None:
        function, self._function = self._function, None
        try:
            if function:
                self._result = function()
        except Exception as error:
            self.error = error
        self.done = True
        self._unfinished.release()

    def cancel(self) -> None:
        """Skip the call, unless it has begun."""
        self._function = None

    def wait(self, timeout: float = threading.TIMEOUT_MAX) -> bool:
        if not self.done and self._unfinished.acquire(timeout=max(timeout, 0)):
            self._unfinished.release()
        return self.done

    def result(self) -> T:
        if self.error:
            raise self.error
        return self._result


class Daemon:
    """A thread that does not hold up the exit. After an interrupted `start` it may still run."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._thread: threading.Thread | None = None

    def start(self, target: Callable[[], None]) -> None:
        # Made here, since on a thread that `threading` does not know, that leaves a record behind.
        thread = threading.Thread(target=target, name=self._name, daemon=True)

        def launch() -> None:
            thread.start()
            self._thread = thread

        job = Job(launch)
        _thread.start_new_thread(job.run, ())  # only the main thread is ever interrupted
        job.wait()
        job.result()

    def join(self, timeout: float) -> None:
        if self._thread and self._thread.ident != threading.get_ident():
            self._thread.join(timeout)
