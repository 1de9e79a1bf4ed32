"""The C arguments of a submission. They cost as much to make as a small transfer does to run."""

import struct
from array import array
from typing import Any

from pyxfer._native import ffi

_OPTIONS, _INFO = ffi.typeof("pyxfer_transfer_options *"), ffi.typeof("pyxfer_transfer_info *")
_OPTIONS_SIZE, _INFO_SIZE = ffi.sizeof(_OPTIONS.item), ffi.sizeof(_INFO.item)
_OUT = ffi.typeof("pyxfer_transfer **")

#: pack_piece(frame.words, 0, local key, local offset, remote key, remote offset, length)
pack_piece = struct.Struct("2Q 8x 2Q 8x Q").pack_into  # a pyxfer_field with no strides
HANDLE = 8  # the position of `out[0]` in a PieceFrame's words


class Frame:
    """Options and outputs.

    After a transfer that succeeded within `wait`, `out[0]` is NULL and `result` holds its
    pyxfer_transfer_info.
    """

    __slots__ = ("options", "out", "result")

    def __init__(self, flags: int = 0, timeout: float = 0, wait: float = 0) -> None:
        self.options: Any = ffi.new(_OPTIONS, (_OPTIONS_SIZE, flags, timeout, wait))
        self.out: Any = ffi.new(_OUT)
        if wait:
            self.options.result = info = ffi.new(_INFO, (_INFO_SIZE,))
            self.result: Any = ffi.buffer(info)


class PieceFrame(Frame):
    """Also a grid of one piece. Filling that in again beats passing cffi five more numbers."""

    __slots__ = ("grid", "words")

    def __init__(self, flags: int = 0, timeout: float = 0, wait: float = 0) -> None:
        super().__init__(flags, timeout, wait)
        self.words = array("L", [0] * (HANDLE + 1))  # the field, the index 0, and the handle
        start = ffi.cast("uint64_t *", self.words.buffer_info()[0])
        field, zero = ffi.cast("pyxfer_field *", start), start + HANDLE - 1
        self.grid = ffi.new("pyxfer_grid *", (ffi.sizeof("pyxfer_grid"), 1, field, 1, zero, zero))
        self.out = ffi.cast(_OUT, start + HANDLE)
