"""Registered memory, here and at a peer."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Literal

from pyxfer import _memory, _native
from pyxfer._core import HasCore
from pyxfer._errors import DeviceError, InvalidError, StaleError
from pyxfer._native import NULL, check, ffi, lib, text

Access = Literal["read-write", "read", "write", "local"]

_REMOTE = lib.PYXFER_REMOTE_READ | lib.PYXFER_REMOTE_WRITE
_BITS: dict[str, int] = {
    "read-write": _REMOTE,
    "read": lib.PYXFER_REMOTE_READ,
    "write": lib.PYXFER_REMOTE_WRITE,
    "local": 0,
}
_ACCESS: dict[int, Any] = {bits: access for access, bits in _BITS.items()}


class _Described:
    __slots__ = ("_key", "access", "address", "memory", "name", "nbytes")

    def __init__(self, info: Any) -> None:
        self._key: int = info.key
        self.name: str | None = text(info.name) or None
        self.address: int = info.address
        self.nbytes: int = info.length
        self.access: Access = _ACCESS[info.access & _REMOTE]
        self.memory: Literal["host", "cuda"] = (
            "cuda" if info.memory == lib.PYXFER_CUDA_MEMORY else "host"
        )

    def __repr__(self) -> str:
        return (
            f"<pyxfer.{type(self).__name__} {self.name or hex(self.address)!r}: "
            f"{self.nbytes} bytes of {self.memory} memory, {self.access}>"
        )


class RemoteRegion(_Described):
    """A peer's region, from `Peer.region`. It is refused after an unregister or a restart."""

    __slots__ = ()


class Region(_Described):
    """Memory registered with `Engine.register`.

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
    if (bits := _BITS.get(str(access).strip().lower())) is None:
        raise InvalidError(f"access is {access!r}, but must be one of {', '.join(_BITS)}")
    if read_only:
        if bits & lib.PYXFER_REMOTE_WRITE:
            raise InvalidError(f"the memory is read-only, so access cannot be {access!r}")
        bits |= lib.PYXFER_READ_ONLY
    flags = lib.PYXFER_MAY_OVERLAP if overlap else 0
    tensor = owner if _memory.is_tensor(owner) else None
    if tensor is not None:
        owner = tensor, _memory.hold_storage(tensor)

    key, core = ffi.new("pyxfer_region *"), engine._core
    c_name = NULL if name is None else _native.encode(name, "the region's name")
    start, info = ffi.cast("void *", address), _native.struct("pyxfer_region_info")
    try:
        status = lib.pyxfer_register(core.handle, start, nbytes, c_name, bits | flags, key)
        if status == lib.PYXFER_DENIED and is_default:  # it is mapped read-only
            bits = _BITS["read"]
            status = lib.pyxfer_register(core.handle, start, nbytes, c_name, bits | flags, key)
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
