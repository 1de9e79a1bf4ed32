"""Work under way: outgoing transfers, and arrivals that the receiver expects."""

from __future__ import annotations

import threading
from collections.abc import Callable, Generator, Iterable
from time import monotonic
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from pyxfer import _native
from pyxfer._errors import Error, InvalidError, InvalidTypeError
from pyxfer._native import PENDING, SLICE, check, ffi, lib, text

if TYPE_CHECKING:
    from pyxfer._engine import Engine

_Self = TypeVar("_Self", bound="_Operation")


# A thread that has waited straight away for each of its last few transfers will do so again. Its
# next submission does the waiting, briefly, which saves two C calls and waking a worker.
HABIT_AFTER = 3  # transfers
HABIT_WAIT = 1e-3
_STRAIGHT_AWAY = 50e-6


class _Habit(threading.local):
    streak = 0


habit = _Habit()


class _Operation:
    __slots__ = ("__weakref__", "_engine", "_handle", "_made", "_peer", "_status", "_streak")
    _end: ClassVar[Callable[[Any], bool]]

    def __init__(self, handle: Any, engine: Engine, peer: Any = None, streak: int = 0) -> None:
        self._handle = handle
        self._engine = engine
        self._peer = peer  # the C handle: freeing it would cancel this
        self._status = PENDING  # as last seen
        self._streak = streak
        self._made = monotonic()

    def wait(self, timeout: float | None = None) -> bool:
        """Return True once this has succeeded, or raise its error.

        Returns False if it is still under way after `timeout` seconds. Neither that nor Ctrl-C
        ends it: it has its own deadline.
        """
        if timeout != 0 and monotonic() - self._made < _STRAIGHT_AWAY:
            habit.streak = self._streak + 1
        if not self._status:
            return True
        status = lib.pyxfer_wait(self._handle, SLICE) if timeout is None else PENDING
        if status == PENDING:
            status = _native.wait(lambda seconds: lib.pyxfer_wait(self._handle, seconds), timeout)
        self._status = status
        if status > PENDING:
            raise _native.error(status)
        return not status

    def done(self) -> bool:
        """Whether this has ended, in success or failure."""
        if self._status:
            self._status = int(lib.pyxfer_wait(self._handle, 0.0))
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

    async def _finish(self) -> None:
        try:
            if not self.done():
                await self._engine._events().completion(self._handle)
        except BaseException:
            self._end()
            raise
        self.wait(0)

    def __await__(self) -> Generator[Any, None, None]:
        return self._finish().__await__()

    def __enter__(self: _Self) -> _Self:
        return self

    def __repr__(self) -> str:
        self.done()
        kind = "Arrival" if isinstance(self, Arrival) else "Transfer"
        return f"<pyxfer.{kind}: {text(lib.pyxfer_status_name(self._status))}>"

    def __reduce__(self) -> Any:
        raise TypeError("a transfer or an arrival cannot be copied or pickled")

    def __del__(self) -> None:
        if self._status == PENDING:
            self._engine._core.adopt(self._handle, self._peer)
        elif self._handle:
            lib.pyxfer_transfer_free(self._handle)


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
            self._status = lib.pyxfer_cancel(self._handle)
        return bool(self._status == lib.PYXFER_CANCELLED)

    _end = cancel

    def __exit__(self, kind: object, *exception: object) -> None:
        try:
            if kind is None:
                self.wait()
        finally:
            self.cancel()


class Succeeded(Transfer):
    """A transfer that was over before it needed a handle."""

    __slots__ = ("_result",)
    _handle, _status, _streak = None, 0, HABIT_AFTER

    def __init__(self, result: bytes, engine: Engine) -> None:
        self._result = result
        self._engine = engine
        self._made = monotonic()

    def _describe(self, info: Any) -> None:
        ffi.buffer(info)[:] = self._result


class Arrival(_Operation):
    """A request that `Engine.expect` has granted. Once it has ended, none of its bytes land.

    Cancelling a task that awaits it revokes it, and so does leaving a `with` block.
    """

    __slots__ = ()

    def revoke(self) -> bool:
        """Withdraw the grant, with no help from the senders. On return no byte of it lands.

        Returns False if it had already ended in another way.
        """
        self._status = lib.pyxfer_revoke(self._handle)
        return bool(self._status == lib.PYXFER_REVOKED)

    _end = revoke

    def __exit__(self, *exception: object) -> None:
        self.revoke()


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
