"""Runs one update on a thread of its own, and shows it as a transfer or an arrival.

An update is many transfers that depend on each other, so it is written as coroutines. The thread
has its own event loop, and the application needs none.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import os
import secrets
import sys
import threading
import time
import types
from collections.abc import Callable, Generator, Iterable
from typing import TYPE_CHECKING, Any

from pyxfer import _native
from pyxfer._errors import CancelledError, ClosedError, Error, RevokedError
from pyxfer._events import in_thread
from pyxfer._native import PENDING, lib
from pyxfer._threads import Daemon, Job
from pyxfer._transfer import Arrival, Transfer, _Operation

if TYPE_CHECKING:
    from pyxfer._engine import Engine
    from pyxfer._peer import Peer

ENDLESS = 1e8  # seconds, for the parts of an update: the update has the deadline

Future = asyncio.Future[Any]


def random_id() -> int:
    """For a request. The application's own ids are as good as never the same."""
    return 1 << 61 | secrets.randbits(60)


class Group:
    """Tasks that have all ended when its block is left. A transfer is then final, and an arrival
    fenced. Python 3.10 has no TaskGroup."""

    def __init__(self) -> None:
        self._tasks: set[Future] = set()
        self._failure: Future = asyncio.get_running_loop().create_future()

    def start(self, work: Any) -> Future:
        task: Future = asyncio.ensure_future(work)
        self._tasks.add(task)
        task.add_done_callback(self._note)
        return task

    def _note(self, task: Future) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()) and not self._failure.done():
            self._failure.set_result(error)

    async def wait(self, *futures: Future, timeout: float | None = None) -> bool:
        """Until one of these is done, which returns True. Raises the first failure of any task."""
        await asyncio.wait(
            [*futures, self._failure], timeout=timeout, return_when=asyncio.FIRST_COMPLETED
        )
        for future in futures:
            if future in self._tasks and future.done():
                self._note(future)
        if self._failure.done():
            raise self._failure.result()
        return any(future.done() for future in futures)

    async def finish(self) -> None:
        """Until all have succeeded."""
        if self._tasks:
            await asyncio.wait(self._tasks, return_when=asyncio.FIRST_EXCEPTION)
        for task in [task for task in self._tasks if task.done()]:
            self._note(task)
        if self._failure.done():
            raise self._failure.result()

    async def __aenter__(self) -> Group:
        return self

    async def __aexit__(self, *exception: object) -> None:
        cancellation, cancelled = None, set[Future]()
        while running := {task for task in self._tasks if not task.done()}:
            for task in running - cancelled:
                task.cancel()
            cancelled |= running
            try:
                await asyncio.wait(running)
            except asyncio.CancelledError as error:
                cancellation = error
        if cancellation:
            raise cancellation


def _use(gpu: Any) -> Any:
    """A new thread starts on GPU 0, and would make a context there."""
    (cuda := sys.modules["torch"].cuda).set_device(gpu)
    return cuda


def _synchronize(gpu: Any, event: Any) -> None:
    _use(gpu)
    event.synchronize()


