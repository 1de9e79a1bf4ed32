"""Work under way: outgoing transfers, and arrivals that the receiver expects."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from pyxfer import _native
from pyxfer._errors import Error, InvalidError, InvalidTypeError
from pyxfer._native import PENDING, SLICE, check, ffi, lib, text

if TYPE_CHECKING:
    from pyxfer._engine import Engine

_Self = TypeVar("_Self", bound="_Operation")


class _Operation:
    __slots__ = ("__weakref__", "_engine", "_handle", "_peer", "_status")
    _end: ClassVar[Callable[[Any], bool]]

    def __init__(self, handle: Any, engine: Engine, peer: Any = None) -> None:
        self._handle = handle
        self._engine = engine
        self._peer = peer  # the C handle: freeing it would cancel this
        self._status = PENDING  # as last seen

    def wait(self, timeout: float | None = None) -> bool:
        """Return True once this has succeeded, or raise its error.

        Returns False if it is still under way after `timeout` seconds. Neither that nor Ctrl-C
        ends it: it has its own deadline.
        """
        status = lib.pyxfer_wait(self._handle, SLICE) if timeout is None else PENDING
        if status == PENDING:
            status = _native.wait(lambda seconds: lib.pyxfer_wait(self._handle, seconds), timeout)
        self._status = status
        if status > PENDING:
            raise _native.error(status)
        return not status

    def done(self) -> bool:
        """Whether this has ended, in success or failure."""
        self._status = int(lib.pyxfer_wait(self._handle, 0.0))
        return self._status != PENDING

    def exception(self) -> Error | None:
        """The error that this ended with. None if it succeeded, or is under way."""
        return _native.error(self._status) if self.done() and self._status else None

    def stats(self) -> dict[str, Any]:
        """Its status, size, timing in seconds, and the transports that carried it, so far."""
        info = _native.struct("pyxfer_transfer_info")
        check(lib.pyxfer_transfer_describe(self._handle, info))
        return {
            "status": text(lib.pyxfer_status_name(info.status)),
            "bytes": info.bytes,
            "pieces": info.pieces,
            "retries": info.retries,
            "queued": info.queued,
            "elapsed": info.elapsed,
            "transports": text(info.transports).replace(",", " ").split(),
        }

    async def _finish(self) -> None:
        try:
            if not self.done():
                await self._engine._events().completion(self._handle)
        except BaseException:
            self._end()
            raise
        self.wait()

    def __await__(self) -> Generator[Any, None, None]:
        return self._finish().__await__()

    def __enter__(self: _Self) -> _Self:
        return self

    def __repr__(self) -> str:
        status = lib.pyxfer_status_name(lib.pyxfer_wait(self._handle, 0.0))
        return f"<pyxfer.{type(self).__name__}: {text(status)}>"

    def __reduce__(self) -> Any:
        raise TypeError(f"a {type(self).__name__} cannot be copied or pickled")

    def __del__(self) -> None:
        if self._status == PENDING:
            self._engine._core.adopt(self._handle, self._peer)
        else:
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
        self._status = lib.pyxfer_cancel(self._handle)
        return bool(self._status == lib.PYXFER_CANCELLED)

    _end = cancel

    def __exit__(self, kind: object, *exception: object) -> None:
        try:
            if kind is None:
                self.wait()
        finally:
            self.cancel()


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
    handles = ffi.new("pyxfer_transfer *[]", [transfer._handle for transfer in waiting])
    index = ffi.new("size_t *")
    status = _native.wait(
        lambda seconds: lib.pyxfer_wait_any(handles, len(waiting), seconds, index), timeout
    )
    if status == PENDING:
        return None
    check(status)
    return waiting[int(index[0])]
