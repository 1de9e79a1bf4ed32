"""Another engine, and the transfers that start here and go to it."""

from __future__ import annotations

import contextlib
import struct
import time
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from pyxfer import _native
from pyxfer._arrays import check_same_count, is_scalar, uint64_array
from pyxfer._connection import Connection
from pyxfer._core import HasCore
from pyxfer._errors import InvalidError, InvalidTypeError, NotFoundError, TimedOutError
from pyxfer._native import check, encode, ffi, lib, text, unsigned
from pyxfer._options import Options, Priority, RequestId
from pyxfer._region import Region, RemoteRegion, torch_gpus
from pyxfer._submit import EMPTY, READ, WRITE, Batch, Piece, Submitter, grid_batch, list_batch
from pyxfer._transfer import Transfer

if TYPE_CHECKING:
    from numpy.typing import ArrayLike
    from typing_extensions import Unpack


class Field(NamedTuple):
    """One row of a grid: for each pair of indexes, `length` bytes at `base + index * stride`.

    A stride is `length` unless it is given.
    """

    local: Region
    remote: RemoteRegion
    length: int
    local_base: int = 0
    remote_base: int = 0
    local_stride: int | None = None
    remote_stride: int | None = None


def _check_ends(local: object, remote: object, *also: type) -> None:
    if type(local) not in (Region, *also) or type(remote) not in (RemoteRegion, *also):
        raise InvalidTypeError(
            "a transfer takes a Region from engine.register(), then a RemoteRegion from "
            f"peer.region(), not {type(local).__name__} and {type(remote).__name__}"
        )


