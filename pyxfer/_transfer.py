"""Work under way: outgoing transfers, and arrivals that the receiver expects."""

from __future__ import annotations

import types
import weakref
from collections.abc import Callable, Generator, Iterable
from typing import Any, ClassVar, NoReturn, TypeVar

from pyxfer import _native
from pyxfer._connection import Connection
from pyxfer._core import HasCore
from pyxfer._errors import Error, InvalidError, InvalidTypeError
from pyxfer._native import NULL, PENDING, SIGNAL_INTERVAL, check, ffi, lib, text
from pyxfer._options import RequestId, request_id

_Self = TypeVar("_Self", bound="_Operation")

_wait, _free, _gc, _reference = lib.pyxfer_wait, lib.pyxfer_transfer_free, ffi.gc, weakref.ref
_NO_RANGES = ffi.new("uint64_t *")


def adopt(kind: type[_Self], out: Any, engine: HasCore, connection: Connection | None) -> _Self:
    """Move the handle in `out[0]` into a new object.

    After an interrupt the handle has been freed, or is still in `out[0]` for the caller to free.
    """
    running = engine._core.running
    if running.dropped:
        running.free_dropped(2)  # more than this adds, so they do not pile up
    operation = kind()
    operation._engine, operation._connection = engine, connection
    operation._status = PENDING
    operation._key = key = _reference(operation, running.on_drop)
    hash(key)  # which is possible only while the object lives
    pointer, out[0] = out[0], NULL
    operation._handle = handle = _gc(pointer, _free)
    running.handles[key] = handle, connection
    return operation


class _Operation:
    """With `send`, `throw` and `close`, asyncio takes it for a coroutine, and runs it as a task.

    It would wrap any other awaitable, which then never hears of a cancellation that comes before
    the task's first step.
    """

    __slots__ = ("__weakref__", "_connection", "_engine", "_handle", "_key", "_status")
    _engine: HasCore
    _connection: Connection | None  # it stays open while this is kept
    _handle: Any
    _key: Any  # in `Running`, until the end has been seen
    _status: int  # as last seen
    _end: ClassVar[Callable[[Any], bool]]

    def wait(self, timeout: float | None = None) -> bool:
        """Return True once this has succeeded, or raise its error.

        Returns False if it is still under way after `timeout` seconds. Neither that nor Ctrl-C
        ends it: it has its own deadline.
        """
        if not self._status:
            return True
        status = _wait(self._handle, SIGNAL_INTERVAL) if timeout is None else PENDING
        if status == PENDING:
            status = _native.wait(lambda seconds: _wait(self._handle, seconds), timeout)
        self._record(status)
        if status > PENDING:
            raise _native.error(status)
        return not status

    def _record(self, status: int) -> None:
        if status != PENDING:
            self._engine._core.running.handles.pop(self._key, None)
            self._status, self._key = status, None

    def done(self) -> bool:
        """Whether this has ended, in success or failure."""
        if self._status:
            self._record(_wait(self._handle, 0.0))
        return self._status != PENDING

    def exception(self) -> Error | None:
        """The error that this ended with. None if it succeeded, or is under way."""
        return _native.error(self._status) if self.done() and self._status else None

    def stats(self) -> dict[str, Any]:
        """Its status, size, timing in seconds, and the transports that carried it, so far."""
        info = _native.struct("pyxfer_transfer_info")
        self._describe(info)
        return {
            "status": text(lib.pyxfer_status_name(info.status)),
            "bytes": info.bytes,
            "pieces": info.pieces,
            "retries": info.retries,
            "queued": info.queued,
            "elapsed": info.elapsed,
            "transports": text(info.transports).replace(",", " ").split(),
        }

    def _describe(self, info: Any) -> None:
        check(lib.pyxfer_transfer_describe(self._handle, info))

    def _until_done(self) -> Generator[Any, None, None]:
        while not self.done():
            yield from self._engine._core.events().completion(self._handle)

    def __await__(self) -> Generator[Any, None, None]:
        try:
            yield from self._until_done()
        except BaseException:
            self._end()
            raise
        self.wait(0)

    def send(self, value: None, /) -> Any:
        """For asyncio. It keeps no state, so any number of tasks and loops can run this."""
        try:
            if not self.done():
                return next(iter(self._engine._core.events().completion(self._handle)))
        except BaseException:
            self._end()
            raise
        self.wait(0)
        raise StopIteration

    def throw(self, error: Any, value: Any = None, traceback: Any = None, /) -> NoReturn:
        """For asyncio: the task was cancelled."""
        self._end()
        raise error if value is None else value

    def close(self) -> None:
        """For asyncio: the task will never run."""
        self._end()

    def __enter__(self: _Self) -> _Self:
        return self

    def __repr__(self) -> str:
        self.done()
        kind = "Arrival" if isinstance(self, Arrival) else "Transfer"
        return f"<pyxfer.{kind}: {text(lib.pyxfer_status_name(self._status))}>"

    def __reduce__(self) -> Any:
        raise TypeError("a transfer or an arrival cannot be copied or pickled")


