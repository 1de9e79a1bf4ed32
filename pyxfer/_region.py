"""Registered memory, here and at a peer."""

from __future__ import annotations

import contextlib
import fcntl
import math
import os
import re
from collections.abc import Callable, Iterable
from typing import Any, Literal

from pyxfer import _memory, _native
from pyxfer._core import HasCore
from pyxfer._errors import DeviceError, InvalidError, InvalidTypeError, OutOfRangeError, StaleError
from pyxfer._native import NULL, check, ffi, lib, text, unsigned
from pyxfer._view import Memory, packed_strides

Access = Literal["read-write", "read", "write", "local"]

_REMOTE = lib.PYXFER_REMOTE_READ | lib.PYXFER_REMOTE_WRITE
_BITS: dict[str, int] = {
    "read-write": _REMOTE,
    "read": lib.PYXFER_REMOTE_READ,
    "write": lib.PYXFER_REMOTE_WRITE,
    "local": 0,
}
_ACCESS: dict[int, Any] = {bits: access for access, bits in _BITS.items()}
_MEMORIES: dict[int, Any] = {lib.PYXFER_CUDA_MEMORY: "cuda", lib.PYXFER_FILE_MEMORY: "file"}


class _Described:
    __slots__ = ("_key", "access", "address", "memory", "name", "nbytes")

    def __init__(self, info: Any) -> None:
        self._key: int = info.key
        self.name: str | None = text(info.name) or None
        self.address: int = info.address
        self.nbytes: int = info.length
        self.access: Access = _ACCESS[info.access & _REMOTE]
        self.memory: Literal["host", "cuda", "file"] = _MEMORIES.get(info.memory, "host")

    def __repr__(self) -> str:
        return (
            f"<pyxfer.{type(self).__name__} {self.name or hex(self.address)!r}: "
            f"{self.nbytes} bytes of {self.memory} memory, {self.access}>"
        )


class RemoteRegion(_Described):
    """A peer's region, from `Peer.region`. It is refused after an unregister or a restart."""

    __slots__ = ()


class Region(_Described):
    """Memory registered with `Engine.register`, or a file with `Engine.register_file`.

    It stays registered, and its memory alive, until `unregister` or the engine's end, whether or
    not this object is kept. Leaving a `with` block unregisters it.
    """

    __slots__ = ("_engine", "_tensor", "_tensor_address")

    def __init__(self, info: Any, engine: HasCore, tensor: Any) -> None:
        super().__init__(info)
        self._engine = engine
        self._tensor = tensor
        self._tensor_address = 0 if tensor is None else tensor.data_ptr()

    def _refuse_unknown_gpu(self) -> None:
        """Without the driver, any address looks like the host's, and a copy would crash."""
        cuda = _native.survey()["cuda"]
        if not cuda["available"]:  # or else it is pinned or managed memory, which the CPU reaches
            raise DeviceError(
                f"the tensor is on a GPU, but pyxfer cannot use CUDA here: {cuda['reason']}. "
                "Other GPUs, as under ROCm, are not supported"
            )

    def unregister(self) -> None:
        """On return nothing more is written to the region. This may be repeated.

        Raises `StillMappedError` if a peer has not let go of this GPU memory. The registered
        object is then kept alive for the rest of the process.
        """
        self._tensor = None
        try:
            self._engine._core.unregister(self._key)
        except BaseException:  # Ctrl-C must not leave it registered
            self._engine._core.unregister(self._key)
            raise

    def layers(
        self, count: int, shape: Iterable[int], dtype: Any, *, offset: int = 0
    ) -> list[Memory]:
        """Describe `count` tensors in this file, one after another, as the layers of a `KVCache`.

        `dtype` is NumPy's or torch's, or its name. Closing the cache unregisters the region.
        """
        if self.memory != "file":
            raise InvalidError(f"{self!r} is no file: give the cache the tensors themselves")
        name, itemsize = _element(dtype)
        sizes = tuple(unsigned(size, "a size in shape") for size in shape)
        count, offset = unsigned(count, "count", 16), unsigned(offset, "offset")
        step, strides = math.prod(sizes) * itemsize, packed_strides(sizes, itemsize)
        if (end := offset + count * step) > self.nbytes:
            raise OutOfRangeError(f"the layers end at byte {end}, and so do not fit {self!r}")
        starts = (self.address + offset + layer * step for layer in range(count))
        return [Memory(start, sizes, strides, itemsize, name, False, self) for start in starts]

    def _check_tensor(self, tensor: Any) -> None:
        if tensor.data_ptr() != self._tensor_address:
            self.unregister()
            raise StaleError(
                f"the tensor of {self!r} has moved since it was registered, as resize_(), set_() "
                "or assigning to .data do; it is now unregistered, so register it again"
            )

    def __enter__(self) -> Region:
        return self

    def __exit__(self, *exception: object) -> None:
        self.unregister()