class Peer:
    """Another engine, from `Engine.connect`. A transfer to it reconnects by itself."""

    def __init__(self, engine: HasCore, connection: Connection) -> None:
        self._engine, self._connection, self._handle = engine, connection, connection.handle
        self._submitter = Submitter(engine, connection)

    @property
    def address(self) -> str:
        return self._connection.address

    @property
    def name(self) -> str | None:
        """The peer's own name. None for an address that has not answered yet."""
        return self._connection.name

    @property
    def connected(self) -> bool:
        return self._connection.connected

    @property
    def transport(self) -> str | None:
        """What carries host memory to the peer, once chosen. `Engine.stats` gives the reason."""
        info = self._connection.describe()
        return text(info.transport) or None

    def region(self, name: str, *, timeout: float | None = None) -> RemoteRegion:
        """Ask the peer for a region. With a `timeout`, wait that long for it to be registered."""
        c_name, info = encode(name, "the region's name"), _native.struct("pyxfer_region_info")
        end, pause = time.monotonic() + (timeout or 0), 0.001
        self.ping(timeout=timeout or None).wait()
        while True:
            status = lib.pyxfer_peer_find_region(self._handle, c_name, info)
            if status != lib.PYXFER_NOT_FOUND or time.monotonic() >= end:
                check(status)
                return RemoteRegion(info)
            time.sleep(pause)
            pause = min(2 * pause, 0.05)
            if not (ping := self.ping(timeout=timeout)).wait(end - time.monotonic()):
                ping.cancel()

    async def region_async(self, name: str, *, timeout: float | None = None) -> RemoteRegion:
        """`region`, to await."""
        import asyncio

        c_name, info = encode(name, "the region's name"), _native.struct("pyxfer_region_info")
        end, pause = time.monotonic() + (timeout or 0), 0.001
        await self._ping_async(timeout or None)
        while True:
            status = lib.pyxfer_peer_find_region(self._handle, c_name, info)
            if status != lib.PYXFER_NOT_FOUND or time.monotonic() >= end:
                check(status)
                return RemoteRegion(info)
            await asyncio.sleep(pause)
            pause = min(2 * pause, 0.05)
            with contextlib.suppress(TimedOutError):
                await self._ping_async(max(end - time.monotonic(), 0.001))

    async def _ping_async(self, timeout: float | None) -> None:
        from pyxfer._events import in_thread

        if self._connection.refresh and not self.connected:  # it waits for the store
            await (await in_thread(lambda: self.ping(timeout=timeout)))
        else:
            await self.ping(timeout=timeout)

    def regions(self, *, timeout: float | None = None) -> list[RemoteRegion]:
        """Ask the peer for all regions that peers may use, in the order of their addresses."""
        self.ping(timeout=timeout).wait()
        found: list[RemoteRegion] = []
        info, address = _native.struct("pyxfer_region_info"), 0
        while not (status := lib.pyxfer_peer_next_region(self._handle, address, info)):
            found.append(RemoteRegion(info))
            address = info.address + 1
        if status != lib.PYXFER_NOT_FOUND:
            check(status)
        return found

    def write(
        self,
        local: Region | None,
        remote: RemoteRegion | None,
        local_offsets: ArrayLike | None = None,
        remote_offsets: ArrayLike | None = None,
        lengths: ArrayLike | None = None,
        **options: Unpack[Options],
    ) -> Transfer:
        """Start to copy from `local` to `remote`: all of it, one piece, or a list of pieces.

        Offsets and lengths are in bytes. The offsets are two integers or two arrays, and `lengths`
        is an array or one length for all. With None for a region, that side's offsets are
        addresses, and each piece may lie in another of its regions. The options are:

        timeout: the deadline in seconds; by default the engine's `timeout` setting.
        notify: bytes that the peer receives once every piece has arrived.
        request: move nothing until the peer expects this id, an integer or a str.
        more: this sender has further transfers for the request.
        priority: "high", "normal" or "low", for when transfers compete for a link.
        after: the CUDA stream or event to follow, or False for none. A torch CUDA tensor follows
            torch's current stream by default.
        """
        return self._move(WRITE, local, remote, local_offsets, remote_offsets, lengths, options)

    def read(
        self,
        local: Region | None,
        remote: RemoteRegion | None,
        local_offsets: ArrayLike | None = None,
        remote_offsets: ArrayLike | None = None,
        lengths: ArrayLike | None = None,
        **options: Unpack[Options],
    ) -> Transfer:
        """Start to copy from `remote` to `local`. The arguments are those of `write`."""
        return self._move(READ, local, remote, local_offsets, remote_offsets, lengths, options)

    def write_grid(
        self,
        fields: Sequence[Field],
        local_indexes: ArrayLike,
        remote_indexes: ArrayLike,
        **options: Unpack[Options],
    ) -> Transfer:
        """Start to write a piece for each field and pair of indexes, with `write`'s options."""
        return self._move_grid(WRITE, fields, local_indexes, remote_indexes, options)

    def read_grid(
        self,
        fields: Sequence[Field],
        local_indexes: ArrayLike,
        remote_indexes: ArrayLike,
        **options: Unpack[Options],
    ) -> Transfer:
        """Start to read a piece for each field and pair of indexes, with `write`'s options."""
        return self._move_grid(READ, fields, local_indexes, remote_indexes, options)

    def notify(
        self,
        data: bytes,
        *,
        timeout: float | None = None,
        request: RequestId | None = None,
        more: bool = False,
        priority: Priority | None = "normal",
    ) -> Transfer:
        """Start to send a notification by itself."""
        options: Options = {"notify": data, "timeout": timeout, "request": request, "more": more}
        options["priority"] = priority
        return self._submitter.submit(WRITE, EMPTY, options)

    def abort(self, request: RequestId, *, timeout: float | None = None) -> Transfer:
        """Give a request up: cancel its transfers, and fail its arrival with `SenderFailedError`.

        The result, which need not be waited for, succeeds once the peer has heard.
        """
        return self._submitter.abort(request, timeout)

    def ping(self, *, timeout: float | None = None) -> Transfer:
        """Start a round trip that carries nothing. It connects first if need be."""
        return self._submitter.submit(WRITE, EMPTY, {"timeout": timeout})

    def disconnect(self) -> None:
        """Fence this peer, as `Engine.disconnect` does. A later transfer connects anew."""
        core, address = self._engine._core, self.address
        if self.name is None:  # before its first handshake, it is known only by its address
            for handle, _ in core.running.transfers(lambda other: other.address == address):
                lib.pyxfer_cancel(handle)
        with contextlib.suppress(NotFoundError):
            core.disconnect(self.name or address)

    def close(self) -> None:
        """Cancel this object's transfers and drop its connections for good.

        What the peer itself reads or writes here goes on: `disconnect` stops that.
        """
        lib.pyxfer_peer_close(self._handle)

    def _move(
        self,
        direction: int,
        local: Region | None,
        remote: RemoteRegion | None,
        here: Any,
        there: Any,
        lengths: Any,
        options: Options,
    ) -> Transfer:
        if type(local) is not Region or type(remote) is not RemoteRegion:
            return self._move_list(direction, local, remote, here, there, lengths, options)
        if type(here) is type(there) is type(lengths) is int:
            gpus = () if local._tensor is None else self._gpus(local, options)
            try:
                piece = local._key, here, remote._key, there, lengths
                return self._submitter.submit(direction, piece, options, gpus)
            except struct.error:
                pass  # `_batch` says which number is out of range
        return self._move_list(direction, local, remote, here, there, lengths, options)

    def _move_list(
        self,
        direction: int,
        local: Region | None,
        remote: RemoteRegion | None,
        here: Any,
        there: Any,
        lengths: Any,
        options: Options,
    ) -> Transfer:
        try:
            _check_ends(local, remote, type(None))
            if here is None or there is None or lengths is None:
                if not (local and remote):
                    raise InvalidTypeError("with None for a region, give addresses and lengths")
                here, there, lengths = 0, 0, _whole(local, remote, here, there, lengths)
            keys = local._key if local else 0, remote._key if remote else 0
            batch = _batch(*keys, here, there, lengths)
        except Exception:
            self._submitter.refused(None, options)
            raise
        return self._submitter.submit(direction, batch, options, self._gpus(local, options))

    def _gpus(self, local: Region | None, options: Options) -> Collection[Any]:
        if local is None:  # any region may hold a piece
            return set(self._engine._core.gpu_regions.copy().values()) - {None}
        try:
            return torch_gpus((local,))
        except Exception:
            self._submitter.refused(None, options)
            raise

    def _move_grid(
        self, direction: int, fields: Sequence[Field], here: Any, there: Any, options: Options
    ) -> Transfer:
        try:
            table = uint64_array([number for field in fields for number in _row(field)], "fields")
            here, there = uint64_array(here, "local_indexes"), uint64_array(there, "remote_indexes")
            check_same_count(here, "local_indexes", there, "remote_indexes")
            gpus = torch_gpus({field.local for field in fields})
        except Exception:
            self._submitter.refused(None, options)
            raise
        batch = grid_batch(ffi.buffer(table), here, there)
        return self._submitter.submit(direction, batch, options, gpus)

    def __enter__(self) -> Peer:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<pyxfer.Peer {self._connection.required_name or self.address!r}>"


