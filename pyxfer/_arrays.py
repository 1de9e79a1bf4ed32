"""Offsets, lengths and indexes as C arrays: the one conversion for every API."""

from array import array
from mmap import mmap
from typing import Any

from pyxfer._errors import InvalidError, InvalidTypeError
from pyxfer._native import ffi, unsigned

_UINT64_ARRAY = ffi.typeof("uint64_t[]")
_from_buffer = ffi.from_buffer


def uint64_array(values: Any, what: str) -> Any:
    """`values` as a uint64_t[] that keeps its memory alive. 64-bit arrays are not copied."""
    if isinstance(values, (list, tuple, range)):
        if values and isinstance(values[0], bool):
            raise InvalidTypeError(f"{what} must hold integers, not bool")
        converted = array("L")  # "Q", the constructor, NumPy and cffi are all slower
        try:
            converted.fromlist(values if isinstance(values, list) else list(values))
        except (TypeError, OverflowError):
            for position, value in enumerate(values):
                unsigned(value, f"{what}[{position}]")
            raise
        return _from_buffer(_UINT64_ARRAY, converted)
    import numpy

    if type(values) is not numpy.ndarray:
        if hasattr(values, "mask") and isinstance(values, numpy.ndarray):
            raise InvalidTypeError(f"{what} is a masked array: pass its compressed()")
        if _is_raw_bytes(values):
            raise InvalidTypeError(f"{what} is raw bytes: give their type with numpy.frombuffer()")
        values = numpy.asarray(values.cpu() if hasattr(values, "cpu") else values)
    kind = values.dtype.kind
    if values.ndim != 1:
        raise InvalidTypeError(f"{what} must be a list of integers or an array of one dimension")
    if values.size:
        if kind not in "iu":
            raise InvalidTypeError(f"{what} must hold integers, not {values.dtype}")
        if kind == "i" and values[least := values.argmin()] < 0:
            raise InvalidError(f"{what}[{least}] is {values[least]}, but must not be negative")
    if values.itemsize != 8 or not (values.dtype.isnative and values.flags.aligned):
        values = values.astype(numpy.uint64)
    return _from_buffer(_UINT64_ARRAY, numpy.ascontiguousarray(values))


def as_numpy(values: Any) -> Any:
    """View the result of `uint64_array` as a NumPy array."""
    import numpy

    return numpy.frombuffer(ffi.buffer(values), numpy.uint64)


def _is_raw_bytes(values: Any) -> bool:
    if isinstance(values, memoryview):
        return values.itemsize == 1
    return isinstance(values, (bytes, bytearray, mmap))


def is_scalar(value: Any) -> bool:
    return isinstance(value, (int, float)) or getattr(value, "ndim", 1) == 0


def check_same_count(first: Any, first_name: str, second: Any, second_name: str) -> None:
    if len(first) != len(second):
        raise InvalidError(
            f"{first_name} has {len(first)} entries, but {second_name} has {len(second)}"
        )