def _element(dtype: Any) -> tuple[str, int]:
    """A type's name and size. NumPy does not know torch's, such as bfloat16 and float8_e4m3fn."""
    name = str(getattr(dtype, "__name__", dtype)).strip().lower().removeprefix("torch.")
    if not (match := re.fullmatch(r"(?:b?float|u?int|complex)(8|16|32|64|128)(_\w+)?", name)):
        raise InvalidError(f"dtype is {dtype!r:.80}, but must be one such as float16 or bfloat16")
    return name, int(match[1]) // 8


def _bits(access: Access) -> int:
    if (bits := _BITS.get(str(access).strip().lower())) is None:
        raise InvalidError(f"access is {access!r}, but must be one of {', '.join(_BITS)}")
    return bits


def register(
    engine: HasCore,
    address: int,
    nbytes: int,
    name: str | None,
    access: Access | None,
    read_only: bool,
    owner: Any,
    overlap: bool = False,
) -> Region:
    """Register a range. After any exception, Ctrl-C included, it is not registered."""
    is_default = access is None
    if access is None:
        access = "read" if read_only else "read-write"
    bits = _bits(access)
    if read_only:
        if bits & lib.PYXFER_REMOTE_WRITE:
            raise InvalidError(f"the memory is read-only, so access cannot be {access!r}")
        bits |= lib.PYXFER_READ_ONLY
    flags = lib.PYXFER_MAY_OVERLAP if overlap else 0
    tensor = owner if _memory.is_tensor(owner) else None
    if tensor is not None:
        owner = tensor, _memory.hold_storage(tensor)

    def call(c_name: Any, bits: int, key: Any) -> int:
        start, handle = ffi.cast("void *", address), engine._core.handle
        return int(lib.pyxfer_register(handle, start, nbytes, c_name, bits | flags, key))

    return _add(engine, call, name, bits, is_default, owner, tensor)


def register_file(
    engine: HasCore,
    path: str | bytes | os.PathLike[Any] | int,
    name: str | None,
    nbytes: int | None,
    access: Access | None,
    direct: bool,
    durable: bool,
    lender: object = None,
) -> Region:
    """As `register`. A descriptor that a `lender` keeps open is not duplicated."""
    file, default = _native.struct("pyxfer_file"), _REMOTE
    file.flags = (lib.PYXFER_DIRECT_IO if direct else 0) | (lib.PYXFER_DURABLE if durable else 0)
    file.flags |= lib.PYXFER_BORROW_FD if lender else 0
    if nbytes is not None:
        file.length = unsigned(nbytes, "nbytes")
        if not file.length:
            raise InvalidError("nbytes is 0: there is nothing to register")
    if isinstance(path, str | bytes | os.PathLike):
        if b"\0" in (encoded := os.fsencode(path)):
            raise InvalidError("the path holds a NUL")
        file.path = held = ffi.new("char[]", encoded)  # noqa: F841 (the struct does not hold it)
    elif hasattr(path, "__index__"):
        file.fd = unsigned(path, "the descriptor", 31)
        with contextlib.suppress(OSError):  # the library names that
            if access is None and fcntl.fcntl(file.fd, fcntl.F_GETFL) & os.O_WRONLY:
                default = _BITS["write"]
    else:
        raise InvalidTypeError(f"give a path or a descriptor, not a {type(path).__name__}")

    def call(c_name: Any, bits: int, key: Any) -> int:
        return int(lib.pyxfer_register_file(engine._core.handle, file, c_name, bits, key))

    bits = default if access is None else _bits(access)
    return _add(engine, call, name, bits, access is None and os.path.exists(path), lender)


def _add(
    engine: HasCore,
    call: Callable[[Any, int, Any], int],
    name: str | None,
    bits: int,
    may_only_read: bool,
    owner: Any = None,
    tensor: Any = None,
) -> Region:
    """With `may_only_read`, what turns out to be read-only gets the access "read"."""
    key, core = ffi.new("pyxfer_region *"), engine._core
    c_name = NULL if name is None else _native.encode(name, "the region's name")
    info = _native.struct("pyxfer_region_info")
    try:
        status = call(c_name, bits, key)
        if status == lib.PYXFER_DENIED and may_only_read:
            status = call(c_name, _BITS["read"], key)
        check(status)
        core.owners[key[0]] = owner
        check(lib.pyxfer_region_describe(core.handle, key[0], info))
        region = Region(info, engine, tensor)
        if region.memory == "cuda":
            core.gpu_regions[key[0]] = None if tensor is None else tensor.device
        elif tensor is not None and tensor.is_cuda:
            region._refuse_unknown_gpu()
    except BaseException:
        if key[0]:
            core.owners[key[0]] = owner
            core.unregister(key[0])
        raise
    return region


def torch_gpus(regions: Iterable[Region]) -> set[Any]:
    """Check that no region's tensor has moved, and return the GPUs that the tensors are on."""
    found = set()
    for region in regions:
        if (tensor := region._tensor) is not None:
            region._check_tensor(tensor)
            if tensor.is_cuda:
                found.add(tensor.device)
    return found