class Transfer(_Operation):
    """An outgoing read, write or notification. It runs to its end even if it is dropped.

    Cancelling a task that awaits it cancels it. Leaving a `with` block waits for it, or after an
    exception cancels it.
    """

    __slots__ = ()

    def cancel(self) -> bool:
        """End the transfer. On return the engine is done with the local memory.

        Returns False if it had already ended in another way.
        """
        if self._status:
            self._record(lib.pyxfer_cancel(self._handle))
        return bool(self._status == lib.PYXFER_CANCELLED)

    _end = cancel

    def _cancel_when_dropped(self) -> None:
        if self._status:
            self._engine._core.running.handles.pop(self._key, None)
            self._key = None

    def __exit__(self, kind: object, *exception: object) -> None:
        try:
            if kind is None:
                self.wait()
            self.cancel()
        except BaseException:
            self.cancel()
            raise


class Succeeded(Transfer):
    """A transfer that was over before it needed a handle."""

    __slots__ = ("_result",)
    _result: bytes  # its pyxfer_transfer_info
    _handle, _status = None, 0

    def wait(self, timeout: float | None = None) -> bool:
        return True

    def _describe(self, info: Any) -> None:
        ffi.buffer(info)[:] = self._result


class Arrival(_Operation):
    """A request that `Engine.expect` accepts. Once it has ended, nothing is written for it.

    Cancelling a task that awaits it revokes it, and so does leaving a `with` or `async with` block.
    """

    __slots__ = ()

    def revoke(self) -> bool:
        """Give it up, with no help from the senders. On return nothing more is written for it.

        Returns False if it had already ended in another way.
        """
        self._record(lib.pyxfer_revoke(self._handle))
        return bool(self._status == lib.PYXFER_REVOKED)

    _end = revoke

    def __exit__(self, *exception: object) -> None:
        self._record(lib.pyxfer_revoke(self._handle))  # Ctrl-C could stop a call of `revoke`

    def __await__(self) -> Generator[Any, None, None]:
        import asyncio

        try:
            yield from self._until_done()
        except asyncio.CancelledError:
            yield from self._revoke_async()
            raise
        except BaseException:
            self.revoke()
            raise
        self.wait(0)

    async def __aenter__(self) -> Arrival:
        return self

    async def __aexit__(self, kind: object, *exception: object) -> None:
        if kind is GeneratorExit:  # nothing may be awaited any more
            self.revoke()
        else:
            await self._revoke_async()

    @types.coroutine
    def _revoke_async(self) -> Generator[Any, None, None]:
        """A frozen sender can hold a fence up, and the loop goes on meanwhile."""
        try:
            lib.pyxfer_start_revoke(self._handle)
            yield from self._until_done()
        finally:
            self.revoke()  # this waits only after another cancellation


def expect(
    engine: HasCore,
    request: RequestId,
    senders: int,
    timeout: float | None,
    ranges: tuple[Any, Any] | None = None,
) -> Arrival:
    """`ranges` are addresses and lengths, from `uint64_array`."""
    wanted = _native.struct("pyxfer_request")
    wanted.number, id_text = request_id(request)
    wanted.text, wanted.timeout = id_text, _native.deadline(timeout)
    wanted.senders = _native.unsigned(senders, "senders", 32)
    if ranges:
        wanted.count = len(ranges[0])
        wanted.addresses, wanted.lengths = ranges if wanted.count else (_NO_RANGES, NULL)
    elif not senders:
        raise InvalidError("an arrival needs at least one sender")
    out = ffi.new("pyxfer_transfer **")
    try:
        check(lib.pyxfer_expect_request(engine._core.handle, wanted, out))
        return adopt(Arrival, out, engine, None)
    except BaseException:
        lib.pyxfer_transfer_free(out[0])
        raise


def wait_any(transfers: Iterable[_Self], *, timeout: float | None = None) -> _Self | None:
    """Return one of these transfers or arrivals that has ended, in success or failure.

    They must be of one engine. Returns None if all are under way after `timeout` seconds.
    """
    waiting = list(transfers)
    if not waiting:
        raise InvalidError("there are no transfers to wait for")
    if not all(isinstance(transfer, _Operation) for transfer in waiting):
        raise InvalidTypeError("only transfers and arrivals can be waited for")
    if len({transfer._engine for transfer in waiting}) > 1:
        raise InvalidError("the transfers must all belong to one engine")
    for transfer in waiting:
        if not transfer._handle:
            return transfer
    handles = ffi.new("pyxfer_transfer *[]", [transfer._handle for transfer in waiting])
    index = ffi.new("size_t *")
    status = _native.wait(
        lambda seconds: lib.pyxfer_wait_any(handles, len(waiting), seconds, index), timeout
    )
    if status == PENDING:
        return None
    check(status)
    return waiting[int(index[0])]
