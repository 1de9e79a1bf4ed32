"""Another engine, and the transfers that start here and go to it."""

from __future__ import annotations

import contextlib
import struct
import time
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from pyxfer import _native
from pyxfer._arrays import check_same_count, is_scalar, uint64_array
from pyxfer._errors import InvalidError, InvalidTypeError, NotFoundError
from pyxfer._frame import HANDLE, Frame, PieceFrame, pack_piece
from pyxfer._native import NULL, check, encode, ffi, lib, text, unsigned
from pyxfer._options import Options, fill
from pyxfer._region import Region, RemoteRegion
from pyxfer._transfer import HABIT_AFTER, HABIT_WAIT, Succeeded, Transfer, habit

if TYPE_CHECKING:
    from numpy.typing import ArrayLike
    from typing_extensions import Unpack

    from pyxfer._engine import Engine

_READ, _WRITE = lib.PYXFER_READ, lib.PYXFER_WRITE
_LIST, _LIST_SIZE = ffi.typeof("pyxfer_list *"), ffi.sizeof("pyxfer_list")
_GRID, _GRID_SIZE = ffi.typeof("pyxfer_grid *"), ffi.sizeof("pyxfer_grid")
_FIELDS = ffi.typeof("pyxfer_field[]")
_new, _submit_piece = ffi.new, lib.pyxfer_submit_grid
_spare_frames: list[PieceFrame] = []  # at most one for each thread that ever overlapped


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


def _check_ends(local: object, remote: object) -> None:
    if type(local) is not Region or type(remote) is not RemoteRegion:
        raise InvalidTypeError(
            "a transfer takes a Region from engine.register(), then a RemoteRegion from "
            f"peer.region(), not {type(local).__name__} and {type(remote).__name__}"
        )


def _torch_gpus(regions: Collection[Region]) -> set[Any]:
    """Check that no region's tensor has moved, and return the GPUs that the tensors are on."""
    found = set()
    for region in regions:
        if (tensor := region._tensor) is not None:
            region._check_tensor(tensor)
            if tensor.is_cuda:
                found.add(tensor.device)
    return found


