"""Reads DLPack capsules. NumPy's reader refuses GPU memory, bfloat16 and float8."""

import ctypes
from typing import Any

from pyxfer._errors import InvalidError
from pyxfer._view import Memory, packed_strides

_DEVICES = (1, 2, 3, 13)  # CPU, CUDA, pinned host and managed memory
_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_NAMES = {6: "bool", 10: "float8_e4m3fn", 12: "float8_e5m2"}
_READ_ONLY = 1


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _export(source: Any) -> Any:
    try:
        return source.__dlpack__(max_version=(1, 0), copy=False)
    except TypeError:  # a producer from before DLPack 1.0
        return source.__dlpack__()


def describe_dlpack(source: Any) -> Memory:
    """The capsule stays unconsumed, so dropping it gives the memory back to its producer."""
    try:
        capsule = _export(source)
    except BufferError as refusal:
        raise InvalidError(f"the {type(source).__name__} refuses DLPack: {refusal}") from None
    name = _capsule_name(capsule)
    pointer = _capsule_pointer(capsule, name)
    if name == b"dltensor_versioned":
        versioned = _Versioned.from_address(pointer)
        tensor, read_only = versioned.tensor, bool(versioned.flags & _READ_ONLY)
    else:
        tensor, read_only = _Tensor.from_address(pointer), False
    if tensor.device_type not in _DEVICES:
        raise InvalidError(f"DLPack device type {tensor.device_type} is neither the CPU nor CUDA")
    itemsize, odd_bits = divmod(tensor.bits * tensor.lanes, 8)
    if odd_bits:
        raise InvalidError("the elements are not whole bytes: register a view of them as uint8")
    shape = tuple(tensor.shape[axis] for axis in range(tensor.ndim))
    strides = packed_strides(shape, itemsize)
    if tensor.strides:
        strides = tuple(tensor.strides[axis] * itemsize for axis in range(tensor.ndim))
    kind = _KINDS.get(tensor.code, f"dlpack{tensor.code}_")
    dtype = _NAMES.get(tensor.code, f"{kind}{tensor.bits}")
    address = tensor.data + tensor.byte_offset
    return Memory(address, shape, strides, itemsize, dtype, read_only, (source, capsule))
