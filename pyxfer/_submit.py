"""The one path by which a transfer starts, from `Peer`, `KVCache` and `pyxfer.compat`."""

import contextlib
import ctypes
import struct
from array import array
from collections import deque
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from pyxfer import _native
from pyxfer._arrays import uint64_array
from pyxfer._connection import Connection
from pyxfer._core import HasCore
from pyxfer._errors import Error
from pyxfer._native import NULL, SIGNAL_INTERVAL, ffi, lib
from pyxfer._options import Options, RequestId, fill, request_id
from pyxfer._transfer import Succeeded, Transfer, adopt

READ: int = lib.PYXFER_READ
WRITE: int = lib.PYXFER_WRITE

#: Local key, local offset, remote key, remote offset and length. A key of 0 makes an offset an
#: absolute address. A number that is no uint64_t makes `submit` raise `struct.error`.
Piece = tuple[int, int, int, int, int]

_LIST, _LIST_SIZE = ffi.typeof("pyxfer_list *"), ffi.sizeof("pyxfer_list")
_GRID, _GRID_SIZE = ffi.typeof("pyxfer_grid *"), ffi.sizeof("pyxfer_grid")
_FIELDS = ffi.typeof("pyxfer_field[]")
_submit_grid = lib.pyxfer_submit_grid
# A thread that lets go of the GIL may wait milliseconds to have it back, and a small piece is on
# its way in microseconds. cffi always lets go.
_submit_grid_with_gil = ctypes.PyDLL(_native.LIBRARY).pyxfer_submit_grid
_MOST_BYTES_WITH_GIL = 16 * 1024
_pack_field = struct.Struct("2Q 8x 2Q 8x Q").pack_into  # a pyxfer_field with no strides
_ZERO, _HANDLE = 7, 8  # positions in `_Arguments.words`, after the field
_UNDESCRIBED = Succeeded()


class Batch(NamedTuple):
    """A list or a grid, ready for C. It can be submitted any number of times."""

    function: Any
    description: Any
    arrays: tuple[Any, ...]  # what `description` points into


def list_batch(local: int, remote: int, here: Any, there: Any, lengths: Any) -> Batch:
    """From two region keys, and equally long results of `uint64_array`. `lengths` may be an int."""
    lengths, length = (NULL, lengths) if isinstance(lengths, int) else (lengths, 0)
    members = _LIST_SIZE, local, remote, len(here), here, there, lengths, length
    return Batch(lib.pyxfer_submit_list, ffi.new(_LIST, members), members)


def grid_batch(table: Any, here: Any, there: Any) -> Batch:
    """From a buffer of pyxfer_field rows, and two equally long results of `uint64_array`."""
    fields = ffi.from_buffer(_FIELDS, table)
    members = _GRID_SIZE, len(fields), fields, len(here), here, there
    return Batch(_submit_grid, ffi.new(_GRID, members), members)


def picked_batch(picked: Any) -> Batch:
    """From a pyxfer_picked."""
    return Batch(lib.pyxfer_submit_picked, picked, ())


#: No bytes: one round trip.
EMPTY = list_batch(0, 0, ffi.new("uint64_t[]", 0), ffi.new("uint64_t[]", 0), 0)


def _as_batch(batch: Piece | Batch) -> Batch:
    if isinstance(batch, Batch):
        return batch
    local, here, remote, there, length = batch
    offsets = uint64_array([here], "local_offsets"), uint64_array([there], "remote_offsets")
    return list_batch(local, remote, *offsets, _native.unsigned(length, "length"))


def _for_ctypes(pointer: Any) -> Any:
    return ctypes.c_void_p.from_param(int(ffi.cast("uintptr_t", pointer)))


class _Arguments:
    """The C structs of one call. They cost as much to make as a small transfer does to run."""

    __slots__ = ("defaults", "grid", "options", "options_bytes", "out", "quick", "result", "words")

    def __init__(self, peer: Any, flags: int, wait: float) -> None:
        info = _native.struct("pyxfer_transfer_info")
        self.result = memoryview(ffi.buffer(info))  # of a transfer that succeeded within the call
        self.options = options = _native.struct("pyxfer_transfer_options")
        options.flags, options.wait, options.result = flags, wait, info
        self.options_bytes = ffi.buffer(options)
        self.defaults = self.options_bytes[:]
        # A grid of one piece: filling that in again beats passing cffi five more numbers.
        self.words = array("L", [0] * (_HANDLE + 1))
        start = ffi.cast("uint64_t *", self.words.buffer_info()[0])
        field, zero = ffi.cast("pyxfer_field *", start), start + _ZERO
        self.grid = ffi.new(_GRID, (_GRID_SIZE, 1, field, 1, zero, zero))
        self.out = ffi.cast("pyxfer_transfer **", start + _HANDLE)
        first, *rest = map(_for_ctypes, (peer, self.grid, options, self.out))
        self.quick = {direction: (first, direction, *rest) for direction in (READ, WRITE)}