def _whole(local: Region, remote: RemoteRegion, *given: object) -> int:
    """The length of a transfer of whole regions."""
    if any(argument is not None for argument in given):
        raise InvalidError("give all of local_offsets, remote_offsets and lengths, or none of them")
    if local.nbytes != remote.nbytes:
        raise InvalidError(
            f"the local region has {local.nbytes} bytes and the remote one {remote.nbytes}: "
            "give local_offsets, remote_offsets and lengths to move a part"
        )
    return local.nbytes


def _batch(local: int, remote: int, here: Any, there: Any, lengths: Any) -> Piece | Batch:
    if is_scalar(here) and is_scalar(there):
        here, there = unsigned(here, "local_offsets"), unsigned(there, "remote_offsets")
        length = unsigned(lengths, "with one pair of offsets, lengths")
        return local, here, remote, there, length
    here, there = uint64_array(here, "local_offsets"), uint64_array(there, "remote_offsets")
    check_same_count(here, "local_offsets", there, "remote_offsets")
    if is_scalar(lengths):
        lengths = unsigned(lengths, "lengths")
    else:
        lengths = uint64_array(lengths, "lengths")
        check_same_count(here, "local_offsets", lengths, "lengths")
    return list_batch(local, remote, here, there, lengths)


def _row(field: Field) -> tuple[int, ...]:
    """The members of a pyxfer_field."""
    if not isinstance(field, Field):
        raise InvalidTypeError("fields must be a list of pyxfer.Field")
    _check_ends(field.local, field.remote)
    length = unsigned(field.length, "a field's length")
    local_stride = length if field.local_stride is None else field.local_stride
    remote_stride = length if field.remote_stride is None else field.remote_stride
    return (
        field.local._key,
        unsigned(field.local_base, "a field's local_base"),
        unsigned(local_stride, "a field's local_stride"),
        field.remote._key,
        unsigned(field.remote_base, "a field's remote_base"),
        unsigned(remote_stride, "a field's remote_stride"),
        length,
    )