class Peer:
    """Another engine, from `Engine.connect`. A transfer to it reconnects by itself."""

    def __init__(self, engine: Engine, address: str, name: str | None = None) -> None:
        out = _new("pyxfer_peer **")
        c_name = NULL if name is None else encode(name, "the peer's name")
        check(lib.pyxfer_connect(engine._handle, encode(address, "the address"), c_name, out))
        self._handle: Any = ffi.gc(out[0], lib.pyxfer_peer_free)
        self._engine = engine
        self._address = address
        self._name = name
        # Runs before each transfer to a peer that may have moved, and gives the timeout left.
        self._refresh: Callable[[Peer, float | None], float | None] | None = None

    def _describe(self) -> Any:
        info = _native.struct("pyxfer_peer_info")
        check(lib.pyxfer_peer_describe(self._handle, info))
        return info

    @property
    def address(self) -> str:
        return self._address

    @property
    def name(self) -> str | None:
        """The peer's own name. None for an address that has not answered yet."""
        info = self._describe()  # an array member does not keep its struct alive
        return text(info.name) or self._name

    @property
    def connected(self) -> bool:
        return bool(self._describe().connected)

    @property
    def transport(self) -> str | None:
        """What carries host memory to the peer, once chosen. `Engine.stats` gives the reason."""
        info = self._describe()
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

    def regions(self, *, timeout: float | None = None) -> list[RemoteRegion]:
        """Ask the peer for all the regions that it offers, in the order of their addresses."""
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
        local: Region,
        remote: RemoteRegion,
        local_offsets: ArrayLike | None = None,
        remote_offsets: ArrayLike | None = None,
        lengths: ArrayLike | None = None,
        **options: Unpack[Options],
    ) -> Transfer:
        """Start to copy from `local` to `remote`: all of it, one piece, or a list of pieces.

        Offsets and lengths are in bytes. The offsets are two integers or two arrays, and `lengths`
        is an array or one length for all. The options are:

        timeout: the deadline in seconds; by default the engine's `timeout` setting.
        notify: bytes that the peer receives once every piece has arrived.
        request: move nothing until the peer expects this id.
        more: this sender has further transfers for the request.
        after: the CUDA stream or event to follow, or False for none. A torch CUDA tensor follows
            torch's current stream by default.
        """
        return self._move(_WRITE, local, remote, local_offsets, remote_offsets, lengths, options)

    def read(
        self,
        local: Region,
        remote: RemoteRegion,
        local_offsets: ArrayLike | None = None,
        remote_offsets: ArrayLike | None = None,
        lengths: ArrayLike | None = None,
        **options: Unpack[Options],
    ) -> Transfer:
        """Start to copy from `remote` to `local`. The arguments are those of `write`."""
        return self._move(_READ, local, remote, local_offsets, remote_offsets, lengths, options)

    def write_grid(
        self,
        fields: Sequence[Field],
        local_indexes: ArrayLike,
        remote_indexes: ArrayLike,
        **options: Unpack[Options],
    ) -> Transfer:
        """Start to write a piece for each field and pair of indexes, with `write`'s options."""
        return self._move_grid(_WRITE, fields, local_indexes, remote_indexes, options)

    def read_grid(
        self,
        fields: Sequence[Field],
        local_indexes: ArrayLike,
        remote_indexes: ArrayLike,
        **options: Unpack[Options],
    ) -> Transfer:
        """Start to read a piece for each field and pair of indexes, with `write`'s options."""
        return self._move_grid(_READ, fields, local_indexes, remote_indexes, options)

    def notify(
        self,
        data: bytes,
        *,
        timeout: float | None = None,
        request: int | None = None,
        more: bool = False,
    ) -> Transfer:
        """Start to send a notification by itself."""
        return self._round_trip(
            {"notify": data, "timeout": timeout, "request": request, "more": more}
        )

    def ping(self, *, timeout: float | None = None) -> Transfer:
        """Start a round trip that carries nothing. It connects first if need be."""
        return self._round_trip({"timeout": timeout})

    def disconnect(self) -> None:
        """Fence this peer, as `Engine.disconnect` does. A later transfer connects anew."""
        with contextlib.suppress(NotFoundError):
            self._engine.disconnect(self.name or self._address)

    def close(self) -> None:
        """Cancel this object's transfers and drop its connections for good.

        What the peer itself reads or writes here goes on: `disconnect` stops that.
        """
        lib.pyxfer_peer_close(self._handle)

    def _set_address(self, address: str) -> None:
        check(lib.pyxfer_peer_set_address(self._handle, encode(address, "the address")))
        self._address = address

    def _start(
        self, submit: Callable[..., int], gpus: Collection[Any], options: Options, *arguments: Any
    ) -> Transfer:
        if self._refresh and (timeout := self._refresh(self, options.get("timeout"))):
            options = {**options, "timeout": timeout}
        streak, habit.streak = habit.streak, 0
        frame = Frame(wait=HABIT_WAIT if streak >= HABIT_AFTER else 0)
        _notification = fill(frame.options, gpus, **options) if options or gpus else None
        try:
            status = submit(self._handle, *arguments, frame.options, frame.out)
        except BaseException:
            lib.pyxfer_transfer_free(frame.out[0])  # Ctrl-C: nobody else could cancel it
            raise
        check(status)
        if handle := frame.out[0]:
            return Transfer(handle, self._engine, self._handle, streak)
        return Succeeded(frame.result[:], self._engine)

    def _round_trip(self, options: Options) -> Transfer:
        return self._start(lib.pyxfer_notify, (), options)

    def _move(
        self,
        direction: int,
        local: Region,
        remote: RemoteRegion,
        here: Any,
        there: Any,
        lengths: Any,
        options: Options,
    ) -> Transfer:
        if (
            type(here) is type(there) is type(lengths) is int
            and habit.streak >= HABIT_AFTER
            and type(local) is Region
            and type(remote) is RemoteRegion
            and local._tensor is None
            and not (options or self._refresh)
        ):  # the short way for one plain piece, where each line of Python counts
            try:
                frame = _spare_frames.pop()
            except IndexError:
                frame = PieceFrame(wait=HABIT_WAIT)
            habit.streak = 0
            try:
                pack_piece(frame.words, 0, local._key, here, remote._key, there, lengths)
                status = _submit_piece(
                    self._handle, direction, frame.grid, frame.options, frame.out
                )
            except struct.error:
                pass  # the long way says which number is out of range
            except BaseException:
                lib.pyxfer_transfer_free(frame.out[0])
                raise
            else:
                if status:
                    raise _native.error(status)
                if frame.words[HANDLE]:
                    transfer = Transfer(frame.out[0], self._engine, self._handle, HABIT_AFTER)
                    frame.words[HANDLE] = 0
                else:
                    transfer = Succeeded(frame.result[:], self._engine)
                _spare_frames.append(frame)
                return transfer
        _check_ends(local, remote)
        gpus = () if local._tensor is None else _torch_gpus((local,))
        if here is None or there is None or lengths is None:
            here, there, lengths = 0, 0, _whole(local, remote, here, there, lengths)
        elif is_scalar(here) and is_scalar(there):
            here, there = unsigned(here, "local_offsets"), unsigned(there, "remote_offsets")
            lengths = unsigned(lengths, "with one pair of offsets, lengths")
        else:
            batch, _arrays = _list(local, remote, here, there, lengths)
            return self._start(lib.pyxfer_submit_list, gpus, options, direction, batch)
        piece = direction, local._key, here, remote._key, there, lengths
        return self._start(lib.pyxfer_submit, gpus, options, *piece)

    def _move_grid(
        self, direction: int, fields: Sequence[Field], here: Any, there: Any, options: Options
    ) -> Transfer:
        table = [number for field in fields for number in _row(field)]
        regions = {field.local for field in fields}
        table_bytes = ffi.buffer(uint64_array(table, "fields"))
        return self._submit_grid(direction, table_bytes, here, there, regions, options)

    def _submit_grid(
        self,
        direction: int,
        table: Any,
        local_indexes: Any,
        remote_indexes: Any,
        regions: Collection[Region],
        options: Options,
    ) -> Transfer:
        """`table` is a buffer of pyxfer_field rows, and `regions` are the local ones in it."""
        fields = ffi.from_buffer(_FIELDS, table)
        here = uint64_array(local_indexes, "local_indexes")
        there = uint64_array(remote_indexes, "remote_indexes")
        check_same_count(here, "local_indexes", there, "remote_indexes")
        grid = _new(_GRID, (_GRID_SIZE, len(fields), fields, len(here), here, there))
        return self._start(lib.pyxfer_submit_grid, _torch_gpus(regions), options, direction, grid)

    def __enter__(self) -> Peer:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<pyxfer.Peer {self._name or self._address!r}>"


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


def _list(
    local: Region, remote: RemoteRegion, here: Any, there: Any, lengths: Any
) -> tuple[Any, object]:
    """A pyxfer_list, and the arrays that it points to."""
    here, there = uint64_array(here, "local_offsets"), uint64_array(there, "remote_offsets")
    check_same_count(here, "local_offsets", there, "remote_offsets")
    if is_scalar(lengths):
        lengths, length = NULL, unsigned(lengths, "lengths")
    else:
        lengths, length = uint64_array(lengths, "lengths"), 0
        check_same_count(here, "local_offsets", lengths, "lengths")
    members = _LIST_SIZE, local._key, remote._key, len(here), here, there, lengths, length
    return _new(_LIST, members), members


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