class Submitter:
    """Starts transfers on one connection.

    flags: pyxfer_transfer_flag bits for every transfer.
    blocks: `submit` returns only after success, or raises, and its result is not to be used. As a
        rule that is one C call.
    refreshes: before it reconnects to a name, it asks the store, and waits briefly for that.
    """

    __slots__ = ("_blocks", "_connection", "_engine", "_flags", "_handle", "_refreshes", "_spare")

    def __init__(
        self,
        engine: HasCore,
        connection: Connection,
        flags: int = 0,
        blocks: bool = False,
        refreshes: bool = True,
    ) -> None:
        self._engine, self._connection, self._handle = engine, connection, connection.handle
        self._flags, self._blocks, self._refreshes = flags, blocks, refreshes
        self._spare: deque[_Arguments] = deque()  # at most one for each thread that ever overlapped

    def submit(
        self,
        direction: int,
        batch: Piece | Batch,
        options: Options | None = None,
        gpus: Collection[Any] = (),
    ) -> Transfer:
        """`gpus` are torch's devices under the local memory. An interrupt cancels the transfer.

        Each line here is a measurable part of a small transfer's time.
        """
        if self._connection.refresh and self._refreshes:
            options = self._refresh(options or {})
        try:
            arguments = self._spare.pop()
        except IndexError:
            arguments = _Arguments(
                self._handle, self._flags, SIGNAL_INTERVAL if self._blocks else 0
            )
        if options or gpus:
            try:
                _buffers = fill(arguments.options, gpus, **options or {})
            except Exception:
                if not self._flags & lib.PYXFER_PIECES_LATER:
                    self.refused(lambda: batch, options or {})
                raise
        passed: tuple[Any, ...]
        if type(batch) is Batch:
            function, description, _ = batch
            passed = self._handle, direction, description, arguments.options, arguments.out
        else:
            local, here, remote, there, length = batch  # type: ignore[misc]
            _pack_field(arguments.words, 0, local, here, remote, there, length)
            # Unregistered memory and GPU streams take calls of the driver, which can wait.
            if local and length <= _MOST_BYTES_WITH_GIL and not (options or gpus or self._blocks):
                function, passed = _submit_grid_with_gil, arguments.quick[direction]
            else:
                function = _submit_grid
                passed = self._handle, direction, arguments.grid, arguments.options, arguments.out
        try:
            if status := function(*passed):
                raise _native.error(status)
            if options or gpus:
                arguments.options_bytes[:] = arguments.defaults
            if arguments.words[_HANDLE]:
                running = self._adopt(arguments.out)
                self._spare += (arguments,)  # not a call, which Ctrl-C could follow
                return running
        except BaseException:
            lib.pyxfer_transfer_free(arguments.out[0])
            raise
        if self._blocks:
            transfer = _UNDESCRIBED
        else:
            transfer = Succeeded()
            transfer._engine = self._engine
            transfer._connection = self._connection
            transfer._result = arguments.result.tobytes()
        self._spare.append(arguments)
        return transfer

    def abort(self, request: RequestId, timeout: float | None = None) -> Transfer:
        request_id(request)  # None would pass for no request
        flags = self._flags | lib.PYXFER_ABORT
        aborter = Submitter(self._engine, self._connection, flags, self._blocks)
        return aborter.submit(WRITE, EMPTY, {"request": request, "timeout": timeout})

    def refused(self, destination: Callable[[], Piece | Batch] | None, options: Options) -> None:
        """Keep the request of a call that has raised here from succeeding without that call.

        Later transfers make up for it by naming the remote bytes that `destination` gives. If that
        is None or raises, none can. The library notes any submission that fails, as this one does
        for its direction.
        """
        if options.get("request") is None or not options.get("more"):
            return
        function, description = _submit_grid, NULL
        with contextlib.suppress(Exception):
            if destination:
                function, description, _arrays = _as_batch(destination())
        given, out = _native.struct("pyxfer_transfer_options"), ffi.new("pyxfer_transfer **")
        with contextlib.suppress(Error):
            _buffers = fill(given, (), request=options["request"], more=True)
            function(self._handle, 0, description, given, out)

    def make_up_for(self, destination: Batch, request: RequestId) -> None:
        """Count the remote bytes of a list as sent, for the purposes of `refused`."""
        given = _native.struct("pyxfer_transfer_options")
        _buffers = fill(given, (), request=request)
        lib.pyxfer_fill_gaps(self._handle, destination.description, given)

    def _adopt(self, out: Any) -> Transfer:
        transfer = adopt(Transfer, out, self._engine, self._connection)
        if self._blocks:
            try:
                transfer.wait()
            except BaseException:
                transfer.cancel()
                raise
        return transfer

    def _refresh(self, options: Options) -> Options:
        connection = self._connection
        timeout = options.get("timeout")
        try:
            _native.deadline(timeout)
        except Error:
            return options  # for `fill` to refuse
        left = connection.refresh and connection.refresh(connection, timeout)
        return options if left == timeout else {**options, "timeout": left}