class Work:
    """One update. `gpus` are torch's devices, whose work so far must end before bytes move."""

    gives_up: type[Error] = CancelledError

    def __init__(self, engine: Engine, timeout: float, gpus: Iterable[Any]) -> None:
        self.engine, self.began = engine, time.monotonic()
        self.deadline = self.began + timeout
        self.streams = {gpu: sys.modules["torch"].cuda.current_stream(gpu) for gpu in gpus}
        self._events = {gpu: stream.record_event() for gpu, stream in self.streams.items()}
        self.totals = {"bytes": 0, "pieces": 0, "retries": 0}
        self.transports: set[str] = set()
        self.first_byte = self.ended = 0.0
        self.is_ending = False  # set before others can see its outcome
        self.has_succeeded = False  # from then on, giving up only cuts the farewells short
        self.error: Error | None = None
        self.outcome = Job(lambda: None)
        self._claim = threading.Lock()  # whoever has it ends the update
        self._is_cancelled = False
        self._signal: Arrival | None = None
        self._interrupt: Callable[[], object] = lambda: None

    async def run(self) -> None:
        raise NotImplementedError

    def begin(self) -> None:
        """On the caller's thread."""

    def end(self) -> None:
        """Runs once, even if `run` never does. No transfer of the update is under way."""

    @property
    def is_inherited(self) -> bool:
        """By a forked child, which lacks its thread."""
        return os.getpid() != self.engine._core._pid

    @property
    def time_left(self) -> float:
        return max(self.deadline - time.monotonic(), 0)

    async def wait_for_gpus(self) -> None:
        for gpu, event in self._events.items():
            await in_thread(functools.partial(_synchronize, gpu, event))

    def on_stream(self, gpu: Any) -> Any:
        """A block whose work on that GPU, if it is one, goes to the caller's stream."""
        return _use(gpu).stream(self.streams[gpu]) if gpu else contextlib.nullcontext()

    async def drain(self, gpu: Any) -> None:
        """Wait for what has been queued on that stream."""
        event = self.streams[gpu].record_event()
        try:
            await in_thread(functools.partial(_synchronize, gpu, event))
        except asyncio.CancelledError:
            _synchronize(gpu, event)  # a copy that is queued cannot be taken back
            raise

    def count(self, operation: Transfer | Arrival) -> None:
        stats = operation.stats()
        self.first_byte = self.first_byte or time.monotonic() - stats["elapsed"]
        self.transports.update(stats["transports"])
        for key in self.totals:
            self.totals[key] += stats[key]

    def start(self, handle: Handle) -> None:
        """`handle` gets an arrival that nobody sends to. Ending that wakes all who wait, and
        puts a failure into the engine's counters and its log.

        Call `cancel` if this raises.
        """
        self._signal = signal = self.engine.expect(random_id(), timeout=ENDLESS)
        handle._engine, handle._connection, handle._work = self.engine, None, self
        handle._handle, handle._key, handle._status = signal._handle, None, PENDING
        self.begin()
        Daemon("pyxfer-weights").start(self._serve)

    def _serve(self) -> None:
        if self._claim.acquire(blocking=False):
            try:
                asyncio.run(self._main())
            except Exception as error:  # there is no descriptor left for a loop
                if not self.ended:
                    self._finish(error)

    async def _main(self) -> None:
        failure: BaseException | None = None
        try:
            task = asyncio.ensure_future(self.run())
            self._interrupt = functools.partial(task.get_loop().call_soon_threadsafe, task.cancel)
            if self._is_cancelled:
                task.cancel()
            await task
        except (Exception, asyncio.CancelledError) as error:
            failure = error
        self._finish(failure)

    def _finish(self, failure: BaseException | None) -> None:
        if isinstance(failure, asyncio.CancelledError):
            word = "revoked" if self.gives_up is RevokedError else "cancelled"
            failure = self.gives_up(f"the update was {word}")
        if failure and not self.has_succeeded:
            self.error = as_error(failure)
        self.is_ending = True
        with contextlib.ExitStack() as stack:  # each runs, in reverse, whatever the others raise
            stack.callback(self.outcome.run)
            stack.callback(self._end_signal)
            self.end()

    def _end_signal(self) -> None:
        self.ended = time.monotonic()
        if self._signal:
            if self.error:
                why = f"an update of weights: {self.error}".encode(errors="replace")
                lib.pyxfer_fail(self._signal._handle, _native.status_of(self.error), why)
            self._signal.revoke()

    def start_cancel(self) -> None:
        self._is_cancelled = True
        if self._claim.acquire(blocking=False):
            self._finish(asyncio.CancelledError())
        with contextlib.suppress(RuntimeError):  # its loop has been closed
            self._interrupt()

    def cancel(self) -> None:
        """On return, the update leaves the memory alone."""
        if self.is_inherited:
            return
        try:
            self.start_cancel()
            self.outcome.wait()
        except BaseException:  # Ctrl-C must not cut a fence short
            self.start_cancel()
            self.outcome.wait()
            raise


def as_error(failure: BaseException) -> Error:
    if isinstance(failure, Error):
        return failure
    error = error_of(_native.status_of(Exception()), f"the update failed: {failure!r}")
    if isinstance(failure, MemoryError) or "OutOfMemory" in type(failure).__name__:
        error = error_of(lib.PYXFER_NO_MEMORY, str(error))
    error.__cause__ = failure
    return error


def error_of(status: int, message: str) -> Error:
    return _native._ERRORS.get(status, Error)(message)


class Handle(_Operation):
    """An update, as the application sees it."""

    __slots__ = ("_work",)
    _work: Work

    def wait(self, timeout: float | None = None) -> bool:
        if self._work.is_inherited:
            raise ClosedError("the update belongs to the parent of this process")
        self.done()  # `wait_any` hears of the end a moment before the outcome is set
        step = self._work.outcome.wait
        if _native.wait(lambda seconds: 0 if step(seconds) else PENDING, timeout) == PENDING:
            return False
        if self._work.error:
            raise self._work.error
        return True

    def done(self) -> bool:
        if self._engine._core.closed:  # which ends the signal a moment before the update
            self._work.cancel()
        elif self._work.ended:  # and so does the update, so that the counters are up to date
            self._work.outcome.wait()
        if self._work.outcome.done:
            self._status = _native.status_of(self._work.error) if self._work.error else 0
        return self._work.outcome.done

    def exception(self) -> Error | None:
        return self._work.error if self.done() else None

    def _describe(self, info: Any) -> None:
        work, now = self._work, self._work.ended or time.monotonic()
        self.done()
        info.status, info.elapsed = self._status, now - work.began
        info.queued = max((work.first_byte or now) - work.began, 0)
        info.transports = ",".join(sorted(work.transports.copy())).encode()
        for key, total in work.totals.items():
            setattr(info, key, total)

    def _give_up(self) -> bool:
        self._work.cancel()
        return self._work._is_cancelled and isinstance(self._work.error, self._work.gives_up)


class Outgoing(Handle, Transfer):
    __slots__ = ()

    def cancel(self) -> bool:
        return self._give_up()

    _end = cancel


class Sending(Outgoing):
    __slots__ = ("_lacking",)
    _lacking: Callable[[], list[Peer]]

    @property
    def lacking(self) -> list[Peer]:
        """The peers that this send has not served, so far."""
        return self._lacking()


class Receiving(Handle, Arrival):
    __slots__ = ()

    def revoke(self) -> bool:
        return self._give_up()

    _end = revoke

    def __exit__(self, *exception: object) -> None:
        self._work.cancel()

    @types.coroutine
    def _revoke_async(self) -> Generator[Any, None, None]:
        try:
            self._work.start_cancel()
            yield from self._until_done()
        finally:
            self._work.cancel()
